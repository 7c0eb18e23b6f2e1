"""Tending batches that have deadlines. Every worker that serves one does, so any of them can collect."""

import asyncio
from collections.abc import Callable, Container
from functools import partial
from time import monotonic, thread_time

from lazybridge_worker.codec import loads
from lazybridge_worker.errors import StageError
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.deadlines.borrowing import Awaited
from lazybridge_worker.runtime.deadlines.door import Outlook
from lazybridge_worker.runtime.deadlines.errands import Errand, Means, Transact
from lazybridge_worker.runtime.deadlines.sealing import Review
from lazybridge_worker.runtime.loop import cancel, spawn
from lazybridge_worker.store import batches, files, workers
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import BatchState
from lazybridge_worker.store.submissions import Submission

MOST_ERRANDS = 4  # at once in one worker, which bounds its memory
PACING_SHARE = 0.02  # of the time: counting a huge batch's work is slow


class Tender:
    def __init__(
        self, database: Database, transact: Transact, worker: str, outlook: Outlook, refill: Callable[[list[int]], None]
    ) -> None:
        self._database, self._worker, self._outlook, self._refill = database, worker, outlook, refill
        self._means = Means(transact, outlook.senders, partial(files.read, database), set())
        self._errands: dict[int, tuple[Errand, asyncio.Task[StageError | None]]] = {}
        self._paced: dict[int, tuple[str | None, float]] = {}  # each batch's deadline as it was left, and until when

    async def tend(self, batch_id: int, flow_of: Callable[[BatchRow], Flow | None], trusts_leases: bool = True) -> None:
        """Start whatever is due for the batch, and for the submissions of others that it waits for."""
        awaited = await self._look(batch_id, flow_of, trusts_leases, ())
        overdue = {each.id for each, is_overdue in awaited if is_overdue}
        for lender in {each.batch_id for each, _ in awaited}:
            await self._look(lender, lambda _: None, trusts_leases, overdue)

    async def _look(
        self, batch_id: int, flow_of: Callable[[BatchRow], Flow | None], trusts_leases: bool, overdue: Container[int]
    ) -> list[Awaited]:
        """Without its flow, a batch's submissions are only followed, and those that are `overdue` cancelled."""
        in_hand, call_seconds = set(self._errands), self._outlook.call_seconds(batch_id)
        most = MOST_ERRANDS - len(in_hand)

        def work(tx: Transaction) -> tuple[list[Submission], list[Submission], Review] | None:
            changes = Changes(tx, batches.lock(tx, [batch_id]))
            if not (batch := changes.batches.get(batch_id)):
                return None
            review = Review(tx, batch)
            if flow := flow_of(batch.row):
                self._outlook.senders.meet(flow)
                if batch.is_active:
                    self._pace(review, flow, batch.row, call_seconds)
                    review.follow_lenders(flow, partial(self._is_running, tx))
            review.stop_what_is_no_use(overdue)
            living = {each.id for each in workers.roll_call(self._database, tx, trusts_leases)[0]} - {self._worker}
            due = review.claim_due(self._worker, living, in_hand, most)
            sealed = review.seal(flow, self._outlook.senders, self._worker, most - len(due)) if flow else []
            changes.save()
            return due, sealed, review

        if not (found := await self._means.transact(work)):
            return []
        due, sealed, review = found
        for submission in *due, *sealed:
            destination = loads(review.routes[submission.route].destination)
            errand = Errand(self._means, submission, destination, submission in sealed)
            self._errands[submission.id] = errand, (task := spawn(errand.run()))
            task.add_done_callback(partial(self._ended, submission))
        if review.has_woken:
            self._refill([batch_id])
        return review.awaited

    async def faults(self) -> list[StageError] | None:
        """Those that the errands under way end with, or None if there are no errands."""
        tasks = [task for _, task in self._errands.values()]
        return list(filter(None, await asyncio.gather(*tasks))) if tasks else None

    async def stop(self) -> None:
        """A batch that is being created is seen through, so that it need not be searched for."""
        ending = (task if errand.is_creating else cancel(task) for errand, task in self._errands.values())
        await asyncio.gather(*ending, return_exceptions=True)

    def _is_running(self, tx: Transaction, batch_id: int) -> bool:
        row = batches.get(tx, batch_id)
        return bool(row and row.state == BatchState.ACTIVE and workers.served(self._database, tx, row.flow, row.owner))

    def _pace(self, review: Review, flow: Flow, row: BatchRow, call_seconds: float | None) -> None:
        left_as, until = self._paced.get(row.id, (None, 0))
        if row.deadline != left_as or monotonic() >= until:
            began = thread_time()
            review.set_pace(flow, call_seconds)
            self._paced[row.id] = row.deadline, monotonic() + (thread_time() - began) / PACING_SHARE

    def _ended(self, submission: Submission, _task: object) -> None:
        del self._errands[submission.id]
        self._refill([submission.batch_id])
