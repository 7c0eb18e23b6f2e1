"""The repairs that a sweep makes in the store. Each rests on evidence, never on age alone."""

from collections.abc import Collection, Iterable, Mapping

from lazybridge_worker.runtime import control
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.handoff import Route
from lazybridge_worker.store import batches, tickets
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import TicketState
from lazybridge_worker.store.tickets import TicketInTransit


def is_missing(ticket: TicketInTransit, oldest: Mapping[Route, float], emptied_at: float) -> bool:
    """Its queue is empty, or has moved past it. Age alone proves nothing: it may be deep in a backlog."""
    route = Route(ticket.flow, ticket.queue, ticket.owner, bool(ticket.submitted))
    return ticket.due_at < max(emptied_at, oldest.get(route, 0))


def repair(
    tx: Transaction, dead: list[str], lost: Collection[TicketInTransit], orphans: Mapping[int, str], owner: str
) -> None:
    """Take claims back from dead workers, hold the tickets of lost messages, and adopt batches from their owners."""
    touched = {ticket.batch_id for ticket in tickets.claimed_by(tx, dead)}.union(
        (each.batch_id for each in lost), orphans
    )
    if not touched:
        return
    changes = Changes(tx, batches.lock(tx, touched))
    for ticket in changes.track(tickets.claimed_by(tx, dead)):  # again, now that they cannot change
        changes.take_over(ticket)
    _recall(changes, lost)
    for batch_id, last_owner in orphans.items():
        if (batch := changes.batches.get(batch_id)) and batch.row.owner == last_owner:
            control.hand_over(changes, batch, owner)
    changes.save()


def _recall(changes: Changes, lost: Iterable[TicketInTransit]) -> None:
    sent_at = {ticket.id: ticket.due_at for ticket in lost}
    for ticket in changes.track(tickets.get(changes.tx, list(sent_at))):
        if ticket.state == TicketState.QUEUED and ticket.due_at == sent_at[ticket.id]:
            changes.recall(ticket)
