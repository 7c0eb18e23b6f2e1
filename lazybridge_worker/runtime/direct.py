"""The direct call: no broker, nothing on disk."""

import asyncio
import os
import threading
from collections.abc import Callable
from time import monotonic, time
from typing import Any, TypeVar

from lazybridge_worker.errors import PassingFault, PlanPaused, Refusal
from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.flow.events import cut_short
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Call
from lazybridge_worker.flow.values import Outcome, Usage
from lazybridge_worker.runtime.attempt import (
    WaitForPermit,
    after_tries,
    attempt,
    circumstances,
    failure_from,
    given_up,
    simply,
)
from lazybridge_worker.runtime.caching import PromptCaches
from lazybridge_worker.runtime.driver import drive
from lazybridge_worker.runtime.faults import NO_TRIES, Fail, Retry, decide
from lazybridge_worker.runtime.inner_calls import InnerCalls
from lazybridge_worker.runtime.rate_limiter import Edit, RateLimiters
from lazybridge_worker.runtime.stage_context import StageContext, current_stage
from lazybridge_worker.runtime.stages import ExecutableStage, ModelCall, stated_limits

T = TypeVar("T")


class MemoryKeyValues:
    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._lock = threading.Lock()

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def everything(self) -> dict[str, Any]:
        return dict(self._values)

    def change(self, key: str, edit: Callable[[Any], tuple[Any, T]]) -> T:
        with self._lock:
            self._values[key], answer = edit(self._values.get(key))
            if self._values[key] is None:
                del self._values[key]
            return answer


async def _share_in_process(name: str, edit: Edit) -> Any:
    return _rate_states.change(name, lambda stored: edit(stored, time()))


_rate_states, _conversations, _limiters = MemoryKeyValues(), MemoryKeyValues(), RateLimiters(_share_in_process)
_caches = PromptCaches(_share_in_process)
os.register_at_fork(after_in_child=_limiters.clear)
os.register_at_fork(after_in_child=_caches.clear)


class _DirectCalls(InnerCalls):
    def takes_calls(self) -> bool:
        """With nothing to record, a call from what the function left running is as good as any direct call."""
        return os.getpid() == self._process and not (self.has_ended and not self.stop)

    async def _make(self, flow: Flow, call: Call, one_of_many: bool) -> Outcome:
        self._note(call, outcome := await _patiently(flow, call, one_of_many, self._wait))
        return outcome

    async def _wait(self, permit: asyncio.Future[None]) -> None:
        await permit
        self.check()


async def call_now(flow: Flow, task: str, one_of_many: bool = False, **setting: Any) -> Envelope:
    """Inside a running function stage, its calls are that stage's."""

    async def perform(call: Call) -> Outcome:
        return await _patiently(flow, call, one_of_many)

    run_id, observed = os.urandom(8).hex(), flow.is_observed or "watchers" in setting
    if (stage := current_stage.get(None)) and stage.inner and stage.inner.takes_calls():
        return await stage.inner.run(flow, task, one_of_many, inside=True, observed=observed, **setting)
    planner = flow.planner(task, seed=run_id, inside=True, observed=observed, **setting)
    try:
        outcome = await drive(planner, perform, planner.feed())
    except PlanPaused as paused:
        outcome = planner.stopped(
            "PlanPaused", failure_from(paused).message, next(iter(planner.due.values())).link.label
        )
        for watcher in setting.get("watchers", ()):
            watcher(cut_short(flow.name, outcome))
    return Envelope.of(outcome, task, planner.trail.steps, flow.name, run_id)


async def _patiently(flow: Flow, call: Call, one_of_many: bool, wait: WaitForPermit = simply) -> Outcome:
    context = StageContext(call.key, _conversations, one_of_many, call.hear if call.scope.setting.streaming else None)
    context.read_file = call.scope.setting.read_file
    recorded: dict[str, Outcome] = {}
    stage, tries, used, wasted = call.link.stage, NO_TRIES, 0.0, list[Usage]()
    assert isinstance(stage, ExecutableStage)
    engine = stage.engine
    limiters = [_limiters.named(engine.endpoint, *stated_limits(flow, engine))] if engine else []

    def seconds_left() -> float | None:
        return None if call.seconds_left is None else call.seconds_left - used

    while True:
        if not engine:
            context.inner = _DirectCalls(call.key, call.link.label, seconds_left(), call.scope.setting.has_fallback)
            context.inner.recorded = recorded
        elif isinstance(stage, ModelCall) and (stage.cache is True or (one_of_many and stage.cache is None)):
            context.cache = _caches.use(stage, call.prompt, stage.signature)
        try:
            outcome = await attempt(stage, call.prompt, context, seconds_left(), limiters, wait)
            break
        except (PassingFault, Refusal) as fault:
            used, tries = (
                used + monotonic() - context.began,
                tries.after(fault, context.began, monotonic(), answered_at=0),
            )
            wasted += filter(None, [fault.usage])
            around = circumstances(stage, False, seconds_left())._replace(now=time())
            # Text that was streamed cannot be taken back, so such a call is not tried again.
            decision = Fail() if context.streamed else decide(fault, tries, around)
            if isinstance(decision, Fail):
                outcome = given_up(fault, decision, context.key, 0)
                break
        assert isinstance(decision, Retry), "a call that cannot wait is never parked"
        await asyncio.sleep(decision.seconds)
        used += decision.seconds
    outcome.seconds += used
    if wasted:
        outcome.usage = Usage.total([outcome.usage, *wasted])
    return after_tries(context.totalled(outcome), tries)
