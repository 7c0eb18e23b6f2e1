"""A batch with no call out and none to send. It finishes, pauses with the reason, or blames its parked rows."""

from collections import defaultdict
from dataclasses import replace

from lazybridge_worker.codec import loads
from lazybridge_worker.runtime import budget
from lazybridge_worker.runtime.changes import Changes, tries_of
from lazybridge_worker.runtime.faults import rows_are_to_blame
from lazybridge_worker.runtime.locked_batch import ROWS_WAIT, LockedBatch
from lazybridge_worker.store import runs, submissions, tickets, waits
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.tickets import Ticket

UNEXPLAINED = "{} are refused, row after row. Check the account, the engine's settings and the prompts. ({})"


def settle(changes: Changes, batch: LockedBatch, window_is_full: bool) -> None:
    tx, row = changes.tx, batch.row
    if row.deadline and not window_is_full and (row.handed_over or _awaits_provider(tx, row)):
        return  # a provider has work of it
    changes.save_tickets()
    pending = [] if batch.none_pending else runs.pending(tx, row, row.total, 1)
    can_start_more = any(run.position < row.selected for run in pending)
    if not (pending or row.tickets_parked or row.waits):
        batch.finish()
    elif not batch.is_active:
        return
    elif row.tickets_parked:
        _judge_parked(changes, batch, can_start_more or bool(row.handed_over))
    elif can_start_more:
        return
    elif row.waits:
        wait = waits.count_by_stage(tx, row.id)[0]
        batch.pause(f"{ROWS_WAIT}, as at {wait.label or row.pipeline!r}: {loads(wait.reason)}")
    else:
        batch.pause(f"Its last run was limited to the first {row.selected:,} rows. Start it again for the rest.")


def _awaits_provider(tx: Transaction, row: BatchRow) -> bool:
    """A run of only some rows leaves the others' lines where they are."""
    away = submissions.still_open(tx, row.id)
    if away and row.row_limit and runs.pending(tx, row, row.total, 1):
        return any(each.has_ended or each.stopped_at for each in away)
    return bool(away)


def _judge_parked(changes: Changes, batch: LockedBatch, window_is_full: bool) -> None:
    row, alike = batch.row, defaultdict[tuple[str, str], list[Ticket]](list)
    rows_refused = defaultdict[str, set[int]](set)
    for ticket in changes.track(tickets.parked(changes.tx, row.id)):
        tries = tries_of(ticket)
        if not tries.reason:
            return batch.pause(budget.why_paused(row))
        alike[tries.stage, tries.likeness].append(ticket)
        rows_refused[tries.likeness].add(ticket.run_id)
    for (stage, likeness), refused in alike.items():
        answered_at, rows = batch.evidence(stage).answered_at, len(rows_refused[likeness])
        if not window_is_full and rows_are_to_blame(list(map(tries_of, refused)), answered_at, row.selected, rows):
            for ticket in refused:
                blame(changes, ticket)
    if not row.tickets_held:
        commonest = tries_of(ticket := max(alike.values(), key=len)[0])
        calls = f"The calls of {ticket.label!r}" if ticket.label else "Its calls"
        batch.pause(commonest.reason if commonest.looks_general else UNEXPLAINED.format(calls, commonest.reason))


def blame(changes: Changes, ticket: Ticket) -> None:
    """It has one more try, and the next refusal fails its row."""
    changes.wake(ticket, replace(tries_of(ticket), reason="", blamed=True))
