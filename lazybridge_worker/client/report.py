"""Writing a report of stored batches. None of this needs the pipelines' code."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from random import Random

from lazybridge_worker.client.batch import Batch, open_batch
from lazybridge_worker.client.choosing import MOST_ROWS, in_turn, kind_of
from lazybridge_worker.client.comparing.comparison import Comparison, NothingInCommon, open_comparison
from lazybridge_worker.client.records import check_not_replaced
from lazybridge_worker.client.status import Status
from lazybridge_worker.display.report.page import batches_page, comparison_page
from lazybridge_worker.display.report.rows import VariantRun
from lazybridge_worker.errors import LazyBridgeError
from lazybridge_worker.files.output import check_file, replacing
from lazybridge_worker.runtime.rows import Reading, spec_of
from lazybridge_worker.store import runs
from lazybridge_worker.store.states import RunState

FilePath = str | os.PathLike[str]


def check_report_path(path: FilePath, *input_paths: FilePath | None) -> None:
    """Raise UsageError now, before any spend, if a report could not or should not be written to `path`."""
    for input_path in input_paths or [None]:
        check_file(path, input_path, [".html", ".htm"])


def report_batches(path: FilePath, names: Sequence[str], score: str | None) -> None:
    check_report_path(path)  # before all their rows are read
    subject: Comparison | list[Batch] = list(map(open_batch, names))
    if len(names) > 1 or score is not None:
        try:
            subject = open_comparison(*names, score=score)
        except NothingInCommon:  # they are then shown one after another
            if score is not None:
                raise
    write_report(path, subject)


def write_report(path: FilePath, subject: Comparison | list[Batch]) -> None:
    batches = subject.batches if isinstance(subject, Comparison) else subject
    stored = [batch._stored() for batch in batches]
    for batch in batches:
        check_report_path(path, batch.as_started().input_path, batch.project().input(), batch._database.path)
    readings = [Reading.unpack(spec_of(batch.spec)["reading"]) for batch in stored]
    if isinstance(subject, Comparison):
        page = _of_comparison(subject._up_to_date(), readings)
    elif "compared" in spec_of(stored[0].spec):
        page = _of_comparison(Comparison(batches), readings)
    else:
        page = _of_batches(batches, readings)
    for batch, before in zip(batches, stored, strict=True):
        check_not_replaced(before, batch._stored())
    try:
        with replacing(Path(os.path.realpath(path))) as file:
            file.write(page.encode())
    except OSError as error:
        raise LazyBridgeError(
            f"Cannot write {os.fspath(path)!r}: {error.strerror or error}. Put that right, then run `report` again."
        ) from error


def _of_batches(batches: Sequence[Batch], readings: Sequence[Reading]) -> str:
    """It reads only the rows that it shows."""
    statuses = [batch.status() for batch in batches]
    totals, numbers = zip(*map(_totals_and_rows, batches, statuses), strict=True)
    chosen = in_turn([], ([(index, number) for number in own] for index, own in enumerate(numbers)))
    traces = ((index, batches[index].show(number)) for index, number in chosen)
    return batches_page(
        statuses, totals, ([VariantRun(at, each, [kind_of(each.status)])] for at, each in traces), readings
    )


def _totals_and_rows(batch: Batch, status: Status) -> tuple[Counter[str], list[int]]:
    stored = batch._stored()
    end = min(status.total, stored.loaded)
    states = [RunState.FAILED, RunState.WAITING, RunState.SKIPPED, *([RunState.DONE] if 2 * status.done < end else [])]
    with batch._database.reading() as tx:
        groups = [runs.numbers(tx, stored, end, state, MOST_ROWS) for state in states]
        waiting = runs.count(tx, stored, end, RunState.WAITING)
    spread = Random(0).sample(range(1, end + 1), min(end, MOST_ROWS))
    totals = Counter(all=status.total, failed=status.failed, skipped=status.skipped, waiting=waiting)
    totals["unfinished"] = status.running + status.waiting - waiting
    return totals, list(in_turn([group.first_row for group in status.errors], [*groups, spread]))


def _of_comparison(comparison: Comparison, readings: Sequence[Reading]) -> str:
    variants, candidates = comparison.variants, comparison._candidates
    errors = {(at, group.first_row) for at, each in enumerate(variants) for group in (*each.errors, *each.score_errors)}
    rows = (
        [
            VariantRun(at, comparison.show(variants[at].name, each.number), each.kinds, each.score)
            for at, each in enumerate(row)
        ]
        for row in candidates.chosen(errors)
    )
    return comparison_page(comparison, candidates.totals, rows, readings)
