"""Batches: finding, locking, restarting and deleting them."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import bindparam, exists, func, select

from lazybridge_worker.store.sql import Among, Row, Transaction
from lazybridge_worker.store.tables import (
    BatchState,
    RunState,
    TicketState,
    batches,
    checkpoints,
    runs,
    tallies,
    tickets,
)

_ID = bindparam("id", type_=batches.c.id.type)
_BY_ID = select(batches).where(batches.c.id == _ID)
_BY_NAME = select(batches).where(batches.c.name == bindparam("name"))
_LOCK_BY_NAME = _BY_NAME.with_for_update()
_LOCK = select(batches).where(Among(batches.c.id, "ids")).order_by(batches.c.id).with_for_update()
_LISTED = select(batches).where(~batches.c.submitted).order_by(batches.c.started_at)
_SUBMITTED = select(batches.c.state, func.count()).where(batches.c.submitted).group_by(batches.c.state)
_OLD = select(batches).where(batches.c.updated_at < bindparam("before"))
_LAST_CHECKPOINT = select(func.max(checkpoints.c.id))
_WITH_WORK = select(batches.c.id, batches.c.name, batches.c.submitted).where(
    batches.c.state == BatchState.ACTIVE,
    Among(batches.c.flow, "flows"),
    exists().where(runs.c.batch_id == batches.c.id, runs.c.load == batches.c.load, runs.c.state == RunState.WAITING)
    | ~exists().where(tickets.c.batch_id == batches.c.id)
    | exists().where(
        tickets.c.batch_id == batches.c.id, tickets.c.state == TicketState.HELD, tickets.c.due_at <= bindparam("now")
    ),
)
_DELETE = (
    checkpoints.delete().where(checkpoints.c.run_id.in_(select(runs.c.id).where(runs.c.batch_id == _ID))),
    *(table.delete().where(table.c.batch_id == _ID) for table in (runs, tickets, tallies)),
    batches.delete().where(batches.c.id == _ID),
)


def get(tx: Transaction, batch_id: int) -> Row:
    return tx.row(_BY_ID, id=batch_id)


def named(tx: Transaction, name: str) -> Row:
    return tx.row(_BY_NAME, name=name)


def listed(tx: Transaction) -> list[Row]:
    return tx.rows(_LISTED)


def count_submitted(tx: Transaction) -> dict[str, int]:
    return dict(tx.rows(_SUBMITTED))


def lock(tx: Transaction, ids: Iterable[int]) -> list[Row]:
    return tx.rows(_LOCK, ids=list(ids))


def lock_named(tx: Transaction, name: str) -> Row:
    return tx.row(_LOCK_BY_NAME, name=name)


def lock_or_create(tx: Transaction, name: str, **columns: Any) -> Row:
    """A new batch has load 0: no rows yet."""
    counters = ("load", "total", "loaded", "reuse_below", "spent", "dearest", "paid_calls", "finished")
    blank = {**dict.fromkeys(counters, 0), "digest": "", "flow": "", "reason": '""', "watched": False}
    times = {"started_at": tx.now, "updated_at": tx.now}
    tx.insert(batches, [{"name": name, "state": BatchState.ACTIVE, **blank, **times, **columns}], on="name")
    return lock_named(tx, name)


def change(tx: Transaction, *changes: dict[str, Any]) -> None:
    """Each has an `id`, and the same columns to set."""
    tx.update(batches, [{**columns, "updated_at": tx.now} for columns in changes])


def next_checkpoint_id(tx: Transaction) -> int:
    return int(tx.value(_LAST_CHECKPOINT) or 0) + 1


def with_work(tx: Transaction, flows: Iterable[str]) -> list[Row]:
    """Those that may have something to send, or nothing left to do."""
    return tx.rows(_WITH_WORK, flows=list(flows), now=tx.now)


def idle_since(tx: Transaction, before: float) -> list[Row]:
    return tx.rows(_OLD, before=before)


def delete(tx: Transaction, batch_id: int) -> None:
    lock(tx, [batch_id])
    for statement in _DELETE:
        tx.run(statement, id=batch_id)
