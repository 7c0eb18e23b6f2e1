"""Agents that a function calls while it runs as a stage. Their calls are calls inside that stage.

An inner call's key is the function's, then a digest of what was asked and which repeat of that it is, then the usual
digest. So a function that is run again finds its calls in whatever order it makes them.
"""

import asyncio
import math
import os
from collections.abc import Awaitable, Iterable, Iterator
from dataclasses import replace
from itertools import count
from time import monotonic
from typing import Any

from lazybridge_worker.codec import digest
from lazybridge_worker.errors import PlanPaused
from lazybridge_worker.flow.attachments import digests_in
from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Call, seed_in
from lazybridge_worker.flow.scope import label_under
from lazybridge_worker.flow.values import FREE, ROW, InnerCall, Outcome, Usage
from lazybridge_worker.runtime.attempt import failure_from, out_of_time
from lazybridge_worker.runtime.driver import drive
from lazybridge_worker.runtime.stage_context import Unwound

CLOCK_SLACK_SECONDS = 0.005  # a loop's timers can fire this early
OVERTIME_SECONDS = 0.05  # so that a function's timeout ends it before it can see its inner calls time out
REFUSAL_SECONDS = 0.1  # a function that ignores Unwound in a loop must not spin


def by_function(outcomes: Iterable[Outcome]) -> dict[str, dict[str, Outcome]]:
    """Inner calls by the key of the function that made them, and then by their own."""
    found: dict[str, dict[str, Outcome]] = {}
    for outcome in outcomes:
        found.setdefault(seed_in(seed_in(outcome.key)), {})[outcome.key] = outcome
    return found


class InnerCalls:
    """Those of one try at one function. A subclass says how a call is made."""

    is_durable = False

    def __init__(self, key: str, label: str, seconds_left: float | None, has_fallback: bool) -> None:
        self.key, self.has_ended = key, False
        self.stop: BaseException | None = None  # set once the function may start no more calls
        self.recorded: dict[str, Outcome] = {}  # by earlier tries too
        self._label, self._seconds, self._has_fallback, self._process = label, seconds_left, has_fallback, os.getpid()
        self._deadline = math.inf if seconds_left is None else monotonic() + seconds_left
        self._is_abandoned = False  # its task was cancelled, since it went on after it was unwound
        self._repeats: dict[str, Iterator[int]] = {}
        self._used: dict[str, InnerCall] = {}
        self._redo: dict[str, list[str]] = {}  # for each agent's run, what a retry of it sets aside
        self._detours: list[str] = []

    def takes_calls(self) -> bool:
        """Whether an agent that is called in the function's context is called inside it."""
        return True

    async def _recall(self) -> None:
        """Bring `recorded` up to date."""

    async def _make(self, flow: Flow, call: Call, one_of_many: bool) -> Outcome:
        """Make the call and `_note` it, or raise Unwound."""
        raise NotImplementedError

    async def around(self, running: Awaitable[Outcome]) -> Outcome:
        """The function's own outcome. That counts for nothing once it was unwound, whatever it caught."""
        try:
            outcome = await running
        except asyncio.CancelledError:
            self.halt(Unwound())
            if not self._is_abandoned:
                raise
            outcome = Outcome(key=self.key)
        except Exception:
            if not (self.stop and self._repeats):
                raise
            outcome = Outcome(key=self.key)
        finally:
            self.has_ended = True
        if self._is_late():
            self.halt(Unwound())
            if self._repeats and isinstance(self.stop, Unwound):
                failure = failure_from(out_of_time(self._seconds or 0))
                return Outcome(error=failure, usage=outcome.usage, seconds=outcome.seconds, key=self.key)
        if self.stop and self._repeats:
            raise self.stop
        return outcome

    def halt(self, why: BaseException) -> None:
        self.stop = self.stop or why

    def check(self) -> None:
        if self.stop or self._is_late():
            raise Unwound

    async def run(self, flow: Flow, task: str, one_of_many: bool, **setting: Any) -> Envelope:
        asked = digest(flow.name, flow.node.signature, task, sorted(setting.get("inputs", {}).items()))
        if enclosed := setting.get("enclosed"):
            asked = digest(asked, digests_in(enclosed))
        seed = self.key + digest(asked, next(self._repeats.setdefault(asked, count())))
        deadline = None if self._seconds is None else self._seconds_left() + OVERTIME_SECONDS
        planner = flow.planner(task, seed=seed, deadline=deadline, has_fallback=self._has_fallback, **setting)
        label = label_under(self._label, flow.name)

        async def perform(call: Call) -> Outcome:
            self.check()
            await self._recall()
            self.check()
            link = call.link._replace(label=label_under(label, call.link.label) if call.link.label else label)
            prompt = replace(call.prompt, origin="") if call.prompt.origin == ROW else call.prompt
            if (outcome := self.recorded.get(call.key)) and not link.stage.writes_to_memory:
                self._note(replace(call, link=link), outcome)
                return replace(outcome, seconds=0)
            labelled = replace(call, link=link, prompt=prompt)
            outcome = await self._make(flow, labelled, one_of_many)
            call.streamed = labelled.streamed
            return outcome

        try:
            outcome = await drive(planner, perform, planner.feed())
            self.check()
        except (PlanPaused, Unwound) as why:
            self.halt(why)
            await asyncio.sleep(REFUSAL_SECONDS if self.has_ended else 0)
            raise Unwound from None
        self._redo[seed] = [key.removesuffix("/") for key in outcome.error.redo] if outcome.error else []
        self._detours += [f"agent {flow.name} failed"] if outcome.error else outcome.detours
        return Envelope.of(outcome, task, planner.trail.steps, flow.name, seed[-16:], is_billed=True)

    def added_to(self, outcome: Outcome) -> Outcome:
        """The function's outcome, with its inner calls and what they cost."""
        if not (self._repeats or self.recorded):
            return outcome
        redo = {key for keys in list(self._redo.values()) for key in keys}
        behind = (each for key, each in list(self.recorded.items()) if key in self._used or not each.is_older)
        return replace(
            outcome,
            usage=Usage.total([outcome.usage, *(each.usage for each in behind)]),
            own_usage=outcome.usage,
            inner=tuple(call._replace(failed=call.key in redo) for call in list(self._used.values())),
            detours=() if outcome.error else tuple(sorted({*self._detours})),
        )

    def _note(self, call: Call, outcome: Outcome) -> None:
        model = call.link.stage.model
        self.recorded[call.key] = outcome
        self._used |= {each.key: each for each in outcome.inner}
        self._used[call.key] = InnerCall(call.key, call.link.label, model, outcome.usage if model else FREE)
        failed = [each.key for each in outcome.inner if each.failed]
        if outcome.error or failed:  # in case the agent's run is cut short, and never says
            self._redo.setdefault(seed_in(call.key), []).extend([call.key, *failed])

    def _seconds_left(self) -> float:
        return self._deadline - monotonic()

    def _is_late(self) -> bool:
        return self._seconds is not None and self._seconds_left() < CLOCK_SLACK_SECONDS
