"""What a batch and a submitted run have in common: being waited for, steered, and turned into Envelopes."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from lazybridge_worker.client import sheets
from lazybridge_worker.client.deployment import Deployment, hosts
from lazybridge_worker.client.launch import Launch
from lazybridge_worker.client.records import check_not_replaced
from lazybridge_worker.client.status import Status, read_status
from lazybridge_worker.client.waiting import Drafts, Waiting
from lazybridge_worker.codec import loads
from lazybridge_worker.errors import BatchPaused, StoreUnavailable, UsageError
from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.values import Outcome
from lazybridge_worker.runtime import control
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.locked_batch import LockedBatch
from lazybridge_worker.runtime.rows import planner_for, task_of
from lazybridge_worker.runtime.stage_context import current_stage
from lazybridge_worker.runtime.waiting import expire
from lazybridge_worker.store import batches, checkpoints, submissions, waits
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.results import Result
from lazybridge_worker.store.runs import RunRow
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import BatchState

T = TypeVar("T")
POLL_SECONDS = 0.5  # only in case a notice is lost
CHORE_SECONDS = 1.0


_heard: WeakKeyDictionary[Flow, set[tuple[str, int]]] = WeakKeyDictionary()  # the runs that its watchers were told of


class Asked(NamedTuple):
    """What the caller that started a batch asked for."""

    limit: int | None = None  # only so many of its first rows
    command_owner: str | None = None  # set by a command, which starts its own workers or leaves the work to a fleet


class Handle:
    def __init__(
        self, deployment: Deployment, batch: BatchRow, flow: Flow | None = None, asked: Asked | None = None
    ) -> None:
        """With no request it was only looked up, and follows whatever is run under its name."""
        self.name: str = batch.name
        self._deployment, self._database, self._id = deployment, deployment.database, batch.id
        self._flow, self._as_started, self._asked = flow, batch, asked
        self._limit = asked.limit if asked else None
        self._chores_at = monotonic()

    def status(self) -> Status:
        """Its state, rows, cost and errors, as they are now."""
        with self._database.reading() as tx:
            return read_status(self._database, tx, self._batch(tx), self._limit)

    def waiting(self) -> Iterator[Waiting]:
        """The drafts that wait for a person now, in their rows' order. Each has `approve` and `reject`."""
        return iter(Drafts(self._database, self._batch, self._go_on))

    def awaiting(self) -> AsyncIterator[Waiting]:
        """The async form of `waiting`."""
        return Drafts(self._database, self._batch, self._go_on).stream()

    def write_sheet(self, path: str | os.PathLike[str]) -> int:
        """Write those drafts to a .csv, .tsv or .xlsx file to fill in, if there are any. Returns how many."""
        return sheets.write_sheet(self._database, path, self.waiting())

    def apply_sheet(self, path: str | os.PathLike[str]) -> sheets.Applied:
        """Record a sheet's decisions. If a line cannot be read, it raises UsageError and records none."""
        applied = sheets.apply_sheet(self._database, self._id, path)
        self._go_on()
        return applied

    def _go_on(self) -> None:
        """After a decision, for a batch that this program started, and whose pipeline it may have stopped serving."""
        deployment, flow, asked = self._deployment, self._flow, self._asked
        with self._database.reading() as tx:
            batch = batches.get(tx, self._id)
        if flow and asked and batch and (batch.state, batch.flow) == (BatchState.ACTIVE, flow.hash):
            owner = deployment.provide_worker(flow) if asked.command_owner is None else asked.command_owner
            if owner:
                Launch(deployment, flow, owner).take_back(batch, asked.limit)

    def _expire(self) -> None:
        """No worker may be left to notice."""
        if self._flow and self._flow.has_timed_approvals:
            with self._database.reading() as tx:
                is_overdue = bool(waits.overdue(tx, self._id, 1))
            if is_overdue:
                with self._database.writing() as tx:
                    expire(tx, [self._id])
                self._go_on()

    def pause(self) -> None:
        """Start no more calls. Those in flight are saved. Starting it again continues it."""
        self._change(lambda _, batch: batch.pause("It was paused on request. Start it again to continue."))

    def cancel(self) -> None:
        """Give up the rows that are not finished. Their checkpoints are kept, in case it is started again."""
        self._change(control.cancel)
        with self._database.reading() as tx:
            batch = self._batch(tx)
        if batch.deadline and batch.state == BatchState.CANCELLED:
            from lazybridge_worker.client.deadlines import stop_at_provider

            stop_at_provider(self._database, self._id, self._flow)

    def delete(self) -> None:
        """Remove its rows, checkpoints and results. What it has at a provider is cancelled and cleaned up first."""
        with self._database.reading() as tx:
            is_at_provider = bool(submissions.still_open(tx, self._id))
        if is_at_provider:
            self.cancel()
        with self._database.writing() as tx:
            batches.lock(tx, [self._id])
            if submissions.still_open(tx, self._id):
                raise UsageError(
                    f"'{self.name}' is not deleted, since a provider still has its calls. Try again in a few minutes."
                )
            batches.delete(tx, self._id)

    def _change(self, change: Callable[[Changes, LockedBatch], None]) -> None:
        with self._database.writing() as tx:
            batches.lock(tx, [self._id])
            changes = Changes(tx, [self._batch(tx)])
            change(changes, changes.batches[self._id])
            changes.save()

    def _batch(self, tx: Transaction) -> BatchRow:
        if not (batch := batches.get(tx, self._id)):
            raise UsageError(f"'{self.name}' has been deleted.")
        if self._asked:
            check_not_replaced(self._as_started, batch)
        return batch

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
        if current_stage.get(None):
            raise UsageError(
                "A stage must not wait for other durable work, which may need its slot. Call the agent directly."
            )
        self._deployment.bursts.hurry()
        self._tell_hosts()
        return float("inf") if timeout is None else monotonic() + timeout

    def _tell_hosts(self) -> None:
        for host in hosts:
            host.while_waiting(self._deployment, self._id)

    def _look(self, look: Callable[[], T | None], deadline: float) -> T | None:
        with suppress(StoreUnavailable):
            self._expire()
            if (answer := look()) is not None:
                return answer
            if monotonic() - self._chores_at > CHORE_SECONDS:
                self._chores_at = monotonic()
                self._deployment.keep_broker_alive()
                self._keep_it_served()
                self._tell_hosts()
        if monotonic() >= deadline:
            raise TimeoutError(f"'{self.name}' has not finished yet. It is still running.")
        return None

    def _keep_it_served(self) -> None:
        """Its fleet may have gone, or a later command may have taken it over and then ended."""
        deployment, flow, asked = self._deployment, self._flow, self._asked
        with self._database.reading() as tx:
            batch = self._batch(tx)
            if batch.state != BatchState.ACTIVE or deployment.has_workers(tx, batch):
                return
        if flow and asked:
            owner = deployment.provide_worker(flow) if asked.command_owner is None else asked.command_owner
            if owner and owner != batch.owner:
                return Launch(deployment, flow, owner).take_back(batch, asked.limit)
        deployment.check_for_strangers(batch)

    def _refuse_if_paused(self, batch: BatchRow) -> None:
        if batch.state == BatchState.PAUSED:
            raise BatchPaused(f"'{self.name}' is paused. {loads(batch.reason)}")

    def _envelope(self, batch: BatchRow, run: RunRow, result: Result) -> Envelope:
        outcome = self._outcome(run, result)
        return Envelope.of(outcome, task_of(batch, run)[0], result.steps, batch.pipeline, str(run.id))

    @staticmethod
    def _outcome(run: RunRow, result: Result) -> Outcome:
        if not run.has_result:
            result.outcome.error = Outcome.failed("Cancelled", "It was cancelled before it finished.").error
        return result.outcome

    def _replay(self, batch: BatchRow, run: RunRow) -> None:
        """Sessions and `verbose` listen in the caller's process, so they hear of a durable run when it is read."""
        if self._flow and self._flow.hash == batch.flow and self._is_news(run):
            with self._database.reading() as tx:
                rows = checkpoints.since(tx, [run.id], 0, inner_too=True)
            planner_for(self._flow, batch, run, inside=True, observed=True).feed(map(checkpoints.outcome_of, rows))

    def _is_news(self, run: RunRow) -> bool:
        """Whether the flow has watchers that have not heard of this run. They are then taken to have."""
        if not (self._flow and self._flow.is_observed):
            return False
        heard, told = _heard.setdefault(self._flow, set()), (run.identity, run.generation)
        is_news = told not in heard
        heard.add(told)
        return is_news
