"""A batch of rows."""

import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, Unpack

from lazybridge_worker.client import deployment as deployments
from lazybridge_worker.client.explode import exploded
from lazybridge_worker.client.handle import Asked, Handle
from lazybridge_worker.client.intake import Intake, Source
from lazybridge_worker.client.interrupts import pausing_if_interrupted
from lazybridge_worker.client.launch import Launch
from lazybridge_worker.client.limits import LimitOptions, Limits
from lazybridge_worker.client.names import check_kind, check_name
from lazybridge_worker.client.project import Project
from lazybridge_worker.client.records import (
    Pages,
    Statuses,
    Table,
    Trace,
    checked_statuses,
    columns_of,
    input_types,
    read_records,
    read_trace,
)
from lazybridge_worker.client.redo import RedoRequest, RowChoice, Stages
from lazybridge_worker.client.reruns import tell
from lazybridge_worker.client.status import Status, read_status
from lazybridge_worker.errors import UsageError
from lazybridge_worker.files import check_output, to_frames, write_records
from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.options import Amount, Count, check_names, check_values, checked
from lazybridge_worker.runtime.deadlines.deadline import BatchDeadline, By
from lazybridge_worker.runtime.rows import spec_of
from lazybridge_worker.store import batches, runs, submissions, tickets
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.states import BatchState, RunState

PAGE_POLL_SECONDS = 0.1


class Started(NamedTuple):
    limits: Limits
    input_path: str | None
    command: Mapping[str, Any]  # what the command line noted, if it was that


class Batch(Handle):
    """Rows that are run durably. It is what `batch`, `resume` and `open_batch` return."""

    progress: bool | None = None  # whether waiting shows a bar; by default it does on a terminal or in a notebook
    _has_told = False

    def causes(self) -> list[str]:
        """Why stages have run again since its last start, a line for each cause."""
        return list(spec_of(self._stored().spec).get("causes", ()))

    def as_started(self) -> Started:
        """The limits, input and command that it was last started with."""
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
        pages = Pages(self._database, self._stored(), self._limit)
        with pausing_if_interrupted(self.name, self._pause_if_ours), self._showing_progress():
            while pages.position < pages.end:
                yield from self._until(lambda: self._next(pages), None, PAGE_POLL_SECONDS)

    async def aresults(self) -> AsyncIterator[Envelope]:
        """The async form of `results`."""
        pages = Pages(self._database, self._stored(), self._limit)
        with pausing_if_interrupted(self.name, self._pause_if_ours), self._showing_progress():
            while pages.position < pages.end:
                for envelope in await self._auntil(lambda: self._next(pages), None, PAGE_POLL_SECONDS):
                    yield envelope

    def records(self, *, status: Statuses = None, explode: bool = False) -> Iterator[dict[str, Any]]:
        """One for each row as it stands now, as `export` writes them. `status` selects rows, as "failed" does.

        With `explode` there is one for each item of a row's list, with the row's columns, its place and its own steps.
        """
        return self._table(checked_statuses(status), explode).records

    def export(self, path: str | os.PathLike[str], *, status: Statuses = None, explode: bool = False) -> None:
        """Write the results so far, or those rows with that `status`. The extension picks the format.

        `explode` writes a record for each item, as `records` does.
        """
        batch, statuses = self._stored(), checked_statuses(status)
        check_output(path, spec_of(batch.spec).get("input"))
        check_output(path, self.project().input())
        if batch.loaded < min(self._limit or batch.total, batch.total):
            raise UsageError(f"Only {batch.loaded:,} of the {batch.total:,} rows of '{self.name}' are stored so far.")
        names, types, records = self._table(statuses, explode)
        write_records(path, names, records, types, statuses)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page about it as it stands now: totals, stages, errors, and rows with their traces."""
        from lazybridge_worker.client.report import write_report  # Jinja and Rich are slow to import

        write_report(path, [self])

    def to_pandas(self, *, status: Statuses = None, explode: bool = False, wait: bool = True) -> Any:
        """Its records as a pandas DataFrame, once it has ended. Raises BatchPaused if it pauses."""
        return self._frame("pandas", to_frames.to_pandas, status, explode, wait)

    def to_polars(self, *, status: Statuses = None, explode: bool = False, wait: bool = True) -> Any:
        """Its records as a Polars DataFrame, once it has ended. Raises BatchPaused if it pauses."""
        return self._frame("polars", to_frames.to_polars, status, explode, wait)

    def show(self, row: int) -> Trace:
        """Every call made for one row. Rows count from 1."""
        with self._database.reading() as tx:
            return read_trace(tx, self._batch(tx), row)

    def resume(
        self, *, redo: Stages | None = None, rows: RowChoice | None = None, **limits: Unpack[LimitOptions]
    ) -> "Batch":
        """Continue, retrying failed rows. Takes any of `concurrency`, `max_cost`, `rpm`, `tpm` and `by`."""
        if self._flow is None:
            raise UsageError(f"Resuming needs the pipeline. Call pipeline.resume({self.name!r}).")
        return resume_batch(self._flow, self.name, limits, redo=RedoRequest.of(redo, rows))

    def finish_by(self, by: By | None) -> None:
        """Set or change its deadline while it runs. None lifts it, and what is at a provider then goes live."""
        from lazybridge_worker.client.deadlines import change

        self._change(lambda changes, batch: change(changes.tx, batch.row, by, BatchDeadline.of(batch.row).asked))

    def __repr__(self) -> str:
        return f"Batch({self.name!r})"

    def _repr_html_(self) -> str:
        from lazybridge_worker.display.notebook import PREVIEW_ROWS, batch_html  # Rich is slow to import

        names, _, records = self._table([])
        return batch_html(self.status(), names, list(islice(records, PREVIEW_ROWS)))

    def _table(self, statuses: list[str], explode: bool = False) -> Table:
        if explode:
            return exploded(Pages(self._database, self._stored(), self._limit), statuses)
        with self._database.reading() as tx:
            batch = self._batch(tx)
            columns = columns_of(tx, batch, self._limit)
        records = read_records(self._database, batch, self._limit, columns, statuses)
        return Table(columns.names, input_types(spec_of(batch.spec), columns.renamed) | columns.details.types, records)

    def _frame(self, library: str, build: Callable[..., Any], status: Statuses, explode: bool, wait: bool) -> Any:
        statuses = checked_statuses(status)
        to_frames.require_library(library)
        if wait:
            self.wait()
            self._refuse_if_paused(self._stored())
        names, types, records = self._table(statuses, explode)
        return build(names, records, types)

    def _stored(self) -> BatchRow:
        with self._database.reading() as tx:
            return self._batch(tx)

    def _pause_if_ours(self) -> bool:
        """A fleet's batch is not this process's to stop."""
        worker, batch = self._deployment.worker, self._stored()
        if not worker or batch.state != BatchState.ACTIVE or batch.owner != worker.owner:
            return False
        self.pause()
        return True

    def _next(self, pages: Pages) -> list[Envelope] | None:
        page = pages.read(only_finished=pages.batch.state != BatchState.CANCELLED)
        self._tell_fleets_causes(pages.batch)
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
            self._tell_fleets_causes(batch)
            if batch.state == BatchState.ACTIVE and batch.unchecked:
                return None
            if batch.state == BatchState.PAUSED:
                calling = any(group.worker for group in tickets.count_by_stage(tx, batch.id))
                return not calling or not self._deployment.has_workers(tx, batch) or None
            if batch.state == BatchState.ACTIVE and self._limit and self._limit < batch.selected:  # of a wider run
                states = RunState.DONE, RunState.FAILED, RunState.SKIPPED
                ended = (runs.count(tx, batch, self._limit, state) for state in states)
                return sum(ended) == self._limit or None
            return batch.state != BatchState.ACTIVE or None

    def _tell_fleets_causes(self, batch: BatchRow) -> None:
        if self._asked and self._as_started.unchecked and not (batch.unchecked or self._has_told):
            self._has_told = True
            tell(spec_of(batch.spec).get("causes", [])[len(spec_of(self._as_started.spec).get("causes", ())) :])

    def _showing_progress(self) -> AbstractContextManager[object]:
        if self.progress is False:
            return nullcontext()
        from lazybridge_worker.display.progress import showing_progress  # Rich is slow to import

        return showing_progress(self.status, self.progress)


class Command(NamedTuple):
    """The command that starts a batch. It provides the workers, where a program has its own provided for it."""

    owner: str
    notes: Mapping[str, Any]  # kept for `resume`


def check_limit(limit: Count | None) -> int | None:
    check_values("The batch", {"limit": limit}, check_limit)
    return limit


def read_input(
    flow: Flow, name: str, source: Source, column: str | None, limit: int | None, attach: str | None = None
) -> Intake:
    """A limit selects rows. It never reads fewer than the batch has, which would shrink it."""
    stored = _named(name) if check_limit(limit) else None
    return Intake(flow, source, column, max(limit, stored.total) if limit and stored else limit, attach)


def start_batch(
    flow: Flow,
    intake: Intake,
    name: str,
    limits: Mapping[str, Any],
    limit: int | None = None,
    fresh: bool = False,
    command: Command | None = None,
    redo: RedoRequest | None = None,
) -> Batch:
    """Of the limits that are not given, only the budget stays as it was."""
    with closing(intake.spool):
        check_kind(stored := _named(name), flow)
        checked = Limits(**{"max_cost": stored.max_cost if stored else None, **limits})
        launch, asked = _prepare(flow, checked, command), Asked(limit, command.owner if command else None)
        batch = launch.rows(name, intake, checked, limit, fresh, command.notes if command else None, redo)
        return Batch(deployments.current(), batch, flow, asked)


def resume_batch(
    flow: Flow, name: str, limits: Mapping[str, Any], command: Command | None = None, redo: RedoRequest | None = None
) -> Batch:
    """From the stored rows, under the flow as it is now. `limits` are changes to the stored ones."""
    check_names("resume", limits, LimitOptions.__annotations__)
    check_kind(stored := open_batch(name)._as_started, flow)
    changed = replace(Limits.of(stored), **limits)
    batch = _prepare(flow, changed, command).stored_rows(stored, changed, command.notes if command else None, redo)
    return Batch(deployments.current(), batch, flow, Asked(None, command.owner if command else None))


def _prepare(flow: Flow, limits: Limits, command: Command | None) -> Launch:
    limits.check(flow)
    deployment = deployments.current()
    owner = command.owner if command else deployment.provide_worker(flow, limits.concurrency)
    return Launch(deployment, flow, owner, by_command=bool(command))


def _named(name: str) -> BatchRow | None:
    with deployments.current().database.reading() as tx:
        return batches.named(tx, check_name(name, "The batch's name"))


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
    """The status of every batch in the store, oldest first."""
    database = deployments.current().database
    with database.reading() as tx:
        return [read_status(database, tx, batch) for batch in batches.listed(tx)]


def count_submitted() -> dict[str, int]:
    """Submitted runs, by state."""
    with deployments.current().database.reading() as tx:
        return batches.count_submitted(tx)


@checked()
def delete_older_than(seconds: Amount) -> int:
    """Delete the batches and submitted runs that nothing has touched for that long, unless a worker is at them."""
    deployment = deployments.current()
    with deployment.database.reading() as tx:
        old = batches.idle_since(tx, tx.now - seconds)
        old = [batch for batch in old if batch.state != BatchState.ACTIVE or not deployment.has_workers(tx, batch)]
        old = [batch for batch in old if not (batch.deadline and submissions.still_open(tx, batch.id))]
    for start in range(0, len(old), 100):
        with deployment.database.writing() as tx:
            for batch in old[start : start + 100]:
                batches.delete(tx, batch.id)
    return len(old)
