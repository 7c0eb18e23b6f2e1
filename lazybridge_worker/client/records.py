"""A batch's rows as records for a file, and one row's trace. Neither needs the pipeline's code."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lazybridge_worker.client.added_columns import AddedColumns, fields_by_label, named
from lazybridge_worker.codec import loads
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.column_types import DATE_TIME, ColumnType
from lazybridge_worker.flow.scope import label_under
from lazybridge_worker.flow.values import ROW, Outcome
from lazybridge_worker.runtime.rows import BatchSpec, cells_of, seed_of, spec_of, task_of
from lazybridge_worker.store import batches, checkpoints, handovers, results, runs
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.results import Result
from lazybridge_worker.store.runs import RunRow
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import BatchState, RunState

OWN_COLUMNS = ("status", "output", "error", "cost_usd", "input_tokens", "output_tokens")
DETOURS = "detours"  # a column only where some row was answered past a fault
SKIP_REASON = "skip_reason"  # and only where some row was skipped
PAGE_ROWS, PAGE_BYTES = 1000, 1_000_000

Statuses = str | Iterable[str] | None  # such as "failed", or several


def check_not_replaced(before: BatchRow, now: BatchRow) -> None:
    if (now.flow, now.input_version) != (before.flow, before.input_version):
        what = "rows" if now.flow == before.flow else "code"
        raise UsageError(
            f"'{before.name}' has been started again with other {what} since, so its results are no longer the ones "
            "asked for here. Start this one again, which reuses all that it paid for; to run both, give each a name."
        )


class Pages:
    """Reads runs in input order, as many at a time as fit in a few megabytes."""

    def __init__(self, database: Database, batch: BatchRow, limit: int | None) -> None:
        self._database, self.batch, self.position, self._size = database, batch, 0, 4
        self.end = min(limit or batch.total, batch.total)

    def read(self, only_finished: bool) -> list[tuple[RunRow, Result]]:
        """The next runs. With `only_finished` it stops at the first that is not; else that has its cost so far."""
        with self._database.reading() as tx:
            if not (now := batches.get(tx, self.batch.id)):
                raise UsageError(f"'{self.batch.name}' was deleted while it was being read.")
            check_not_replaced(self.batch, now)
            self.batch, page = now, runs.page(tx, now, self.position, min(self._size, self.end - self.position))
            if only_finished and now.unchecked:  # its results may be stale
                return []
            if only_finished:
                page = page[: next((index for index, run in enumerate(page) if not run.has_result), None)]
            read = list(zip(page, results.read(tx, page), strict=True))
        if read:
            size = sum(len(run.cells) + len(result.outcome.text) * (1 + len(result.steps)) for run, result in read)
            size += sum(len(run.result or "") for run, _ in read)  # which lists its items
            self._size = max(1, min(PAGE_ROWS, 2 * len(read) + 16, PAGE_BYTES * len(read) // size))
            self.position += len(read)
        else:  # it is waiting for one row, and need not read those behind it each time
            self._size = 1
        return read


def status_of(batch: BatchRow, run: RunRow) -> str:
    return str(run.state) if run.has_result else "cancelled" if batch.state == BatchState.CANCELLED else "pending"


class Table(NamedTuple):
    names: list[str]
    types: dict[str, ColumnType]  # of the columns whose types were declared
    records: Iterator[dict[str, Any]]


class Columns(NamedTuple):
    renamed: dict[str, str]  # where each input column goes
    added: list[str]  # those that follow them
    details: AddedColumns  # and the last: typed outputs' fields, and models

    @property
    def names(self) -> list[str]:
        return [*self.renamed.values(), *self.added, *self.details.types]


def columns_of(tx: Transaction, batch: BatchRow, limit: int | None) -> Columns:
    spec, detours = spec_of(batch.spec), [DETOURS] if runs.count_by_detours(tx, batch, limit or batch.total) else []
    skips = [SKIP_REASON] if runs.count(tx, batch, limit or batch.total, RunState.SKIPPED) else []
    added = [*OWN_COLUMNS, *skips, *detours, *(f"{label}.output" for label in spec["labels"])]
    # When results are run again as rows, the fields of their old output make way along with it.
    old = {
        label: each for label, each in fields_by_label(spec).items() if label_under(label, "output") in spec["columns"]
    }
    fields = (name for label, each in old.items() for name in named(each, label))
    renamed = making_way(spec["columns"], {*added, *fields})
    return Columns(renamed, added, AddedColumns(spec, [*renamed.values(), *added]))


def making_way(columns: Collection[str], ours: Collection[str]) -> dict[str, str]:
    """A name for each input column that is none of ours."""
    taken, renamed = {*ours, *columns}, {}
    for column in columns:
        name = column
        while column in ours and name in taken:
            name = f"input.{name}"
        renamed[column] = name
    return renamed


def input_types(spec: BatchSpec, renamed: Mapping[str, str]) -> dict[str, ColumnType]:
    return {renamed[column]: DATE_TIME for column in spec.get("times", ())}


def checked_statuses(status: Statuses) -> list[str]:
    """None selects every row."""
    chosen = [] if status is None else status.split(",") if isinstance(status, str) else status
    known = [*(str(state) for state in RunState if state != RunState.RUNNING), "cancelled"]
    chosen = [str(each).strip().lower() for each in chosen] if isinstance(chosen, Iterable) else []
    if status is not None and not (chosen and set(chosen) <= set(known)):
        raise UsageError(f"The status is {status!r:.80}. Choose one or more of {', '.join(known)}.")
    return chosen


def read_records(
    database: Database, batch: BatchRow, limit: int | None, columns: Columns, statuses: Collection[str] = ()
) -> Iterator[dict[str, Any]]:
    pages, (renamed, added, details), labels = Pages(database, batch, limit), columns, spec_of(batch.spec)["labels"]
    has_detours, has_skips = DETOURS in added, SKIP_REASON in added
    while page := pages.read(only_finished=False):
        for run, (outcome, steps) in page:
            if statuses and status_of(pages.batch, run) not in statuses:
                continue
            record = {renamed[column]: value for column, value in cells_of(run).items()}
            record["status"] = status_of(pages.batch, run)
            record["output"] = outcome.text if run.state == RunState.DONE else outcome.text or None
            record["error"] = outcome.failure and str(outcome.failure)
            record["cost_usd"], record["input_tokens"], record["output_tokens"] = outcome.usage[2], *outcome.usage[:2]
            if has_skips:
                record[SKIP_REASON] = outcome.skip_reason
            if has_detours:
                record[DETOURS] = "; ".join(outcome.detours) or None
            for label in labels:
                step = steps.get(label)
                record[f"{label}.output"] = step and (step.text or (None if step.error else ""))
            yield record | details.of(outcome, steps)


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
    traceback: str = ""  # of the exception that the user's code raised
    item: str = ""  # its place in each list around it, as "3.2", once its row has ended
    skip_reason: str | None = None
    files: Sequence[str] = ()  # the images and PDFs that it was given
    decision: str = ""  # a person's: approved, corrected or rejected
    note: str = ""  # theirs
    decided_at: float | None = None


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
    skip_reason: str | None = None
    at_provider: list[str] = field(default_factory=list)  # its stages that wait for a batch API

    def _repr_html_(self) -> str:
        from lazybridge_worker.display.notebook import trace_html  # Rich is slow to import

        return trace_html(self)


def read_trace(tx: Transaction, batch: BatchRow, number: int) -> Trace:
    page = runs.page(tx, batch, number - 1, 1) if 1 <= number <= batch.total else []
    if not page:
        raise UsageError(f"Batch '{batch.name}' has rows 1 to {batch.total}, not {number}.")
    run, (outcome, steps) = page[0], results.read(tx, page)[0]
    places = dict(_places([outcome, *steps.values()]))
    history = [(row, checkpoints.outcome_of(row)) for row in checkpoints.history(tx, run.id)]
    texts = {row.key.partition(checkpoints.VOID)[0]: made.text for row, made in history} | {ROW: task_of(batch, run)[0]}
    used, calls = results.older_keys_used(run) if run.is_finished else None, []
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
                error=made.failure and f"{made.failure}{made.failure.where and f' ({made.failure.where})'}",
                attempts=row.tries + 1,
                model=made.model,
                seconds=made.seconds,
                input_tokens=paid.input_tokens,
                output_tokens=paid.output_tokens,
                cost_usd=paid.cost_usd,
                current=not obsolete and checkpoints.VOID not in row.key and row.key.startswith(seed_of(run)),
                traceback=made.traceback,
                item=places.get((row.parent or row.key)[-results.ITEM_MARK :], ""),
                skip_reason=made.skip_reason,
                files=given.get("files", []),
                **_decision_in(made),
            )
        )
    status, error, cost = status_of(batch, run), outcome.failure and str(outcome.failure), outcome.usage.cost_usd
    away = (
        [label or batch.pipeline for label in handovers.stages_of_run(tx, batch.id, run.id)]
        if batch.handed_over
        else []
    )
    return Trace(batch.name, number, cells_of(run), status, outcome.text, error, cost, calls, outcome.skip_reason, away)


def _places(outcomes: Iterable[Outcome], around: str = "") -> Iterator[tuple[str, str]]:
    """The end of each key of an item's calls, with that item's place. An inner item's comes after the outer's."""
    for items in {id(outcome.items): outcome.items for outcome in outcomes if outcome.items}.values():
        for number, item in enumerate(items, 1):
            place = label_under(around, str(number))
            yield from ((key, place) for key in item.calls)
            yield from _places([item.outcome, *item.steps.values()], place)


def _decision_in(outcome: Outcome) -> dict[str, Any]:
    if not (isinstance(outcome.data, dict) and "decision" in outcome.data):
        return {}
    return {"decision": outcome.data["decision"], "note": outcome.data["note"], "decided_at": outcome.data["at"]}


def _tool_calls(outcome: Outcome) -> list[list[str]]:
    return list(outcome.data.get("calls", ())) if isinstance(outcome.data, dict) else []
