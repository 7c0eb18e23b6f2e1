"""Batches: finding, locking, saving and deleting them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any

from sqlalchemy import ColumnElement, Integer, bindparam, func, literal_column, select

from lazybridge_worker.store import files, tables
from lazybridge_worker.store.sql import Among, Query, Transaction
from lazybridge_worker.store.states import BatchState, RunState
from lazybridge_worker.store.tables import batches, checkpoints, dependencies, runs, tallies, tickets, waits
from lazybridge_worker.store.tickets import IS_HELD


@dataclass(slots=True)
class BatchRow:
    """`BatchTable` explains the columns. The defaults are those of a batch that has no rows yet."""

    id: int
    name: str
    submitted: bool
    pipeline: str
    sample: str
    started_at: float
    updated_at: float
    flow: str = ""
    owner: str = ""
    spec: str = "{}"
    digest: str = ""
    input_version: int = 0
    total: int = 0
    loaded: int = 0
    row_limit: int | None = None
    reuse_below: int = 0
    replies_after: int = 0
    state: BatchState = BatchState.ACTIVE
    reason: str = '""'
    concurrency: int = 1
    rpm: float | None = None
    tpm: float | None = None
    max_cost: float | None = None
    spent: float = 0
    reserved: float = 0
    tickets_out: int = 0
    tickets_held: int = 0
    tickets_parked: int = 0
    tickets_stale: int = 0
    waits: int = 0
    evidence: str = "{}"
    finished: int = 0
    watched: bool = False
    set_aside_at: float = 0
    unchecked: bool = False
    deadline: str | None = None
    handed_over: int = 0
    promised: float = 0

    @property
    def selected(self) -> int:
        """How many of its first rows are to run."""
        return self.row_limit or self.total


@dataclass(slots=True, frozen=True)
class Demand:
    """Says that some batch of this flow and owner is active."""

    flow: str
    owner: str
    submitted: bool
    has_deadline: bool = False


def _any(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    """As EXISTS, which PostgreSQL may answer by reading every match in the store."""
    one = literal_column("1", Integer)
    return select(one).where(*conditions).limit(one).scalar_subquery().is_not(None)


COLUMNS = tuple(field.name for field in fields(BatchRow))

_c = batches.c
_ID = bindparam("id", type_=_c.id.type)
_ALL, _NAMED = select(batches), _c.name == bindparam("name")
_ACTIVE = (_c.state == BatchState.ACTIVE) & Among(_c.flow, "flows")
_BY_ID = Query(BatchRow, _ALL.where(_c.id == _ID))
_BY_NAME = Query(BatchRow, _ALL.where(_NAMED))
_LOCK_BY_NAME = Query(BatchRow, _ALL.where(_NAMED).with_for_update())
_BLANK = select(_c.name, _c.id).where(Among(_c.name, "names"), _c.submitted, _c.input_version == 0)
_LOCK = Query(BatchRow, _ALL.where(Among(_c.id, "ids")).order_by(_c.id).with_for_update())
_LISTED = _ALL.where(~_c.submitted).order_by(_c.started_at)
_EVERY = Query(BatchRow, _LISTED)
_NAMED_LIKE = Query(BatchRow, _LISTED.where(func.substr(_c.name, 1, bindparam("length")) == bindparam("start")))
_SUBMITTED = select(_c.state, func.count()).where(_c.submitted).group_by(_c.state)
_OLD = Query(BatchRow, _ALL.where(_c.updated_at < bindparam("before")))
_DEMAND = Query(Demand, select(batches, _c.deadline.is_not(None).label("has_deadline")).where(_ACTIVE).distinct())
_SUBMITTED_BY = select(_c.id).where(_ACTIVE, _c.submitted, _c.owner == bindparam("of_owner"))
_WITH_WORK = select(_c.id, _c.owner).where(
    _ACTIVE,
    (_c.tickets_out + _c.tickets_held == 0)
    | _any(tickets.c.batch_id == _c.id, IS_HELD, tickets.c.due_at <= bindparam("now"))
    | _any(runs.c.batch_id == _c.id, runs.c.input_version == _c.input_version, runs.c.state == RunState.PENDING),
)
_OF_DEADLINES = tables.handovers, tables.lines, tables.routes, tables.submissions
_DELETE = (
    checkpoints.delete().where(checkpoints.c.run_id.in_(select(runs.c.id).where(runs.c.batch_id == _ID))),
    *(table.delete().where(table.c.batch_id == _ID) for table in (runs, tickets, waits, tallies, dependencies)),
    *(table.delete().where(table.c.batch_id == _ID) for table in (*_OF_DEADLINES, tables.wait_counts)),
    batches.delete().where(_c.id == _ID),
)


def get(tx: Transaction, batch_id: int) -> BatchRow | None:
    return tx.row(_BY_ID, id=batch_id)


def named(tx: Transaction, name: str) -> BatchRow | None:
    return tx.row(_BY_NAME, name=name)


def named_like(tx: Transaction, start: str) -> list[BatchRow]:
    return tx.rows(_NAMED_LIKE, start=start, length=len(start))


def listed(tx: Transaction) -> list[BatchRow]:
    return tx.rows(_EVERY)


def count_submitted(tx: Transaction) -> dict[str, int]:
    return tx.mapping(_SUBMITTED)


def lock(tx: Transaction, ids: Iterable[int]) -> list[BatchRow]:
    """The same round trip reads the time, once the locks are won."""
    locked, _ = ask_lock(tx, ids), tx.now
    return locked()


def ask_lock(tx: Transaction, ids: Iterable[int]) -> Callable[[], list[BatchRow]]:
    """What is asked after this is read under the locks."""
    return tx.ask_rows(_LOCK, ids=list(ids))


def lock_or_create(tx: Transaction, name: str, submitted: bool, pipeline: str, sample: str) -> BatchRow:
    _add_unless_taken(tx, [BatchRow(0, name, submitted, pipeline, sample, tx.now, tx.now)])
    return tx.row(_LOCK_BY_NAME, name=name) or lock_or_create(tx, name, submitted, pipeline, sample)


def create_submitted(tx: Transaction, names: list[str], pipeline: str, new_sample: Callable[[], str]) -> list[BatchRow]:
    """Those whose names were free. No other transaction can see them yet, so they need no lock."""
    blanks = {name: BatchRow(0, name, True, pipeline, new_sample(), tx.now, tx.now) for name in names}
    _add_unless_taken(tx, blanks.values())
    for name, batch_id in tx.mapping(_BLANK, names=names).items():
        blanks[name].id = batch_id
    return [blank for blank in blanks.values() if blank.id]


def _add_unless_taken(tx: Transaction, blanks: Iterable[BatchRow]) -> None:
    tx.insert(batches, _values(blanks, COLUMNS[1:]), on="name")


def save(tx: Transaction, changed: Sequence[BatchRow], columns: Sequence[str]) -> None:
    now = tx.now
    for batch in changed:
        batch.updated_at = now
    tx.update(batches, _values(changed, ("id", "updated_at", *columns)))


def _values(rows: Iterable[BatchRow], columns: Sequence[str]) -> list[dict[str, Any]]:
    return [dict(zip(columns, values, strict=True)) for values in map(attrgetter(*columns), rows)]


def demand(tx: Transaction, flows: Iterable[str]) -> list[Demand]:
    return tx.rows(_DEMAND, flows=list(flows))


def submitted_by(tx: Transaction, flow: str, owner: str) -> list[int]:
    """The active ones."""
    return tx.column(_SUBMITTED_BY, flows=[flow], of_owner=owner)


def with_work(tx: Transaction, flows: Iterable[str]) -> dict[int, str]:
    """The owner of each batch that may have something to send, or has come to a standstill."""
    return tx.mapping(_WITH_WORK, flows=list(flows), now=tx.now)


def idle_since(tx: Transaction, before: float) -> list[BatchRow]:
    return tx.rows(_OLD, before=before)


def delete(tx: Transaction, batch_id: int) -> None:
    lock(tx, [batch_id])
    files.release(tx, batch_id)
    for statement in _DELETE:
        tx.run(statement, id=batch_id)
