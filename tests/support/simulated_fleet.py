"""Workers and a broker for a virtual clock. All above the threads and the sockets is the package's own code."""

import asyncio
import math
from collections import defaultdict, deque
from contextlib import suppress
from contextvars import ContextVar
from types import SimpleNamespace

from lazybridge_worker.errors import StoreUnavailable
from lazybridge_worker.queue import messages
from lazybridge_worker.queue.canvas import Courier, Returned, link_of
from lazybridge_worker.runtime import heartbeat, runner, writer
from lazybridge_worker.runtime.call_maker import Postponed
from lazybridge_worker.runtime.handoff import Route
from lazybridge_worker.runtime.reconciler import Backlog, Reconciler
from lazybridge_worker.store import workers

PREFIX = "simulated"
delivering = ContextVar("delivering")  # the worker, and the keys that were recorded when its message came


def without_threads(patch):
    def idle(**_):
        return SimpleNamespace(start=lambda: None, join=lambda: None, is_alive=lambda: True)

    patch.setattr(writer, "Thread", idle)
    patch.setattr(heartbeat, "threading", SimpleNamespace(Thread=idle, Event=asyncio.Event))
    patch.setattr(workers, "hold_lock", lambda *_: -1)  # so leases decide, as between machines


class Broker:
    """It loses, repeats and delays messages."""

    url, prefix = "memory://", PREFIX

    def __init__(self, world):
        self.world, self.queues, self.courier = world, defaultdict(deque), Courier(self)

    def push(self, queue, raw):
        world = self.world
        copies = 0 if world.happens("message lost", 0.03) else 2 if world.happens("message repeated", 0.1) else 1
        for _ in range(copies):
            delay = world.chance.uniform(1, 6) if world.happens("message late", 0.04) else 0.001
            world.loop.call_later(delay, self._arrive, queue, messages.TaskMessage(raw))

    def notify(self, *_):
        """Nobody listens."""

    def _arrive(self, queue, message):
        self.queues[queue].append(message)
        self.offer()

    def offer(self):
        for worker in self.world.chance.sample(self.world.workers, len(self.world.workers)):
            worker.fetch()


class Worker:
    def __init__(self, world, owner, slots):
        self.world, self.owner, self.slots, self.broker = world, owner, slots, world.broker
        self.running, self.is_dead, self.is_stopping, self.cut_off_until = set(), False, False, 0
        self.runner = runner.Runner(world.database, self.broker.courier, self._free_slots)
        self.runner.writer.transact = self._transact
        self.inbox, self.routes = messages.inbox_name(PREFIX, self.runner.heartbeat.worker), {}
        for flow in world.flows:
            self.runner.flows.add(flow, is_lent=False)
        self.follow(())
        self.runner.heartbeat._beat()
        self.chores = [asyncio.create_task(chore) for chore in (self._beat(), Reconciler(self.runner, self).run())]

    def follow(self, demand):
        flows = self.world.flows
        self.runner.heartbeat.offer = workers.Offer(self.owner, {flow.hash: flow.queues for flow in flows})
        owners = [self.owner] if self.owner else sorted({"", *(each.owner for each in demand)})
        routes = [Route(flow.hash, "default", owner, False) for flow in flows for owner in owners]
        self.routes = {route: messages.queue_name(PREFIX, route) for route in routes}
        self.fetch()

    async def inspect(self):
        def oldest(name):
            return next((message.handoff.sent_at for message in self.broker.queues[name]), math.inf)

        return Backlog(0, {route: oldest(name) for route, name in self.routes.items()}, oldest(self.inbox))

    def fetch(self):
        for name in () if self.is_dead or self.is_stopping else (self.inbox, *self.routes.values()):
            queue = self.broker.queues[name]
            while queue and (name == self.inbox or (self._free_slots() > 0 and not self.runner.heartbeat.is_late)):
                self.running.add(task := asyncio.create_task(self._receive(queue.popleft())))
                task.add_done_callback(self._ended)

    def die(self):
        self.is_dead = True
        for task in (*self.chores, *self.running):
            task.cancel()

    def stop(self):
        self.is_stopping = True
        self.runner.halt_all()
        self.chores[1].cancel()

    def _free_slots(self):
        return self.slots - len(self.running) - len(self.runner.claimed_ahead)

    def _ended(self, task):
        self.running.remove(task)
        if not task.cancelled() and task.exception():
            self.world.fail(task.exception())
        self.fetch()

    async def _receive(self, message):
        handoff, chain = message.handoff, list(message.embed["chain"] or ())
        flow = self.runner.flows.get(handoff.flow, handoff.batch_id)
        then = link_of(flow, *chain[-1]["args"]) if chain else None
        delivering.set((self, self.world.tables.recorded))
        with suppress(Postponed):
            delivered = await self.runner.deliver(handoff, flow, link_of(flow, message.link), then)
            if delivered and delivered[1]:
                link = chain.pop()
                arguments = Returned(delivered[1]), *link["args"]
                self.broker.courier.task.apply_async(arguments, chain=chain, **link["options"])

    async def _beat(self):
        while not self.is_stopping or self.running:
            await asyncio.sleep(1)
            await self._in_touch()
            self.runner.heartbeat._beat()

    async def _in_touch(self):
        await asyncio.sleep(self.world.chance.choice([0, 0.001, 0.02]))
        while (left := self.cut_off_until - self.world.loop.time()) > 0:
            await asyncio.sleep(left)
        if self.is_dead:
            raise asyncio.CancelledError

    async def _transact(self, work, writes=True):
        """A transaction may be rolled back, or committed with its reply lost. Either way it is made again."""
        world = self.world
        while True:
            await self._in_touch()
            try:
                with world.database.writing() as tx:
                    answer = work(tx)
                    if world.happens("rollback", 0.02):
                        raise StoreUnavailable
                world.check()
                if not world.happens("reply lost", 0.04):
                    await self._in_touch()
                    return answer
            except StoreUnavailable:
                pass
            except Exception as error:
                world.fail(error)
                raise
            self.runner.writer._replays.forget()
            await asyncio.sleep(writer.RETRY_SECONDS)
