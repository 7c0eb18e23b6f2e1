"""One submitted task."""

import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from lazybridge_worker.client import deployment as deployments
from lazybridge_worker.client.handle import POLL_SECONDS, Handle, in_threads
from lazybridge_worker.client.launch import Launch, submitted_name
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.flow.events import Event
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.values import Outcome
from lazybridge_worker.runtime.rows import planner_for
from lazybridge_worker.store import batches, checkpoints, results, runs
from lazybridge_worker.store.results import Result
from lazybridge_worker.store.sql import Row
from lazybridge_worker.store.tables import BatchState

Narrator = Callable[[Iterable[Event]], Iterator[Event]]


class Run(Handle):
    key: str
    _narrate: Narrator
    _replayed = False

    def done(self) -> bool:
        with self._database.reading() as tx:
            return self._batch(tx).state in (BatchState.FINISHED, BatchState.CANCELLED)

    def result(self, timeout: float | None = None) -> Envelope:
        """Wait for it. Raises BatchPaused if it cannot go on, as with a revoked key, and TimeoutError."""
        return self._heard(*self._until(self._ending, timeout))

    async def aresult(self, timeout: float | None = None) -> Envelope:
        return self._heard(*await self._auntil(self._ending, timeout))

    def _heard(self, batch: Row, run: Row, result: Result) -> Envelope:
        if not self._replayed:
            self._replayed = True
            self._replay(batch, run)
        return self._envelope(batch, run, result)

    def _ending(self) -> tuple[Row, Row, Result] | None:
        with self._database.reading() as tx:
            batch = self._batch(tx)
            self._refuse_if_paused(batch)
            if batch.state == BatchState.ACTIVE:
                return None
            page = runs.page(tx, batch, 0, 1)
            finished = batch.state == BatchState.FINISHED
            return batch, page[0], results.read(tx, page)[0] if finished else Result(Outcome(), {})

    def stream(self) -> Iterator[Event]:
        """Its events: first those that have already happened, then each as it happens."""
        return self._narrate(self._follow())

    def astream(self) -> AsyncIterator[Event]:
        return in_threads(self.stream())

    def _follow(self) -> Iterator[Event]:
        """Plan the run again here, feeding it the workers' checkpoints as they appear."""
        assert self._flow
        with self._database.writing() as tx:
            batches.lock(tx, [self._id])
            batch = self._batch(tx)
            run = runs.page(tx, batch, 0, 1)[0]
            if batch.state == BatchState.ACTIVE:
                batches.change(tx, {"id": batch.id, "watched": True})
        events: list[Event] = []
        news, seen, deadline, self._replayed = SimpleQueue[Any](), 0, self._deadline(None), True
        setting = {"inside": True, "observed": True, "streaming": True, "watchers": (events.append,)}
        planner = planner_for(self._flow, batch, run, **setting)

        def catch_up() -> tuple[Row, Row, Result] | None:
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
                if not (piece and piece[0] in planner.due):
                    ending = self._look(catch_up, deadline)
                if piece and (call := planner.due.get(piece[0])):
                    call.hear(*piece[1:])
                yield from events
                events.clear()
                piece = None
                with suppress(Empty):
                    piece = news.get(timeout=0 if ending else POLL_SECONDS)
        if planner.result is None:  # it was cancelled, lost its worker, or ran under other code
            envelope = self._envelope(*ending)
            error = envelope.error and str(envelope.error)
            payload = {"stage": "", "path": (), "outermost": True, "output": envelope.output, "error": error}
            yield Event("agent_finish", batch.pipeline, payload)


def submit(
    flow: Flow, task: str, inputs: Mapping[str, str], key: str | None, narrate: Narrator, anew_if_done: bool = False
) -> Run:
    key = secrets.token_hex(8) if key is None else key
    name, deployment = submitted_name(flow, key), deployments.current()
    deployment.provide_worker(flow)
    return _handle(
        deployment, Launch(deployment, flow, name).task(task, inputs, anew_if_done), flow, key, narrate, True
    )


def find(flow: Flow, key: str, narrate: Narrator) -> Run:
    """The run that was submitted under this key, as it stands. Nothing is started."""
    deployment = deployments.current()
    with deployment.database.reading() as tx:
        batch = batches.named(tx, submitted_name(flow, key))
    if not batch or not batch.submitted:
        raise UsageError(f"Nothing was submitted to '{flow.name}' under the key {key!r}.")
    return _handle(deployment, batch, flow, key, narrate, False)


def _handle(
    deployment: deployments.Deployment, batch: Row, flow: Flow, key: str, narrate: Narrator, provides: bool
) -> Run:
    run = Run(deployment, batch, flow, provides)
    run.key, run._narrate = key, narrate
    return run
