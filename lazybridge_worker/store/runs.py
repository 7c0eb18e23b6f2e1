"""Runs: one for each row of a batch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, func, literal, null, or_, select

from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.sql import Among, Query, Transaction
from lazybridge_worker.store.states import Move, RunMove, RunState
from lazybridge_worker.store.tables import BY_POSITION, runs, tickets
from lazybridge_worker.store.tickets import IS_STALE


@dataclass(slots=True)
class RunRow:
    """`RunTable` explains the columns."""

    id: int
    identity: str
    batch_id: int
    input_version: int
    sample: str | None
    position: int
    state: RunState
    generation: int
    tallied: bool
    cause: str | None
    detours: str | None
    result: str | None
    cells: str

    @property
    def is_finished(self) -> bool:
        return self.state in (RunState.DONE, RunState.FAILED, RunState.SKIPPED)

    @property
    def has_result(self) -> bool:
        """That of a waiting run says how far it has come, and why it stopped."""
        return self.state not in (RunState.PENDING, RunState.RUNNING)


@dataclass(slots=True)
class FailedRun:
    id: int
    position: int
    result: str


@dataclass(slots=True)
class CauseCount:
    cause: str
    rows: int
    first: int


_c = runs.c
_IN_BATCH = (_c.batch_id == bindparam("batch")) & (_c.input_version == bindparam("version"))
_SELECTED = _IN_BATCH & (_c.position < bindparam("end"))
_FROM, _LIMIT = _c.position >= bindparam("start"), bindparam("limit", type_=_c.position.type)
_IN_ORDER = select(runs).where(_SELECTED).order_by(_c.position).limit(_LIMIT)
_BY_IDS = Query(RunRow, select(runs).where(Among(_c.id, "ids")))
_SMALL = [column for column in _c if column.name not in ("result", "cells")]
_HEADS = Query(RunRow, select(*_SMALL, null().label("result"), literal("").label("cells")).where(Among(_c.id, "ids")))
_BY_IDENTITIES = Query(RunRow, select(runs).where(Among(_c.identity, "identities")))
_IDS = select(_c.identity, _c.id).where(Among(_c.identity, "identities"))
_CAUSE = select(_c.cause).where(_c.id == bindparam("run"))
_PAGE = Query(RunRow, _IN_ORDER.where(_FROM, BY_POSITION))
_FAILED = Query(FailedRun, _IN_ORDER.where(_c.state == RunState.FAILED, _FROM))
_POSITIONS = _IN_ORDER.where(_c.state == bindparam("of_state")).with_only_columns(_c.position, _c.id)
_STILL_CALLING = select(tickets.c.run_id).where(tickets.c.batch_id == bindparam("batch"), IS_STALE)
_PENDING = Query(RunRow, _IN_ORDER.where(_c.state == RunState.PENDING))
_PENDING_OF_EACH = Query(RunRow, select(runs).where(Among(_c.batch_id, "batches"), _c.state == RunState.PENDING))
_FREE = _IN_ORDER.where(_c.state == RunState.PENDING, _c.id.not_in(_STILL_CALLING))
_PENDING_AND_FREE = Query(RunRow, _FREE)
_LAST_PENDING = Query(RunRow, _FREE.order_by(None).order_by(_c.position.desc()))
_COUNT = select(func.count()).where(_SELECTED, _c.state == bindparam("of_state"))
_CAUSES = select(_c.cause, func.count().label("rows"), func.min(_c.position).label("first"))
_BY_CAUSE = Query(CauseCount, _CAUSES.where(_SELECTED, _c.state == RunState.FAILED).group_by(_c.cause))
# Naming the state so keeps the database on the small index of detours, and off that of all done rows.
_DID_NOT_FAIL = (_c.state + "" == RunState.DONE) | (_c.state + "" == RunState.SKIPPED)
_DETOURS = select(_c.detours, func.count()).where(_SELECTED, _c.detours.is_not(None), _DID_NOT_FAIL)
_BY_DETOURS = _DETOURS.group_by(_c.detours)


def _moving(move: Move[RunState]) -> Any:
    return runs.update().where(_SELECTED, or_(*(_c.state == state for state in move.origins))).values(state=move.target)


_RETRY, _INTERRUPT = _moving(RunMove.RETRY), _moving(RunMove.INTERRUPT)
_RESET = runs.update().where(_SELECTED).values(state=RunMove.RESET.target, tallied=False)
_RESAMPLE = _RESET.where(_FROM, BY_POSITION).values(sample=bindparam("drawn"))


def _listed_again(new: Any) -> Mapping[str, Any]:
    return {name: new[name] for name in ("input_version", "position", "state", "tallied", "cells")}


def _first(batch: BatchRow, rows: int) -> dict[str, int]:
    return {"batch": batch.id, "version": batch.input_version, "end": rows}


def new(batch: BatchRow, position: int, identity: str, cells: str) -> dict[str, Any]:
    return {
        "identity": identity,
        "position": position,
        "cells": cells,
        "batch_id": batch.id,
        "input_version": batch.input_version,
        "state": RunState.PENDING.value,
        "generation": 0,
        "tallied": False,
    }


def add(tx: Transaction, added: Sequence[Mapping[str, Any]]) -> None:
    """Each is from `new`. A row seen before keeps its id, and so its checkpoints."""
    tx.insert(runs, added, "identity", _listed_again)


def get(tx: Transaction, ids: Iterable[int]) -> list[RunRow]:
    return tx.rows(_BY_IDS, ids=list(ids))


def heads(tx: Transaction, ids: list[int]) -> list[RunRow]:
    """Without their cells and results, which may be large."""
    return tx.rows(_HEADS, ids=ids) if ids else []


def identified(tx: Transaction, identities: Iterable[str]) -> list[RunRow]:
    return tx.rows(_BY_IDENTITIES, identities=list(identities))


def rename(tx: Transaction, names: Mapping[str, str]) -> None:
    """Give runs the identities that theirs map to, where those are free. Their checkpoints go with them."""
    known = tx.mapping(_IDS, identities=[*names, *names.values()])
    moves = [{"id": known[old], "identity": new} for old, new in names.items() if old in known and new not in known]
    tx.update(runs, moves)


def page(tx: Transaction, batch: BatchRow, start: int, limit: int) -> list[RunRow]:
    return tx.rows(_PAGE, **_first(batch, batch.total), start=start, limit=limit)


def failed(tx: Transaction, batch: BatchRow, start: int, end: int, limit: int) -> list[FailedRun]:
    return tx.rows(_FAILED, **_first(batch, end), start=start, limit=limit)


def numbers(tx: Transaction, batch: BatchRow, end: int, state: RunState, limit: int) -> list[int]:
    """Of the first rows in that state, counting from 1."""
    return [position + 1 for position in tx.mapping(_POSITIONS, **_first(batch, end), of_state=state, limit=limit)]


def pending(tx: Transaction, batch: BatchRow, end: int, limit: int) -> list[RunRow]:
    """The next to start. One whose superseded call is still out waits for it, since its reply may be of use."""
    return tx.rows(_PENDING_AND_FREE if batch.tickets_stale else _PENDING, **_first(batch, end), limit=limit)


def pending_tasks(tx: Transaction, submitted: Sequence[BatchRow]) -> dict[int, RunRow]:
    """The one run of each of those batches, by batch, if it is pending."""
    versions = {batch.id: batch.input_version for batch in submitted}
    found = tx.rows(_PENDING_OF_EACH, batches=list(versions)) if versions else []
    return {run.batch_id: run for run in found if run.input_version == versions[run.batch_id]}


def last_pending(tx: Transaction, batch: BatchRow, end: int) -> list[RunRow]:
    """The nearest before that position that can start, if there is one."""
    return tx.rows(_LAST_PENDING, **_first(batch, end), limit=1)


def last_cause(tx: Transaction, run_id: int) -> str | None:
    cause: str | None = tx.value(_CAUSE, run=run_id)
    return cause


def save_started(tx: Transaction, started: Sequence[RunRow]) -> None:
    tx.update(runs, [{"id": run.id, "state": run.state, "generation": run.generation} for run in started])


def save_ended(tx: Transaction, ended: Sequence[RunRow]) -> None:
    names = ("id", "state", "generation", "tallied", "cause", "detours", "result")
    tx.update(runs, [{name: getattr(run, name) for name in names} for run in ended])


def retry_failed(tx: Transaction, batch: BatchRow) -> None:
    tx.run(_RETRY, **_first(batch, batch.selected))


def interrupt_all(tx: Transaction, batch: BatchRow) -> None:
    tx.run(_INTERRUPT, **_first(batch, batch.total))


def reset_all(tx: Transaction, batch: BatchRow) -> None:
    tx.run(_RESET, **_first(batch, batch.total))


def resample(tx: Transaction, batch: BatchRow, start: int, end: int, sample: str) -> None:
    """Reset those rows, and have them find none of their earlier checkpoints."""
    tx.run(_RESAMPLE, **_first(batch, end), start=start, drawn=sample)


def count(tx: Transaction, batch: BatchRow, end: int, state: RunState) -> int:
    return int(tx.value(_COUNT, **_first(batch, end), of_state=state))


def count_by_cause(tx: Transaction, batch: BatchRow, end: int) -> list[CauseCount]:
    return sorted(tx.rows(_BY_CAUSE, **_first(batch, end)), key=lambda group: (-group.rows, group.first))


def count_by_detours(tx: Transaction, batch: BatchRow, end: int) -> dict[str, int]:
    return tx.mapping(_BY_DETOURS, **_first(batch, end))
