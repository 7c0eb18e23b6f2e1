"""A finished run's result. It refers to its checkpoints for text, and can be read without the pipeline's code."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lazybridge_worker.codec import loads
from lazybridge_worker.flow.values import Failure, Outcome
from lazybridge_worker.store import checkpoints
from lazybridge_worker.store.sql import Row, Transaction, as_json
from lazybridge_worker.store.tables import RunState

MARK = 8  # enough of a key to tell it from its run's others
_PARTICULARS = re.compile(r"\d+|'[^']*'|\"[^\"]*\"")


class Result(NamedTuple):
    outcome: Outcome
    steps: dict[str, Outcome]


def finished(run_id: int, result: Result, recorded: Mapping[str, Outcome], reused: Sequence[str]) -> dict[str, Any]:
    """The columns that end a run. Its error is always spelled out, so that a retry needs no checkpoint.

    `reused` are the keys that it took from before the last edit; other checkpoints of that age are obsolete.
    """

    def pack(outcome: Outcome) -> Any:
        source = recorded.get(outcome.key)
        if source is outcome and not outcome.error:
            return outcome.key
        if source and source.text == outcome.text:
            return {**outcome.pack(), "text": "", "from": outcome.key}
        return outcome.pack()

    packed = [
        pack(result.outcome),
        {label: pack(step) for label, step in result.steps.items()},
        [key[-MARK:] for key in reused],
    ]
    error = result.outcome.error
    cause = error and as_json([error.stage, error.type, _PARTICULARS.sub("", error.message.partition(". ")[0])[:80]])
    state = RunState.FAILED if error else RunState.DONE
    return {"id": run_id, "state": state.value, "cause": cause, "result": as_json(packed)}


def failure_of(run: Row) -> Failure:
    return Failure.unpack(loads(run.result)[0]["error"])


def older_keys_used(run: Row) -> set[str]:
    return set(loads(run.result)[2])


def read(tx: Transaction, finished_runs: Sequence[Row]) -> list[Result]:
    packed = [loads(run.result) for run in finished_runs]
    parts = (part for outcome, steps, _ in packed for part in (outcome, *steps.values()))
    recorded = checkpoints.outcomes(tx, {part if isinstance(part, str) else part.get("from", "") for part in parts})

    def unpack(part: Any) -> Outcome:
        if isinstance(part, str):
            return recorded.get(part) or Outcome()  # a retry that began after the run was read may have voided it
        source = recorded.get(part.pop("from", ""))
        return Outcome.unpack({**part, "text": source.text} if source else part)

    return [
        Result(unpack(outcome), {label: unpack(step) for label, step in steps.items()}) for outcome, steps, _ in packed
    ]
