"""A batch's window: how many new rows may start, and which."""

from collections.abc import Mapping

from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.runtime import budget
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.locked_batch import LockedBatch
from lazybridge_worker.store import runs
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.runs import RunRow

SPARE_ROWS = 20  # in the window beyond twice the concurrency, so that a few bad rows never fill a small one
PROBES = 10  # of those, for rows from all over a batch whose next rows are all refused


def places(row: BatchRow) -> int:
    """Calls that are put off leave their room to others, but only so many: the window stays bounded."""
    return 2 * row.concurrency + SPARE_ROWS - row.tickets_out - row.tickets_held - row.tickets_parked


def rows_wanted(batch: LockedBatch, flow: Flow) -> int:
    row = batch.row
    if row.loaded < row.total and row.input_version > 1:  # a row could take the replies of one yet to be stored
        return 0
    free = places(row)
    wanted = min(batch.room, free, max(1, free - PROBES) if _is_refused(row) else free)
    if flow.has_items:  # one row's items may take all the room
        wanted = min(wanted, 1)
    if row.max_cost is not None and flow.node.needs_whole_rows:
        wanted = min(wanted, budget.rows_to_start(row, batch.stages.values(), len(flow.stages)))
    return wanted


def next_rows(changes: Changes, wanted: Mapping[LockedBatch, int]) -> dict[LockedBatch, list[RunRow]]:
    """Up to so many of each batch's pending runs. One query serves all the submitted tasks."""
    tasks = [batch for batch in wanted if batch.row.submitted and not batch.row.tickets_stale]
    of_task = runs.pending_tasks(changes.tx, [batch.row for batch in tasks])
    found = {batch: [of_task[batch.row.id]] if batch.row.id in of_task else [] for batch in tasks}
    return found | {batch: _next_of(changes, batch.row, most) for batch, most in wanted.items() if batch not in found}


def _next_of(changes: Changes, row: BatchRow, most: int) -> list[RunRow]:
    if row.tickets_stale:
        changes.save_tickets()
    # Bad rows may lie together, as in a sorted file. Only rows from elsewhere tell them from a bad account.
    is_probe = _is_refused(row) and places(row) <= PROBES
    probe = runs.last_pending(changes.tx, row, row.selected * places(row) // PROBES) if is_probe else []
    return probe or runs.pending(changes.tx, row, row.selected, most)


def _is_refused(row: BatchRow) -> bool:
    return row.tickets_parked >= row.concurrency and not budget.is_spent(row)
