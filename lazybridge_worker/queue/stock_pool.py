"""A stock Celery worker's pool: the stage task, and the runner in each process that runs it.

The process that makes a call holds the claim, so its death is seen and repaired as any worker's is.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from celery import signals
from celery.exceptions import SoftTimeLimitExceeded
from celery.worker.request import Request

from lazybridge_worker.errors import StageError
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Link
from lazybridge_worker.flow.values import Outcome
from lazybridge_worker.queue.canvas import TASK, Courier, Returned, StageFailed
from lazybridge_worker.queue.worker import LoopWorker, run_stage
from lazybridge_worker.runtime import recovery
from lazybridge_worker.runtime.deadlines.door import Outlook
from lazybridge_worker.runtime.delivery import Delivery
from lazybridge_worker.runtime.handoff import Handoff
from lazybridge_worker.runtime.loop import block_on, cancel, shared_loop, spawn, start
from lazybridge_worker.runtime.runner import Runner
from lazybridge_worker.store import batches, tickets, workers
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import BatchState

WATCH_SECONDS = 1.0
HELPER_SLOTS = 1000


class PoolDeployment(Protocol):
    database: Database
    owner: str

    @property
    def courier(self) -> Courier: ...


class StageRequest(Request):  # type: ignore[misc]
    def cancel(self, *_: Any, **__: Any) -> None:
        """Celery would end it when the broker is lost, and so throw away a call that is being paid for."""

    def terminate(self, pool: Any, signal: Any = None) -> None:
        try:
            super().terminate(pool, signal)
        except NotImplementedError:  # a thread cannot be ended. The store has failed the stage, and keeps its cost.
            self.send_event("task-revoked", terminated=True, signum=None, expired=False)


class PoolRunner(Runner):
    """It offers no queue, so it claims only what the pool gives it. The main process does the reconciling."""

    def __init__(self, database: Database, courier: Courier, reconciling: Runner | None) -> None:
        """`reconciling` is the main process's runner, if this is that process."""
        super().__init__(database, courier, lambda: 0)
        self.courier, self._limits = courier, set[asyncio.Timeout]()
        self.outlook = reconciling.outlook if reconciling else Outlook(is_tending=False)

    async def open(self) -> None:
        await self.writer.transact(self.heartbeat.announce)
        self._watching = spawn(self._watch())

    async def close(self) -> None:
        await cancel(self._watching)
        await self.writer.close()

    def end_user_code(self) -> None:
        for limit in self._limits:
            limit.reschedule(0)

    async def _perform_apart(self, delivery: Delivery, deaths: int) -> Outcome:
        try:
            async with asyncio.timeout(None) as limit:
                self._limits.add(limit)
                return await super()._perform_apart(delivery, deaths)
        except TimeoutError:
            if not limit.expired():
                raise
            raise StageError("SoftTimeLimitExceeded", "It ran past its Celery worker's soft time limit.") from None
        finally:
            self._limits.discard(limit)

    async def deliver(
        self, handoff: Handoff, flow: Flow, link: Link, then: Link | None
    ) -> tuple[Outcome, Handoff | None] | None:
        if link.stage.runs_user_code:
            return await super().deliver(handoff, flow, link, then)
        yielding = spawn(self._yield_slot(handoff.ticket))
        try:
            return await super().deliver(handoff, flow, link, then)
        finally:
            yielding.cancel()

    async def _yield_slot(self, ticket: str) -> None:
        """A call that waits for a rate limit goes back to the queue, so that the app's own tasks get a turn."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if self.limiters.waiting and (delivery := self.deliveries.get(ticket)):
                delivery.calls.halt()

    async def _watch(self) -> None:
        """Start no more calls for a batch that has been paused, cancelled or edited."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if deliveries := dict(self.deliveries):
                claims = await self.writer.transact(lambda tx: tickets.own_claims(tx, self.heartbeat.worker))
                for ticket in deliveries.keys() - {claim.id for claim in claims if claim.is_wanted}:
                    deliveries[ticket].calls.halt()


class StagePool:
    """The flows of one app, and what a process of its worker's pool has started for them."""

    def __init__(self, find_deployment: Callable[[], PoolDeployment], shut_down: Callable[[], None]) -> None:
        self.flows: list[Flow] = []
        self.options: Mapping[str, Any] = {}  # of the `celery worker` command
        self.queues: list[str] | None = None  # those that this worker takes. A process that is spawned is not told.
        self._find_deployment, self._shut_down = find_deployment, shut_down
        self._deployment: PoolDeployment | None = None
        self._pid: int | None = None  # of the worker's process that this is
        signals.celeryd_init.connect(self._note_options)
        signals.worker_process_init.connect(self.enter)
        signals.worker_process_shutdown.connect(self.leave)

    @property
    def deployment(self) -> PoolDeployment:
        """It is kept, since a task may change the working directory."""
        self._deployment = self._deployment or self._find_deployment()
        return self._deployment

    def add_task(self, app: Any, module: str) -> None:
        """A pool's process that is spawned, not forked, finds the task again by importing its `module`."""

        def stage(task: Any, _shown: str) -> Returned:
            runner, (handoff, link) = self._open_runner(), task.request.stage
            return run_stage(runner, runner.courier, task.request, handoff, link, partial(_wait, runner))

        options = {"typing": False, "throws": (StageFailed,), "Request": StageRequest, "__module__": module}
        options |= {"apply_async": staticmethod(self._send_next), "autoretry_for": (), "retry_on_worker_lost": False}
        options |= {"ignore_result": True, "store_errors_even_if_ignored": False, "track_started": False}
        app.task(name=TASK, bind=True, shared=False, **options)(stage)

    def _note_options(self, options: Mapping[str, Any], **_: Any) -> None:
        self.options = options

    def enter(self, **_: Any) -> None:
        if self._pid != os.getpid():
            self._pid, self._lock = os.getpid(), threading.Lock()
            self.reconciling: Runner | None = None
            self._runner: PoolRunner | None = None
            self._helper: LoopWorker | None = None

    def leave(self, **_: Any) -> None:
        """A pool's process ends without calling `atexit`. One that is ended in the middle of a stage just dies."""
        if self._pid != os.getpid() or (self._runner and self._runner.in_hand):
            return
        self._pid = None
        if self._helper:
            block_on(self._helper.drain())
            self._helper.close()
        if self._runner:
            block_on(self._runner.close())
            self._runner.heartbeat.stop()
        self._shut_down()
        self._deployment = None  # an app's tests may start another worker in this process

    def runner_of(self, ticket: str) -> Runner | None:
        """The one that is making that call, if it is in this process."""
        runners = self._runner, self._helper and self._helper.runner
        return next((runner for runner in runners if runner and ticket in runner.deliveries), None)

    def while_waiting(self, deployment: PoolDeployment, batch_id: int) -> None:
        """A task may hold the only slot that the work it waits for could have, so its own process takes that work."""
        if self._pid == os.getpid() and self.queues != [] and deployment is self.deployment:
            start(self._take_over(deployment.courier, batch_id))

    async def _take_over(self, courier: Courier, batch_id: int) -> None:
        database, owner, queues = self.deployment.database, f"{self.deployment.owner}w", self.queues or ()
        if not (helper := self._helper):
            helper = self._helper = LoopWorker(database, Courier(courier.broker), HELPER_SLOTS, queues, owner)
            for flow in self.flows:
                helper.runner.flows.add(flow, is_lent=False)
            await helper.announce()

        def left_to_pools(tx: Transaction) -> dict[int, str]:
            """The batch with its owner, if it has none or that has gone, as an earlier task's process may have."""
            batch = batches.get(tx, batch_id)
            if not (batch and batch.state == BatchState.ACTIVE and batch.flow in helper.runner.flows.by_hash):
                return {}
            living = {owner, *(worker.offer.owner for worker in workers.roll_call(database, tx)[0])}
            return {} if batch.owner in living else {batch_id: batch.owner}

        writer = helper.runner.writer
        if left := await writer.transact(left_to_pools, writes=False):
            await writer.transact(lambda tx: recovery.repair(tx, [], [], left, owner))
            writer.refill(left)

    def _open_runner(self) -> PoolRunner:
        with self._lock:
            if self._runner is None:
                runner = PoolRunner(self.deployment.database, self.deployment.courier, self.reconciling)
                for flow in self.flows:
                    runner.flows.add(flow, is_lent=False)
                _wait(runner, runner.open())
                self._runner = runner
            return self._runner

    def _send_next(self, args: Any, kwargs: Mapping[str, Any] | None = None, **options: Any) -> None:
        """The task's apply_async, by which Celery goes on with a chain. It passes the app's routes by."""
        shared_loop().call_soon_threadsafe(partial(self.deployment.courier.task.apply_async, args, kwargs, **options))


def _wait(runner: PoolRunner, work: Coroutine[Any, Any, Any]) -> Any:
    """Whatever interrupts this thread, the work goes on: it may hold a claim, or a reply that was paid for."""
    future = start(work)
    with suppress(SoftTimeLimitExceeded):
        return future.result()
    shared_loop().call_soon_threadsafe(runner.end_user_code)
    return future.result()
