"""One submitted task."""

import asyncio
import secrets
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import Any

from lazybridge_worker.client import deployment as deployments
from lazybridge_worker.client.handle import POLL_SECONDS, Asked, Handle
from lazybridge_worker.client.names import name_under_key, submitted_name
from lazybridge_worker.client.submitting import NewTask, TaskLaunch
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.flow.events import Event, cut_short
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.runtime.rows import planner_for
from lazybridge_worker.store import batches, checkpoints, results, runs
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.results import Result
from lazybridge_worker.store.runs import RunRow
from lazybridge_worker.store.states import BatchState

Narrator = Callable[[Iterable[Event]], Iterator[Event]]
Ending = tuple[BatchRow, RunRow, Result]


class Run(Handle):
    """One task that is run durably. It is what `submit` and `find` return."""

    key: str
    _narrate: Narrator

    def done(self) -> bool:
        """Whether it has finished or been cancelled."""
        with self._database.reading() as tx:
            return self._batch(tx).state in (BatchState.FINISHED, BatchState.CANCELLED)

    def result(self, timeout: float | None = None) -> Envelope:
        """Wait for it. Raises BatchPaused if it cannot go on, as with a revoked key, and TimeoutError."""
        return self._heard(*self._until(self._ending, timeout))

    async def aresult(self, timeout: float | None = None) -> Envelope:
        """The async form of `result`."""
        return self._heard(*await self._auntil(self._ending, timeout))

    def _heard(self, batch: BatchRow, run: RunRow, result: Result) -> Envelope:
        self._replay(batch, run)
        return self._envelope(batch, run, result)

    def _ending(self) -> Ending | None:
        with self._database.reading() as tx:
            batch = self._batch(tx)
            if batch.state == BatchState.ACTIVE:
                return None
            (run,) = runs.page(tx, batch, 0, 1)
            if not run.has_result:
                self._refuse_if_paused(batch)
            return batch, run, results.read(tx, [run])[0]

    def stream(self) -> Iterator[Event]:
        """Its events: first those that have already happened, then each as it happens."""
        return self._narrate(self._follow(threading.Event()))

    async def astream(self) -> AsyncIterator[Event]:
        """The async form of `stream`. It waits in a thread of its own, so the loop's executor is left free."""
        loop, events, abandoned = (
            asyncio.get_running_loop(),
            asyncio.Queue[Event | Exception | None](),
            threading.Event(),
        )

        def follow() -> None:
            with suppress(RuntimeError):  # the loop has closed
                try:
                    for event in self._narrate(self._follow(abandoned)):
                        loop.call_soon_threadsafe(events.put_nowait, event)
                    loop.call_soon_threadsafe(events.put_nowait, None)
                except Exception as error:
                    loop.call_soon_threadsafe(events.put_nowait, error)

        threading.Thread(target=copy_context().run, args=[follow], name="lazybridge-stream", daemon=True).start()
        try:
            while event := await events.get():
                if isinstance(event, Exception):
                    raise event
                yield event
        finally:
            abandoned.set()

    def _follow(self, abandoned: threading.Event) -> Iterator[Event]:
        """Plan the run again here, feeding it the workers' checkpoints as they appear."""
        assert self._flow
        with self._database.writing() as tx:
            batches.lock(tx, [self._id])
            batch = self._batch(tx)
            run = runs.page(tx, batch, 0, 1)[0]
            if batch.state == BatchState.ACTIVE:
                batch.watched = True
                batches.save(tx, [batch], ["watched"])
        events: list[Event] = []
        news, seen, deadline = SimpleQueue[Any](), 0, self._deadline(None)
        setting = {"inside": True, "observed": True, "streaming": True, "watchers": (events.append,)}
        planner = planner_for(self._flow, batch, run, **setting)

        def catch_up() -> Ending | None:
            nonlocal seen
            ending = self._ending()
            with self._database.reading() as tx:
                rows = checkpoints.since(tx, [run.id], seen, inner_too=True)
            seen = max((row.id for row in rows), default=seen)
            planner.feed(map(checkpoints.outcome_of, rows))
            return ending

        with self._deployment.courier.broker.listening(self._id, news.put):
            piece, ending = None, None
            while not ending:
                if abandoned.is_set():
                    return
                if not (piece and piece[0] in planner.due):
                    ending = self._look(catch_up, deadline)
                if piece and (call := planner.due.get(piece[0])):
                    call.hear(*piece[1:])
                yield from events
                events.clear()
                piece = None
                with suppress(Empty):
                    piece = news.get(timeout=0 if ending else POLL_SECONDS)
        self._is_news(ending[1])
        if planner.result is None:  # it waits, was cancelled, lost its worker, or ran under other code
            yield cut_short(batch.pipeline, self._outcome(*ending[1:]))


def submit(flow: Flow, task: NewTask, key: str | None, narrate: Narrator) -> Run:
    key = secrets.token_hex(8) if key is None else key
    deployment = deployments.current()
    batch = TaskLaunch(deployment, flow, deployment.provide_worker(flow)).task(key, task)
    return _handle(Run(deployment, batch, flow, Asked()), key, narrate)


def find(flow: Flow, key: str, narrate: Narrator) -> Run:
    """The run that was submitted under this key, as it stands. Nothing is started."""
    deployment = deployments.current()
    with deployment.database.reading() as tx:
        batch = batches.named(tx, name_under_key(tx, flow, key, batches.named(tx, submitted_name(flow, key))))
    if not batch or not batch.submitted:
        raise UsageError(f"Nothing was submitted to '{flow.name}' under the key {key!r}.")
    return _handle(Run(deployment, batch, flow), key, narrate)


def _handle(run: Run, key: str, narrate: Narrator) -> Run:
    run.key, run._narrate = key, narrate
    return run
