"""The planner: given a flow, a task and checkpoints, it says what is due next or how the run ended."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from lazybridge_worker.flow.node import MOST_ITEMS, Call, Fork, GivenUp, Planning, too_many_items
from lazybridge_worker.flow.scope import Trail
from lazybridge_worker.flow.values import Outcome, Usage


@dataclass(slots=True)
class _Join:
    owner: _Lane
    unstarted: Iterator[tuple[int, Planning]]
    missing: int
    outcomes: dict[int, Outcome] = field(default_factory=dict)


@dataclass(slots=True)
class _Lane:
    planning: Planning
    join: _Join | None = None
    index: int = 0


class Planner:
    """It keeps its place between feeds, so a run of any length is planned in one pass."""

    def __init__(self, planning: Planning, trail: Trail) -> None:
        self.trail = trail
        self.result: Outcome | None = None
        self.due: dict[str, Call] = {}
        self._waiting: dict[str, _Lane] = {}
        self.recorded: dict[str, Outcome] = {}
        self.asked: set[str] = set()  # the keys of its calls so far, recorded or due
        self._ready: deque[tuple[_Lane, Any]] = deque([(_Lane(planning), None)])
        self._looking: list[tuple[_Lane, str]] = []  # for a checkpoint that only the next feed can tell of
        self._root, self._items = planning, 0

    @classmethod
    def failed(cls, kind: str, message: str) -> Planner:
        """One for a run that ends before its first call."""

        def nothing() -> Planning:
            yield Fork([], None)
            return Outcome.failed(kind, message)

        return cls(nothing(), Trail())

    def feed(self, outcomes: Iterable[Outcome] = ()) -> list[Call]:
        """Take in checkpoints, in any order and any number of times. Returns the calls that have just come due."""
        for outcome in outcomes:
            self.recorded[outcome.key] = outcome
            if self.due.pop(outcome.key, None):
                self._ready.append((self._waiting.pop(outcome.key), outcome))
        for lane, key in self._looking:
            self._ready.append((lane, self.recorded.get(key)))
        self._looking, calls = [], []
        while self._ready:
            if call := self._advance(*self._ready.popleft(), self.recorded):
                calls.append(call)
            if self._items > MOST_ITEMS:
                self._give_up()
                return []
        return calls

    def follow(self, outcome: Outcome) -> Call | None:
        """Take in a due call's checkpoint, and return its lane's next call, even if that is recorded.

        So it depends on nothing that others may have recorded or set aside since the last feed. The next feed goes on
        from a fork, from a call that only looks, or from the lane's end.
        """
        self.recorded[outcome.key] = outcome
        del self.due[outcome.key]
        return self._advance(self._waiting.pop(outcome.key), outcome, {})

    def stopped(self, kind: str, message: str, stage: str) -> Outcome:
        """Stands for the result of a run that cannot go on for now, with what it has cost so far."""
        usage = Usage.total(outcome.usage for outcome in self.recorded.values())
        return replace(Outcome.failed(kind, message, stage), usage=usage, seconds=self.trail.seconds)

    def _give_up(self) -> None:
        """The whole run ends, since which of several lists goes past the limit depends on the order of the feeds."""
        self.result = self.stopped("TooManyItems", too_many_items(self._items), "")
        self.due.clear()
        self._ready.clear()
        with suppress(GivenUp):
            self._root.throw(GivenUp(self.result))

    def _advance(self, lane: _Lane, answer: Any, recorded: Mapping[str, Outcome]) -> Call | None:
        try:
            while isinstance(request := lane.planning.send(answer), Call):
                self.asked.add(request.key)
                answer = recorded.get(request.key)
                if request.only_looks:
                    if recorded is not self.recorded:
                        self._looking.append((lane, request.key))
                        return None
                elif answer is None:
                    self.due[request.key], self._waiting[request.key] = request, lane
                    return request
        except StopIteration as end:
            self._finish(lane, end.value)
            return None
        self._items += request.items
        join = _Join(lane, enumerate(request.lanes), len(request.lanes))
        for _ in range(min(request.limit or join.missing, join.missing)):
            self._start_one(join)
        if not join.missing:
            self._ready.append((lane, []))
        return None

    def _start_one(self, join: _Join) -> None:
        if unstarted := next(join.unstarted, None):
            self._ready.append((_Lane(unstarted[1], join, unstarted[0]), None))

    def _finish(self, lane: _Lane, outcome: Outcome) -> None:
        join = lane.join
        if join is None:
            if outcome.error and (failures := self.trail.inner_failures()):
                outcome = replace(outcome, error=outcome.error._replace(redo=(*outcome.error.redo, *failures)))
            if outcome.skip_reason:  # a draft that was dropped is no answer
                outcome = replace(outcome, text="", kind="", key="")
            self.result = self.trail.totalled(outcome, (0, 0.0))
            if self.trail.detours:
                self.result = replace(self.result, detours=self.trail.detours)
            return
        join.outcomes[lane.index] = outcome
        join.missing -= 1
        self._start_one(join)
        if not join.missing:
            self._ready.append((join.owner, [outcome for _, outcome in sorted(join.outcomes.items())]))
