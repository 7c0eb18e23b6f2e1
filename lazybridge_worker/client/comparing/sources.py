"""Where a comparison's rows are stored: in the one batch that `compare` ran, or in a batch for each variant."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from lazybridge_worker.client.comparing.rows import Expense, PairedRow, VariantRow, expenses_of
from lazybridge_worker.client.records import Pages, Trace, read_trace, status_of
from lazybridge_worker.codec import digest
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.columns import listed
from lazybridge_worker.flow.data import VariantCalls
from lazybridge_worker.flow.scope import is_within
from lazybridge_worker.flow.scores import KEY_END, NOT_A_SCORE, owner_of, score_in, score_label
from lazybridge_worker.flow.values import Failure, Outcome
from lazybridge_worker.runtime.rows import Reading, cells_of, seed_of, spec_of, value_at
from lazybridge_worker.store import checkpoints, results, runs
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.checkpoints import CheckpointRow
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.results import Result
from lazybridge_worker.store.runs import RunRow
from lazybridge_worker.store.spool import DiskDict, Spool
from lazybridge_worker.store.sql import Transaction

READ_TOGETHER = 100  # runs


class StoredRun(NamedTuple):
    run: RunRow
    result: Result
    expenses: dict[str, Expense]


class OneBatch:
    """A batch that `compare` ran, whose steps are the variants and their scorers."""

    def __init__(self, database: Database, batch: BatchRow) -> None:
        self._database, self._batch, compared = database, batch, spec_of(batch.spec)["compared"]
        self.names, self.is_scored = compared["variants"], compared["is_scored"]
        self.batches = [batch] * len(self.names)
        drawn = spec_of(batch.spec).get("drawn")
        self.input_rows, self.is_random = (drawn["input_rows"], drawn["is_random"]) if drawn else (batch.total, False)

    def rows(self) -> Iterator[PairedRow]:
        for stored in _in_order(self._database, self._batch):
            yield PairedRow(cells_of(stored.run), [self._variant(name, stored) for name in self.names])

    def trace(self, index: int, number: int) -> Trace:
        """With the calls that it shares, under its own labels, and those of its scorer."""
        name = self.names[index]
        with self._database.reading() as tx:
            whole, stored = read_trace(tx, self._batch, number), _at(tx, self._batch, number - 1)
            history = checkpoints.history(tx, stored.run.id)
        row, labels, calls = self._variant(name, stored), _labels(stored.result.outcome, name), []
        tops = {each.key: each.label for each in history}
        for made, call in zip(history, whole.calls, strict=False):
            top = made.parent or made.key
            if own := labels.get(top[-KEY_END:]):
                call = replace(call, stage=own + made.label.removeprefix(tops.get(top, "")))
            if owner_of(call.stage, self.names) == name:
                calls.append(replace(call, stage=_below(name, call.stage)))
            elif is_within(score_label(name), call.stage):
                calls.append(replace(call, stage=call.stage.removeprefix(f"{name} ")))
        return _ending_as(row, replace(whole, batch=name, calls=calls))

    def _variant(self, name: str, stored: StoredRun) -> VariantRow:
        run, (whole, steps), expenses = stored
        if not run.is_finished:
            return VariantRow(run.position + 1, status_of(self._batch, run), Outcome(), {})
        outcome = steps.get(name, whole)  # a row that could not start fails for all
        if error := outcome.error:
            outcome = replace(outcome, error=error._replace(stage=_below(name, error.stage)))
        below = (label for label in steps if label.startswith(f"{name}.") and owner_of(label, self.names) == name)
        own = {_below(name, label): steps[label] for label in below}
        labels = _labels(whole, name).items()
        paid = [expenses[mark]._replace(stage=_below(name, label)) for mark, label in labels if mark in expenses]
        row = VariantRow(run.position + 1, outcome.status, outcome, own, paid)
        return _scored(row, steps.get(score_label(name))) if self.is_scored else row


class SeveralBatches:
    """Each is a variant. Rows are paired by what the batches read of them, and equal rows in their order."""

    def __init__(self, database: Database, batches: Sequence[BatchRow], score: str | None) -> None:
        self._database, self.batches, self._score = database, list(batches), score
        self.names, self.is_scored = [batch.name for batch in batches], score is not None
        self.input_rows, self.is_random = batches[0].total, False
        for batch in batches if score is not None else ():
            if score not in (labels := spec_of(batch.spec)["labels"]):
                raise UsageError(
                    f"'{batch.name}' has no step {score!r} for scores. Its steps are: {listed(labels) or 'none'}."
                )

    def rows(self) -> Iterator[PairedRow]:
        """Those that every batch has, in the first one's order."""
        first, *others = self.batches
        paired: Iterator[tuple[StoredRun, ...]]
        if all(batch.digest == first.digest for batch in others):
            paired = zip(*(_in_order(self._database, batch) for batch in self.batches), strict=False)
        else:
            paired = self._by_content()
        for stored in paired:
            yield PairedRow(cells_of(stored[0].run), list(map(self._variant, self.batches, stored)))

    def trace(self, index: int, number: int) -> Trace:
        with self._database.reading() as tx:
            whole = read_trace(tx, batch := self.batches[index], number)
            row = self._variant(batch, _at(tx, batch, number - 1))
        return _ending_as(row, whole)

    def _variant(self, batch: BatchRow, stored: StoredRun) -> VariantRow:
        run, (outcome, steps), expenses = stored
        row = VariantRow(run.position + 1, status_of(batch, run), outcome, steps, list(expenses.values()))
        if (score := self._score) is None:
            return row
        row.expenses = [each for each in row.expenses if not is_within(score, each.stage)]
        before = [step for label, step in steps.items() if not is_within(score, label)]
        if run.is_finished and before and score in steps and spec_of(batch.spec)["labels"][-1] == score:
            row.status, row.outcome = "done", before[-1]  # the batch's own result is only the score
        return _scored(row, steps.get(score))

    def _by_content(self) -> Iterator[tuple[StoredRun, ...]]:
        (first, *others), columns = self.batches, self._shared_columns()
        if not columns:
            return
        places = [DiskDict() for _ in others]
        for batch, positions in zip(others, places, strict=True):
            positions.update((identity, at) for at, identity in enumerate(self._identities(batch, columns)))
        for identity, own in zip(self._identities(first, columns), _in_order(self._database, first), strict=False):
            if None not in (found := [positions.get(identity) for positions in places]):
                with self._database.reading() as tx:
                    theirs = [_at(tx, batch, at) for batch, at in zip(others, found, strict=True)]
                yield own, *theirs

    def _shared_columns(self) -> list[str]:
        specs, read = [spec_of(batch.spec) for batch in self.batches], set[str]()
        for reading in (Reading.unpack(spec["reading"]) for spec in specs):
            read |= {reading.task, *reading.inputs.values(), *reading.files.values()}
        shared = [name for name in specs[0]["columns"] if all(name in spec["columns"] for spec in specs)]
        return [name for name in shared if name in read] or shared

    def _identities(self, batch: BatchRow, columns: Sequence[str]) -> Iterator[str]:
        def contents() -> Iterator[tuple[str, str]]:
            for start in range(0, batch.loaded, READ_TOGETHER):
                with self._database.reading() as tx:
                    page = runs.page(tx, batch, start, READ_TOGETHER)
                for cells in map(cells_of, page):
                    yield digest([str(value_at(cells, column)) for column in columns]), ""

        with closing(Spool(contents())) as spool:
            yield from (identity for chunk in spool.chunks("") for identity, _ in chunk)


def _scored(row: VariantRow, scoring: Outcome | None) -> VariantRow:
    if row.has_answer:
        row.score = score_in(scoring.text) if scoring and not scoring.error else None
        if row.score is None:
            said = (
                f"The score is {scoring.text!r:.80}, not a number or a truth value." if scoring else "It has no score."
            )
            row.score_error = (scoring and scoring.error) or Failure(NOT_A_SCORE, said)
    return row


def _ending_as(row: VariantRow, trace: Trace) -> Trace:
    """With the variant's own result and cost, in place of the whole row's."""
    outcome = row.outcome
    error, reason = outcome.failure and str(outcome.failure), outcome.skip_reason
    return replace(
        trace, status=row.status, output=outcome.text, error=error, cost_usd=row.cost_usd, skip_reason=reason
    )


def _labels(whole: Outcome, variant: str) -> dict[str, str]:
    data: VariantCalls | None = whole.data
    return data["calls"].get(variant, {}) if data else {}


def _below(variant: str, label: str) -> str:
    return label.removeprefix(f"{variant}.") or variant


def _in_order(database: Database, batch: BatchRow) -> Iterator[StoredRun]:
    pages = Pages(database, batch, None)
    while page := pages.read(only_finished=False):
        unread = iter(page)
        while some := list(islice(unread, READ_TOGETHER)):
            with database.reading() as tx:
                stored = _with_expenses(tx, batch, some)
            yield from stored


def _at(tx: Transaction, batch: BatchRow, position: int | None) -> StoredRun:
    page = runs.page(tx, batch, position or 0, 1)
    return _with_expenses(tx, batch, list(zip(page, results.read(tx, page), strict=True)))[0]


def _with_expenses(tx: Transaction, batch: BatchRow, page: Sequence[tuple[RunRow, Result]]) -> list[StoredRun]:
    by_run = defaultdict(list)
    for row in checkpoints.since(tx, [run.id for run, _ in page if run.is_finished], 0, inner_too=True):
        by_run[row.run_id].append(row)
    return [StoredRun(run, result, expenses_of(_current(batch, run, by_run[run.id]))) for run, result in page]


def _current(batch: BatchRow, run: RunRow, rows: list[CheckpointRow]) -> Iterator[CheckpointRow]:
    """Less those that an edit has made obsolete."""
    used, seed = results.older_keys_used(run) if rows else set(), seed_of(run)
    tops = {row.key for row in rows if row.id >= batch.reuse_below or row.key[-results.MARK :] in used}
    return (row for row in rows if (row.parent or row.key) in tops and row.key.startswith(seed))
