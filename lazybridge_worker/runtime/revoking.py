"""Failing one call from outside, by its ticket. The store has it, so it holds on every worker and after a restart."""

from enum import Enum, auto

from lazybridge_worker.flow.values import FREE, Outcome, Prompt
from lazybridge_worker.runtime.runner import Runner
from lazybridge_worker.runtime.writes import Commit
from lazybridge_worker.store import batches, checkpoints, tickets
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.tickets import Ticket

MESSAGE = "It was revoked through Celery or Flower. Run the row again to make the call."


class Revocation(Enum):
    DONE = auto()
    RUNNING = auto()
    NOT_DUE = auto()
    NOT_SERVED = auto()


async def revoke(runner: Runner, ticket_id: str, even_if_running: bool) -> Revocation:
    """The failure is recorded as a late reply would be, so a reply that comes after it is kept only for its cost."""
    if not (ticket_id.isprintable() and tickets.generation_of(ticket_id).isdecimal()):  # such as an app's own task
        return Revocation.NOT_DUE
    key, attempt = tickets.key_of(ticket_id), f"revoked.{tickets.generation_of(ticket_id)}"  # alike in every worker

    def read(tx: Transaction) -> tuple[str | None, Ticket | None, BatchRow | None]:
        ticket = next(iter(tickets.get(tx, [ticket_id])), None)
        return checkpoints.attempts(tx, [key]).get(key), ticket, batches.get(tx, ticket.batch_id) if ticket else None

    recorded_by, ticket, batch = await runner.writer.transact(read, writes=False)
    if ticket and batch and recorded_by in (None, attempt):
        if not runner.flows.get(batch.flow, batch.id):  # then it could not plan what follows
            return Revocation.NOT_SERVED
        if ticket.worker and not (even_if_running or recorded_by):
            return Revocation.RUNNING
        outcome = Outcome.failed("Revoked", MESSAGE)
        outcome.key = key
        checkpoint = checkpoints.new(ticket.run_id, ticket.label, Prompt(""), outcome, FREE, attempt, 0, None)
        about = ticket.id, ticket.batch_id, ticket.run_id
        await runner.writer.write(Commit(*about, checkpoint, ticket.label, FREE, outcome, None, None))
        recorded_by, *_ = await runner.writer.transact(read, writes=False)
    return Revocation.DONE if recorded_by == attempt else Revocation.NOT_DUE
