"""Checkpoints of model calls, found by what was asked. See `CheckpointTable` for the columns that allow it."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, exists, func, null, select

from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.sql import Among, Query, Transaction, as_json, each_of
from lazybridge_worker.store.tables import BY_POSITION, checkpoints, runs


@dataclass(slots=True)
class StoredReply:
    id: int
    key: str
    parent: str | None
    run_id: int
    reply: int
    reply_tokens: int
    paid: str | None
    outcome: str


_c, _held = checkpoints.c, checkpoints.alias("held").c
_ASKED, _BATCH = _c.request == bindparam("asked"), bindparam("batch", type_=_c.batch_id.type)
_FITTING = select(checkpoints).where(_ASKED, _c.reply_tokens <= bindparam("tokens", type_=_c.reply.type))
_FIRST, _AFTER = _FITTING.order_by(_c.reply).limit(1), bindparam("after", type_=_c.reply.type)
_EARLIER = _FITTING.where(_c.run_id == bindparam("run"), _c.id > bindparam("after_id"), _c.id < bindparam("before_id"))
_OF_RUN = Query(StoredReply, _EARLIER.order_by(_c.id).limit(1))
_NUMBERED = Query(
    StoredReply, select(checkpoints).where(_ASKED, _c.reply == bindparam("number"), _c.run_id == bindparam("run"))
)
_LAST_SET_ASIDE = select(func.max(_c.reply)).where(_c.run_id == bindparam("run"), _ASKED, _c.reply_tokens.is_(None))
_IS_RETIRED = (runs.c.batch_id == _BATCH) & (runs.c.input_version < bindparam("version"))
_ANY_RETIRED = select(runs.c.id).where(_IS_RETIRED).limit(1)
_OF_RETIRED = Query(
    StoredReply,
    _FIRST.where(_c.reply > _AFTER, _c.batch_id == _BATCH, exists().where(runs.c.id == _c.run_id, _IS_RETIRED)),
)
_LATEST_HELD = select(func.max(_held.reply)).where(
    _held.batch_id == _BATCH, _held.request == bindparam("asked"), _held.reply > _AFTER
)
_OF_OTHERS = Query(StoredReply, _FIRST.where(_c.reply > func.coalesce(_LATEST_HELD.scalar_subquery(), _AFTER)))
_REQUESTS = each_of("requests")
_KNOWN = select(_REQUESTS).where(select(_c.id).where(_c.request == _REQUESTS).limit(1).scalar_subquery().is_not(None))
_DELETE = checkpoints.delete().where(Among(_c.id, "ids"))
_WITHDRAW = checkpoints.update().where(_c.batch_id == _BATCH, _c.request.is_not(None)).values(reply_tokens=null())
_FIRST_RUNS = select(runs.c.id).where(
    runs.c.batch_id == _BATCH, runs.c.input_version == bindparam("version"), runs.c.position < bindparam("end")
)
_WITHDRAW_FIRST = _WITHDRAW.where(_c.run_id.in_(_FIRST_RUNS.where(BY_POSITION)))


def new_number(now: float) -> int:
    """Numbers rise with time. Two replies to one request that got the same number would only be reused less."""
    return int(now * 1e6) << 10 | random.getrandbits(10)


def time_of(number: int) -> float:
    return (number >> 10) / 1e6


def known(tx: Transaction, requests: Iterable[str]) -> set[str]:
    return set(tx.column(_KNOWN, requests=as_json(list(requests))))


def next_of_run(
    tx: Transaction, run_id: int, request: str, tokens: int, after_id: int, before_id: int
) -> StoredReply | None:
    return tx.row(_OF_RUN, run=run_id, asked=request, tokens=tokens, after_id=after_id, before_id=before_id)


def numbered(tx: Transaction, run_id: int, request: str, reply: int) -> list[StoredReply]:
    return tx.rows(_NUMBERED, run=run_id, asked=request, number=reply)


def last_set_aside(tx: Transaction, run_id: int, request: str) -> int:
    """The number from which on a reply is a new sample to that run; 0 if it has asked for none."""
    return int(tx.value(_LAST_SET_ASIDE, run=run_id, asked=request) or 0)


def has_retired_runs(tx: Transaction, batch_id: int, version: int) -> bool:
    """Those of rows that are no longer in the batch's input."""
    return tx.value(_ANY_RETIRED, batch=batch_id, version=version) is not None


def next_of_retired_runs(tx: Transaction, batch: BatchRow, request: str, tokens: int, after: int) -> StoredReply | None:
    return tx.row(_OF_RETIRED, batch=batch.id, version=batch.input_version, asked=request, tokens=tokens, after=after)


def next_of_other_batches(tx: Transaction, batch_id: int, request: str, tokens: int, after: int) -> StoredReply | None:
    """A batch takes the replies to one request in order, so the next is later than any that it holds."""
    return tx.row(_OF_OTHERS, batch=batch_id, asked=request, tokens=tokens, after=after)


def delete(tx: Transaction, ids: list[int]) -> None:
    if ids:
        tx.run(_DELETE, ids=ids)


def withdraw(tx: Transaction, batch: BatchRow, first_rows: int | None) -> None:
    """No call is to take the replies of the batch, or of its first rows."""
    if first_rows is None:
        tx.run(_WITHDRAW, batch=batch.id)
    else:
        tx.run(_WITHDRAW_FIRST, batch=batch.id, version=batch.input_version, end=first_rows)


def describe(tx: Transaction, described: Sequence[Mapping[str, Any]]) -> None:
    """Give checkpoints, by id, the columns that they are found by."""
    tx.update(checkpoints, described)
