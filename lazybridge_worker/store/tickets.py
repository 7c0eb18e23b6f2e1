"""Tickets: one for each stage that is due. Claiming one is the only right to make its call."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from sqlalchemy import bindparam, func, literal_column, select

from lazybridge_worker.store.sql import Among, Query, Transaction
from lazybridge_worker.store.states import BatchState, TicketState
from lazybridge_worker.store.tables import batches, tickets


@dataclass
class Ticket:
    """`TicketTable` explains the columns."""

    id: str
    batch_id: int
    run_id: int
    label: str
    queue: str
    due_at: float
    state: TicketState = TicketState.HELD
    worker: str | None = None
    tries: str | None = None
    seconds: float = 0
    reserved: float = 0
    deaths: int = 0
    alone: bool = False


@dataclass(slots=True)
class TicketInTransit:
    """One that a message stands for, with its batch's part of the queue's name."""

    id: str
    batch_id: int
    run_id: int
    due_at: float
    queue: str
    flow: str
    owner: str
    submitted: bool


@dataclass(slots=True)
class OwnClaim:
    id: str
    batch_id: int
    run_id: int
    due_at: float
    is_wanted: bool  # still worth paying for


@dataclass(slots=True)
class TicketCount:
    label: str
    queue: str
    worker: str | None
    tickets: int


_c = tickets.c
IS_HELD, IS_PARKED, IS_STALE = (  # spelled out, or their partial indexes would not be used
    _c.state == literal_column(f"'{state}'") for state in (TicketState.HELD, TicketState.PARKED, TicketState.STALE)
)
_ALL, _OF_BATCH = select(tickets), _c.batch_id == bindparam("batch")
_GET = Query(Ticket, _ALL.where(Among(_c.id, "ids")))
_EVERY = Query(Ticket, _ALL.where(_OF_BATCH))
_PARKED = Query(Ticket, _ALL.where(_OF_BATCH, IS_PARKED))
_READY = _ALL.where(_OF_BATCH, IS_HELD, _c.due_at <= bindparam("now"))
_DUE = Query(Ticket, _READY.order_by(_c.due_at).limit(bindparam("limit")))
_DELETE = tickets.delete().where(Among(_c.id, "ids"))
_COUNTED = select(_c.label, _c.queue, _c.worker, func.count().label("tickets")).where(_OF_BATCH)
_BY_STAGE = Query(TicketCount, _COUNTED.group_by(_c.label, _c.queue, _c.worker))
_CLAIMANTS = select(_c.worker).where(_c.worker.is_not(None)).distinct()
_CLAIMED_BY = Query(Ticket, _ALL.where(Among(_c.worker, "workers")))

_WITH_BATCH = tickets.join(batches, _c.batch_id == batches.c.id)
_ROUTED = select(tickets, batches.c.flow, batches.c.owner, batches.c.submitted).select_from(_WITH_BATCH)
_QUEUED = Query(TicketInTransit, _ROUTED.where(_c.state == TicketState.QUEUED, _c.due_at <= bindparam("before")))
_IS_WANTED = ((_c.state == TicketState.CLAIMED) & (batches.c.state == BatchState.ACTIVE)).label("is_wanted")
_OWN = Query(OwnClaim, select(tickets, _IS_WANTED).select_from(_WITH_BATCH).where(_c.worker == bindparam("me")))
_CHANGING = [field.name for field in fields(Ticket)][5:]


def ticket_id(key: str, generation: int | str) -> str:
    return f"{key}-{generation}"


def key_of(ticket: str) -> str:
    return ticket.partition("-")[0]


def generation_of(ticket: str) -> str:
    return ticket.partition("-")[2]


def _changed(new: Any) -> Mapping[str, Any]:
    return {name: new[name] for name in _CHANGING}


def save(tx: Transaction, changed: Iterable[Ticket]) -> None:
    tx.insert(tickets, [vars(ticket) for ticket in changed], "id", _changed)


def delete(tx: Transaction, ids: list[str]) -> None:
    if ids:
        tx.run(_DELETE, ids=ids)


def get(tx: Transaction, ids: list[str]) -> list[Ticket]:
    return tx.rows(_GET, ids=ids) if ids else []


def ask(tx: Transaction, ids: list[str]) -> Callable[[], list[Ticket]]:
    return tx.ask_rows(_GET, ids=ids) if ids else list


def of_batch(tx: Transaction, batch_id: int) -> list[Ticket]:
    return tx.rows(_EVERY, batch=batch_id)


def parked(tx: Transaction, batch_id: int) -> list[Ticket]:
    return tx.rows(_PARKED, batch=batch_id)


def due(tx: Transaction, batch_id: int, limit: int) -> list[Ticket]:
    return tx.rows(_DUE, batch=batch_id, now=tx.now, limit=limit)


def count_by_stage(tx: Transaction, batch_id: int) -> list[TicketCount]:
    return tx.rows(_BY_STAGE, batch=batch_id)


def claimants(tx: Transaction) -> list[str]:
    return tx.column(_CLAIMANTS)


def claimed_by(tx: Transaction, workers: list[str]) -> list[Ticket]:
    return tx.rows(_CLAIMED_BY, workers=workers) if workers else []


def own_claims(tx: Transaction, worker: str) -> list[OwnClaim]:
    return tx.rows(_OWN, me=worker)


def queued(tx: Transaction, sent_before: float) -> list[TicketInTransit]:
    return tx.rows(_QUEUED, before=sent_before)
