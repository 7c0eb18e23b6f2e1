"""The result of a comparison."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from lazybridge_worker.client import deployment as deployments
from lazybridge_worker.client.batch import Batch, open_batch
from lazybridge_worker.client.choosing import Candidates
from lazybridge_worker.client.comparing.figures import Tally, VariantFigures
from lazybridge_worker.client.comparing.rows import PairedRow
from lazybridge_worker.client.comparing.sources import OneBatch, SeveralBatches
from lazybridge_worker.client.records import Trace, check_not_replaced
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.columns import listed
from lazybridge_worker.flow.values import total_cost
from lazybridge_worker.runtime.rows import INPUT_ROW, spec_of


class NothingInCommon(UsageError):
    """Batches that have no row to be compared by."""


class Comparison:
    """The figures of each variant, as its rows stood when they were read. `comparison["new"]` gives one variant's."""

    def __init__(self, batches: Sequence[Batch], score: str | None = None) -> None:
        """From the batch that `compare` ran, or from a batch for each variant, whose step `score` holds its scores."""
        database, stored = deployments.current().database, [batch._stored() for batch in batches]
        own = [batch.name for batch in stored if "compared" in spec_of(batch.spec)]
        if own and (len(stored) > 1 or score is not None):
            raise UsageError(f"'{own[0]}' is a whole comparison, with its own scores. Name it alone.")
        self._source = source = OneBatch(database, stored[0]) if own else SeveralBatches(database, stored, score)
        self.batches, self.statuses = list(batches), [batch.status() for batch in batches]
        self._as_read, self._score = stored, score
        tally, self._candidates = Tally(len(source.names), source.is_scored), Candidates()
        self.input_row_of: dict[int, int] = {}  # in a sample, for the first row of each error
        for row in source.rows():
            causes = tally.causes
            tally.add(row)
            self._candidates.add(row, has_new_error := tally.causes > causes)
            if has_new_error and INPUT_ROW in row.cells:
                self.input_row_of[row.variants[0].number] = row.cells[INPUT_ROW]
        self.unpaired_rows = max(batch.loaded for batch in stored) - tally.rows
        if self.unpaired_rows and not tally.rows:
            raise NothingInCommon(
                f"{listed(source.names)} have no row in common, so they cannot be compared. "
                "`report` with no --score shows them one after another."
            )
        tally.rows += max(batch.total - batch.loaded for batch in stored)  # their storing was cut short
        self.input_rows, self.total_rows = source.input_rows, tally.rows
        self.finished_rows, self.scored_rows = tally.finished, tally.scored
        self.has_scorer, self.is_pass_or_fail = source.is_scored, source.is_scored and tally.is_pass_or_fail
        self.failure_score = tally.failure_score  # 0, or twice the lowest score if that is negative
        self.paid_usd = total_cost(status.cost_usd for status in self.statuses)  # ever, with the scorer's calls
        self.paid_calls = sum(status.calls for status in self.statuses)
        places = enumerate(zip(source.names, source.batches, strict=True))
        self.variants = [tally.figures(index, name, batch.name, self.input_rows) for index, (name, batch) in places]

    @property
    def is_complete(self) -> bool:
        """False if it was cut short, as by its budget. No variant is then called better or worse."""
        return self.finished_rows == self.total_rows > 0

    def __getitem__(self, name: str) -> VariantFigures:
        for variant in self.variants:
            if variant.name == name:
                return variant
        raise KeyError(f"{name!r} is no variant. The variants are: {', '.join(self._source.names)}")

    def rows(self) -> Iterator[PairedRow]:
        """Each row as every variant did it, read from the store as it is asked for."""
        return self._source.rows()

    def show(self, variant: str, row: int) -> Trace:
        """Every call behind that variant's answer. `row` is its `number` in `rows()`."""
        trace = self._source.trace(self.variants.index(self[variant]), row)
        for as_read, batch in zip(self._as_read, self.batches, strict=True):
            check_not_replaced(as_read, batch._stored())
        return trace

    def _up_to_date(self) -> "Comparison":
        """After another start, as with `redo`, its figures are no longer those of the stored rows."""
        starts = zip(self._as_read, self.batches, strict=True)
        is_current = all(as_read.started_at == batch._stored().started_at for as_read, batch in starts)
        return self if is_current else Comparison(self.batches, self._score)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page with these figures, and with rows whose differences are marked."""
        from lazybridge_worker.client.report import write_report  # Jinja and Rich are slow to import

        write_report(path, self)

    @property
    def warnings(self) -> list[str]:
        """What a reader of the figures must know, in sentences."""
        said = []
        if not self.is_complete:
            reasons = dict.fromkeys(status.reason for status in self.statuses if status.reason)
            said.append(
                f"It is unfinished: the figures are of {self.finished_rows:,} of its {self.total_rows:,} rows, which "
                f"may be the quick and cheap ones, so no variant is called better or worse. {' '.join(reasons)}".strip()
            )
        if self.has_scorer and (unscored := self.finished_rows - self.scored_rows):
            counts = ((each.name, sum(group.rows for group in each.score_errors)) for each in self.variants)
            whose = ", ".join(f"{count:,} of {name}'s answers" for name, count in counts if count)
            said.append(
                f"The scorer gave no score for {whose}. Rows left out of every variant's score for that: {unscored:,}."
            )
        if batched := ", ".join(each.name for each in self.variants if each.batched_calls):
            said.append(f"Replies to {batched} came through a batch API. They count at its prices, and were not timed.")
        if self.unpaired_rows:
            said.append(f"Rows left out, since not every batch has them: {self.unpaired_rows:,}.")
        if self.total_rows < self.input_rows and not (self._source.is_random or self.unpaired_rows):
            said.append("These are the first rows and no random sample, so the rest of the input may differ.")
        return said

    @property
    def methods(self) -> str:
        """How the intervals were found."""
        if not self.has_scorer:
            return "95% intervals: Clopper-Pearson. A failed row agrees with nothing."
        corrected = ", with Bonferroni's correction" if len(self.variants) > 2 else ""
        if self.is_pass_or_fail:
            named = "Clopper-Pearson for scores; Bonett-Price and McNemar's exact test for differences"
        else:
            named = (
                "Student's t for scores and paired t for differences, each with two added rows; the sign test for rows"
            )
        return f"95% intervals: {named}{corrected}. A row with no answer scores {self.failure_score:g}."

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values."""
        names = ("is_complete", "input_rows", "total_rows", "finished_rows", "scored_rows", "failure_score")
        totals = {name: getattr(self, name) for name in (*names, "paid_usd", "paid_calls", "warnings", "methods")}
        return {"batches": [each.name for each in self.batches], **totals, "variants": list(map(asdict, self.variants))}

    def __repr__(self) -> str:
        from lazybridge_worker.display.comparison import comparison_text  # Rich is slow to import

        return comparison_text(self)

    def _repr_html_(self) -> str:
        from lazybridge_worker.display.notebook import comparison_html

        return comparison_html(self)


def open_comparison(name: str, /, *others: str, score: str | None = None) -> Comparison:
    """A stored comparison by its batch's name, or several batches as variants. Nothing is started.

    `score` names the step of those batches that gives a row's score.
    """
    if len({name, *others}) <= len(others):
        raise UsageError("A batch is named twice. Name each variant's batch once.")
    return Comparison([open_batch(each) for each in (name, *others)], score)
