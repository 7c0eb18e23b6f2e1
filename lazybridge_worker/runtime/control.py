"""What clients do to a batch: start it, for the first time or again, cancel it, and hand it to other workers."""

import secrets
from typing import NamedTuple

from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.deadlines import waking
from lazybridge_worker.runtime.faults import NO_TRIES
from lazybridge_worker.runtime.locked_batch import LockedBatch
from lazybridge_worker.store import checkpoints, lines, replies, results, runs, tallies, tickets, waits
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import BatchMove, TicketMove, TicketState

PAGE = 1000


class Start(NamedTuple):
    flow: str
    digest: str  # of the rows
    total: int
    owner: str
    row_limit: int | None = None
    fresh: bool = False
    by_command: bool = False  # then it was a person who killed the last one, and no stage is to blame

    def is_edit_of(self, batch: BatchRow) -> bool:
        return (self.flow, self.digest) != (batch.flow, batch.digest)


def new_sample() -> str:
    return secrets.token_hex(5)


def start(changes: Changes, batch: LockedBatch, asked: Start) -> None:
    """It is one operation, whatever has changed. New rows are then for the caller to add."""
    tx, row = changes.tx, batch.row
    all_fresh = asked.fresh and asked.row_limit is None
    new_rows, edited = all_fresh or asked.digest != row.digest, all_fresh or asked.is_edit_of(row)
    row.flow, row.row_limit, row.started_at, row.finished = asked.flow, asked.row_limit, tx.now, 0
    batch.start()
    if asked.fresh:
        row.replies_after = replies.new_number(tx.now)
        replies.withdraw(tx, row, asked.row_limit)
    if all_fresh and row.deadline:
        lines.withdraw(tx, row.id)
    if row.input_version:
        _set_failures_aside(tx, row, row.total if edited else row.selected)
        if edited or row.row_limit or _has_paused_rows(tx, row):
            _interrupt(changes, batch)
        if edited:
            _count_afresh(tx, batch)
        if not new_rows:
            runs.reset_all(tx, row) if edited else runs.retry_failed(tx, row)
        _hurry(changes, batch, asked.by_command)
        hand_over(changes, batch, asked.owner)
    row.owner = asked.owner
    if new_rows:
        row.digest, row.total, row.loaded, row.input_version = asked.digest, asked.total, 0, row.input_version + 1
    if all_fresh:
        row.sample = new_sample()


def _has_paused_rows(tx: Transaction, batch: BatchRow) -> bool:
    return bool(batch.waits) and not all(group.for_person for group in waits.count_by_stage(tx, batch.id))


def plan_again(changes: Changes, batch: LockedBatch) -> None:
    """Once checkpoints have been set aside. It is as after an edit."""
    tx, row = changes.tx, batch.row
    _set_failures_aside(tx, row, row.total)
    _interrupt(changes, batch)
    _count_afresh(tx, batch)
    runs.reset_all(tx, row)
    row.set_aside_at = tx.now


def _count_afresh(tx: Transaction, batch: LockedBatch) -> None:
    tallies.restart(tx, batch.row.id)
    batch.row.reuse_below = checkpoints.next_id(tx)
    batch.forget_evidence()


def cancel(changes: Changes, batch: LockedBatch) -> None:
    if batch.row.state in BatchMove.CANCEL.origins:
        _interrupt(changes, batch)
        waits.lift_all(changes.tx, batch.row)
        batch.cancel()


def hand_over(changes: Changes, batch: LockedBatch, owner: str) -> None:
    """Messages in the last owner's queues are left to it, and will be ignored."""
    if batch.row.owner != owner:
        batch.row.owner = owner
        for ticket in changes.track(tickets.of_batch(changes.tx, batch.row.id)):
            if ticket.state == TicketState.QUEUED:
                changes.recall(ticket)


def narrow(changes: Changes, batch: LockedBatch, row_limit: int) -> None:
    if row_limit < batch.row.selected:
        batch.row.row_limit = row_limit
        _interrupt(changes, batch)


def _interrupt(changes: Changes, batch: LockedBatch) -> None:
    """Unfinished runs will start again from their checkpoints. Calls in flight are saved, and advance nothing."""
    for ticket in changes.track(tickets.of_batch(changes.tx, batch.row.id)):
        changes.supersede(ticket)
    waits.lift_opaque(changes.tx, batch.row)  # a person's draft stays until its run has been planned again
    if batch.row.deadline:
        waking.lift(changes.tx, batch)
    runs.interrupt_all(changes.tx, batch.row)


def _hurry(changes: Changes, batch: LockedBatch, forgive: bool) -> None:
    """Forget its calls' backoffs and refusals."""
    for ticket in changes.track(tickets.of_batch(changes.tx, batch.row.id)):
        if ticket.state in TicketMove.WAKE.origins:
            changes.wake(ticket, NO_TRIES)
            ticket.seconds = 0
        if forgive:
            changes.forgive(ticket)


def _set_failures_aside(tx: Transaction, batch: BatchRow, end: int) -> None:
    """So that each failed row tries its failed call, or its exhausted loop, again."""
    position = 0
    while failed := runs.failed(tx, batch, position, end, PAGE):
        redo = [key for run in failed for key in results.failure_of(run).redo]
        checkpoints.void(tx, [run.id for run in failed], redo)
        position = failed[-1].position + 1
