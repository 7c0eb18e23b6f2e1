"""A batch of rows."""

import os
import secrets
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lazybridge_worker.client import deployment as deployments
from lazybridge_worker.client.handle import Handle
from lazybridge_worker.client.intake import Intake
from lazybridge_worker.client.interrupts import pausing_if_interrupted
from lazybridge_worker.client.launch import Launch, Limits, check_name
from lazybridge_worker.client.project import Project
from lazybridge_worker.client.records import Pages, Trace, columns_of, read_records, read_trace
from lazybridge_worker.client.status import Status, read_status
from lazybridge_worker.codec import digest
from lazybridge_worker.errors import UsageError
from lazybridge_worker.files import check_output, write_records
from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.runtime.rows import spec_of
from lazybridge_worker.store import batches, tickets
from lazybridge_worker.store.sql import Row
from lazybridge_worker.store.tables import BatchState, TicketState

PAGE_POLL_SECONDS = 0.1


class Started(NamedTuple):
    limits: Limits
    input_path: str | None
    command: Mapping[str, Any]  # what the command line noted, if it was that


class Batch(Handle):
    progress: bool | None = None  # whether waiting shows a bar; by default it does on a terminal or in a notebook

    def as_started(self) -> Started:
        batch = self._stored()
        spec = spec_of(batch.spec)
        return Started(Limits.of(batch), spec.get("input"), spec.get("command") or {})

    def project(self) -> Project:
        """Where its pipeline, input and output are, now that the folder may have been copied or moved."""
        started = self.as_started()
        return Project(self._database.path, started.command, started.input_path)

    def wait(self, timeout: float | None = None) -> Status:
        """Until it is finished, paused or cancelled, and the calls in flight are saved."""
        with pausing_if_interrupted(self.name, self._pause_if_ours), self._showing_progress():
            self._until(self._at_rest, timeout)
        return self.status()

    async def finished(self, timeout: float | None = None) -> Status:
        """The async form of `wait`."""
        with pausing_if_interrupted(self.name, self._pause_if_ours), self._showing_progress():
            await self._auntil(self._at_rest, timeout)
        return self.status()

    def results(self) -> Iterator[Envelope]:
        """One for each row, in input order, each as soon as it is ready. Raises BatchPaused if the batch pauses."""
        pages = Pages(self._database, self._stored())
        with pausing_if_interrupted(self.name, self._pause_if_ours), self._showing_progress():
            while pages.position < pages.batch.total:
                yield from self._until(lambda: self._next(pages), None, PAGE_POLL_SECONDS)

    async def aresults(self) -> AsyncIterator[Envelope]:
        pages = Pages(self._database, self._stored())
        with pausing_if_interrupted(self.name, self._pause_if_ours), self._showing_progress():
            while pages.position < pages.batch.total:
                for envelope in await self._auntil(lambda: self._next(pages), None, PAGE_POLL_SECONDS):
                    yield envelope

    def records(self) -> Iterator[dict[str, Any]]:
        """One for each row as it stands now, as `export` writes them."""
        return read_records(self._database, self._stored())

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the results so far. The extension picks the format."""
        batch = self._stored()
        check_output(path, spec_of(batch.spec).get("input"))
        check_output(path, self.project().input())
        if batch.loaded < batch.total:
            raise UsageError(f"Only {batch.loaded:,} of the {batch.total:,} rows of '{self.name}' are stored so far.")
        renamed, added = columns_of(batch)
        write_records(path, [*renamed.values(), *added], read_records(self._database, batch))

    def show(self, row: int) -> Trace:
        """Every call made for one row. Rows count from 1."""
        with self._database.reading() as tx:
            return read_trace(tx, self._batch(tx), row)

    def resume(self, **limits: Any) -> "Batch":
        """Continue, retrying failed rows. Takes any of `concurrency`, `max_cost`, `rpm` and `tpm` to change."""
        if self._flow is None:
            raise UsageError(f"Resuming needs the pipeline. Call pipeline.resume({self.name!r}).")
        return resume_batch(self._flow, self.name, limits, self._provides_worker)

    def _stored(self) -> Row:
        with self._database.reading() as tx:
            return self._batch(tx)

    def _pause_if_ours(self) -> bool:
        """A fleet's batch is not this process's to stop."""
        worker, batch = self._deployment.worker, self._stored()
        if not worker or batch.state != BatchState.ACTIVE or batch.name not in (worker.runner.heartbeat.only or ()):
            return False
        self.pause()
        return True

    def _next(self, pages: Pages) -> list[Envelope] | None:
        page = pages.read(only_finished=pages.batch.state != BatchState.CANCELLED)
        if not page and pages.batch.state == BatchState.PAUSED and self._at_rest():
            page = pages.read(only_finished=True)
            if not page:
                self._refuse_if_paused(pages.batch)
        for run, _ in page:
            self._replay(pages.batch, run)
        return [self._envelope(pages.batch, run, result) for run, result in page] or None

    def _at_rest(self) -> bool | None:
        with self._database.reading() as tx:
            batch = self._batch(tx)
            if batch.state != BatchState.PAUSED:
                return batch.state != BatchState.ACTIVE or None
            calling = any(state == TicketState.CLAIMED for _, state, _ in tickets.count(tx, [batch.id]))
            return not calling or not self._deployment.has_workers(tx, batch) or None

    def _showing_progress(self) -> AbstractContextManager[object]:
        if self.progress is False:
            return nullcontext()
        from lazybridge_worker.client.progress import showing_progress  # Rich is slow to import

        return showing_progress(self.status, self.progress)


def default_name(pipeline: str, path: str | None) -> str:
    """The same for the same file, so that running it again resumes. Other input has nothing to be known by."""
    if path is None or path == "-":
        return f"{pipeline}-{secrets.token_hex(4)}"
    return f"{pipeline}-{Path(path).stem}-{digest(os.path.relpath(os.path.realpath(path)))[:4]}"


def start_batch(
    flow: Flow,
    intake: Intake,
    name: str,
    limits: Limits,
    fresh: bool = False,
    provides_worker: bool = True,
    command: Mapping[str, Any] | None = None,
) -> Batch:
    """With `provides_worker`, this process does the work if nobody else will."""
    with closing(intake.spool):
        check_name(name, "The batch's name")
        limits.check(flow)
        deployment = deployments.current()
        if provides_worker:
            deployment.provide_worker(flow, name, limits.concurrency)
        return Batch(
            deployment,
            Launch(deployment, flow, name, not provides_worker).rows(intake, limits, fresh, command),
            flow,
            provides_worker,
        )


def resume_batch(
    flow: Flow,
    name: str,
    limits: Mapping[str, Any],
    provides_worker: bool = True,
    command: Mapping[str, Any] | None = None,
) -> Batch:
    """From the stored rows, under the flow as it is now. `limits` are changes to the stored ones."""
    deployment = deployments.current()
    changed = replace(open_batch(name).as_started().limits, **limits)
    changed.check(flow)
    if provides_worker:
        deployment.provide_worker(flow, name, changed.concurrency)
    return Batch(
        deployment,
        Launch(deployment, flow, name, not provides_worker).stored_rows(changed, command),
        flow,
        provides_worker,
    )


def open_batch(name: str) -> Batch:
    """A batch by its name, or a submitted run by PIPELINE/KEY. Nothing is started."""
    deployment = deployments.current()
    with deployment.database.reading() as tx:
        if batch := batches.named(tx, check_name(name, "The batch's name")):
            return Batch(deployment, batch)
        known = ", ".join(batch.name for batch in batches.listed(tx)[-5:])
    raise UsageError(
        f"There is no batch named {name!r}. " + (f"The latest are: {known}." if known else "The store has none.")
    )


def list_batches() -> list[Status]:
    database = deployments.current().database
    with database.reading() as tx:
        return [read_status(database, tx, batch) for batch in batches.listed(tx)]


def count_submitted() -> dict[str, int]:
    """Submitted runs, by state."""
    with deployments.current().database.reading() as tx:
        return batches.count_submitted(tx)


def delete_older_than(seconds: float) -> int:
    """Delete the batches and submitted runs that nothing has touched for that long, unless a worker is at them."""
    deployment = deployments.current()
    with deployment.database.reading() as tx:
        old = batches.idle_since(tx, tx.now - seconds)
        old = [batch for batch in old if batch.state != BatchState.ACTIVE or not deployment.has_workers(tx, batch)]
    for start in range(0, len(old), 100):
        with deployment.database.writing() as tx:
            for batch in old[start : start + 100]:
                batches.delete(tx, batch.id)
    return len(old)
