"""One transaction's changes to some locked batches and their tickets. Each move of a ticket is a method here.

The batch's row counts its tickets, so nothing has to scan them.
"""

from collections import defaultdict
from collections.abc import Iterable

from lazybridge_worker.codec import from_fields, loads
from lazybridge_worker.flow.node import Link
from lazybridge_worker.runtime.faults import NO_TRIES, Tries
from lazybridge_worker.runtime.locked_batch import LockedBatch
from lazybridge_worker.store import batches, tickets
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.sql import Transaction, as_json
from lazybridge_worker.store.states import Move, TicketMove, TicketState
from lazybridge_worker.store.tickets import Ticket
from lazybridge_worker.store.waits import WaitRow

SUSPECT = 2  # after this many deaths of its worker a stage is run alone
GUILTY = 3  # and it fails if its worker dies then too
OUT = TicketState.QUEUED, TicketState.CLAIMED


def tries_of(ticket: Ticket) -> Tries:
    return from_fields(Tries, loads(ticket.tries)) if ticket.tries else NO_TRIES


class Changes:
    def __init__(self, tx: Transaction, locked: Iterable[BatchRow]) -> None:
        self.tx = tx
        self.batches = {row.id: LockedBatch(row) for row in locked}
        self.tickets: dict[str, Ticket] = {}  # those that have been read or issued, and are not closed
        self._unsaved: dict[str, Ticket] = {}
        self._closed: list[str] = []
        self._seen: set[str] = set()

    def read(self, ids: Iterable[str]) -> None:
        self.track(tickets.get(self.tx, [id_ for id_ in ids if id_ not in self._seen]))

    def track(self, found: Iterable[Ticket]) -> list[Ticket]:
        """Tickets from the store, as this transaction has left them."""
        tracked = []
        for ticket in found:
            if ticket.id not in self._seen and ticket.batch_id in self.batches:
                self._seen.add(ticket.id)
                self.tickets[ticket.id] = ticket
            if ticket.id in self.tickets:
                tracked.append(self.tickets[ticket.id])
        return tracked

    def issue(self, ticket_id: str, batch_id: int, run_id: int, link: Link | WaitRow) -> Ticket:
        ticket = Ticket(ticket_id, batch_id, run_id, link.label, link.queue, self.tx.now)
        self.add(ticket)
        return ticket

    def add(self, ticket: Ticket) -> None:
        """A new one, or one that was put away while its stage was handed over."""
        self._seen.add(ticket.id)
        self.tickets[ticket.id] = self._unsaved[ticket.id] = ticket
        self._count(ticket.batch_id, ticket.state, 1)

    def send(self, ticket: Ticket) -> None:
        self._move(ticket, TicketMove.SEND)
        ticket.due_at = self.tx.now

    def recall(self, ticket: Ticket) -> None:
        self._move(ticket, TicketMove.RECALL)

    def claim(self, ticket: Ticket, worker: str) -> None:
        self._move(ticket, TicketMove.CLAIM)
        ticket.worker = worker

    def mark_alone(self, ticket: Ticket) -> None:
        ticket.alone, self._unsaved[ticket.id] = True, ticket

    def reserve(self, ticket: Ticket, amount: float) -> None:
        """A negative amount gives that much back."""
        amount, batch = max(amount, -ticket.reserved), self.batches[ticket.batch_id].row
        if amount:
            ticket.reserved, self._unsaved[ticket.id] = round(ticket.reserved + amount, 12), ticket
            batch.reserved = round(batch.reserved + amount, 12)

    def release(self, ticket: Ticket, seconds: float, tries: Tries) -> None:
        self._give_up(ticket, TicketMove.RELEASE, tries)
        ticket.due_at = self.tx.now + seconds

    def park(self, ticket: Ticket, tries: Tries) -> None:
        self._give_up(ticket, TicketMove.PARK, tries)

    def wake(self, ticket: Ticket, tries: Tries) -> None:
        self._give_up(ticket, TicketMove.WAKE, tries)
        ticket.due_at = 0

    def take_over(self, ticket: Ticket) -> None:
        """From a worker that has died."""
        if ticket.state == TicketState.STALE:
            return self.close(ticket)
        ticket.deaths = GUILTY if ticket.alone else max(ticket.deaths, min(SUSPECT, ticket.deaths + 1))
        self._give_up(ticket, TicketMove.RELEASE, tries_of(ticket))

    def forgive(self, ticket: Ticket) -> None:
        ticket.deaths, ticket.alone, self._unsaved[ticket.id] = 0, False, ticket

    def supersede(self, ticket: Ticket) -> None:
        if ticket.worker:
            self._move(ticket, TicketMove.SUPERSEDE)
        else:
            self.close(ticket)

    def close(self, ticket: Ticket) -> None:
        if ticket.reserved:
            self.reserve(ticket, -ticket.reserved)
        self._count(ticket.batch_id, ticket.state, -1)
        del self.tickets[ticket.id]
        self._unsaved.pop(ticket.id, None)
        self._closed.append(ticket.id)

    def save_tickets(self) -> None:
        tickets.delete(self.tx, self._closed)
        tickets.save(self.tx, self._unsaved.values())
        self._closed, self._unsaved = [], {}

    def save(self) -> None:
        self.save_tickets()
        changed = defaultdict(list)
        for batch in self.batches.values():
            if not batch.row.tickets_out:
                batch.row.reserved = 0  # or rounding could leave a trace
            if columns := batch.changed_columns():
                changed[columns].append(batch.row)
        for columns, rows in changed.items():
            batches.save(self.tx, rows, columns)

    def _give_up(self, ticket: Ticket, move: Move[TicketState], tries: Tries) -> None:
        self._move(ticket, move)
        self.reserve(ticket, -ticket.reserved)
        ticket.worker, ticket.alone, ticket.tries = None, False, as_json(vars(tries)) if tries.count else None

    def _move(self, ticket: Ticket, move: Move[TicketState]) -> None:
        before, ticket.state = ticket.state, move.after(ticket.state)
        self._unsaved[ticket.id] = ticket
        if not (before in OUT and ticket.state in OUT):
            self._count(ticket.batch_id, before, -1)
            self._count(ticket.batch_id, ticket.state, 1)

    def _count(self, batch_id: int, state: TicketState, change: int) -> None:
        batch = self.batches[batch_id].row
        if state in OUT:
            batch.tickets_out += change
        elif state == TicketState.HELD:
            batch.tickets_held += change
        elif state == TicketState.PARKED:
            batch.tickets_parked += change
        else:
            batch.tickets_out += change
            batch.tickets_stale += change
