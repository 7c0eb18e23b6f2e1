"""Starting a batch: storing its rows, and sending the first of its work."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from lazybridge_worker.client.deployment import Deployment
from lazybridge_worker.client.enclosing import MESSAGES
from lazybridge_worker.client.held_files import HeldFiles
from lazybridge_worker.client.intake import Intake, earlier_readings, reading_of
from lazybridge_worker.client.limits import Limits
from lazybridge_worker.client.older_replies import describe_older_replies
from lazybridge_worker.client.redo import RedoRequest
from lazybridge_worker.client.reruns import Rerun, plan_rerun, tell
from lazybridge_worker.errors import StageError, UsageError
from lazybridge_worker.flow.columns import folded
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.runtime import control
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.control import Start
from lazybridge_worker.runtime.dispatch import Dispatch
from lazybridge_worker.runtime.locked_batch import LockedBatch
from lazybridge_worker.runtime.loop import shared_loop
from lazybridge_worker.runtime.replays import Replays
from lazybridge_worker.runtime.rows import BatchSpec, Reading, spec_of
from lazybridge_worker.store import batches, runs, spool, waits
from lazybridge_worker.store import files as stored_files
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.sql import Transaction, as_json
from lazybridge_worker.store.states import BatchState

FIRST_ROWS = 100  # are sent from here, at once. The workers that claim them start the others.
Change = Callable[[Changes, LockedBatch], None]


class Launch:
    def __init__(self, deployment: Deployment, flow: Flow, owner: str, by_command: bool = False) -> None:
        self._deployment, self._flow, self._owner, self._by_command = deployment, flow, owner, by_command
        self._courier = deployment.courier

    def rows(
        self,
        name: str,
        intake: Intake,
        limits: Limits,
        limit: int | None,
        fresh: bool,
        command: Mapping[str, Any] | None,
        redo: RedoRequest | None = None,
    ) -> BatchRow:
        """Returns once every row is stored. Work begins with the first of them."""
        spec: BatchSpec = {"columns": list(intake.columns), "column": intake.column, "command": command}
        spec["input"] = intake.path and os.path.abspath(intake.path)
        spec["attach"], spec["encloses"] = intake.attach, intake.encloses
        spec["times"] = sorted(intake.times)
        if intake.drawn:
            spec["drawn"] = intake.drawn
        total = intake.spool.total
        asked = self._asked(intake.spool.digest, total, limit if limit and limit < total else None, fresh)
        sample = control.new_sample() if fresh and asked.row_limit else None  # for the selected rows alone

        def begin(changes: Changes, batch: LockedBatch) -> None:
            if not rerun.sets_aside and self._is_under_way(changes.tx, batch.row, asked):
                batch.row.max_cost = limits.max_cost
                return
            rerun.apply(changes, batch)
            self._start(changes, batch, spec, intake.reading, limits, asked)
            if sample:
                runs.resample(changes.tx, batch.row, 0, batch.row.selected, sample)

        def load(changes: Changes, batch: LockedBatch) -> None:
            row, first = batch.row, batch.row.loaded
            if row.input_version != started.input_version:
                raise UsageError(f"Batch '{name}' was replaced or deleted while its rows were being stored.")
            if first < stored + len(chunk):  # or the same command, run twice, is ahead
                runs.add(changes.tx, [runs.new(row, at, *each) for at, each in enumerate(chunk, stored) if at >= first])
                row.loaded = stored + len(chunk)
                if row.loaded == row.total:
                    waits.lift_unlisted(changes.tx, row)
                if sample:
                    runs.resample(changes.tx, row, first, row.selected, sample)

        self._find_earlier_runs(name, intake)
        rerun = self._rerun(name, redo, intake.spool, limit)
        spec["causes"] = rerun.causes
        started = self._transact(lambda tx: self._lock(tx, name, False), begin)
        stored = self._told_of_deadline(started).loaded
        for digests in intake.files.in_groups() if stored < total else ():  # before any row that needs them
            with self._deployment.database.writing() as tx:
                hold_files(tx, _lock_existing(tx, started), intake.files, digests)
        for chunk in intake.spool.chunks(started.sample, stored) if stored < total else ():
            self._transact(lambda tx: _lock_existing(tx, started), load)
            stored += len(chunk)
        return started

    def stored_rows(
        self, found: BatchRow, limits: Limits, command: Mapping[str, Any] | None, redo: RedoRequest | None = None
    ) -> BatchRow:
        rerun = self._rerun(found.name, redo) if redo or not found.submitted else None

        def begin(changes: Changes, batch: LockedBatch) -> None:
            row, spec = batch.row, spec_of(batch.row.spec).copy()
            if row.loaded < row.total:
                raise UsageError(f"Only {row.loaded:,} rows of '{row.name}' were stored. Run it again from its input.")
            if command:
                spec["command"] = command
            reading = Reading.unpack(spec["reading"])
            if not row.submitted:
                before, reading = reading, reading_of(self._flow, spec["columns"], spec["column"], spec.get("attach"))
                _check_still_enclosed(row, before, reading)
            if rerun:
                spec["causes"] = rerun.causes
                rerun.apply(changes, batch)
            self._start(changes, batch, spec, reading, limits, self._asked(row.digest, row.total, None, False))

        describe_older_replies(self._deployment.database, self._flow, found)
        return self._told_of_deadline(self._transact(lambda tx: _lock_existing(tx, found), begin))

    def take_back(self, started: BatchRow, limit: int | None) -> None:
        """For a batch that a later command took over, and has left unfinished."""

        def change(changes: Changes, batch: LockedBatch) -> None:
            if batch.is_active and not self._deployment.has_workers(changes.tx, batch.row):
                control.hand_over(changes, batch, self._owner)
                control.narrow(changes, batch, limit or batch.row.total)

        self._transact(lambda tx: _lock_existing(tx, started), change)

    def _rerun(
        self, name: str, redo: RedoRequest | None, rows: spool.Spool | None = None, limit: int | None = None
    ) -> Rerun:
        rerun = plan_rerun(self._deployment.database, self._flow, name, not self._owner, redo, rows, limit)
        tell(rerun.causes)
        return rerun

    def _told_of_deadline(self, started: BatchRow) -> BatchRow:
        if started.deadline:
            from lazybridge_worker.client.deadlines import hand_over_at_exit, plan_of

            with self._deployment.database.reading() as tx:
                tell(list(plan_of(tx, self._flow, started)))
            if self._owner and not self._by_command:
                hand_over_at_exit(self._deployment)
        return started

    def _asked(self, rows_digest: str, total: int, row_limit: int | None, fresh: bool) -> Start:
        return Start(self._flow.hash, rows_digest, total, self._owner, row_limit, fresh, self._by_command)

    def _is_under_way(self, tx: Transaction, batch: BatchRow, asked: Start) -> bool:
        """Then a run of its first rows only waits for them, and leaves the others running."""
        is_part = asked.row_limit and asked.row_limit < batch.selected and not (asked.fresh or asked.is_edit_of(batch))
        return bool(is_part) and batch.state == BatchState.ACTIVE and self._deployment.has_workers(tx, batch)

    def _start(
        self, changes: Changes, batch: LockedBatch, spec: BatchSpec, reading: Reading, limits: Limits, asked: Start
    ) -> None:
        earlier = [each._asdict() for each in earlier_readings(batch.row, reading)]
        readings = {"reading": reading._asdict(), "earlier_readings": earlier}
        batch.row.spec, batch.row.pipeline = as_json({**spec, **self._flow.spec, **readings}), self._flow.name
        limits.apply(changes.tx, batch.row, asked)
        control.start(changes, batch, asked)

    def _find_earlier_runs(self, name: str, intake: Intake) -> None:
        """An edit that reads one more column must not make every row a new one."""
        database = self._deployment.database
        with database.reading() as tx:
            batch = batches.named(tx, name)
        if batch:
            describe_older_replies(database, self._flow, batch)
        if batch and batch.digest != intake.spool.digest:
            for names in intake.renamings(batch):
                with database.writing() as tx:
                    batches.lock(tx, [batch.id])
                    runs.rename(tx, names)

    def _transact(self, lock: Callable[[Transaction], BatchRow], change: Change) -> BatchRow:
        return self._transact_all(lambda tx: [lock(tx)], lambda changes: change(changes, *changes.batches.values()))[0]

    def _transact_all(
        self, lock: Callable[[Transaction], list[BatchRow]], change: Callable[[Changes], None]
    ) -> list[BatchRow]:
        """Change those batches, and send whatever they then have room for."""
        flow, worker = self._flow, self._deployment.worker
        runner = worker.runner if worker and (worker.owner or "") == self._owner else None
        with self._deployment.database.writing() as tx:
            change(changes := Changes(tx, rows := lock(tx)))
            dispatch = Dispatch(changes, lambda _: flow, Replays(), runner.claimant() if runner else None)
            active = [row for row in rows if row.state == BatchState.ACTIVE and row.flow == flow.hash]
            if runner:
                for row in active:
                    runner.flows.prefer(flow, row.id, row.started_at)
            dispatch.fill((row.id for row in active), FIRST_ROWS)
            outgoing = dispatch.close()
        if runner:
            runner.expect(outgoing)
        self._send_soon(partial(runner.send if runner else self._courier.send, outgoing))
        return rows

    def _send_soon(self, send: Callable[[], None]) -> None:
        shared_loop().call_soon_threadsafe(send)

    def _lock(self, tx: Transaction, name: str, submitted: bool) -> BatchRow:
        batch = batches.lock_or_create(tx, name, submitted, self._flow.name, control.new_sample())
        if bool(batch.submitted) != submitted:
            raise UsageError(f"'{name}' is already the name of a {'batch' if submitted else 'submitted run'}.")
        return batch


def hold_files(tx: Transaction, batch: BatchRow, files: HeldFiles, digests: Iterable[str]) -> None:
    try:
        for each in sorted(digests):
            stored_files.hold(tx, batch.id, each, files.read)
    except StageError as error:
        raise UsageError(str(error)) from None


def _check_still_enclosed(batch: BatchRow, before: Reading, now: Reading) -> None:
    """Files and conversations are taken out of the rows as they are read, and only from the columns read then."""
    if (before.task, before.inputs, before.files) != (now.task, now.inputs, now.files):
        has_messages = any(folded(column) in MESSAGES for column in (now.task, *now.inputs.values()))
        if spec_of(batch.spec).get("encloses") or now.files or has_messages:
            raise UsageError(
                f"The pipeline now reads other columns of '{batch.name}', which has files or conversations. "
                "Run it again from its input, which reuses all that it paid for."
            )


def _lock_existing(tx: Transaction, batch: BatchRow) -> BatchRow:
    for locked in batches.lock(tx, [batch.id]):
        return locked
    raise UsageError(f"'{batch.name}' has been deleted.")
