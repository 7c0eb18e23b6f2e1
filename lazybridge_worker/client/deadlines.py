"""A client's side of a deadline: setting it, saying what it will do, and stopping what is at the provider."""

import asyncio
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from time import monotonic, sleep
from types import EllipsisType
from typing import TypeVar

from lazybridge_worker.client.deployment import Deployment
from lazybridge_worker.client.reruns import tell
from lazybridge_worker.errors import PassingFault, StageError, StoreUnavailable, UsageError
from lazybridge_worker.flow.display import shown_time
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.values import Prompt
from lazybridge_worker.models.batch_api import why_not
from lazybridge_worker.runtime.control import Start
from lazybridge_worker.runtime.deadlines import pacing
from lazybridge_worker.runtime.deadlines.bargains import least_cached_tokens
from lazybridge_worker.runtime.deadlines.deadline import BatchDeadline, By, future_moment_of, moment_of, spelling_of
from lazybridge_worker.runtime.deadlines.door import Outlook
from lazybridge_worker.runtime.deadlines.keeping import keep_answers
from lazybridge_worker.runtime.deadlines.rounds import model_calls_of
from lazybridge_worker.runtime.deadlines.sealing import rate_of, work_left
from lazybridge_worker.runtime.deadlines.tender import Tender
from lazybridge_worker.runtime.loop import block_on
from lazybridge_worker.runtime.stages import ModelCall
from lazybridge_worker.store import batches, lines, runs, submissions
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import BatchState
from lazybridge_worker.store.submissions import Submission

T = TypeVar("T")
STOPPING_SECONDS = 15  # a provider may take ten minutes, and then the next command collects
EXIT_SECONDS = 5  # of nothing being sent, as when the account's queue is full
LOOK_SECONDS = 0.1


def start(tx: Transaction, batch: BatchRow, by: By | EllipsisType | None, asked: Start) -> None:
    """Just before the batch is started. With `...`, or as it was last spelled, it keeps the deadline that it has."""
    if _keeps(tx, batch, by, asked):
        batch.deadline = replace(BatchDeadline.of(batch), is_set_aside=by is None).pack()
        submissions.hurry(tx, batch.id)
    elif by is None or by is ...:
        change(tx, batch, None, "")
    else:
        change(tx, batch, by, spelling_of(by))


def _keeps(tx: Transaction, batch: BatchRow, by: By | EllipsisType | None, asked: Start) -> bool:
    before, is_away = BatchDeadline.of(batch), bool(batch.handed_over or submissions.still_open(tx, batch.id))
    if by is None or by is ...:  # a look at some rows leaves the others their deadline
        return (before.at > tx.now or is_away) and (by is ... or bool(asked.row_limit))
    was_only_a_trial = batch.row_limit and not (is_away or before.is_set_aside)
    goes_on = batch.state in (BatchState.ACTIVE, BatchState.PAUSED) and not (was_only_a_trial or asked.fresh)
    # A job that is run each night may never finish: it has new rows, or a draft still waits for a person.
    is_next_night = asked.digest != batch.digest or (batch.waits and not is_away)
    is_renewed = is_next_night and before.at <= tx.now < moment_of(by, tx.now)
    return goes_on and spelling_of(by) == before.asked and not is_renewed


def foreseen_deadline(tx: Transaction, batch: BatchRow | None, by: By, fresh: bool, digest: str) -> float:
    """The one that a start would give it."""
    if batch and _keeps(tx, batch, by, Start(batch.flow, digest, 0, "", fresh=fresh)):
        return BatchDeadline.of(batch).at
    return future_moment_of(by, tx.now)


def change(tx: Transaction, batch: BatchRow, by: By | None, asked: str) -> None:
    """A worker then takes the live reserve off its time."""
    at, before = 0 if by is None else future_moment_of(by, tx.now), BatchDeadline.of(batch)
    if at or before.at:
        deadline = BatchDeadline(at, asked, tx.now, call_seconds=before.call_seconds)
        deadline.live_from = pacing.live_from(deadline, pacing.Work(), pacing.Rate(batch.concurrency))
        batch.deadline = deadline.pack()
    submissions.hurry(tx, batch.id)


def plan_of(tx: Transaction, flow: Flow, batch: BatchRow) -> Iterator[str]:
    """Some sentences on what a batch that has just been started will do about its deadline."""
    deadline = BatchDeadline.of(batch)
    if not deadline.at:
        if deadline.set_at == batch.started_at and batch.state == BatchState.ACTIVE:
            yield "It has no deadline now, so its calls go live, at the full price."
        if _unended(tx, batch.id):
            yield "The provider's batches are cancelled, keeping what they have finished."
        return
    if deadline.is_set_aside:
        yield f"These rows' new calls go live. The others are still to finish by {shown_time(deadline.at)}."
        if _unended(tx, batch.id):
            yield "Calls that are at the provider already are waited for, so as not to pay for them twice."
        return
    reasons = {stage.model: why_not(stage.engine) for stage in model_calls_of(flow)}
    batched = ", ".join(model for model, reason in reasons.items() if not reason)
    work = work_left(tx, flow, batch)
    deadline.live_from = pacing.live_from(deadline, work, rate_of(flow, batch, deadline.call_seconds))
    at, live_from = shown_time(deadline.at), shown_time(deadline.live_from)
    if deadline.at <= tx.now:
        yield f"Its deadline was {at}. What the provider has finished is kept, and the rest goes live."
        return
    yield f"To finish by {at}."
    if batched and pacing.has_time(deadline, tx.now, max(1, work.rounds)):
        yield f"Calls to {batched} go through the batch API. What is left at {live_from} goes live."
    elif batched:
        yield (
            f"Making every call live may take all that time, so calls to {batched} go live until there is some to "
            "spare. A later deadline or a higher concurrency would leave more."
        )
    if batched and batch.max_cost is not None:
        yield f"If its budget of ${batch.max_cost:g} could run out, a few rows go live first, to learn what calls cost."
    cached = (stage for stage in model_calls_of(flow) if not reasons[stage.model] and _has_long_system_prompt(stage))
    for model in dict.fromkeys(stage.model for stage in cached):
        yield f"Calls to {model} that share its long system prompt go live while its cache makes that cheaper."
    yield from (f"Calls to {model} go live: {reason}." for model, reason in reasons.items() if reason)


def _unended(tx: Transaction, batch_id: int) -> list[Submission]:
    return [each for each in submissions.still_open(tx, batch_id) if not each.has_ended]


def _has_long_system_prompt(stage: ModelCall) -> bool:
    return stage.input_tokens(Prompt("")) >= least_cached_tokens(stage)


def stop_at_provider(database: Database, batch_id: int, flow: Flow | None) -> None:
    """For a cancelled batch, which may have no worker. It collects whatever ends soon enough.

    Raises UsageError if the provider could not be told to stop.
    """

    def in_transaction(work: Callable[[Transaction], T]) -> T:
        with database.writing() as tx:
            return work(tx)

    async def transact(work: Callable[[Transaction], T]) -> T:
        return await asyncio.to_thread(in_transaction, work)

    def count_open(tx: Transaction) -> int:
        return len(submissions.still_open(tx, batch_id))

    async def stop() -> list[StageError]:
        tender, until = Tender(database, transact, "client", Outlook(), lambda _: None), monotonic() + STOPPING_SECONDS
        await transact(lambda tx: submissions.hurry(tx, batch_id))
        faults: list[StageError] = []
        while await transact(count_open) > 0 and monotonic() < until:
            await tender.tend(batch_id, lambda _: flow)
            faults = latest if (latest := await tender.faults()) is not None else faults
            if not all(isinstance(fault, PassingFault) for fault in faults):
                break
            await asyncio.sleep(LOOK_SECONDS)
        return faults

    faults = block_on(stop())
    if flow:
        keep_answers(database, batch_id, flow)
    with database.writing() as tx:
        batches.lock(tx, [batch_id])
        left = _unended(tx, batch_id)
        if faults:  # they may be running still, and the status is to say so
            submissions.save(tx, [replace(each, stopped_at=None) for each in left])
    if left and faults:
        raise UsageError(f"The provider may still be running {named(left)}. {faults[0]} Then cancel again.")
    if left:
        tell([f"The provider is still stopping {named(left)}. Cancel again in a few minutes, to collect what is done."])


def named(away: Iterable[Submission]) -> str:
    return ", ".join(each.provider_id or f"a batch of {each.lines:,} calls" for each in away)


@cache
def hand_over_at_exit(deployment: Deployment) -> None:
    """A script may start a batch as its last line. By `atexit`, the threads that requests need have been stopped."""
    with suppress(RuntimeError):  # it is exiting already
        threading._register_atexit(_hand_over, deployment)  # type: ignore[attr-defined]


def _hand_over(deployment: Deployment) -> None:
    """Unless the program has ended in an error, or by Ctrl-C."""
    has_said, busy_at = False, monotonic()
    with suppress(KeyboardInterrupt, StoreUnavailable):
        while (worker := deployment.worker) and deployment.is_open and not hasattr(sys, "last_value"):
            with deployment.database.reading() as tx:
                tended = submissions.batches_to_tend(tx, list(worker.runner.flows.by_hash))
                ours = filter(None, (batches.get(tx, each) for each, owner in tended.items() if owner == worker.owner))
                active = (row for row in ours if row.state == BatchState.ACTIVE)
                rows = [row for row in active if pacing.has_time(BatchDeadline.of(row), tx.now, 1)]
                if any(row.tickets_out or any(map(_is_being_sent, _unended(tx, row.id))) for row in rows):
                    busy_at = monotonic()
                elif monotonic() - busy_at > EXIT_SECONDS or not any(_has_more_to_send(tx, row) for row in rows):
                    return
            if not has_said:
                tell(["Handing the calls over to the provider before exiting. Start it again later to collect them."])
            has_said = True
            sleep(LOOK_SECONDS)


def _is_being_sent(submission: Submission) -> bool:
    return not (submission.provider_id or submission.troubled_at)


def _has_more_to_send(tx: Transaction, row: BatchRow) -> bool:
    return (
        bool(row.tickets_held or runs.pending(tx, row, row.selected, 1)) or lines.fewest_calls(tx, row.id) is not None
    )
