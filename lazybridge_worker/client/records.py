"""A batch's rows as records for a file, and one row's trace. Neither needs the pipeline's code."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lazybridge_worker.codec import loads
from lazybridge_worker.errors import LazyBridgeError, UsageError
from lazybridge_worker.flow.values import ROW, Outcome, Usage
from lazybridge_worker.runtime.rows import cells_of, spec_of, task_of
from lazybridge_worker.store import batches, checkpoints, results, runs
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.results import Result
from lazybridge_worker.store.sql import Row, Transaction
from lazybridge_worker.store.tables import BatchState, RunState

OWN_COLUMNS = ("status", "output", "error", "cost_usd", "input_tokens", "output_tokens")
PAGE_ROWS, PAGE_BYTES = 1000, 1_000_000


class Pages:
    """Reads runs in input order, as many at a time as fit in a few megabytes."""

    def __init__(self, database: Database, batch: Row) -> None:
        self._database, self.batch, self.position, self._size = database, batch, 0, 4

    def read(self, only_finished: bool) -> list[tuple[Row, Result]]:
        """The next runs. With `only_finished` it stops at the first that is not; else that has its cost so far."""
        with self._database.reading() as tx:
            now = batches.get(tx, self.batch.id)
            if not now or now.load != self.batch.load:
                raise LazyBridgeError(f"Batch '{self.batch.name}' was replaced or deleted while it was being read.")
            self.batch, page = now, runs.page(tx, now, self.position, self._size)
            if only_finished:
                page = page[: next((place for place, run in enumerate(page) if not is_finished(run)), None)]
            read = list(zip(page, _results(tx, page), strict=True))
        if read:
            size = sum(len(run.cells) + len(result.outcome.text) * (1 + len(result.steps)) for run, result in read)
            self._size = max(1, min(PAGE_ROWS, 2 * len(read) + 16, PAGE_BYTES * len(read) // size))
            self.position += len(read)
        return read


def is_finished(run: Row) -> bool:
    return run.state in (RunState.DONE, RunState.FAILED)


def _results(tx: Transaction, page: list[Row]) -> Iterator[Result]:
    finished = iter(results.read(tx, [run for run in page if is_finished(run)]))
    paid = defaultdict(list)
    for row in checkpoints.paid(tx, [run.id for run in page if run.generation and not is_finished(run)]):
        paid[row.run_id].append(checkpoints.usage_of(row))
    return (
        next(finished) if is_finished(run) else Result(Outcome(usage=Usage.total(paid[run.id])), {}) for run in page
    )


def status_of(batch: Row, run: Row) -> str:
    return str(run.state) if is_finished(run) else "cancelled" if batch.state == BatchState.CANCELLED else "pending"


def columns_of(batch: Row) -> tuple[dict[str, str], list[str]]:
    """Where each input column goes, and the columns that follow them."""
    spec = spec_of(batch.spec)
    added = [*OWN_COLUMNS, *(f"{label}.output" for label in spec["labels"])]
    taken, renamed = {*added, *spec["columns"]}, {}
    for column in spec["columns"]:
        name = column
        while column in added and name in taken:
            name = f"input.{name}"
        renamed[column] = name
    return renamed, added


def read_records(database: Database, batch: Row) -> Iterator[dict[str, Any]]:
    pages, (renamed, _), labels = Pages(database, batch), columns_of(batch), spec_of(batch.spec)["labels"]
    while page := pages.read(only_finished=False):
        for run, (outcome, steps) in page:
            record = {renamed[column]: value for column, value in cells_of(run).items()}
            record["status"] = status_of(pages.batch, run)
            record["output"] = outcome.text if run.state == RunState.DONE else outcome.text or None
            record["error"] = outcome.error and str(outcome.error)
            record["cost_usd"], record["input_tokens"], record["output_tokens"] = outcome.usage[2], *outcome.usage[:2]
            for label in labels:
                step = steps.get(label)
                record[f"{label}.output"] = step and (step.text or (None if step.error else ""))
            yield record


@dataclass
class TracedCall:
    stage: str
    inside: bool  # a turn or a tool call within that stage
    input: str  # whole if it is the row's task or an earlier output; otherwise its start
    context: str  # its start: feedback from a judge, for one
    output: str
    tool_calls: list[str]
    error: str | None
    attempts: int
    model: str
    seconds: float
    input_tokens: int
    output_tokens: int
    cost_usd: float | None  # of this call alone
    current: bool  # false for a try that was set aside, or a call that an edit has made obsolete


@dataclass
class Trace:
    batch: str
    row: int
    cells: dict[str, Any]
    status: str
    output: str
    error: str | None
    cost_usd: float | None
    calls: list[TracedCall]  # in the order they were recorded


def read_trace(tx: Transaction, batch: Row, number: int) -> Trace:
    page = runs.page(tx, batch, number - 1, 1) if 1 <= number <= batch.total else []
    if not page:
        raise UsageError(f"Batch '{batch.name}' has rows 1 to {batch.total}, not {number}.")
    run, outcome = page[0], next(_results(tx, page)).outcome
    history = [(row, checkpoints.outcome_of(row)) for row in checkpoints.history(tx, run.id)]
    texts = {row.key.partition(checkpoints.VOID)[0]: made.text for row, made in history} | {ROW: task_of(batch, run)[0]}
    used, calls = results.older_keys_used(run) if is_finished(run) else None, []
    for row, made in history:
        given, paid = loads(row.input), checkpoints.usage_of(row)
        obsolete = (
            used is not None and row.id < batch.reuse_below and (row.parent or row.key)[-results.MARK :] not in used
        )
        calls.append(
            TracedCall(
                stage=row.label or batch.pipeline,
                inside=row.parent is not None,
                input=texts.get(given["from"], "") if "from" in given else given["text"],
                context=given.get("context", ""),
                output=made.text,
                tool_calls=[f"{name}({arguments})" for _, name, arguments in _tool_calls(made)],
                error=made.error and f"{made.error}{made.error.where and f' ({made.error.where})'}",
                attempts=row.tries + 1,
                model=made.model,
                seconds=made.seconds,
                input_tokens=paid.input_tokens,
                output_tokens=paid.output_tokens,
                cost_usd=paid.cost_usd,
                current=not obsolete and checkpoints.VOID not in row.key,
            )
        )
    error = outcome.error and str(outcome.error)
    return Trace(
        batch.name, number, cells_of(run), status_of(batch, run), outcome.text, error, outcome.usage.cost_usd, calls
    )


def _tool_calls(outcome: Outcome) -> list[list[str]]:
    return list(outcome.data.get("calls", ())) if isinstance(outcome.data, dict) else []
