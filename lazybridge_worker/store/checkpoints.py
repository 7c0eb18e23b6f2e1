"""Checkpoints: what each call made and cost, found by content."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

from sqlalchemy import bindparam, func, null, select

from lazybridge_worker.codec import loads
from lazybridge_worker.flow.attachments import described
from lazybridge_worker.flow.values import Outcome, Prompt, Usage
from lazybridge_worker.store import replies
from lazybridge_worker.store.sql import Among, Query, Transaction, as_json
from lazybridge_worker.store.tables import checkpoints

VOID = "~"  # after the key of a checkpoint that is kept only for its cost
OUTDATED = "~~"  # after that of one that something it depended on has made stale
ORIGINAL = "original"  # in the outcome of a reply that was taken: its cost and seconds when it was first made
EXCERPT = 1000  # characters kept of an input that is not simply an earlier output


class NewCheckpoint(TypedDict):
    key: str
    run_id: int
    parent: str | None
    label: str
    attempt: str
    tries: int
    paid: str | None
    input: str
    outcome: str
    basis: NotRequired[str]
    batch_id: NotRequired[int]
    request: NotRequired[str]
    reply: NotRequired[int]
    reply_tokens: NotRequired[int | None]
    displaced: NotRequired[str]


@dataclass(slots=True)
class CheckpointRow:
    id: int
    run_id: int
    key: str
    parent: str | None
    label: str
    paid: str | None
    outcome: str
    displaced: str | None


@dataclass(slots=True)
class HistoryRow(CheckpointRow):
    tries: int
    input: str


@dataclass(slots=True)
class PaidRow:
    run_id: int
    paid: str


_c = checkpoints.c
_KEYED, _OF_RUNS, _LIVE = Among(_c.key, "keys"), Among(_c.run_id, "runs"), ~_c.key.contains(VOID)
_ATTEMPTS = select(_c.key, _c.attempt).where(_KEYED)
_OUTCOMES = select(_c.key, _c.outcome).where(_KEYED)
_INSIDE = Query(CheckpointRow, select(checkpoints).where(_OF_RUNS, Among(_c.parent, "keys"), _LIVE))
_LATER = select(checkpoints).where(_OF_RUNS, _c.id > bindparam("seen"))
_SINCE = Query(CheckpointRow, _LATER)
_STAGES_SINCE = Query(CheckpointRow, _LATER.where(_c.parent.is_(None) | ~_LIVE | _c.displaced.is_not(None)))
_SET_ASIDE = Query(CheckpointRow, select(checkpoints).where(_OF_RUNS, ~_LIVE))
_HISTORY = Query(HistoryRow, select(checkpoints).where(_c.run_id == bindparam("run")).order_by(_c.id))
_PAID = Query(PaidRow, select(checkpoints).where(_OF_RUNS, _c.paid.is_not(None)))
_LAST_ID = select(func.max(_c.id))
_NAMED = checkpoints.update().where(_OF_RUNS, _LIVE, _KEYED | Among(_c.parent, "parents"))
_OUTDATE = _NAMED.values(key=_c.key + OUTDATED + _c.attempt)
# Numbering it anew keeps the call from taking any reply that is older than the wish for another.
_VOID = _NAMED.values(key=_c.key + VOID + _c.attempt, reply_tokens=null(), reply=bindparam("number"))


def new(
    run_id: int, label: str, prompt: Prompt, outcome: Outcome, paid: Usage, attempt: str, tries: int, parent: str | None
) -> NewCheckpoint:
    given: dict[str, Any]
    given = {"from": prompt.origin} if prompt.origin else {"text": prompt.text[:EXCERPT], "length": len(prompt.text)}
    if prompt.context:
        given["context"] = prompt.context[:EXCERPT]
    if prompt.files:
        given["files"] = list(map(described, prompt.files))
    return {
        "key": outcome.key,
        "run_id": run_id,
        "parent": parent,
        "label": label,
        "attempt": attempt,
        "tries": tries,
        "paid": as_json(paid._asdict()) if paid.calls else None,
        "input": as_json(given),
        "outcome": as_json(outcome.pack() | ({"traceback": outcome.traceback} if outcome.traceback else {})),
    }


def voided(checkpoint: NewCheckpoint) -> NewCheckpoint:
    """The same, to be kept only for its cost."""
    return {**checkpoint, "key": f"{checkpoint['key']}{VOID}{checkpoint['attempt']}", "reply_tokens": None}


def outcome_of(row: CheckpointRow) -> Outcome:
    return Outcome.unpack(loads(row.outcome), row.key)


def usage_of(row: CheckpointRow | PaidRow) -> Usage:
    return Usage.unpack(loads(row.paid)) if row.paid else Usage()


def add(tx: Transaction, added: Sequence[NewCheckpoint]) -> None:
    alike = defaultdict(list)
    for checkpoint in added:
        alike[tuple(checkpoint)].append(checkpoint)
    for rows in alike.values():
        tx.insert(checkpoints, rows)


def attempts(tx: Transaction, keys: list[str]) -> dict[str, str]:
    """Which of these keys are recorded, and by which attempt."""
    return dict(ask_attempts(tx, keys)())


def ask_attempts(tx: Transaction, keys: list[str]) -> Callable[[], list[tuple[str, str]]]:
    return tx.ask(_ATTEMPTS, keys=keys) if keys else list


def outcomes(tx: Transaction, keys: Iterable[str]) -> dict[str, Outcome]:
    return {key: Outcome.unpack(loads(packed), key) for key, packed in tx.mapping(_OUTCOMES, keys=list(keys)).items()}


def inside(tx: Transaction, run_ids: list[int], keys: list[str]) -> list[CheckpointRow]:
    return tx.rows(_INSIDE, runs=run_ids, keys=keys) if keys else []


def since(tx: Transaction, run_ids: list[int], seen: int, inner_too: bool = False) -> list[CheckpointRow]:
    """A run's ids rise in the order of their commits, since those hold its batch's lock."""
    return tx.rows(_SINCE if inner_too else _STAGES_SINCE, runs=run_ids, seen=seen) if run_ids else []


def set_aside(tx: Transaction, run_ids: list[int]) -> list[CheckpointRow]:
    return tx.rows(_SET_ASIDE, runs=run_ids) if run_ids else []


def history(tx: Transaction, run_id: int) -> list[HistoryRow]:
    return tx.rows(_HISTORY, run=run_id)


def paid(tx: Transaction, run_ids: list[int]) -> dict[int, Usage]:
    """All that each run has paid."""
    usages: dict[int, list[Usage]] = {run_id: [] for run_id in run_ids}
    for row in tx.rows(_PAID, runs=run_ids) if run_ids else ():
        usages[row.run_id].append(usage_of(row))
    return {run_id: Usage.total(each) for run_id, each in usages.items()}


def next_id(tx: Transaction) -> int:
    return int(tx.value(_LAST_ID) or 0) + 1


def void(tx: Transaction, run_ids: list[int], redo: Sequence[str]) -> None:
    """Set aside what a Failure's `redo` names, keeping its cost on record."""
    tx.run(_VOID, runs=run_ids, number=replies.new_number(tx.now), **_named(redo))


def outdate(tx: Transaction, run_ids: list[int], keys: Sequence[str]) -> None:
    """As `void`, for checkpoints that are merely stale: their replies still serve a call that asks the same."""
    tx.run(_OUTDATE, runs=run_ids, **_named(keys))


def _named(keys: Sequence[str]) -> dict[str, list[str]]:
    parents = [key.removesuffix("/") for key in keys if key.endswith("/")]
    return {"keys": [key.removesuffix("/") for key in keys], "parents": parents}


def is_set_aside(row: CheckpointRow, redo: set[str]) -> bool:
    """Whether `void` would take it."""
    return not redo.isdisjoint((row.key, f"{row.key}/", f"{row.parent}/"))
