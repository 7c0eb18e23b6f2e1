"""Writing a report: which rows its page includes, and where it goes. None of this needs the pipelines' code."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from random import Random
from typing import NamedTuple, TypeVar

from lazybridge_worker.client.batch import Batch, open_batch
from lazybridge_worker.client.comparing.comparison import Comparison, open_comparison
from lazybridge_worker.client.comparing.rows import PairedRow
from lazybridge_worker.client.records import check_not_replaced
from lazybridge_worker.display.report.page import MOST_ROWS, batch_page, comparison_page
from lazybridge_worker.display.report.rows import Run
from lazybridge_worker.errors import LazyBridgeError, UsageError
from lazybridge_worker.files.output import check_file, replacing
from lazybridge_worker.flow.columns import listed
from lazybridge_worker.runtime.rows import Reading, spec_of
from lazybridge_worker.store import runs
from lazybridge_worker.store.states import RunState

T = TypeVar("T")
FilePath = str | os.PathLike[str]


def check_report_path(path: FilePath, *input_paths: FilePath | None) -> None:
    """Raise UsageError now, before any spend, if a report could not or should not be written to `path`."""
    for input_path in input_paths or [None]:
        check_file(path, input_path, [".html", ".htm"])


def report_batches(path: FilePath, names: Sequence[str], score: str | None) -> None:
    check_report_path(path)  # before all their rows are read
    is_alone = len(names) == 1 and score is None
    write_report(path, open_batch(names[0]) if is_alone else open_comparison(*names, score=score))


def write_report(path: FilePath, subject: Batch | Comparison) -> None:
    batches = [subject] if isinstance(subject, Batch) else subject.batches
    stored = [batch._stored() for batch in batches]
    for batch in batches:
        check_report_path(path, batch.as_started().input_path, batch.project().input(), batch._database.path)
    if isinstance(subject, Batch) and "compared" in spec_of(stored[0].spec):
        subject = Comparison(batches)
    reading = Reading.unpack(spec_of(stored[0].spec)["reading"])
    page = _of_batch(subject, reading) if isinstance(subject, Batch) else _of_comparison(subject, reading)
    for batch, before in zip(batches, stored, strict=True):
        check_not_replaced(before, batch._stored())
    try:
        with replacing(Path(os.path.realpath(path))) as file:
            file.write(page.encode())
    except OSError as error:
        raise LazyBridgeError(
            f"Cannot write {os.fspath(path)!r}: {error.strerror or error}. Put that right, then run `report` again."
        ) from error


def _of_batch(batch: Batch, reading: Reading) -> str:
    """It reads only the rows that it shows."""
    status, stored = batch.status(), batch._stored()
    end = min(status.total, stored.loaded)
    states = [RunState.FAILED, RunState.WAITING, RunState.SKIPPED, *([RunState.DONE] if 2 * status.done < end else [])]
    with batch._database.reading() as tx:
        groups = [runs.numbers(tx, stored, end, state, MOST_ROWS) for state in states]
        waiting = runs.count(tx, stored, end, RunState.WAITING)
    spread = Random(0).sample(range(1, end + 1), min(end, MOST_ROWS))
    chosen = _in_turn([group.first_row for group in status.errors], [*groups, spread])
    totals = Counter(all=status.total, failed=status.failed, skipped=status.skipped, waiting=waiting)
    totals["unfinished"] = status.running + status.waiting - waiting
    return batch_page(
        status, totals, ([Run(trace, [_kind(trace.status)])] for trace in map(batch.show, chosen)), reading
    )


class Place(NamedTuple):
    """All that is kept of a variant's row while rows are chosen."""

    number: int
    score: float | None
    kinds: tuple[str, ...]


def _of_comparison(comparison: Comparison, reading: Reading) -> str:
    names = [variant.name for variant in comparison.variants]
    if comparison.unpaired_rows and not comparison.total_rows:
        raise UsageError(f"{listed(names)} have no row in common, so they cannot be compared. Report each alone.")
    firsts = {
        (index, group.first_row)
        for index, variant in enumerate(comparison.variants)
        for group in (*variant.errors, *variant.score_errors)
    }
    examples, random, totals = [], Random(0), Counter[str]()
    samples = defaultdict[str, list[tuple[Place, ...]]](list)
    for paired in comparison.rows():
        places = tuple(Place(row.number, row.score, _kinds(paired, at)) for at, row in enumerate(paired.variants))
        if any((index, place.number) in firsts for index, place in enumerate(places)):
            examples.append(places)
        for kind in dict.fromkeys(chain(*(place.kinds for place in places), ["all"])):
            totals[kind] += 1
            samples[kind].insert(random.randrange(totals[kind]), places)  # a random order, of which the start is kept
            del samples[kind][MOST_ROWS:]
    chosen = (
        [Run(comparison.show(name, each.number), each.kinds, each.score) for name, each in zip(names, row, strict=True)]
        for row in _in_turn(examples, samples.values())
    )
    return comparison_page(comparison, totals, chosen, reading)


def _kind(status: str) -> str:
    return "unfinished" if status in ("pending", "cancelled") else status


def _kinds(paired: PairedRow, index: int) -> tuple[str, ...]:
    row, rank = paired.variants[index], paired.rank(index)
    found = {"unscored": row.score_error, "changed": paired.changed(index), rank: rank != "same"}
    return tuple(kind for kind, is_so in ({_kind(row.status): not row.has_answer} | found).items() if kind and is_so)


def _in_turn(first: Iterable[T], groups: Iterable[Iterable[T]]) -> Iterator[T]:
    """Those, and then one of each group in turn, so that every group has its share wherever the page is full."""
    return (each for each in dict.fromkeys(chain(first, *zip_longest(*groups))) if each is not None)
