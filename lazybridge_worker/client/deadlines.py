"""A client's side of a deadline: setting it, saying what it will do, and stopping what is at the provider."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from time import monotonic
from types import EllipsisType
from typing import TypeVar

from lazybridge_worker.errors import PassingFault, StageError
from lazybridge_worker.flow.display import shown_time
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.values import Prompt
from lazybridge_worker.models.batch_api import why_not
from lazybridge_worker.runtime.deadlines import pacing
from lazybridge_worker.runtime.deadlines.bargains import least_cached_tokens
from lazybridge_worker.runtime.deadlines.deadline import By, Deadline, future_moment_of, spelling_of
from lazybridge_worker.runtime.deadlines.door import Outlook
from lazybridge_worker.runtime.deadlines.keeping import keep_answers
from lazybridge_worker.runtime.deadlines.rounds import model_calls_of
from lazybridge_worker.runtime.deadlines.sealing import rate_of, work_left
from lazybridge_worker.runtime.deadlines.tender import Tender
from lazybridge_worker.runtime.loop import block_on
from lazybridge_worker.runtime.stages import ModelCall
from lazybridge_worker.store import submissions
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import BatchState

T = TypeVar("T")
STOPPING_SECONDS = 15  # a provider may take ten minutes, and then the next command collects
LOOK_SECONDS = 0.1

log = logging.getLogger("lazybridge_worker.deadlines")


def start(tx: Transaction, batch: BatchRow, by: By | EllipsisType | None, fresh: bool = False) -> None:
    """Just before the batch is started. With `...`, or as it was last spelled, an unfinished batch keeps its own."""
    before = Deadline.of(batch)
    was_only_a_trial = batch.row_limit and not batch.handed_over
    goes_on = batch.state in (BatchState.ACTIVE, BatchState.PAUSED) and not (was_only_a_trial or fresh)
    if by is ... and goes_on:
        submissions.hurry(tx, batch.id)
    elif by is None or by is ...:
        change(tx, batch, None, "")
    elif goes_on and spelling_of(by) == before.asked:
        submissions.hurry(tx, batch.id)
    else:
        change(tx, batch, by, spelling_of(by))


def change(tx: Transaction, batch: BatchRow, by: By | None, asked: str) -> None:
    """A worker then takes the live reserve off its time."""
    at = 0 if by is None else future_moment_of(by, tx.now)
    if at or batch.deadline:
        deadline = Deadline(at, asked, tx.now, call_seconds=Deadline.of(batch).call_seconds)
        deadline.live_from = pacing.live_from(deadline, pacing.Work(), pacing.Rate(batch.concurrency))
        batch.deadline = deadline.pack()
        submissions.hurry(tx, batch.id)


def plan_of(tx: Transaction, flow: Flow, batch: BatchRow) -> Iterator[str]:
    """Some sentences on what a batch that has just been started will do about its deadline."""
    deadline = Deadline.of(batch)
    if not deadline.at:
        if any(not each.has_ended for each in submissions.still_open(tx, batch.id)):
            yield "It has no deadline now. The provider's batches are cancelled, keeping what they have finished."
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


def _has_long_system_prompt(stage: ModelCall) -> bool:
    return stage.input_tokens(Prompt("")) >= least_cached_tokens(stage)


def stop_at_provider(database: Database, batch_id: int, flow: Flow | None) -> None:
    """For a cancelled batch, which may have no worker. It collects whatever ends soon enough."""

    def in_transaction(work: Callable[[Transaction], T]) -> T:
        with database.writing() as tx:
            return work(tx)

    async def transact(work: Callable[[Transaction], T]) -> T:
        return await asyncio.to_thread(in_transaction, work)

    def count_open(tx: Transaction) -> int:
        return len(submissions.still_open(tx, batch_id))

    async def stop() -> None:
        tender, until = Tender(database, transact, "client", Outlook(), lambda _: None), monotonic() + STOPPING_SECONDS
        await transact(lambda tx: submissions.hurry(tx, batch_id))
        faults: list[StageError] = []
        while await transact(count_open) > 0 and monotonic() < until:
            await tender.tend(batch_id, lambda _: flow)
            faults = await tender.faults() or faults
            if not all(isinstance(fault, PassingFault) for fault in faults):
                break
            await asyncio.sleep(LOOK_SECONDS)
        if left := await transact(count_open):
            why = f" {faults[0]}" if faults else ""
            log.warning("%d of the provider's batches are not collected yet. Cancel again later.%s", left, why)

    block_on(stop())
    if flow:
        keep_answers(database, batch_id, flow)
