"""Setting aside the checkpoints that are stale, or that the user wants made again, and recording dependencies."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from lazybridge_worker.flow.node import seed_in
from lazybridge_worker.flow.scope import is_within
from lazybridge_worker.flow.scores import owner_of
from lazybridge_worker.runtime import control
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.locked_batch import LockedBatch
from lazybridge_worker.runtime.rows import spec_of
from lazybridge_worker.runtime.staleness import AGAIN, UNFORESEEN, Staleness
from lazybridge_worker.runtime.trackers import occasion_of
from lazybridge_worker.store import checkpoints, dependencies
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.dependencies import OUTLINE, STAGES, Placed
from lazybridge_worker.store.sql import Transaction, as_json
from lazybridge_worker.tracking.outside import Dependency
from lazybridge_worker.tracking.tracker import CallReport

RUNS_AT_ONCE = 500


class Redo(NamedTuple):
    labels: Sequence[str]  # an empty one stands for every stage
    run_ids: Sequence[int]
    variants: Sequence[str] = ()  # of a comparison

    def has(self, label: str) -> bool:
        owner, above = owner_of(label, self.variants), (each for each in self.labels if is_within(each, label))
        return "" in self.labels or any(owner_of(each, self.variants) == owner for each in above)


def with_those_round(chosen: Iterable[Placed]) -> set[str]:
    """Their keys, and those of the tool loops and functions that they were made inside."""
    keys = set()
    for each in chosen:
        keys |= {each.key, each.parent or each.key}
        outer = each.key
        while each.parent and len(outer := seed_in(seed_in(outer))) >= len(each.parent):
            keys.add(outer)
    return keys


def stale_keys(live: Sequence[Placed], stale: Staleness) -> set[str]:
    """Inside a stale function, only what is known to be sound is kept: it may build other agents now."""
    chosen = [each for each in live if stale.has(each.run_id, each.basis)]
    keys = {each.key for each in chosen}
    doubtful = (each for each in live if each.parent and each.basis not in stale.sound)
    return with_those_round([*chosen, *(each for each in doubtful if not keys.isdisjoint(with_those_round([each])))])


def set_stale_aside(changes: Changes, batch: LockedBatch, stale: Staleness) -> None:
    tx, batch_id = changes.tx, batch.row.id
    if stale.outline is not None:
        dependencies.forget(tx, batch_id, [OUTLINE])
        parts = ((label, name, seen) for label, each in stale.outline.items() for name, seen in each.items())
        marked = (Dependency(as_json(part[:2]), part[2], AGAIN * (part[:2] in stale.changed_parts)) for part in parts)
        dependencies.add(tx, [dependencies.new(batch_id, OUTLINE, 0, each) for each in marked])
    if not stale:
        return
    for run_ids, live in _pages(tx, dependencies.every_run(tx, batch_id) if stale.bases else list(stale.of_runs)):
        checkpoints.outdate(tx, run_ids, list(stale_keys(live, stale)))
    dependencies.forget(tx, batch_id, list(stale.bases))
    for run_id, bases in stale.of_runs.items():
        for basis in bases:
            dependencies.forget_of_run(tx, batch_id, basis, run_id)
    control.plan_again(changes, batch)


def redo(changes: Changes, batch: LockedBatch, asked: Redo) -> None:
    for run_ids, live in _pages(changes.tx, asked.run_ids):
        chosen = [each for each in live if asked.has(each.label)]
        checkpoints.void(changes.tx, run_ids, [each.key for each in chosen])
        checkpoints.outdate(changes.tx, run_ids, list(with_those_round(chosen)))
    control.plan_again(changes, batch)


def add_causes(batch: BatchRow, causes: Sequence[str]) -> None:
    spec = spec_of(batch.spec)
    batch.spec = as_json({**spec, "causes": [*spec.get("causes", ()), *causes]})


def _pages(tx: Transaction, run_ids: Sequence[int]) -> Iterator[tuple[list[int], list[Placed]]]:
    for start in range(0, len(run_ids), RUNS_AT_ONCE):
        page = list(run_ids[start : start + RUNS_AT_ONCE])
        yield page, dependencies.live_checkpoints(tx, page)


def is_outrun(tx: Transaction, batch: BatchRow, report: CallReport) -> bool:
    """Whether checkpoints were set aside while this call was out, and it may have been made with what was stale."""
    if report.occasion == occasion_of(batch) or not batch.set_aside_at:
        return False
    return report.is_watched or not dependencies.is_introduced(tx, batch.id, report.basis)


class CallReports:
    """Those of one transaction's calls."""

    def __init__(self) -> None:
        self._rows: dict[tuple[int, str, str], dict[str, Any]] = {}
        self._told: list[Callable[[], None]] = []

    def add(self, batch_id: int, run_id: int, report: CallReport) -> None:
        if not (news := report.news):
            return
        stage = Dependency(news.label, news.signature, "" if news.is_foreseen else UNFORESEEN)
        rows = [dependencies.new(batch_id, STAGES, 0, stage, report.basis)]
        rows += [dependencies.new(batch_id, report.basis, 0, each) for each in news.of_stage]
        rows += [dependencies.new(batch_id, report.basis, run_id, each) for each in news.of_row]
        self._rows |= {(batch_id, row["basis"], row["id"]): row for row in rows}
        self._told.append(news.told)

    def save(self, tx: Transaction) -> None:
        """If the transaction is refused, later calls must bring the same news."""
        dependencies.add(tx, list(self._rows.values()))
        tx.after_commit += self._told
