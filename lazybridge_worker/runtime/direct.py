"""Driving a planner in this process, and the direct call: no broker, nothing on disk."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from time import monotonic, time
from typing import Any, TypeVar

from lazybridge_worker.errors import AccountFault, PassingFault
from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Call
from lazybridge_worker.flow.planner import Planner
from lazybridge_worker.flow.values import Outcome
from lazybridge_worker.runtime.attempt import attempt, backoff_seconds, failure_from
from lazybridge_worker.runtime.job import Job
from lazybridge_worker.runtime.pacing import Edit, Gates
from lazybridge_worker.runtime.stages import Work, stated_limits

T = TypeVar("T")
RETRIES = 3  # someone is waiting for the answer


class MemoryShelf:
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
    return _meters.change(name, lambda stored: edit(stored, time()))


_meters, _conversations, _gates = MemoryShelf(), MemoryShelf(), Gates(_share_in_process)
os.register_at_fork(after_in_child=_gates.clear)


async def drive(planner: Planner, perform: Callable[[Call], Awaitable[Outcome]], calls: list[Call]) -> Outcome:
    """Perform whatever is due until the run ends. If one raises, those in flight still finish, since they are paid."""
    running: set[asyncio.Future[Outcome]] = set()
    ended: asyncio.Queue[asyncio.Future[Outcome]] = asyncio.Queue()
    fault: BaseException | None = None
    try:
        while calls or running:
            if len(calls) == 1 and not running:
                calls = planner.feed([await perform(calls[0])])
                continue
            for call in calls:
                task = asyncio.ensure_future(perform(call))
                task.add_done_callback(ended.put_nowait)
                running.add(task)
            running.remove(done := await ended.get())
            fault = done.exception() or fault
            calls = [] if fault else planner.feed([done.result()])
    finally:
        for unfinished in running:
            unfinished.cancel()
    if fault:
        raise fault
    assert planner.result is not None
    return planner.result


async def call_now(flow: Flow, task: str, one_of_many: bool = False, **setting: Any) -> Envelope:
    async def perform(call: Call) -> Outcome:
        on_text = call.hear if call.scope.setting.streaming else None
        return await _patiently(flow, call, Job(call.key, _conversations, one_of_many, on_text))

    run_id, observed = os.urandom(8).hex(), flow.is_observed or "watchers" in setting
    planner = flow.planner(task, seed=run_id, inside=True, observed=observed, **setting)
    outcome = await drive(planner, perform, planner.feed())
    return Envelope.of(outcome, task, planner.trail.steps, flow.name, run_id)


async def _patiently(flow: Flow, call: Call, job: Job) -> Outcome:
    stage, began, tries = call.link.stage, monotonic(), 0
    assert isinstance(stage, Work)
    engine = stage.engine
    gates = [_gates.named(engine.endpoint, *stated_limits(flow, engine))] if engine else []
    retries = RETRIES if engine is None or engine.max_retries is None else engine.max_retries
    left, waited = call.seconds_left, 0.0
    while True:
        try:
            outcome = await attempt(stage, call.prompt, job, left, gates)
            outcome.seconds += waited
            if tries and outcome.error and outcome.error.type == "TimeoutError":  # the faults used its time up
                outcome.error = outcome.error._replace(outage=True)
            return outcome
        except (PassingFault, AccountFault) as fault:
            # Text that was streamed cannot be taken back, so such a call is not tried again.
            if not isinstance(fault, PassingFault) or tries == retries or job.streamed:
                return Outcome(error=failure_from(fault), seconds=monotonic() - began, key=job.key)
            delay = backoff_seconds(fault, engine, tries)
        await asyncio.sleep(delay if left is None else min(delay, left))
        tries, waited = tries + 1, monotonic() - began
        left = None if call.seconds_left is None else call.seconds_left - waited
