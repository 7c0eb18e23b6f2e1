"""A Celery worker for some flows: it fetches only what it has free slots for, and reconciles as it goes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Any

from celery.exceptions import Ignore, Retry
from celery.worker import state

from lazybridge_worker.errors import UsageError
from lazybridge_worker.queue import messages
from lazybridge_worker.queue.broker import RETRY_SECONDS, advert_key
from lazybridge_worker.queue.buttons import Buttons
from lazybridge_worker.queue.canvas import Courier, NextLink, Returned, StageFailed, link_of
from lazybridge_worker.queue.control import Control
from lazybridge_worker.queue.line import RedisLine
from lazybridge_worker.queue.pool import Executor, running_request, wait_for
from lazybridge_worker.runtime.call_maker import Postponed
from lazybridge_worker.runtime.handoff import Handoff, Route
from lazybridge_worker.runtime.loop import cancel, shared_loop, spawn
from lazybridge_worker.runtime.reconciler import Backlog, Reconciler
from lazybridge_worker.runtime.runner import Runner
from lazybridge_worker.settings import redactor
from lazybridge_worker.store.batches import Demand
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.workers import Offer

MOST_A_FETCH = 200  # so that one worker does not take a whole burst from the others
MALFORMED = (ValueError, TypeError, LookupError, AttributeError)
ADVERT_SECONDS = 10

log = logging.getLogger(__name__)


class Fetcher:
    """A worker's dealings with the broker. It lives on the shared loop."""

    def __init__(
        self, database: Database, courier: Courier, slots: int, queues: Collection[str], owner: str | None
    ) -> None:
        """With no `queues`, it takes all those that its flows name. With no `owner`, it does anyone's work."""
        self.slots, self._courier, self._broker, self._queues = slots, courier, courier.broker, queues
        self._told_to_take: dict[str, bool] = {}  # by queue, since it started
        self.owner, self.runner = owner, self._new_runner(database)
        self.name = f"lazybridge.{self.runner.heartbeat.worker}"
        self.asked_to_stop = asyncio.Event()
        self._routes: dict[Route, str] = {}
        self._bell = f"{self._broker.prefix}.bell.{self.name}"  # a push here ends the wait for messages
        self._inbox = messages.inbox_name(self._broker.prefix, self.runner.heartbeat.worker)
        self._demand: Sequence[Demand] = ()
        self._running: set[asyncio.Task[None]] = set()
        self._slot_freed = asyncio.Event()
        self._fetching: list[asyncio.Task[None]] = []
        self._reconciler = Reconciler(self.runner, self)
        self._sweeping: asyncio.Task[None] | None = None

    async def announce(self) -> None:
        """Begin to serve the flows that have been added to its runner."""
        self._courier.hide = redactor()  # their engines may have brought keys of their own
        self.follow(self._demand)
        await self.runner.writer.transact(self.runner.heartbeat.announce)
        if not self._fetching:
            self._fetching = [spawn(self._fetch()), spawn(self._fetch_claimed())]
            self._sweeping = spawn(self._reconciler.run())
            self._begin()

    def follow(self, demand: Sequence[Demand]) -> None:
        """A worker with no owner also helps with the batches of those that have one."""
        self._demand, flows = demand, self.runner.flows.by_hash.copy()
        taken = {flow.hash: [queue for queue in flow.queues if self._takes(queue)] for flow in flows.values()}
        self.runner.heartbeat.offer = Offer(self.owner, taken)
        served = [Demand(flow, self.owner or "", submitted) for flow in flows for submitted in (True, False)]
        routes = {
            Route(each.flow, queue, each.owner, bool(each.submitted))
            for each in (*served, *(demand if self.owner is None else ()))
            for queue in taken.get(each.flow, ())
        }
        for route in self._routes.keys() - routes:
            del self._routes[route]
        added = {route: messages.queue_name(self._broker.prefix, route) for route in routes - self._routes.keys()}
        self._routes |= added
        if added and self._fetching:
            self._broker.push(self._bell, b"")

    @property
    def queue_names(self) -> list[str]:
        return list(self._routes.values())

    async def take_queue(self, name: str, takes: bool) -> str:
        """Returns the queue's name in the pipeline. Flower knows it by one of its names in the broker."""
        flows = self.runner.flows.by_hash.copy().values()
        known = sorted({queue for flow in flows for queue in flow.queues})
        routes = [Route(flow.hash, queue, "", now) for flow in flows for queue in flow.queues for now in (True, False)]
        aliases = {messages.queue_name(self._broker.prefix, route): route.queue for route in (*routes, *self._routes)}
        if (queue := aliases.get(name, name)) not in known:
            raise UsageError(f"No stage of its pipelines uses the queue {name!r}. They use: {', '.join(known)}.")
        self._told_to_take[queue] = takes
        self.follow(self._demand)
        self._broker.push(self._bell, b"")
        await self.runner.writer.transact(self.runner.heartbeat.announce)
        return queue

    def _takes(self, queue: str) -> bool:
        return self._told_to_take.get(queue, not self._queues or queue in self._queues)

    def ask_to_stop(self) -> None:
        """From any thread, or a signal handler."""
        shared_loop().call_soon_threadsafe(self.asked_to_stop.set)

    async def drain(self) -> None:
        """Take no more work, and save the calls in flight."""
        self.asked_to_stop.set()
        self.runner.halt_all()
        if self._fetching and self._sweeping:
            self._slot_freed.set()
            self._broker.push(self._bell, b"")
            self._broker.push(self._inbox, b"")
            await cancel(self._sweeping)
            await self._reconciler.finish()
            await asyncio.gather(*self._fetching)
        if self._running:
            await asyncio.wait(self._running)
        await self.runner.writer.close()
        async with self._broker.riding_out_faults():
            await self._broker.redis.delete(self._bell, self._inbox)

    def close(self) -> None:
        """After `drain`, from another thread."""
        self.runner.heartbeat.stop()

    async def inspect(self) -> Backlog:
        async with self._broker.riding_out_faults():
            emptied_at = await self._broker.emptied_at(lambda: self.runner.writer.transact(lambda tx: tx.now))
            routes, pipeline = dict(self._routes), self._broker.redis.pipeline(transaction=False)
            for queue in (self._inbox, *routes.values()):
                pipeline.lindex(queue, -1)
            for key in map(advert_key, self.runner.flows.by_hash.copy()):
                pipeline.hset(key, self._broker.store_id, "").expire(key, ADVERT_SECONDS)
            in_inbox, *in_queues = map(_sent_at, (await pipeline.execute())[: 1 + len(routes)])
            return Backlog(emptied_at, dict(zip(routes, in_queues, strict=True)), in_inbox)
        return Backlog()

    def _free_slots(self) -> int:
        """A call that waits for a permit takes none."""
        return self.slots - len(self._running) - len(self.runner.claimed_ahead) + self.runner.limiters.waiting

    async def _fetch(self) -> None:
        line, turn = self._broker.line(), 0
        while not self.asked_to_stop.is_set():
            if self._free_slots() <= 0 or self.runner.heartbeat.is_late:
                self._slot_freed.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._slot_freed.wait(), RETRY_SECONDS)
                continue
            turn += 1
            await self._take(line, [self._bell, *self._in_turn(turn)], self._most_to_fetch)

    def _most_to_fetch(self, queue: str) -> int:
        """A task that is submitted to an idle worker is likely alone, and looking for more would only delay it."""
        is_alone = queue.endswith(messages.URGENT) and not self._running
        return 1 if is_alone else min(self._free_slots(), MOST_A_FETCH)

    async def _fetch_claimed(self) -> None:
        """These have their slots already."""
        line = self._broker.line()
        while not self.asked_to_stop.is_set():
            await self._take(line, [self._inbox], lambda _: len(self.runner.claimed_ahead))

    async def _take(self, line: RedisLine, queues: Sequence[str], most: Callable[[str], int]) -> None:
        fetched = None
        async with self._broker.riding_out_faults():
            fetched = await self._broker.pop(line, queues, most)
        if fetched is None:
            await asyncio.sleep(RETRY_SECONDS)
        for raw in filter(None, fetched or ()):
            self._running.add(task := asyncio.create_task(self._receive(raw)))
            task.add_done_callback(self._free_slot)

    def _in_turn(self, turn: int) -> list[str]:
        """Submitted tasks first. Within each kind the queues take turns, so that none starves."""
        urgent, others = (
            [name for route, name in self._routes.items() if route.urgent == kind] for kind in (True, False)
        )
        return [name for names in (urgent, others) for name in _rotated(names, turn)]

    def _free_slot(self, task: asyncio.Task[None]) -> None:
        self._running.remove(task)
        self._slot_freed.set()

    async def _receive(self, raw: bytes) -> None:
        size = len(raw)
        try:
            message = messages.TaskMessage(raw)
            del raw  # or its text would be held twice for the length of the call
            await self._execute(message)
        except MALFORMED as error:
            log.warning("Dropped a malformed message of %d bytes (%s)", size, type(error).__name__)

    def _execute(self, message: messages.TaskMessage) -> Awaitable[None]:
        """The message has a slot until this ends."""
        raise NotImplementedError

    def _new_runner(self, database: Database) -> Runner:
        return Runner(database, self._courier, self._free_slots)

    def _begin(self) -> None:
        """It has begun to fetch."""


class LoopWorker(Fetcher):
    """It runs the stages itself, on the shared loop."""

    def __init__(
        self, database: Database, courier: Courier, slots: int, queues: Collection[str], owner: str | None
    ) -> None:
        super().__init__(database, courier, slots, queues, owner)
        self._executor = Executor(courier, self.name, self._stage)

    async def drain(self) -> None:
        await super().drain()
        await self._executor.events.flush()

    def _execute(self, message: messages.TaskMessage) -> Awaitable[None]:
        return self._executor.execute(message)

    def _stage(self, handoff: Handoff, packed_link: Mapping[str, Any]) -> Returned | Retry:
        request = running_request()
        try:
            returned = run_stage(self.runner, self._courier, request, handoff, packed_link, wait_for)
        except _PutOff as put_off:  # Celery would spend more on its traceback than the whole stage has taken
            request.chain = None
            put_off.args, put_off.__context__ = (), None  # each is a cycle, which would hold the prompt
            return put_off.with_traceback(None)
        if request.chain:
            request.chain[-1] = NextLink(request.chain[-1], self._courier.task)
        return returned


class Worker(LoopWorker):
    """It is also a Celery node, which answers `celery inspect` and Flower."""

    def __init__(
        self, database: Database, courier: Courier, slots: int, queues: Collection[str], owner: str | None
    ) -> None:
        super().__init__(database, courier, slots, queues, owner)
        buttons = Buttons(self, self._executor.events, courier.broker.address.shown)
        self._control = Control(courier, self.name, slots, buttons.handlers())

    async def drain(self) -> None:
        self._control.ask_to_stop()
        await super().drain()

    def close(self) -> None:
        super().close()
        self._control.join()

    def _begin(self) -> None:
        self._control.start()


class _PutOff(Retry):  # type: ignore[misc]
    def __repr__(self) -> str:
        """As Flower shows it."""
        return str(self)


def run_stage(
    runner: Runner,
    courier: Courier,
    request: Any,
    handoff: Handoff,
    packed_link: Mapping[str, Any],
    wait: Callable[[Coroutine[Any, Any, Any]], Any],
) -> Returned:
    """The body of the stage task. Celery sends the next link of the chain if it returns."""
    flow = runner.flows.get(handoff.flow, handoff.batch_id)
    try:
        assert flow
        link = link_of(flow, packed_link)
        then = link_of(flow, *request.chain[-1]["args"]) if request.chain else None
    except (*MALFORMED, AssertionError):
        log.warning("Dropped a malformed message for batch %r: it names no stage of this worker", handoff.batch)
        raise Ignore from None
    try:
        delivered = wait(runner.deliver(handoff, flow, link, then))
    except Postponed as postponed:
        raise _PutOff(str(postponed), when=round(postponed.seconds, 1)) from None
    if delivered is None:
        raise Ignore
    outcome, following = delivered
    if following is None and handoff.ticket in state.revoked:  # Flower has been told so
        raise Ignore
    if error := outcome.failure:
        shown = f"{error.type} {courier.preview(error.message)}".rstrip()
        log.info("batch %r row %d stage %r failed: %s", handoff.batch, handoff.row, link.label, shown)
        raise StageFailed(shown)
    log.debug("batch %r row %d stage %r done", handoff.batch, handoff.row, link.label)
    if following is None:
        request.chain = None  # the planner has taken over
    return Returned(following, courier.preview(outcome.text))


def _rotated(names: list[str], turn: int) -> list[str]:
    start = turn % len(names) if names else 0
    return names[start:] + names[:start]


def _sent_at(oldest: bytes | None) -> float:
    try:
        return float("inf") if oldest is None else float(messages.TaskMessage(oldest).handoff.sent_at)
    except MALFORMED:
        return 0
