"""A run's result. It refers to its checkpoints for text, and can be read without the pipeline's code."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from lazybridge_worker.codec import loads
from lazybridge_worker.flow.values import Failure, Outcome
from lazybridge_worker.store import checkpoints
from lazybridge_worker.store.runs import FailedRun, RunRow
from lazybridge_worker.store.sql import Transaction, as_json

MARK = 8  # enough of a key to tell it from its run's others
_PARTICULARS = re.compile(r"\d+|'[^']*'|\"[^\"]*\"")


class Result(NamedTuple):
    outcome: Outcome
    steps: dict[str, Outcome]


class StoredResult(TypedDict):
    """An outcome here is a checkpoint's key, or its own fields with perhaps a key to take the text "from"."""

    outcome: Any
    steps: dict[str, Any]
    reused: list[str]  # the ends of the keys that it took from before the last edit; others of that age are obsolete


def attach(run: RunRow, result: Result, recorded: Mapping[str, Outcome], reused: Sequence[str]) -> None:
    """Its error is always spelled out, so that a retry needs no checkpoint."""

    def pack(outcome: Outcome) -> Any:
        source = recorded.get(outcome.key)
        if source is outcome and not outcome.error:
            return outcome.key
        if source and source.text == outcome.text:
            return {**outcome.pack(), "text": "", "from": outcome.key}
        return outcome.pack()

    outcome, steps = result
    stored: StoredResult = {
        "outcome": pack(outcome),
        "steps": {label: pack(step) for label, step in steps.items()},
        "reused": [key[-MARK:] for key in reused],
    }
    run.result = as_json(stored)
    run.cause = cause_of(outcome.error) if outcome.error else None
    run.detours = as_json(outcome.detours) if outcome.detours else None


def cause_of(error: Failure) -> str:
    """The same for errors that differ only in their particulars."""
    words = _PARTICULARS.sub("", error.message.partition(". ")[0])[:80]
    return as_json({"stage": error.stage, "type": error.type, "words": words})


def _stored(run: RunRow | FailedRun) -> StoredResult:
    assert run.result
    stored: StoredResult | list[Any] = loads(run.result)
    if isinstance(stored, list):  # format 0001
        return {"outcome": stored[0], "steps": stored[1], "reused": stored[2]}
    return stored


def failure_of(run: RunRow | FailedRun) -> Failure:
    return Failure.unpack(_stored(run)["outcome"]["error"])


def older_keys_used(run: RunRow) -> set[str]:
    return set(_stored(run)["reused"])


def read(tx: Transaction, runs: Sequence[RunRow]) -> list[Result]:
    """An unfinished run's has what it has cost so far."""
    stored = {run.id: _stored(run) for run in runs if run.has_result}
    parts = (part for result in stored.values() for part in (result["outcome"], *result["steps"].values()))
    recorded = checkpoints.outcomes(tx, {part if isinstance(part, str) else part.get("from", "") for part in parts})
    paid = checkpoints.paid(tx, [run.id for run in runs if run.generation and not run.is_finished])

    def unpack(part: Any) -> Outcome:
        if isinstance(part, str):
            return recorded.get(part) or Outcome()  # a retry that began after the run was read may have voided it
        source = recorded.get(part.pop("from", ""))
        return Outcome.unpack({**part, "text": source.text} if source else part)

    def result_of(run: RunRow) -> Result:
        result = Result(Outcome(), {})
        if packed := stored.get(run.id):
            result = Result(unpack(packed["outcome"]), {label: unpack(step) for label, step in packed["steps"].items()})
        if run.id in paid:
            result.outcome.usage = paid[run.id]
        return result

    return list(map(result_of, runs))
