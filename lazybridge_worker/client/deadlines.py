"""A client's side of a deadline: setting it, saying what it will do, and stopping what is at the provider."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from time import monotonic
from types import EllipsisType
from typing import TypeVar

from lazybridge_worker.client.reruns import tell
from lazybridge_worker.errors import PassingFault, StageError, UsageError
from lazybridge_worker.flow.display import shown_time
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.values import Prompt
from lazybridge_worker.models.batch_api import why_not
from lazybridge_worker.runtime.control import Start
from lazybridge_worker.runtime.deadlines import pacing
from lazybridge_worker.runtime.deadlines.bargains import least_cached_tokens
from lazybridge_worker.runtime.deadlines.deadline import By, Deadline, future_moment_of, moment_of, spelling_of
from lazybridge_worker.runtime.deadlines.door import Outlook
from lazybridge_worker.runtime.deadlines.keeping import keep_answers
from lazybridge_worker.runtime.deadlines.rounds import model_calls_of
from lazybridge_worker.runtime.deadlines.sealing import rate_of, work_left
from lazybridge_worker.runtime.deadlines.tender import Tender
from lazybridge_worker.runtime.loop import block_on
from lazybridge_worker.runtime.stages import ModelCall
from lazybridge_worker.store import batches, submissions
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import BatchState
from lazybridge_worker.store.submissions import Submission

T = TypeVar("T")
STOPPING_SECONDS = 15  # a provider may take ten minutes, and then the next command collects
LOOK_SECONDS = 0.1


def start(tx: Transaction, batch: BatchRow, by: By | EllipsisType | None, asked: Start) -> None:
    """Just before the batch is started. With `...`, or as it was last spelled, it keeps the deadline that it has."""
    before, is_away = Deadline.of(batch), bool(batch.handed_over or submissions.still_open(tx, batch.id))
    is_of_use = before.at > tx.now or is_away
    if by is ...:
        keeps = is_of_use
    elif by is None:  # a look at some rows leaves the others their deadline
        keeps = is_of_use and bool(asked.row_limit)
    else:
        was_only_a_trial = batch.row_limit and not (is_away or before.is_set_aside)
        goes_on = batch.state in (BatchState.ACTIVE, BatchState.PAUSED) and not (was_only_a_trial or asked.fresh)
        # A job that is run each night may never finish: it has new rows, or a draft still waits for a person.
        has_had_its_day = before.at <= tx.now < moment_of(by, tx.now) and (
            (batch.waits and not is_away) or asked.digest != batch.digest
        )
        keeps = goes_on and spelling_of(by) == before.asked and not has_had_its_day
    if keeps:
        batch.deadline = replace(before, is_set_aside=by is None).pack()
        submissions.hurry(tx, batch.id)
    elif by is None or by is ...:
        change(tx, batch, None, "")
    else:
        change(tx, batch, by, spelling_of(by))


def change(tx: Transaction, batch: BatchRow, by: By | None, asked: str) -> None:
    """A worker then takes the live reserve off its time."""
    at, before = 0 if by is None else future_moment_of(by, tx.now), Deadline.of(batch)
    if at or before.at:
        deadline = Deadline(at, asked, tx.now, call_seconds=before.call_seconds)
        deadline.live_from = pacing.live_from(deadline, pacing.Work(), pacing.Rate(batch.concurrency))
        batch.deadline = deadline.pack()
    submissions.hurry(tx, batch.id)


def plan_of(tx: Transaction, flow: Flow, batch: BatchRow) -> Iterator[str]:
    """Some sentences on what a batch that has just been started will do about its deadline."""
    deadline = Deadline.of(batch)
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
