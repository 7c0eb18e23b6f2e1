"""Stages that are handed over, as dispatch sees them: they get no ticket until a line of theirs has come back."""

from collections.abc import Iterable

from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.locked_batch import LockedBatch
from lazybridge_worker.runtime.replays import RunReplay
from lazybridge_worker.store import handovers, lines
from lazybridge_worker.store.sql import Transaction


def pass_over(changes: Changes, replays: Iterable[RunReplay]) -> None:
    """A call that is handed over is still due, but must be given no ticket."""
    if replays := [each for each in replays if changes.batches[each.run.batch_id].row.handed_over]:
        away = handovers.among(changes.tx, [call.key for replay in replays for call in replay.newly_due])
        for replay in replays:
            replay.newly_due = [call for call in replay.newly_due if call.key not in away]


def wake(changes: Changes, batch: LockedBatch, places: int) -> bool:
    """Restore as many tickets as there is room for, with so many places in the window. False if none."""
    row = batch.row
    wanted = min(batch.room, places)
    ready = handovers.take_ready(changes.tx, row.id, wanted) if wanted > 0 else []
    changes.read(ticket.id for ticket in ready)
    for ticket in ready:
        if ticket.id not in changes.tickets:  # or a person's decision has woken its stage
            changes.add(ticket)
    row.handed_over -= len(ready)
    return bool(ready)


def lift(tx: Transaction, batch: LockedBatch) -> None:
    """For runs that will start again. Their lines stay, for whichever calls then ask the same."""
    handovers.lift_all(tx, batch.row.id)
    lines.make_spare(tx, batch.row.id)
    batch.row.handed_over = 0
