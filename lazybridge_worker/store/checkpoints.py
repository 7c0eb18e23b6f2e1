"""Checkpoints: what each call made and cost, found by content."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import bindparam, select

from lazybridge_worker.codec import loads
from lazybridge_worker.flow.values import Outcome, Prompt, Usage
from lazybridge_worker.store.sql import Among, Row, Transaction, as_json
from lazybridge_worker.store.tables import checkpoints

VOID = "~"
EXCERPT = 1000  # characters kept of an input that is not simply an earlier output

_c = checkpoints.c
_KEYED, _OF_RUNS, _LIVE = Among(_c.key, "keys"), Among(_c.run_id, "runs"), ~_c.key.contains(VOID)
_ATTEMPTS = select(_c.key, _c.attempt).where(_KEYED)
_OUTCOMES = select(_c.key, _c.outcome).where(_KEYED)
_INSIDE = select(_c.key, _c.parent, _c.outcome).where(_OF_RUNS, Among(_c.parent, "keys"), _LIVE)
_SINCE = select(_c.id, _c.run_id, _c.key, _c.parent, _c.label, _c.paid, _c.outcome).where(
    _OF_RUNS, _c.id > bindparam("seen")
)
_STAGES_SINCE = _SINCE.where(_c.parent.is_(None) | ~_LIVE)
_HISTORY = select(checkpoints).where(_c.run_id == bindparam("run")).order_by(_c.id)
_PAID = select(_c.run_id, _c.paid).where(_OF_RUNS, _c.paid.is_not(None))
_VOID = checkpoints.update().where(_OF_RUNS, _LIVE, _KEYED | Among(_c.parent, "parents"))
_VOID = _VOID.values(key=_c.key + VOID + _c.attempt)


def new(
    run_id: int, label: str, prompt: Prompt, outcome: Outcome, paid: Usage, attempt: str, tries: int, parent: str | None
) -> dict[str, Any]:
    given = {"from": prompt.origin} if prompt.origin else {"text": prompt.text[:EXCERPT], "length": len(prompt.text)}
    if prompt.context:
        given["context"] = prompt.context[:EXCERPT]
    return {
        "key": outcome.key,
        "run_id": run_id,
        "parent": parent,
        "label": label,
        "attempt": attempt,
        "tries": tries,
        "paid": as_json(tuple(paid)) if paid.calls else None,
        "input": as_json(given),
        "outcome": as_json(outcome.pack()),
    }


def void_key(checkpoint: Mapping[str, Any]) -> str:
    return f"{checkpoint['key']}{VOID}{checkpoint['attempt']}"


def outcome_of(row: Row) -> Outcome:
    return Outcome.unpack(loads(row.outcome), row.key)


def usage_of(row: Row) -> Usage:
    return Usage(*loads(row.paid)) if row.paid else Usage()


def add(tx: Transaction, added: Sequence[Mapping[str, Any]]) -> None:
    tx.insert(checkpoints, added)


def attempts(tx: Transaction, keys: list[str]) -> dict[str, str]:
    """Which of these keys are recorded, and by which attempt."""
    return dict(tx.rows(_ATTEMPTS, keys=keys)) if keys else {}


def outcomes(tx: Transaction, keys: Iterable[str]) -> dict[str, Outcome]:
    return {row.key: outcome_of(row) for row in tx.rows(_OUTCOMES, keys=list(keys))}


def inside(tx: Transaction, run_ids: list[int], keys: list[str]) -> list[Row]:
    return tx.rows(_INSIDE, runs=run_ids, keys=keys) if keys else []


def since(tx: Transaction, run_ids: list[int], seen: int, inner_too: bool = False) -> list[Row]:
    """A run's ids rise in the order of their commits, since those hold its batch's lock."""
    return tx.rows(_SINCE if inner_too else _STAGES_SINCE, runs=run_ids, seen=seen) if run_ids else []


def history(tx: Transaction, run_id: int) -> list[Row]:
    return tx.rows(_HISTORY, run=run_id)


def paid(tx: Transaction, run_ids: list[int]) -> list[Row]:
    return tx.rows(_PAID, runs=run_ids) if run_ids else []


def void(tx: Transaction, run_ids: list[int], redo: Sequence[str]) -> None:
    """Set aside what a Failure's `redo` names, keeping its cost on record."""
    parents = [key.removesuffix("/") for key in redo if key.endswith("/")]
    tx.run(_VOID, runs=run_ids, keys=[key.removesuffix("/") for key in redo], parents=parents)
