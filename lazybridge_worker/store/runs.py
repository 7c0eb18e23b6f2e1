"""Runs: one for each row of a batch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import bindparam, func, select

from lazybridge_worker.store.sql import Among, Row, Transaction
from lazybridge_worker.store.tables import RunState, TicketState, runs, tickets

_IN_BATCH = (runs.c.batch_id == bindparam("batch")) & (runs.c.load == bindparam("of_load"))
_LIMIT = bindparam("limit", type_=runs.c.position.type)
_FROM = runs.c.position >= bindparam("start")
_BY_IDS = select(runs).where(Among(runs.c.id, "ids"))
_BY_IDENTITIES = select(runs).where(Among(runs.c.identity, "identities"))
_IDS = select(runs.c.identity, runs.c.id).where(Among(runs.c.identity, "identities"))
_PAGE = select(runs).where(_IN_BATCH, _FROM).order_by(runs.c.position).limit(_LIMIT)
_FAILED = select(runs.c.id, runs.c.position, runs.c.result).where(_IN_BATCH, runs.c.state == RunState.FAILED, _FROM)
_FAILED = _FAILED.order_by(runs.c.position).limit(_LIMIT)
_STILL_CALLING = select(tickets.c.run_id).where(
    tickets.c.batch_id == bindparam("batch"), tickets.c.state == TicketState.STALE
)
_WAITING = select(runs).where(_IN_BATCH, runs.c.state == RunState.WAITING).order_by(runs.c.position).limit(_LIMIT)
_WAITING_AND_FREE = _WAITING.where(runs.c.id.not_in(_STILL_CALLING))
_COUNT = select(func.count()).where(_IN_BATCH, runs.c.state == bindparam("of_state"))
_MOVE = runs.update().where(_IN_BATCH, runs.c.state == bindparam("of_state")).values(state=RunState.WAITING)
_RESTART = runs.update().where(_IN_BATCH).values(state=RunState.WAITING, tallied=False)
_CAUSES = select(runs.c.cause, func.count().label("rows"), func.min(runs.c.position).label("first"))
_CAUSES = _CAUSES.where(_IN_BATCH, runs.c.state == RunState.FAILED).group_by(runs.c.cause)


def _listed_again(new: Any) -> Mapping[str, Any]:
    return {name: new[name] for name in ("load", "position", "state", "tallied", "cells")}


def _of(batch: Row) -> dict[str, int]:
    return {"batch": batch.id, "of_load": batch.load}


def add(tx: Transaction, batch: Row, start: int, rows: Iterable[tuple[str, str]]) -> None:
    """Store (identity, cells) pairs from that position on. A row seen before keeps its id, and so its checkpoints."""
    fixed = {
        "batch_id": batch.id,
        "load": batch.load,
        "state": RunState.WAITING.value,
        "generation": 0,
        "tallied": False,
    }
    added = [
        {"identity": identity, "position": position, "cells": cells, **fixed}
        for position, (identity, cells) in enumerate(rows, start)
    ]
    tx.insert(runs, added, "identity", _listed_again)


def get(tx: Transaction, ids: Iterable[int]) -> list[Row]:
    return tx.rows(_BY_IDS, ids=list(ids))


def identified(tx: Transaction, identities: Iterable[str]) -> list[Row]:
    return tx.rows(_BY_IDENTITIES, identities=list(identities))


def rename(tx: Transaction, names: Mapping[str, str]) -> None:
    """Give runs the identities that theirs map to, where those are free. Their checkpoints go with them."""
    known = dict(tx.rows(_IDS, identities=[*names, *names.values()]))
    moves = [{"id": known[old], "identity": new} for old, new in names.items() if old in known and new not in known]
    tx.update(runs, moves)


def page(tx: Transaction, batch: Row, start: int, limit: int) -> list[Row]:
    return tx.rows(_PAGE, **_of(batch), start=start, limit=limit)


def failed(tx: Transaction, batch: Row, start: int, limit: int) -> list[Row]:
    return tx.rows(_FAILED, **_of(batch), start=start, limit=limit)


def waiting(tx: Transaction, batch: Row, limit: int, any_stale: bool) -> list[Row]:
    """The next to start. One whose superseded call is still out waits for it, since its reply may be of use."""
    return tx.rows(_WAITING_AND_FREE if any_stale else _WAITING, **_of(batch), limit=limit)


def change(tx: Transaction, changes: Sequence[Mapping[str, Any]]) -> None:
    tx.update(runs, changes)


def put_back(tx: Transaction, batch: Row, state: RunState) -> int:
    return tx.run(_MOVE, **_of(batch), of_state=state)


def put_all_back(tx: Transaction, batch: Row) -> None:
    tx.run(_RESTART, **_of(batch))


def count(tx: Transaction, batch: Row, state: RunState) -> int:
    return int(tx.value(_COUNT, **_of(batch), of_state=state))


def causes(tx: Transaction, batch: Row) -> list[Row]:
    return sorted(tx.rows(_CAUSES, **_of(batch)), key=lambda group: (-group.rows, group.first))
