"""Planners for stored runs, brought up to date from the store.

A run keeps its planner while it stays in one worker, and a long run keeps it anyway.
"""

import logging
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from lazybridge_worker.codec import loads
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Call
from lazybridge_worker.flow.planner import Planner
from lazybridge_worker.flow.values import Outcome, Usage
from lazybridge_worker.runtime.rows import planner_for, seed_of
from lazybridge_worker.store import checkpoints, runs
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.checkpoints import CheckpointRow, NewCheckpoint
from lazybridge_worker.store.results import Result
from lazybridge_worker.store.runs import RunRow
from lazybridge_worker.store.sql import Transaction

KEPT_BYTES = 96_000_000
LONG = 200  # calls. Such a run's new checkpoints are read apart, or an idle run would have them all read again.
READ_TOGETHER = 100  # runs
CALL_BYTES = 1500  # what a planner holds for each call, besides its text
WORTH_KEEPING = 6  # calls; a shorter run is replayed in less time than its planner is worth in memory

log = logging.getLogger(__name__)
Wanted = tuple[Flow, BatchRow, RunRow]


@dataclass(slots=True)
class RunReplay:
    flow: Flow
    run: RunRow
    planner: Planner
    newly_due: list[Call] = field(default_factory=list)
    unsent: list[Call] = field(default_factory=list)  # due since it was last acted on, and perhaps without tickets
    seen: int = 0  # the highest checkpoint id that it was fed
    text_bytes: int = 0
    weight: int = 0  # in bytes, as it was when it was last kept
    older: dict[str, str] = field(default_factory=dict)  # key → label, for checkpoints from before the last edit
    wasted: list[Usage] = field(default_factory=list)  # paid for by tries that were set aside
    replies_passed: dict[tuple[int, str, int], int] = field(default_factory=dict)  # see RowUse

    def feed(self, rows: Sequence[CheckpointRow], reuse_below: int) -> None:
        outcomes, seen, planner = [], self.seen, self.planner
        retried_at = max((row.id for row in rows if checkpoints.VOID in row.key), default=0)
        for row in rows:
            if row.id <= seen:
                continue
            self.seen = max(self.seen, row.id)
            if row.displaced:
                planner.recorded.pop(row.displaced, None)
            if checkpoints.OUTDATED in row.key or (row.parent and row.displaced):
                continue
            if checkpoints.VOID in row.key:
                if row.key.startswith(seed_of(self.run)):  # or it was for an earlier sample
                    self.wasted.append(checkpoints.usage_of(row))
                continue
            if row.key in planner.recorded:  # it has been followed
                continue
            outcomes.append(checkpoints.outcome_of(row))
            self.text_bytes += len(row.outcome)
            if row.id < max(retried_at, reuse_below):  # a retry has its whole timeout
                outcomes[-1].seconds = 0
            if row.id < reuse_below:
                self.older[row.key] = row.label
        unsent, self.unsent = [call for call in self.unsent if call.key in planner.due], []
        outcomes += [planner.recorded[call.key] for call in unsent if call.key in planner.recorded]
        try:
            calls = planner.feed(outcomes)
            self.newly_due = [call for call in unsent if call.key in planner.due] + calls
        except Exception as error:
            self._fail(error)
            self.newly_due = self.planner.feed()

    def follow(self, checkpoint: NewCheckpoint) -> Call | None:
        """The call after one that is about to be recorded, with no reading of the store."""
        if checkpoint["key"] not in self.planner.due:
            return None
        self.text_bytes += len(checkpoint["outcome"])
        try:
            call = self.planner.follow(Outcome.unpack(loads(checkpoint["outcome"]), checkpoint["key"]))
        except Exception as error:
            self._fail(error)
            return None
        if call:
            self.unsent.append(call)
        return call

    def _fail(self, error: Exception) -> None:
        """One run must not stop the commits of all the others."""
        log.exception("Planning run %s failed", self.run.id)
        self.planner = Planner.failed(type(error).__name__, f"Planning failed: {error}")

    @property
    def is_long(self) -> bool:
        return self.calls >= WORTH_KEEPING

    @property
    def calls(self) -> int:
        return len(self.planner.recorded) + len(self.planner.due)

    def result(self, outcome: Outcome) -> Result:
        if self.wasted:
            outcome = replace(outcome, usage=Usage.total([outcome.usage, *self.wasted]))
        return Result(outcome, self.planner.trail.steps)


def _weight(replay: RunReplay) -> int:
    return min(KEPT_BYTES // 2, replay.calls * CALL_BYTES + replay.text_bytes + 2 * len(replay.run.cells))


class Replays:
    def __init__(self) -> None:
        self._kept, self._weight = OrderedDict[int, RunReplay](), 0

    def runs(self, tx: Transaction, ids: Collection[int]) -> list[RunRow]:
        """As they are now. The cells of one whose replay is kept are not read again at each of its calls."""
        found = {}
        for run in runs.heads(tx, [id_ for id_ in ids if id_ in self._kept]):
            known = self._kept[run.id].run
            if known.input_version == run.input_version:
                run.cells, found[run.id] = known.cells, run
        others = [id_ for id_ in ids if id_ not in found]
        return [*found.values(), *(runs.get(tx, others) if others else ())]

    def current(self, tx: Transaction, wanted: Sequence[Wanted], starting: bool = False) -> list[RunReplay]:
        """A replay for each (flow, batch, run). A run that is starting for the first time has nothing to read."""
        groups = (wanted[start : start + READ_TOGETHER] for start in range(0, len(wanted), READ_TOGETHER))
        return [replay for group in groups for replay in self._read(tx, group, starting)]

    def _read(self, tx: Transaction, wanted: Sequence[Wanted], starting: bool) -> list[RunReplay]:
        replays = [
            self._take(flow, run) or RunReplay(flow, run, planner_for(flow, batch, run)) for flow, batch, run in wanted
        ]
        ended = [replay.run.id for replay in replays if replay.planner.result]  # they were told of every call
        going = [each for each in replays if not (each.planner.result or (starting and each.run.generation == 1))]
        warm = [replay for replay in going if replay.seen and replay.calls < LONG]
        reads = [([replay.run.id for replay in going if not replay.seen], 0)]
        reads += [([replay.run.id for replay in warm], min((replay.seen for replay in warm), default=0))]
        reads += [([replay.run.id], replay.seen) for replay in going if replay.seen and replay.calls >= LONG]
        rows = defaultdict(list)
        for row in chain(checkpoints.set_aside(tx, ended), *(checkpoints.since(tx, *read) for read in reads)):
            rows[row.run_id].append(row)
        for replay, (_, batch, run) in zip(replays, wanted, strict=True):
            replay.run = run
            replay.feed(rows[run.id], batch.reuse_below)
            if replay.planner.result is None and replay.is_long:
                self.keep(replay)
        return replays

    def awaiting(self, run_id: int, key: str) -> RunReplay | None:
        """The run's, if it is kept and has come as far as that call."""
        replay = self._kept.get(run_id)
        return replay if replay and key in replay.planner.due else None

    def keep(self, replay: RunReplay) -> None:
        self._drop(replay.run.id)
        self._kept[replay.run.id], replay.weight = replay, _weight(replay)
        self._weight += replay.weight
        while self._weight > KEPT_BYTES:
            self._drop(next(iter(self._kept)))

    def let_go(self, run_id: int) -> None:
        """For a run that may go on in another worker."""
        if (replay := self._kept.get(run_id)) and not replay.is_long:
            self._drop(run_id)

    def discard(self, replay: RunReplay) -> None:
        """For one whose due calls were not acted on."""
        self._drop(replay.run.id)

    def forget(self) -> None:
        """After a transaction fails, they may know of checkpoints that were never kept."""
        self._kept.clear()
        self._weight = 0

    def _take(self, flow: Flow, run: RunRow) -> RunReplay | None:
        replay = self._drop(run.id)
        is_current = replay and replay.run.generation == run.generation
        return replay if replay and is_current and replay.flow is flow else None  # its flow may have been built again

    def _drop(self, run_id: int) -> RunReplay | None:
        if replay := self._kept.pop(run_id, None):
            self._weight -= replay.weight
        return replay
