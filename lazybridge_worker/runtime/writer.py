"""A worker's one writer. It outlasts any outage of the store, so a reply that was paid for is never dropped."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from lazybridge_worker.errors import StoreUnavailable
from lazybridge_worker.runtime.dispatch import Dispatch, FlowOf, Outgoing
from lazybridge_worker.runtime.heartbeat import Heartbeat
from lazybridge_worker.runtime.ledger import Entry, Ledger
from lazybridge_worker.runtime.loop import spawn
from lazybridge_worker.runtime.plans import Plans
from lazybridge_worker.store import batches
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.sql import Transaction

T = TypeVar("T")
RETRY_SECONDS = 0.25
# The loop stands still this long for a transaction. Left running, it would take the GIL at each row that the writer
# handles, and the batch's lock would be held many times longer.
PAUSE_SECONDS = 0.05

log = logging.getLogger(__name__)


class Writer:
    def __init__(
        self, database: Database, heartbeat: Heartbeat, flow_of: FlowOf, send: Callable[[Outgoing], None]
    ) -> None:
        self._database, self._heartbeat, self._flow_of, self._send = database, heartbeat, flow_of, send
        self._plans = Plans()
        self._waiting: list[tuple[Entry, asyncio.Future[Any]]] = []
        self._to_refill: set[int] = set()
        self._pump: asyncio.Task[None] | None = None
        self._work: SimpleQueue[tuple[Callable[[Transaction], Any], Future[Any]] | None] = SimpleQueue()
        self.committed_at = 0.0  # by the store's clock
        self._thread = Thread(target=self._serve, name="lazybridge-writer", daemon=True)
        self._thread.start()

    def write(self, entry: Entry) -> asyncio.Future[Any]:
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append((entry, answer))
        self.refill(())
        return answer

    def refill(self, batch_ids: Iterable[int]) -> None:
        """Have the next transaction send whatever these batches have room for."""
        self._to_refill.update(batch_ids)
        if self._pump is None:
            self._pump = spawn(self._keep_writing())

    async def transact(self, work: Callable[[Transaction], T]) -> T:
        complained = False
        while True:
            done: Future[T] = Future()
            self._work.put((work, done))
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
            work, done = item
            if done.set_running_or_notify_cancel():
                try:
                    with self._database.writing() as tx:
                        answer = work(tx)
                    done.set_result(answer)
                except Exception as error:
                    self._plans.forget()
                    done.set_exception(error)

    async def _keep_writing(self) -> None:
        while self._waiting or self._to_refill:
            waiting, refill = self._waiting, list(self._to_refill)
            self._waiting, self._to_refill = [], set()
            await self._flush(waiting, refill)
            await asyncio.sleep(0)
        self._pump = None

    async def _flush(self, waiting: list[tuple[Entry, asyncio.Future[Any]]], refill: list[int]) -> None:
        entries = [entry for entry, _ in waiting]

        def work(tx: Transaction) -> tuple[list[Any], Outgoing]:
            locked = batches.lock(tx, {*refill, *(entry.batch_id for entry in entries)})
            self._heartbeat.beat_if_late(tx)
            dispatch = Dispatch(tx, locked, self._flow_of, self._plans, self._heartbeat.only)
            return Ledger(dispatch, self._heartbeat.worker, entries).write(refill), dispatch.close()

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
