"""A function's inner calls in a worker. Each goes through its stage's delivery, as a tool loop's turns do."""

import asyncio
import os
import weakref
from collections.abc import Awaitable
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple, Protocol

from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Call
from lazybridge_worker.flow.values import Outcome
from lazybridge_worker.runtime.attempt import WaitForPermit, attempt
from lazybridge_worker.runtime.inner_calls import InnerCalls
from lazybridge_worker.runtime.loop import await_on_shared_loop, spawn
from lazybridge_worker.runtime.reservations import Reservations
from lazybridge_worker.runtime.stage_context import StageContext, Unwound
from lazybridge_worker.runtime.stages import ExecutableStage, check_prices

UNWINDING_SECONDS = 5  # for a function to run its `finally` blocks. One that takes longer is abandoned.


class Caller(NamedTuple):
    """Where an inner call comes from."""

    function: "DurableCalls"
    flow: Flow
    call: Call
    one_of_many: bool

    def admit(self, context: StageContext) -> None:
        """Fit the context to the call. Raises Unwound if it may not start."""
        self.function.check()
        context.one_of_many, context.read_file = self.one_of_many, self.call.scope.setting.read_file
        context.on_text = self.call.hear if self.call.scope.setting.streaming else None


class CallHost(Protocol):
    """Whatever makes the calls of the function's stage."""

    @property
    def reservations(self) -> Reservations: ...

    async def recorded_inside(self, key: str) -> dict[str, Outcome]: ...

    async def call_inside(self, call: Call, caller: Caller | None = None) -> Outcome: ...

    @property
    def has_budget(self) -> bool: ...


class DurableCalls(InnerCalls):
    is_durable = True

    def __init__(
        self,
        host: CallHost,
        context: StageContext,
        label: str,
        seconds_left: float | None,
        has_fallback: bool,
        caller: Caller | None,
    ) -> None:
        super().__init__(context.key, label, seconds_left, has_fallback)
        self._host, self._key_values = host, context.key_values
        self._context = weakref.ref(context)  # which holds this, and a cycle for each call keeps the collector busy
        self._outer: list[DurableCalls] = [caller.function, *caller.function._outer] if caller else []
        self._reading: asyncio.Task[None] | None = None
        self._in_flight: set[asyncio.Task[Any]] = set()
        self._permits: set[asyncio.Future[None]] = set()  # awaited by its calls, and by those of functions inside it
        self._waiting_since = self._waited = 0.0
        self._task, self._has_returned = asyncio.current_task(), False
        self._patience: asyncio.TimerHandle | None = None

    async def around(self, running: Awaitable[Outcome]) -> Outcome:
        """However the function ends, the calls in flight are saved first, since they are paid for."""
        try:
            outcome = await super().around(running)
        except (Exception, Unwound):
            await self._finish()
            raise
        self._has_returned = not self.stop
        await self._finish()
        return replace(outcome, seconds=max(0, round(outcome.seconds - self._waited, 4))) if self._waited else outcome

    def halt(self, why: BaseException) -> None:
        super().halt(why)
        for permit in self._permits:
            if not permit.done():
                permit.set_result(None)
        if self._repeats and not self.has_ended and not self._patience:
            self._patience = asyncio.get_running_loop().call_later(UNWINDING_SECONDS, self._abandon)

    def check(self) -> None:
        for function in self, *self._outer:
            InnerCalls.check(function)

    async def run(self, flow: Flow, task: str, one_of_many: bool, **setting: Any) -> Envelope:
        if os.getpid() != self._process:
            raise UsageError(
                "An agent was called in a process that a stage forked, where its calls cannot be recorded. "
                "Call it in a thread, or with run_many."
            )
        if self._host.has_budget:
            check_prices(flow)
        try:
            return await await_on_shared_loop(super().run(flow, task, one_of_many, **setting))
        except Unwound:
            if not self._has_returned:
                raise
        raise UsageError(
            "An agent was called by a thread or task that outlived the stage that started it, so its calls belong "
            "to no row. Have the function wait for it, or give the work to a ThreadPoolExecutor."
        )

    async def wait(self, wait: WaitForPermit, permit: asyncio.Future[None]) -> None:
        """Waiting for one's turn uses no timeout, so the clocks of the functions round the call stand still."""
        functions = self, *self._outer
        for function in functions:
            function._permits.add(permit)
            function._set_clock()
        try:
            await wait(permit)
        finally:
            for function in functions:
                function._permits.discard(permit)
                function._set_clock()
        self.check()

    async def _recall(self) -> None:
        async def read() -> None:
            self.recorded = await self._host.recorded_inside(self.key)

        if not self._reading:
            self._host.reservations.hold(self.key)
            self._reading = self._start(read())
        if not self._reading.done():
            await asyncio.shield(self._reading)

    async def _make(self, flow: Flow, call: Call, one_of_many: bool) -> Outcome:
        async def make() -> Outcome:
            self._note(call, outcome := await self._host.call_inside(call, Caller(self, flow, call, one_of_many)))
            return outcome

        if isinstance(stage := call.link.stage, ExecutableStage) and stage.writes_to_memory:
            context = StageContext(call.key, self._key_values, one_of_many)
            return await attempt(stage, call.prompt, context, None, [])
        outcome: Outcome | None = await asyncio.shield(self._start(make()))
        if outcome is None:
            raise Unwound
        return outcome

    def _start(self, work: Awaitable[Any]) -> asyncio.Task[Any]:
        """A task that goes on if its caller is cancelled. Whatever it raises stops the function instead."""

        async def see_through() -> Any:
            try:
                return await work
            except (Exception, Unwound) as why:
                self.halt(why)

        self._in_flight.add(task := spawn(see_through()))
        task.add_done_callback(self._in_flight.discard)
        return task

    def _abandon(self) -> None:
        if self._task and not self.has_ended:
            self._is_abandoned = self._task.cancel()

    async def _finish(self) -> None:
        if self._patience:
            self._patience.cancel()
        if self._is_abandoned and self._task:
            self._task.uncancel()
        self.halt(Unwound())
        if self._in_flight:
            await asyncio.wait(self._in_flight)

    def _seconds_left(self) -> float:
        return self._deadline + self._waited - (self._waiting_since or monotonic())

    def _set_clock(self) -> None:
        if self._permits:
            self._waiting_since = self._waiting_since or monotonic()
        else:
            self._waited, self._waiting_since = self._waited + monotonic() - self._waiting_since, 0
        context = self._context()
        if context and (limit := context.limit) and not (self.has_ended or limit.expired()):
            limit.reschedule(None if self._permits else asyncio.get_running_loop().time() + self._seconds_left())
