"""Tickets: one for each stage that is due. Claiming one is the only right to make its call."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import bindparam, case, false, func, null, select

from lazybridge_worker.store.sql import Among, Row, Transaction
from lazybridge_worker.store.tables import BatchState, TicketState, batches, tickets

SUSPECT = 2  # after this many deaths of its worker a stage is run alone
GUILTY = 3  # and it fails if its worker dies then too

_THESE, _OF_BATCH = Among(tickets.c.id, "ids"), tickets.c.batch_id == bindparam("batch")
_CLAIMED, _QUEUED = tickets.c.state == TicketState.CLAIMED, tickets.c.state == TicketState.QUEUED
_GET = select(tickets.c.id, tickets.c.state, tickets.c.worker, tickets.c.tries, tickets.c.deaths).where(_THESE)
_CLAIM = tickets.update().where(_THESE).values(state=TicketState.CLAIMED, worker=bindparam("me"))
_MARK_ALONE = tickets.update().where(_THESE, tickets.c.worker == bindparam("me")).values(alone=True)
_MARK_SENT = tickets.update().where(_THESE).values(state=TicketState.QUEUED, due_at=bindparam("now"))
_DELETE = tickets.delete().where(_THESE)
_COUNT = select(tickets.c.batch_id, tickets.c.state, func.count()).where(Among(tickets.c.batch_id, "batches"))
_COUNT = _COUNT.group_by(tickets.c.batch_id, tickets.c.state)
_BY_STAGE = select(
    tickets.c.label, tickets.c.queue, tickets.c.state, tickets.c.worker, func.count().label("tickets")
).where(_OF_BATCH)
_BY_STAGE = _BY_STAGE.group_by(tickets.c.label, tickets.c.queue, tickets.c.state, tickets.c.worker)
_DUE = select(tickets.c.id, tickets.c.run_id).where(
    _OF_BATCH, tickets.c.state == TicketState.HELD, tickets.c.due_at <= bindparam("now")
)
_DUE = _DUE.order_by(tickets.c.due_at, tickets.c.id).limit(bindparam("limit"))
_SUPERSEDE = (
    tickets.delete().where(_OF_BATCH, tickets.c.worker.is_(None)),
    tickets.update().where(_OF_BATCH).values(state=TicketState.STALE),
)
_HURRY = tickets.update().where(_OF_BATCH, tickets.c.state == TicketState.HELD).values(due_at=0, tries=0)

_WITH_BATCH = tickets.join(batches, tickets.c.batch_id == batches.c.id)
_UNCLAIMED = select(
    tickets.c.id, tickets.c.batch_id, tickets.c.queue, tickets.c.due_at, batches.c.flow, batches.c.submitted
)
_UNCLAIMED = _UNCLAIMED.select_from(_WITH_BATCH).where(_QUEUED, tickets.c.due_at <= bindparam("before"))
_LOST = tickets.update().where(_THESE, _QUEUED).values(state=TicketState.HELD)
_WANTED = select(tickets.c.id).select_from(_WITH_BATCH)
_WANTED = _WANTED.where(tickets.c.worker == bindparam("me"), _CLAIMED, batches.c.state == BatchState.ACTIVE)
_CLAIMANTS = select(tickets.c.worker).where(tickets.c.worker.is_not(None)).distinct()
_FORGIVE = tickets.update().where(_OF_BATCH).values(deaths=0, alone=false())
_ORPHANED = Among(tickets.c.worker, "dead")
_ORPHANS_BATCHES = select(tickets.c.batch_id).where(_ORPHANED).distinct()
_DEATHS = case((tickets.c.alone, GUILTY), (tickets.c.deaths < SUSPECT, tickets.c.deaths + 1), else_=tickets.c.deaths)
_IN_LOCKED = Among(tickets.c.batch_id, "batches")
_TAKE_OVER = (
    tickets.delete().where(_ORPHANED, _IN_LOCKED, tickets.c.state == TicketState.STALE),
    tickets.update()
    .where(_ORPHANED, _IN_LOCKED)
    .values(state=TicketState.HELD, worker=null(), deaths=_DEATHS, alone=false()),
)


def ticket_id(key: str, generation: int | str) -> str:
    return f"{key}-{generation}"


def key_of(ticket: str) -> str:
    return ticket.partition("-")[0]


def generation_of(ticket: str) -> str:
    return ticket.partition("-")[2]


def new(ticket: str, batch_id: int, run_id: int, label: str, queue: str, sent: bool, now: float) -> dict[str, Any]:
    place = {"id": ticket, "batch_id": batch_id, "run_id": run_id, "label": label, "queue": queue}
    return {**place, "state": "queued" if sent else "held", "due_at": now, "tries": 0, "deaths": 0, "alone": False}


def add(tx: Transaction, added: Sequence[Mapping[str, Any]]) -> None:
    tx.insert(tickets, added, on="id")


def get(tx: Transaction, ids: list[str]) -> dict[str, Row]:
    return {row.id: row for row in tx.rows(_GET, ids=ids)} if ids else {}


def claim(tx: Transaction, ids: list[str], worker: str) -> None:
    if ids:
        tx.run(_CLAIM, ids=ids, me=worker)


def mark_alone(tx: Transaction, ids: list[str], worker: str) -> None:
    if ids:
        tx.run(_MARK_ALONE, ids=ids, me=worker)


def mark_sent(tx: Transaction, ids: list[str]) -> None:
    if ids:
        tx.run(_MARK_SENT, ids=ids, now=tx.now)


def hold(tx: Transaction, held: Iterable[tuple[str, float, int]]) -> None:
    """Give up each (ticket, for how many seconds, tries so far)."""
    released = {"state": TicketState.HELD, "worker": None, "alone": False}
    tx.update(tickets, [{"id": id_, "due_at": tx.now + wait, "tries": tries, **released} for id_, wait, tries in held])


def delete(tx: Transaction, ids: list[str]) -> None:
    if ids:
        tx.run(_DELETE, ids=ids)


def count(tx: Transaction, batch_ids: Iterable[int]) -> list[tuple[int, str, int]]:
    return tx.rows(_COUNT, batches=list(batch_ids))


def count_by_stage(tx: Transaction, batch_id: int) -> list[Row]:
    return tx.rows(_BY_STAGE, batch=batch_id)


def due(tx: Transaction, batch_id: int, limit: int) -> list[Row]:
    return tx.rows(_DUE, batch=batch_id, now=tx.now, limit=limit)


def supersede(tx: Transaction, batch_id: int) -> None:
    for statement in _SUPERSEDE:
        tx.run(statement, batch=batch_id)


def hurry(tx: Transaction, batch_id: int) -> None:
    """Forget the batch's backoffs."""
    tx.run(_HURRY, batch=batch_id)


def forgive(tx: Transaction, batch_id: int) -> None:
    tx.run(_FORGIVE, batch=batch_id)


def claimants(tx: Transaction) -> list[str]:
    return [row.worker for row in tx.rows(_CLAIMANTS)]


def unclaimed(tx: Transaction, sent_before: float) -> list[Row]:
    return tx.rows(_UNCLAIMED, before=sent_before)


def mark_lost(tx: Transaction, ids: list[str]) -> None:
    if ids:
        tx.run(_LOST, ids=ids)


def wanted_from(tx: Transaction, worker: str) -> set[str]:
    """Its claims that are still worth paying for."""
    return {row.id for row in tx.rows(_WANTED, me=worker)}


def batches_claimed_by(tx: Transaction, workers: list[str]) -> list[int]:
    return [row.batch_id for row in tx.rows(_ORPHANS_BATCHES, dead=workers)] if workers else []


def take_over(tx: Transaction, dead: list[str], batch_ids: list[int]) -> None:
    for statement in _TAKE_OVER if dead else ():
        tx.run(statement, dead=dead, batches=batch_ids)
