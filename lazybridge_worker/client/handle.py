"""What a batch and a submitted run have in common: being waited for, steered, and turned into Envelopes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from itertools import islice
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, TypeVar

from lazybridge_worker.client.deployment import Deployment
from lazybridge_worker.client.status import Status, read_status
from lazybridge_worker.codec import loads
from lazybridge_worker.errors import BatchPaused, StoreUnavailable, UsageError
from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.values import Outcome
from lazybridge_worker.runtime.job import current_job
from lazybridge_worker.runtime.rows import planner_for, task_of
from lazybridge_worker.store import batches, checkpoints, runs, tickets
from lazybridge_worker.store.results import Result
from lazybridge_worker.store.sql import Row, Transaction, as_json
from lazybridge_worker.store.tables import BatchState, RunState

T = TypeVar("T")
POLL_SECONDS = 0.5  # only in case a notice is lost
CHORE_SECONDS = 1.0


class Handle:
    def __init__(
        self, deployment: Deployment, batch: Row, flow: Flow | None = None, provides_worker: bool = False
    ) -> None:
        self.name: str = batch.name
        self._deployment, self._database, self._id = deployment, deployment.database, batch.id
        self._flow, self._as_started, self._provides_worker = flow, batch, provides_worker
        self._chores_at = monotonic()

    def status(self) -> Status:
        with self._database.reading() as tx:
            return read_status(self._database, tx, self._batch(tx))

    def pause(self) -> None:
        """Start no more calls. Those in flight are saved. Starting it again continues it."""
        self._stop(BatchState.PAUSED, "It was paused on request. Start it again to continue.")

    def cancel(self) -> None:
        """Give up the rows that are not finished. Their checkpoints are kept, in case it is started again."""
        self._stop(BatchState.CANCELLED, "")

    def delete(self) -> None:
        """Remove its rows, checkpoints and results."""
        with self._database.writing() as tx:
            batches.delete(tx, self._id)

    def _stop(self, state: BatchState, reason: str) -> None:
        with self._database.writing() as tx:
            batches.lock(tx, [self._id])
            batch = self._batch(tx)
            if batch.state in (BatchState.FINISHED, BatchState.CANCELLED):
                return
            if state == BatchState.CANCELLED:
                tickets.supersede(tx, batch.id)
                runs.put_back(tx, batch, RunState.RUNNING)
            batches.change(tx, {"id": batch.id, "state": state.value, "reason": as_json(reason)})

    def _batch(self, tx: Transaction) -> Row:
        if batch := batches.get(tx, self._id):
            return batch
        raise UsageError(f"'{self.name}' has been deleted.")

    def _until(self, look: Callable[[], T | None], timeout: float | None, poll_seconds: float = POLL_SECONDS) -> T:
        """Look whenever there is news of the batch, until there is an answer."""
        deadline, news = self._deadline(timeout), SimpleQueue[Any]()
        with self._deployment.courier.broker.listening(self._id, news.put):
            while (answer := self._look(look, deadline)) is None:
                with suppress(Empty):
                    news.get(timeout=max(0, min(poll_seconds, deadline - monotonic())))
        return answer

    async def _auntil(
        self, look: Callable[[], T | None], timeout: float | None, poll_seconds: float = POLL_SECONDS
    ) -> T:
        deadline, news, loop = self._deadline(timeout), asyncio.Event(), asyncio.get_running_loop()
        broker = await asyncio.to_thread(lambda: self._deployment.courier.broker)
        with broker.listening(self._id, lambda _: loop.call_soon_threadsafe(news.set)):
            while (answer := await asyncio.to_thread(lambda: self._look(look, deadline))) is None:
                with suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), min(poll_seconds, deadline - monotonic()))
                news.clear()
        return answer

    def _deadline(self, timeout: float | None) -> float:
        if current_job.get(None):
            raise UsageError(
                "A stage must not wait for other durable work, which may need its slot. Call the agent directly."
            )
        return float("inf") if timeout is None else monotonic() + timeout

    def _look(self, look: Callable[[], T | None], deadline: float) -> T | None:
        with suppress(StoreUnavailable):
            if (answer := look()) is not None:
                return answer
            if monotonic() - self._chores_at > CHORE_SECONDS:
                self._chores_at = monotonic()
                self._deployment.keep_broker_alive()
                if self._flow and self._provides_worker:
                    self._deployment.provide_worker(self._flow, None if self._as_started.submitted else self.name)
                self._deployment.check_for_strangers(self._as_started)
        if monotonic() >= deadline:
            raise TimeoutError(f"'{self.name}' has not finished yet. It is still running.")
        return None

    def _refuse_if_paused(self, batch: Row) -> None:
        if batch.state == BatchState.PAUSED:
            raise BatchPaused(f"'{self.name}' is paused. {loads(batch.reason)}")

    def _envelope(self, batch: Row, run: Row, result: Result) -> Envelope:
        if run.state not in (RunState.DONE, RunState.FAILED):
            result.outcome.error = Outcome.failed("Cancelled", "It was cancelled before it finished.").error
        return Envelope.of(result.outcome, task_of(batch, run)[0], result.steps, batch.pipeline, str(run.id))

    def _replay(self, batch: Row, run: Row) -> None:
        """Sessions and `verbose` listen in the caller's process, so they hear of a durable run when it is read."""
        if self._flow and self._flow.is_observed and self._flow.hash == batch.flow:
            with self._database.reading() as tx:
                rows = checkpoints.since(tx, [run.id], 0, inner_too=True)
            planner_for(self._flow, batch, run, inside=True, observed=True).feed(map(checkpoints.outcome_of, rows))


async def in_threads(items: Iterator[T]) -> AsyncIterator[T]:
    """The async form of a blocking iterator."""
    while step := await asyncio.to_thread(list, islice(items, 1)):
        yield step[0]
