"""A worker's one writer. It outlasts any outage of the store, so a reply that was paid for is never dropped."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from threading import Thread
from time import monotonic, time
from typing import Any, TypeVar

from lazybridge_worker.errors import StoreUnavailable
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.claimant import Claimant
from lazybridge_worker.runtime.dispatch import Dispatch, FlowOf, Outgoing
from lazybridge_worker.runtime.following import follow_kept
from lazybridge_worker.runtime.group_commit import GroupCommit
from lazybridge_worker.runtime.heartbeat import Heartbeat
from lazybridge_worker.runtime.lookup import Lookup
from lazybridge_worker.runtime.loop import spawn
from lazybridge_worker.runtime.replays import Replays
from lazybridge_worker.runtime.writes import TicketWrite
from lazybridge_worker.store import batches, replies
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.sql import Transaction

T = TypeVar("T")
Queued = tuple[TicketWrite[Any], asyncio.Future[Any]]
RETRY_SECONDS = 0.25
# The loop stands still this long for a transaction. Left running, it would take the GIL at each row that the writer
# handles, and the batch's lock would be held many times longer.
PAUSE_SECONDS = 0.05

log = logging.getLogger(__name__)


class Writer:
    def __init__(
        self,
        database: Database,
        heartbeat: Heartbeat,
        flow_of: FlowOf,
        claimant: Callable[[], Claimant],
        send: Callable[[Outgoing], None],
    ) -> None:
        self._database, self._heartbeat, self._flow_of, self._send = database, heartbeat, flow_of, send
        self._claimant, self._replays = claimant, Replays()
        self._waiting: list[Queued] = []
        self._asked: list[tuple[str, asyncio.Future[bool]]] = []
        self._to_refill: set[int] = set()
        self._pump: asyncio.Task[None] | None = None
        self._work: SimpleQueue[tuple[Callable[[Transaction], Any], bool, Future[Any]] | None] = SimpleQueue()
        self.committed_at = 0.0  # by the store's clock
        self._clock_offset = time() - monotonic()  # until a transaction tells better
        self._thread = Thread(target=self._serve, name="lazybridge-writer", daemon=True)
        self._thread.start()

    def store_time(self, moment: float) -> float:
        """A time on this process's monotonic clock, by the store's."""
        return moment + self._clock_offset

    def write(self, write: TicketWrite[T]) -> asyncio.Future[T | None]:
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append((write, answer))
        self.refill(())
        return answer

    def knows(self, request: str) -> asyncio.Future[bool]:
        """Whether the store has any reply to it. Most have none, and that is found out with no lock."""
        answer = asyncio.get_running_loop().create_future()
        self._asked.append((request, answer))
        self.refill(())
        return answer

    def refill(self, batch_ids: Iterable[int]) -> None:
        """Have the next transaction send whatever these batches have room for."""
        self._to_refill.update(batch_ids)
        if self._pump is None and self._thread.is_alive():
            self._pump = spawn(self._keep_writing())

    async def transact(self, work: Callable[[Transaction], T], writes: bool = True) -> T:
        complained = False
        while True:
            done: Future[T] = Future()
            self._work.put((work, writes, done))
            try:
                with suppress(TimeoutError):
                    return done.result(PAUSE_SECONDS)
                return await asyncio.wrap_future(done)
            except StoreUnavailable as error:
                if not complained:
                    log.warning("%s. Replies are kept until it is back.", error)
                complained = True
            await asyncio.sleep(RETRY_SECONDS)

    async def close(self) -> None:
        if self._pump:
            await self._pump
        self._work.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while item := self._work.get():
            work, writes, done = item
            if done.set_running_or_notify_cancel():
                try:
                    with self._database.writing() if writes else self._database.reading() as tx:
                        answer = work(tx)
                    done.set_result(answer)
                except Exception as error:
                    self._replays.forget()
                    done.set_exception(error)

    async def _keep_writing(self) -> None:
        while self._waiting or self._to_refill or self._asked:
            if self._asked:
                await self._look_up()
            if self._waiting or self._to_refill:
                waiting, refill = self._waiting, list(self._to_refill)
                self._waiting, self._to_refill = [], set()
                await self._flush(waiting, refill)
            await asyncio.sleep(0)
        self._pump = None

    async def _look_up(self) -> None:
        asked, self._asked = self._asked, []
        known = {request for request, _ in asked}
        with suppress(Exception):  # then each will meet that fault by itself, and the other writes go on
            known = await self.transact(partial(replies.known, requests=known), writes=False)
        for request, answer in asked:
            if not answer.done():
                answer.set_result(request in known)

    async def _flush(self, waiting: list[Queued], refill: list[int]) -> None:
        writes = [write for write, _ in waiting]
        followed = [follow_kept(self._replays, writes)]  # for the first try alone, which may spoil those planners

        def work(tx: Transaction) -> tuple[list[Any], Outgoing]:
            locked = batches.ask_lock(tx, {*refill, *(write.batch_id for write in writes)})
            asked = Lookup(tx, writes)
            self._clock_offset, claimant = tx.now - monotonic(), self._claimant()
            changes = Changes(tx, locked())
            self._heartbeat.beat_if_late(tx)
            dispatch = Dispatch(changes, self._flow_of, self._replays, claimant)
            commit = GroupCommit(dispatch, claimant, writes, followed.pop() if followed else {}, asked)
            return commit.write(refill), dispatch.close()

        try:
            answers, outgoing = await self.transact(work)
        except Exception as error:  # the store refuses something here for good: let it fail alone
            if len(waiting) + len(refill) > 1:
                for one in waiting:
                    await self._flush([one], [])
            elif waiting and not waiting[0][1].done():
                waiting[0][1].set_exception(error)
            else:
                log.exception("Could not send the work of batch %s", refill)
            return
        self.committed_at = outgoing.sent_at
        self._to_refill.update(outgoing.more)
        for (_, answer), value in zip(waiting, answers, strict=True):
            if not answer.done():
                answer.set_result(value)
        try:
            self._send(outgoing)
        except Exception:  # the reconciler will find them missing
            log.exception("Could not send messages")
