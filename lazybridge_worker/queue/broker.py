"""Redis, as a carrier of hints. It may lose anything, so nothing here waits for it or fails because of it."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

from redis import OutOfMemoryError, ReadOnlyError, RedisError, ResponseError
from redis.exceptions import NoPermissionError

from lazybridge_worker.codec import dumps, loads
from lazybridge_worker.queue.connection import CLUSTER, BrokerAddress, disconnect
from lazybridge_worker.queue.line import Command, RedisLine
from lazybridge_worker.queue.outbox import Outbox
from lazybridge_worker.queue.permissions import ALLOW, objection
from lazybridge_worker.runtime.loop import cancel, shared_loop, spawn

BROKER_FAULTS = (RedisError, OSError)
RETRY_SECONDS = 0.25
PATIENCE_SECONDS = 10
ROOM_SECONDS = 0.02  # between looks at a queue that has no room

log = logging.getLogger(__name__)
Listener = Callable[[Any], object]


def advert_key(flow_hash: str) -> str:
    """Lists the stores of the workers that serve a flow, so that a submitter on another can be told."""
    return f"lazybridge.stores.{flow_hash}"


class Broker:
    """It lives on the shared loop, except `listening`. Its keys start with the store's id, so stores never mix."""

    def __init__(self, url: str, store_id: str) -> None:
        self.store_id, self.prefix, self.address = store_id, f"lazybridge.{store_id}", BrokerAddress(url)
        self.url, self.redis = self.address.url, self.address.client()
        self._outbox, self._sending = Outbox(), self.line()
        self._notices: list[tuple[int, Any]] = []
        self._listeners: dict[int, list[Listener]] = {}
        self._sender = secrets.token_hex(4)
        self._flusher: asyncio.Task[None] | None = None
        self._subscriber: asyncio.Task[None] | None = None
        self._reachable, self._was_full, self._refusals = True, False, set[str]()
        self.losses = 0  # of a connection. After one, those that only listen connect again too.

    async def check(self, clock: Callable[[], Awaitable[float]]) -> None:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                if not (cause := await objection(self.address, self.line(), self.prefix)):
                    await self.emptied_at(clock)
                    return
        except (*BROKER_FAULTS, TypeError) as error:
            cause = f"{self.address.cause(error)}. Start it, or correct LAZYBRIDGE_BROKER_URL."
            if isinstance(error, NoPermissionError):
                cause = f"{self.address.cause(error)}. {ALLOW}"
            elif "cluster mode" in str(error):
                cause = CLUSTER
        await self.close()
        raise self.address.refusal(cause)

    async def emptied_at(self, clock: Callable[[], Awaitable[float]]) -> float:
        """When, by the store's clock, the broker was last found to have forgotten everything."""
        await self._measure()
        key = f"{self.prefix}.epoch"
        while (epoch := await self.redis.get(key)) is None:
            await self.redis.set(key, await clock(), nx=True)
        return float(epoch)

    async def _measure(self) -> None:
        memory = {}
        with suppress(ResponseError):  # not every server allows the question
            memory = await self.redis.info("memory")
        self._outbox.fit_to(memory)

    @asynccontextmanager
    async def riding_out_faults(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):  # redis-py's own timeout costs a task for each command
                yield
            self._reachable = True
        except NoPermissionError as error:
            if (cause := self.address.cause(error)) not in self._refusals:
                self._refusals.add(cause)
                log.warning("The broker refuses: %s. %s", cause, ALLOW)
        except BROKER_FAULTS as error:
            if self._reachable:
                cause = self.address.cause(error)
                log.warning("The broker is out of reach: %s. Work will be sent again from the store.", cause)
            self._reachable = False
            self.losses += not isinstance(error, OutOfMemoryError)
            if isinstance(error, ReadOnlyError):  # after a failover, only a new connection leads to the new primary
                with suppress(*BROKER_FAULTS):
                    await self.redis.connection_pool.disconnect()

    async def stores_serving(self, flow_hash: str) -> set[str]:
        async with self.riding_out_faults():
            return {store.decode() for store in await self.redis.hgetall(advert_key(flow_hash))}
        return set()

    def push(self, queue: str, message: bytes) -> None:
        self._outbox.add(queue, message)
        self._flush_soon()

    async def publish(self, channel: str, message: bytes) -> int:
        """Returns how many heard it."""
        async with self.riding_out_faults():
            return int(await self.redis.publish(channel, message))
        return 0

    def line(self) -> RedisLine:
        return RedisLine(self.redis)

    async def pop(self, line: RedisLine, queues: Sequence[str], most: Callable[[str], int]) -> list[bytes]:
        """Wait up to a second for the first of these queues that has messages, and take its oldest `most(queue)`."""
        (popped,) = await line.demand(("BRPOP", *queues, 1))
        if not popped:
            return []
        queue, first = popped
        if (count := most(queue.decode())) <= 1:
            return [first]
        taking = ("LRANGE", queue, 1 - count, -1), ("LTRIM", queue, 0, -count)
        *_, (more, _) = await line.demand(("MULTI",), *taking, ("EXEC",))
        return [first, *reversed(more)]

    def notify(self, batch_id: int, news: Any = None) -> None:
        """Wake whoever waits for this batch, in any process."""
        self._tell(batch_id, news)
        self._notices.append((batch_id, news))
        self._flush_soon()

    @contextmanager
    def listening(self, batch_id: int, listener: Listener) -> Iterator[None]:
        if self._subscriber is None:
            shared_loop().call_soon_threadsafe(self._subscribe)
        listeners = self._listeners.setdefault(batch_id, [])
        listeners.append(listener)
        try:
            yield
        finally:
            listeners.remove(listener)
            if not listeners:
                self._listeners.pop(batch_id, None)

    async def close(self) -> None:
        if self._flusher:
            await self._flusher
        if self._subscriber:
            await cancel(self._subscriber)
        with suppress(*BROKER_FAULTS):
            await disconnect(self.redis)

    def _tell(self, batch_id: int, news: Any) -> None:
        for listener in tuple(self._listeners.get(batch_id, ())):
            listener(news)

    def _subscribe(self) -> None:
        self._subscriber = self._subscriber or spawn(self._hear_notices())

    async def _hear_notices(self) -> None:
        while True:
            with suppress(*BROKER_FAULTS, ValueError, TypeError):
                async with self.redis.pubsub(ignore_subscribe_messages=True) as channel:
                    await channel.subscribe(f"{self.prefix}.news")
                    losses = self.losses
                    while losses == self.losses:
                        if message := await channel.get_message(timeout=5):
                            sender, notices = loads(message["data"])
                            for notice in notices if sender != self._sender else ():
                                self._tell(*notice)
            await asyncio.sleep(RETRY_SECONDS)

    def _flush_soon(self) -> None:
        if self._flusher is None:
            self._flusher = spawn(self._flush())

    async def _flush(self) -> None:
        try:
            while self._outbox or self._notices:
                pushes, notices, self._notices = list(self._outbox.take()), self._notices, []
                commands: list[Command] = [("LPUSH", queue, *(each for _, each in push)) for queue, push in pushes]
                if notices:
                    commands.append(("PUBLISH", f"{self.prefix}.news", dumps([self._sender, notices])))
                is_short = bool(self._outbox)
                async with self.riding_out_faults():
                    replies = await self._sending.ask(*commands)
                    for (queue, push), reply in reversed(list(zip(pushes, replies, strict=False))):
                        if isinstance(reply, OutOfMemoryError):
                            self._outbox.put_back(queue, push)
                            is_short = True
                        elif isinstance(reply, Exception):
                            raise reply
                if is_short:
                    await self._wait_for_room()
        finally:
            self._flusher = None

    async def _wait_for_room(self) -> None:
        await asyncio.sleep(ROOM_SECONDS)
        async with self.riding_out_faults():
            for queue in self._outbox.held_queues:
                self._outbox.note_length(queue, await self.redis.llen(queue))
            if self._outbox.is_out_of_room and not self._was_full:
                self._was_full = True
                log.warning("Redis is short of memory, so fewer messages are queued at once. Raise its maxmemory.")
