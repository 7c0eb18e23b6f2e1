"""What a batch is doing, read from the store."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from lazybridge_worker.codec import loads
from lazybridge_worker.flow.values import total_cost
from lazybridge_worker.runtime.deadlines.deadline import BatchDeadline
from lazybridge_worker.runtime.rows import spec_of
from lazybridge_worker.store import handovers, loans, results, runs, submissions, tallies, tickets, waits, workers
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.runs import CauseCount
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import BatchState, RunState, SubmissionState
from lazybridge_worker.store.submissions import Submission
from lazybridge_worker.store.tallies import TallyRow
from lazybridge_worker.store.tickets import TicketCount

MOST_CAUSES = 10
MOST_FAILED_ROWS = 1000


@dataclass
class StageStatus:
    """Counts are of calls since the last edit. Cost and tokens are all that was ever paid under this name."""

    name: str
    done: int = 0  # with `reused`, which are counted as their rows finish
    reused: int = 0
    running: int = 0
    waiting: int = 0
    failed: int = 0
    rejections: int = 0  # drafts that a judge turned down, and items that it dropped
    latency_ms: float | None = None  # the mean
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0


@dataclass
class ErrorGroup:
    stage: str
    type: str
    rows: int
    first_row: int
    message: str  # that row's
    where: str  # the line of the user's code that raised it, if any did


@dataclass
class WaitGroup:
    stage: str
    rows: int
    reason: str  # one of theirs
    for_person: bool = False  # at an approval; otherwise a function raised PlanPaused


@dataclass
class ProviderBatch:
    """Calls that have been sent to a batch API together."""

    model: str
    server: str
    calls: int
    state: str  # sending, in doubt, running, cancelling, or ended if only its files are left to delete
    since: float
    id: str | None  # the provider's


@dataclass
class Status:
    """A batch or a submitted run at one moment."""

    name: str
    pipeline: str
    state: str  # active, paused, cancelled or finished
    reason: str  # why it is paused
    total: int
    done: int
    failed: int
    running: int
    waiting: int  # to start, or at one of `waits`
    calls_in_flight: int
    calls: int
    calls_used: int  # by the stages done since the last edit, whenever they were paid for
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    max_cost: float | None
    rows_per_second: float | None
    seconds_left: float | None
    started_at: float
    updated_at: float
    unserved: list[str]  # queues with work that no live worker can run
    stages: list[StageStatus] = field(default_factory=list)
    errors: list[ErrorGroup] = field(default_factory=list)  # the commonest causes
    waits: list[WaitGroup] = field(default_factory=list)  # rows at an approval, or stopped with PlanPaused
    detoured: int = 0  # done rows that were answered past a tool's error, or by a fallback
    detours: dict[str, int] = field(default_factory=dict)  # how many of them went past each fault
    only_waits_left: bool = False
    failed_rows: list[int] = field(default_factory=list)  # the numbers of the first thousand, counting from 1
    skipped: int = 0  # rows that `keep` or `Skip` dropped, which are neither done nor failed
    borrowed: int = 0  # replies taken from other batches since the last edit
    deadline: float | None = None  # this and the next are Unix times
    live_from: float | None = None  # when what is left at a provider is to go live
    at_provider: list[ProviderBatch] = field(default_factory=list)
    provider_notes: list[str] = field(default_factory=list)  # why a batch API last turned calls down
    batched_calls: int = 0  # of `calls`, through a batch API
    saved_usd: float = 0.0  # by that

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _repr_html_(self) -> str:
        from lazybridge_worker.display.notebook import status_html  # Rich is slow to import

        return status_html(self)


def read_status(database: Database, tx: Transaction, batch: BatchRow, limit: int | None = None) -> Status:
    """With a limit, the rows counted are only so many of its first."""
    total = min(limit or batch.total, batch.total)
    due, causes = tickets.count_by_stage(tx, batch.id), runs.count_by_cause(tx, batch, total)
    living = {worker.id for worker in workers.roll_call(database, tx)[0]} if due else set()
    tallied = tallies.get(tx, batch.id)
    stages = _stages(batch, tallied, due, causes, living)
    done, running = (runs.count(tx, batch, total, state) for state in (RunState.DONE, RunState.RUNNING))
    failed = sum(group.rows for group in causes)
    skipped = runs.count(tx, batch, total, RunState.SKIPPED)
    left = max(0, total - done - failed - skipped)
    state = BatchState.FINISHED if total < batch.total and not left else batch.state
    active, detours = state == BatchState.ACTIVE, runs.count_by_detours(tx, batch, total)
    elapsed = (tx.now if active else batch.updated_at) - batch.started_at
    rate = batch.finished / elapsed if batch.finished and elapsed > 0 else None
    served = workers.served(database, tx, batch.flow, batch.owner) if active and left else None
    wanted = {group.queue for group in due} or (set() if served else {"default"})
    cost = total_cost(stage.cost_usd for stage in stages)
    stopped = _waits(tx, batch) if batch.waits else []
    for stage in stages if stopped else ():
        stage.waiting += sum(group.rows for group in stopped if group.stage == stage.name)
    status = Status(
        name=batch.name,
        pipeline=batch.pipeline,
        state=str(state),
        reason=loads(batch.reason) if state == BatchState.PAUSED else "",
        total=total,
        done=done,
        failed=failed,
        skipped=skipped,
        running=running,
        waiting=max(0, left - running),
        calls_in_flight=sum(stage.running for stage in stages),
        calls=sum(stage.calls for stage in stages),
        calls_used=sum(tally.calls_used for tally in tallied),
        input_tokens=sum(stage.input_tokens for stage in stages),
        output_tokens=sum(stage.output_tokens for stage in stages),
        cost_usd=cost and round(cost, 10),
        max_cost=batch.max_cost,
        rows_per_second=rate,
        seconds_left=left / rate if rate and active else None,
        started_at=batch.started_at,
        updated_at=batch.updated_at,
        unserved=[] if served is None else sorted(wanted - served),
        stages=stages,
        errors=[group for cause in causes[:MOST_CAUSES] if (group := _error_group(tx, batch, cause))],
        waits=stopped,
        failed_rows=runs.numbers(tx, batch, total, RunState.FAILED, MOST_FAILED_ROWS) if failed else [],
        borrowed=sum(tally.borrowed for tally in tallied),
        detoured=sum(detours.values()),
        detours=_by_fault(detours),
        only_waits_left=bool(batch.waits and left and not running) and _all_have_started(tx, batch, total),
    )
    if batch.deadline:
        _add_deadline(tx, batch, status)
    return status


def _add_deadline(tx: Transaction, batch: BatchRow, status: Status) -> None:
    deadline, saving = BatchDeadline.of(batch), submissions.saving(tx, batch.id)
    status.deadline, status.live_from = deadline.at or None, deadline.live_from or None
    status.batched_calls, status.saved_usd = int(saving.calls or 0), round(saving.dollars or 0, 10)
    routes = submissions.routes_of(tx, batch.id)
    status.provider_notes = [note for route in routes.values() if (note := loads(route.room).get("trouble"))]
    borrowed = (submissions.get(tx, each.submission_id or 0) for each in loans.watched(tx, batch.id))
    for each in [*submissions.still_open(tx, batch.id), *filter(None, borrowed)]:
        where = loads(
            (routes if each.batch_id == batch.id else submissions.routes_of(tx, each.batch_id))[each.route].destination
        )
        model, state = where["api"]["model"], _state_of(each)
        status.at_provider.append(
            ProviderBatch(model, where["server"], each.lines, state, each.sealed_at, each.provider_id)
        )
    if batch.handed_over:
        status.seconds_left = None  # the pace so far says nothing of the provider's
        stages = {stage.name: stage for stage in status.stages}
        for label, count in handovers.count_by_stage(tx, batch.id).items():
            stages.setdefault(name := label or batch.pipeline, StageStatus(name)).running += count
        status.stages = list(stages.values())


def _state_of(submission: Submission) -> str:
    if submission.has_ended:
        return "ended"
    if submission.state == SubmissionState.SUBMITTED:
        return "cancelling" if submission.stopped_at else "running"
    return "in doubt" if submission.state == SubmissionState.SUBMITTING and submission.troubled_at else "sending"


def _stages(
    batch: BatchRow, tallied: list[TallyRow], due: list[TicketCount], causes: list[CauseCount], living: set[str]
) -> list[StageStatus]:
    stages: dict[str, StageStatus] = {}

    def stage(label: str) -> StageStatus:
        return stages.setdefault(label, StageStatus(label or batch.pipeline))

    labels = spec_of(batch.spec).get("all_labels") or spec_of(batch.spec)["labels"]
    containers = {label.rpartition(".")[0] for label in labels}
    for label in labels:
        if label not in containers:
            stage(label)
    for tally in tallied:
        if tally.label in stages or tally.made or tally.reused or tally.calls or tally.rejections:
            status = stage(tally.label)
            status.done, status.reused, status.rejections = tally.made + tally.reused, tally.reused, tally.rejections
            status.latency_ms = round(1000 * tally.seconds / tally.made, 1) if tally.made else None
            status.calls, status.input_tokens, status.output_tokens = (
                tally.calls,
                tally.input_tokens,
                tally.output_tokens,
            )
            status.cost_usd = None if tally.unpriced else round(tally.cost_usd, 10)
    for group in due:
        if group.worker in living:
            stage(group.label).running += group.tickets
        else:
            stage(group.label).waiting += group.tickets
    for cause in causes:
        stage(loads(cause.cause)["stage"]).failed += cause.rows
    return list(stages.values())


def _error_group(tx: Transaction, batch: BatchRow, cause: CauseCount) -> ErrorGroup | None:
    for run in runs.failed(tx, batch, cause.first, batch.total, 1):  # unless it has just been started again
        error = results.failure_of(run)
        return ErrorGroup(
            error.stage or batch.pipeline, error.type, cause.rows, cause.first + 1, error.message, error.where
        )
    return None


def _all_have_started(tx: Transaction, batch: BatchRow, total: int) -> bool:
    return batch.loaded >= total and not (batch.tickets_stale or runs.pending(tx, batch, total, 1))


def _waits(tx: Transaction, batch: BatchRow) -> list[WaitGroup]:
    groups = waits.count_by_stage(tx, batch.id)
    return [
        WaitGroup(each.label or batch.pipeline, each.rows, loads(each.reason), bool(each.for_person)) for each in groups
    ]


def _by_fault(rows_by_detours: dict[str, int]) -> dict[str, int]:
    counts = Counter[str]()
    for detours, rows in rows_by_detours.items():
        counts.update(dict.fromkeys(loads(detours), rows))
    return dict(counts.most_common())
