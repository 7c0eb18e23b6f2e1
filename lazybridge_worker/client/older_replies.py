"""Format 0001 did not record what a model was asked. Planning its runs once more shows that, for calls still made."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.runtime.rows import planner_for, spec_of
from lazybridge_worker.runtime.stages import ModelCall
from lazybridge_worker.store import batches, checkpoints, replies, runs
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.checkpoints import CheckpointRow
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.runs import RunRow

PAGE = 200


def describe_older_replies(database: Database, flow: Flow, batch: BatchRow) -> None:
    """Call it before the batch is started again, which rewrites its spec."""
    is_older = isinstance(spec_of(batch.spec).get("reading"), list)
    if batch.submitted or not is_older or not any(isinstance(stage, ModelCall) for stage in flow.stages):
        return
    for start in range(0, batch.loaded, PAGE):
        with database.writing() as tx:
            batches.lock(tx, [batch.id])
            page, recorded = runs.page(tx, batch, start, PAGE), defaultdict[int, dict[str, CheckpointRow]](dict)
            for row in checkpoints.since(tx, [run.id for run in page], 0, inner_too=True):
                recorded[row.run_id][row.key] = row
            replies.describe(tx, [each for run in page for each in _described(flow, batch, run, recorded[run.id])])


def _described(
    flow: Flow, batch: BatchRow, run: RunRow, recorded: dict[str, CheckpointRow]
) -> Iterator[dict[str, Any]]:
    planner = planner_for(flow, batch, run, inside=True)
    calls = planner.feed()
    while answered := [(call, recorded[call.key]) for call in calls if call.key in recorded]:
        outcomes = [checkpoints.outcome_of(row) for _, row in answered]
        for (call, row), outcome in zip(answered, outcomes, strict=True):
            if isinstance(stage := call.link.stage, ModelCall) and not outcome.error:
                request, tokens = stage.request_digest(call.prompt), outcome.usage.output_tokens
                # Its id serves as its number, which puts it before every reply made since.
                yield {"id": row.id, "batch_id": batch.id, "request": request, "reply": row.id, "reply_tokens": tokens}
        calls = planner.feed(outcomes)
