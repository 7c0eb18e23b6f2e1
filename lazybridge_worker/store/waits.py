"""Waits: calls that cannot be made yet. A wait takes the place of a ticket, and holds no room in its batch.

Their counts by stage are kept beside them, so that `status` reads none.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Double, bindparam, func, literal_column, select

from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.sql import Among, Query, Transaction
from lazybridge_worker.store.tables import BY_POSITION, batches, runs, wait_counts, waits


@dataclass
class WaitRow:
    """`WaitTable` explains the columns."""

    key: str
    batch_id: int
    run_id: int
    label: str
    reason: str
    parent: str | None
    queue: str
    since: float
    due_at: float | None
    for_person: bool

    @property
    def stage_key(self) -> str:
        """That of the ticket whose place it took."""
        return self.parent or self.key


@dataclass
class WaitWithDraft(WaitRow):
    draft: str


@dataclass(slots=True)
class WaitCount:
    label: str
    rows: int
    reason: str  # one of theirs
    for_person: bool


RunWaits = Mapping[str, Sequence[WaitRow]]  # by their stages' keys

_c, _counts = waits.c, wait_counts.c
_OF_BATCH, _KEYED = _c.batch_id == bindparam("batch"), Among(_c.key, "keys")
_COUNTS_OF_BATCH = _counts.batch_id == bindparam("batch")
_NOW, _LIMIT = bindparam("now", type_=Double), bindparam("limit", type_=runs.c.position.type)
_OF_RUNS = Query(WaitRow, select(waits).where(Among(_c.batch_id, "batches"), Among(_c.run_id, "runs")))
_WITH_DRAFTS = Query(WaitWithDraft, select(waits).where(_KEYED))
_OVERDUE = Query(WaitWithDraft, select(waits).where(_OF_BATCH, _c.due_at <= _NOW).limit(_LIMIT))
_IS_OVERDUE = select(_c.due_at).where(_c.batch_id == batches.c.id, _c.due_at <= _NOW).limit(literal_column("1"))
_WITH_OVERDUE = select(batches.c.id).where(
    Among(batches.c.flow, "flows"), batches.c.waits > 0, _IS_OVERDUE.scalar_subquery().is_not(None)
)
_ITS_WAIT = select(_c.run_id).where(_OF_BATCH, _c.run_id == runs.c.id).limit(literal_column("1"))
_LISTED = (runs.c.batch_id == bindparam("batch")) & (runs.c.input_version == bindparam("version"))
_WAITING_RUNS = (
    select(runs.c.id, runs.c.position)
    .where(_LISTED, BY_POSITION, runs.c.position >= bindparam("start"), _ITS_WAIT.scalar_subquery().is_not(None))
    .order_by(runs.c.position)
    .limit(_LIMIT)
)
_BY_STAGE = Query(WaitCount, select(wait_counts).where(_COUNTS_OF_BATCH, _counts.rows > 0).order_by(_counts.label))
_RETIME = waits.update().where(_c.key == bindparam("of_key")).values(due_at=bindparam("due", type_=Double))
_REMOVE = waits.delete().where(_KEYED)
_LIFT_ALL = waits.delete().where(_OF_BATCH)
_LIFT_OPAQUE = _LIFT_ALL.where(~_c.for_person | _c.parent.is_not(None))
_ITS_VERSION = select(runs.c.input_version).where(runs.c.id == _c.run_id).scalar_subquery()
_LIFT_UNLISTED = _LIFT_ALL.where(bindparam("version") != _ITS_VERSION)
_FORGET_COUNTS = wait_counts.delete().where(_COUNTS_OF_BATCH)
_GROUP = _c.batch_id, _c.label, _c.for_person
_COUNTED = select(*_GROUP, func.count(_c.run_id.distinct()), func.min(_c.reason)).where(_OF_BATCH).group_by(*_GROUP)
_COUNT_AGAIN = wait_counts.insert().from_select(["batch_id", "label", "for_person", "rows", "reason"], _COUNTED)


def add(tx: Transaction, added: Sequence[WaitWithDraft]) -> list[WaitWithDraft]:
    """Returns those that are new. One that is there already keeps its time."""
    before = _beside(tx, added)
    known = {wait.key for wait in before}
    new = [wait for wait in added if wait.key not in known]
    tx.insert(waits, [vars(wait) for wait in new])
    _count(tx, new, before, 1)
    return new


def remove(tx: Transaction, removed: Sequence[WaitRow]) -> list[WaitRow]:
    """Returns those that their runs have left."""
    tx.run(_REMOVE, keys=[wait.key for wait in removed])
    left = _beside(tx, removed)
    _count(tx, removed, left, -1)
    return left


def _beside(tx: Transaction, some: Sequence[WaitRow]) -> list[WaitRow]:
    batch_ids, run_ids = {wait.batch_id for wait in some}, {wait.run_id for wait in some}
    return tx.rows(_OF_RUNS, batches=list(batch_ids), runs=list(run_ids)) if some else []


def _count(tx: Transaction, changed: Sequence[WaitRow], others: Sequence[WaitRow], sign: int) -> None:
    """A row counts once at a stage, however many of its items wait there."""
    counted = {(wait.run_id, wait.label, wait.for_person) for wait in others}
    rows, reasons = Counter[tuple[int, str, bool]](), {}
    for wait in changed:
        if (place := (wait.run_id, wait.label, wait.for_person)) not in counted:
            counted.add(place)
            rows[group := (wait.batch_id, wait.label, bool(wait.for_person))] += sign
            reasons[group] = wait.reason
    names = "batch_id", "label", "for_person", "rows", "reason"
    values = [dict(zip(names, (*group, count, reasons[group]), strict=True)) for group, count in rows.items()]
    tx.insert(wait_counts, values, "batch_id label for_person", _added)


def _added(new: Any) -> Mapping[str, Any]:
    return {"rows": _counts.rows + new["rows"]}


def of_runs(tx: Transaction, batch_ids: list[int], run_ids: list[int]) -> dict[int, RunWaits]:
    found = defaultdict[int, defaultdict[str, list[WaitRow]]](lambda: defaultdict(list))
    for wait in tx.rows(_OF_RUNS, batches=batch_ids, runs=run_ids) if batch_ids else ():
        found[wait.run_id][wait.stage_key].append(wait)
    return {run_id: dict(its) for run_id, its in found.items()}


def with_drafts(tx: Transaction, batch_id: int, keys: list[str]) -> dict[str, WaitWithDraft]:
    """Those of these keys that wait for a person in that batch."""
    found = tx.rows(_WITH_DRAFTS, keys=keys)
    return {wait.key: wait for wait in found if wait.batch_id == batch_id and wait.for_person}


def waiting_runs(tx: Transaction, batch: BatchRow, start: int, limit: int) -> dict[int, int]:
    """The next runs that have waits, from that position on, with their positions."""
    return tx.mapping(_WAITING_RUNS, batch=batch.id, version=batch.input_version, start=start, limit=limit)


def overdue(tx: Transaction, batch_id: int, limit: int) -> list[WaitWithDraft]:
    return tx.rows(_OVERDUE, batch=batch_id, now=tx.now, limit=limit)


def batches_with_overdue(tx: Transaction, flows: list[str]) -> list[int]:
    return tx.column(_WITH_OVERDUE, flows=flows, now=tx.now)


def retime(tx: Transaction, key: str, due_at: float | None) -> None:
    tx.run(_RETIME, of_key=key, due=due_at)


def count_by_stage(tx: Transaction, batch_id: int) -> list[WaitCount]:
    return tx.rows(_BY_STAGE, batch=batch_id)


def lift_all(tx: Transaction, batch: BatchRow) -> None:
    _lift(tx, batch, _LIFT_ALL)


def lift_opaque(tx: Transaction, batch: BatchRow) -> None:
    """Those of which only running the stage again can tell whether they still stand: all inside or of a function."""
    _lift(tx, batch, _LIFT_OPAQUE)


def lift_unlisted(tx: Transaction, batch: BatchRow) -> None:
    """Those of rows that its input no longer has."""
    _lift(tx, batch, _LIFT_UNLISTED, version=batch.input_version)


def _lift(tx: Transaction, batch: BatchRow, statement: Any, **values: int) -> None:
    if batch.waits and (lifted := tx.count_changed(statement, batch=batch.id, **values)):
        batch.waits -= lifted
        tx.run(_FORGET_COUNTS, batch=batch.id)
        tx.run(_COUNT_AGAIN, batch=batch.id)
