"""Waits: calls that cannot be made yet. A wait takes the place of a ticket, and holds no room in its batch."""

from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import bindparam, func, select

from lazybridge_worker.store.sql import Among, Query, Transaction
from lazybridge_worker.store.tables import waits


@dataclass
class WaitRow:
    key: str
    batch_id: int
    run_id: int
    label: str
    reason: str


@dataclass(slots=True)
class WaitCount:
    label: str
    rows: int
    reason: str  # one of theirs


_c = waits.c
_OF_BATCH = _c.batch_id == bindparam("batch")
_OF_RUNS = Query(WaitRow, select(waits).where(Among(_c.batch_id, "batches"), Among(_c.run_id, "runs")))
_COUNTED = select(_c.label, func.count(_c.run_id.distinct()).label("rows"), func.min(_c.reason).label("reason"))
_BY_STAGE = Query(WaitCount, _COUNTED.where(_OF_BATCH).group_by(_c.label))
_LIFT = waits.delete().where(_OF_BATCH)


def add(tx: Transaction, added: Iterable[WaitRow]) -> None:
    tx.insert(waits, [vars(wait) for wait in added])


def of_runs(tx: Transaction, batch_ids: list[int], run_ids: list[int]) -> dict[str, WaitRow]:
    """By their keys."""
    return {wait.key: wait for wait in tx.rows(_OF_RUNS, batches=batch_ids, runs=run_ids)} if batch_ids else {}


def count_by_stage(tx: Transaction, batch_id: int) -> list[WaitCount]:
    return tx.rows(_BY_STAGE, batch=batch_id)


def lift_all(tx: Transaction, batch_id: int) -> None:
    tx.run(_LIFT, batch=batch_id)
