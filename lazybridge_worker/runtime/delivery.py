"""One delivery of one stage in a worker: its calls, and the commit of each."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from time import monotonic
from typing import NamedTuple

from lazybridge_worker.codec import from_fields, loads
from lazybridge_worker.errors import PassingFault, PlanPaused, Refusal, StageError, StoreRefused
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Call, Inline, Link, seed_in
from lazybridge_worker.flow.planner import Planner
from lazybridge_worker.flow.scope import PlanSetting, Scope
from lazybridge_worker.flow.values import FREE, Outcome, Prompt, Usage
from lazybridge_worker.runtime import budget
from lazybridge_worker.runtime.attempt import after_tries, attempt, circumstances, failure_from, given_up
from lazybridge_worker.runtime.budget import Quote
from lazybridge_worker.runtime.changes import tries_of
from lazybridge_worker.runtime.dispatch import Grant
from lazybridge_worker.runtime.driver import drive
from lazybridge_worker.runtime.durable_calls import Caller, DurableCalls
from lazybridge_worker.runtime.evidence import Evidence, inner_stage_name, stage_name
from lazybridge_worker.runtime.faults import NO_TRIES, Fail, Park, Pause, Retry, Tries
from lazybridge_worker.runtime.handoff import Handoff
from lazybridge_worker.runtime.inner_calls import by_function
from lazybridge_worker.runtime.rate_limiter import RateLimiter, RateLimiters
from lazybridge_worker.runtime.replies import Question, findable, question_of
from lazybridge_worker.runtime.reservations import Reservations
from lazybridge_worker.runtime.stage_context import KeyValues, StageContext
from lazybridge_worker.runtime.stages import ExecutableStage, ModelCall, limits_among, stated_limits
from lazybridge_worker.runtime.trackers import track
from lazybridge_worker.runtime.writer import Writer
from lazybridge_worker.runtime.writes import (
    BillOnly,
    Commit,
    Fault,
    Find,
    Following,
    ReadInner,
    Release,
    Reserve,
    Try,
    Wait,
)
from lazybridge_worker.store import checkpoints, tickets
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.replies import new_number
from lazybridge_worker.tracking.tracker import CallReport

log = logging.getLogger(__name__)


@dataclass
class Postponed(Exception):
    """The stage gives up its claim and its slot. The store says when it is due again."""

    then: Retry | Park | Wait = Retry()  # noqa: RUF009 (a named tuple is immutable)

    @property
    def seconds(self) -> float:
        return self.then.seconds if isinstance(self.then, Retry) else 0


class Facilities(NamedTuple):
    """What all of a worker's deliveries share."""

    writer: Writer
    limiters: RateLimiters
    key_values: KeyValues
    stream: Callable[[int, str, int, str], None]  # the batch, the call's key, an offset, and the text there
    new_attempt: Callable[[], str]
    read_file: Callable[[str], bytes]


class Delivery:
    def __init__(self, facilities: Facilities, handoff: Handoff, flow: Flow, link: Link, grant: Grant) -> None:
        self.handoff, self.halted = handoff, False
        self._facilities, self._writer, self._flow, self._link = facilities, facilities.writer, flow, link
        self._about = handoff.ticket, handoff.batch_id, handoff.run_id
        self._key, self._batch, self._inner = tickets.key_of(handoff.ticket), grant.batch, grant.inner
        prompt = handoff.prompt or grant.prompt
        assert prompt
        self._prompt = prompt
        self._tries = tries_of(grant.ticket).by_call(self._key) if grant.ticket.tries else {}
        self._seconds, self._backoff = grant.ticket.seconds, 0.0  # of its timeout: used up, and about to be
        self._made: Try | None = None
        self._permits: set[asyncio.Future[None]] = set()
        self._by_function: dict[str, dict[str, Outcome]] | None = None
        self._stops: list[Postponed | PlanPaused] = []  # of the calls inside it

    @cached_property
    def reservations(self) -> Reservations:
        return Reservations()

    @property
    def has_budget(self) -> bool:
        return self._batch.max_cost is not None

    def halt(self) -> None:
        """It is to start no more calls."""
        self.halted = True
        for permit in self._permits:
            if not permit.done():
                permit.set_result(None)

    async def perform(self) -> Outcome:
        """Raises Postponed if a call is put off."""
        stage, handoff, used = self._link.stage, self.handoff, self._seconds
        left = None if handoff.seconds_left is None else handoff.seconds_left - used
        try:
            if isinstance(stage, Inline):
                outcome = await self._perform_inside(stage, left)
            else:
                outcome, self._made = await self._call(self._link, self._prompt, self._key, left, handoff.has_fallback)
        except Postponed as postponed:
            raise max([postponed, *self._stops], key=_length_of) from None
        outcome.seconds += used
        return outcome

    async def commit(self, outcome: Outcome, then: Link | None) -> Handoff | None:
        """The next link's hand-off, if this delivery is to send it."""
        handoff, stage, following = self.handoff, self._link.stage, None
        outcome.key = self._key
        if self._made and self._made.found_as:  # the planner has taken over
            return None
        if then and not outcome.error:
            handed = self._prompt.after(outcome, stage.reads_context)
            key = then.key(seed_in(self._key), handed)
            following = Following(tickets.ticket_id(key, tickets.generation_of(handoff.ticket)), then, handed)
        paid, made, self._made = FREE if isinstance(stage, Inline) else outcome.paid, self._made, None
        batch = await self._record(self._commit(self._link, self._prompt, outcome, paid, made, following))
        if not (batch and following):
            return None
        return handoff._replace(
            ticket=following.ticket,
            owner=batch.owner,
            sent_at=self._writer.committed_at,
            seconds_left=None if handoff.seconds_left is None else handoff.seconds_left - outcome.seconds,
            prompt=following.prompt,
        )

    async def release(self, then: Retry | Park | Wait) -> None:
        tries = Tries.of_ticket(self._tries, self._key)
        await self._writer.write(Release(*self._about, then, tries, self._seconds + self._backoff))
        if isinstance(then, Retry) and then.seconds:  # or it would wait for the next sweep
            asyncio.get_running_loop().call_later(then.seconds + 0.002, self._writer.refill, [self.handoff.batch_id])

    async def recorded_inside(self, key: str) -> dict[str, Outcome]:
        """The calls that the function with this key has already made."""
        if self._by_function is None:
            if not isinstance(self._link.stage, Inline):
                if not (grant := await self._writer.write(ReadInner(*self._about))):
                    raise Postponed
                self._inner = grant.inner
            self._by_function = by_function(self._inner)
        return self._by_function.get(key, {})

    async def call_inside(self, call: Call, caller: Caller | None = None) -> Outcome:
        """Make and commit one of a tool loop's calls, or one that a function asked for."""
        try:
            outcome, made = await self._call(
                call.link, call.prompt, call.key, call.seconds_left, call.scope.setting.has_fallback, caller
            )
            paid = FREE if made.found_as else outcome.paid
            batch = await self._record(self._commit(call.link, call.prompt, outcome, paid, made))
        except (Postponed, PlanPaused) as stop:
            self._stops.append(stop)
            raise
        finally:
            self.reservations.end(call.key)
        self._tries.pop(call.key, None)
        if not batch:
            raise Postponed
        self._batch = batch
        return outcome

    async def _record(self, commit: Commit) -> BatchRow | None:
        try:
            return await self._writer.write(commit)
        except StoreRefused:
            blank = Outcome(key=commit.checkpoint["key"])
            bill = self._commit(self._link, Prompt(""), blank, commit.paid, commit.made)
            await self._writer.write(BillOnly(*self._about, bill))
            raise

    async def _perform_inside(self, stage: Inline, seconds_left: float | None) -> Outcome:
        setting = PlanSetting(
            seed_in(self._key), inside=True, deadline=seconds_left, has_fallback=self.handoff.has_fallback
        )
        scope = Scope(setting, names=(self._link.label,) if self._link.label else ())
        planner = Planner(stage.plan_inside(scope, self._prompt, self._key), scope.trail)
        earlier = (replace(outcome, seconds=0) for outcome in self._inner)  # their time is in the ticket's
        try:
            return replace(await drive(planner, self.call_inside, planner.feed(earlier)))
        except Postponed:
            self._seconds += max((call.scope.trail.seconds for call in planner.due.values()), default=0)
            raise

    async def _call(
        self,
        link: Link,
        prompt: Prompt,
        key: str,
        seconds_left: float | None,
        has_fallback: bool,
        caller: Caller | None = None,
    ) -> tuple[Outcome, Try]:
        stage, batch, name = link.stage, self._batch, stage_name(link)
        assert isinstance(stage, ExecutableStage)
        if caller:
            name = inner_stage_name(link, self._link.label, loads(batch.evidence))
        request, tracked = "", None if batch.submitted else track(self._flow, stage, batch, link.label, prompt)
        if isinstance(stage, ModelCall) and tracked:
            question = question_of(stage, prompt)
            if found := await self._find(question, link, prompt, key, tracked.report()):
                return found
            request = question.request
        reserved = await self._reserve(key, name, stage, prompt, caller) if batch.max_cost is not None else 0
        if self.halted:
            raise Postponed
        context = StageContext(
            key, self._facilities.key_values, not batch.submitted, read_file=self._facilities.read_file
        )
        if stage.engine and batch.watched:
            context.on_text = partial(self._facilities.stream, batch.id, key)
        context.watch = tracked.watch if tracked else None
        if caller:
            caller.admit(context)
        if not stage.engine:
            context.inner = DurableCalls(self, context, link.label, seconds_left, has_fallback, caller)
        try:
            with tracked or nullcontext():
                outcome = await attempt(
                    stage, prompt, context, seconds_left, self._limiters(stage, caller), self._waiting(caller)
                )
        except (PassingFault, Refusal) as fault:
            made = Try(name, self._writer.store_time(context.began), reserved)
            if isinstance(fault, PassingFault) and fault.may_be_billed:
                made.unbilled = _quote(stage, prompt)
            outcome = await self._meet(fault, made, link, prompt, context, seconds_left, has_fallback)
            return context.totalled(outcome), Try(
                name, made.began, reserved, report=tracked.report() if tracked else None
            )
        made = Try(name, self._writer.store_time(context.began), reserved, request=request)
        made.report = tracked.report() if tracked else None
        made.was_answered = bool(outcome.usage.calls) or not outcome.error
        made.shows_cost = made.was_answered or not stage.engine
        if outcome.error and outcome.error.type == "TimeoutError" and (seconds_left or 0) > 0:
            made.unbilled = _quote(stage, prompt)
        return after_tries(context.totalled(outcome), self._tries.get(key, NO_TRIES)), made

    async def _meet(
        self,
        fault: StageError,
        made: Try,
        link: Link,
        prompt: Prompt,
        context: StageContext,
        seconds_left: float | None,
        has_fallback: bool,
    ) -> Outcome:
        """The row's failure. Raises Postponed if it is not time for that."""
        handoff, seconds, failure = self.handoff, monotonic() - context.began, failure_from(fault)
        log.info("batch %r row %d stage %r: %s", handoff.batch, handoff.row, self._link.label, failure)
        assert isinstance(link.stage, ExecutableStage)
        around = circumstances(link.stage, not has_fallback, None if seconds_left is None else seconds_left - seconds)
        failed = Outcome(error=failure, key=context.key)
        bill = self._commit(link, prompt, failed, fault.usage, None) if fault.usage else None
        earlier = self._tries.get(context.key, NO_TRIES)
        write = Fault(*self._about, fault, failure._replace(stage=link.label), made, earlier, around, bill)
        decision, self._tries[context.key] = await self._writer.write(write) or (Retry(), earlier)
        if isinstance(decision, Fail):
            return given_up(fault, decision, context.key, seconds)
        if isinstance(decision, Retry) and decision.uses_timeout:
            self._backoff = max(self._backoff, seconds + decision.seconds)
        raise Postponed(Retry() if isinstance(decision, Pause) else decision)

    async def _find(
        self, question: Question, link: Link, prompt: Prompt, key: str, report: CallReport
    ) -> tuple[Outcome, Try] | None:
        blank = self._commit(link, prompt, Outcome(key=key), FREE, None).checkpoint
        blank["basis"] = report.basis
        outcome = await self._writer.write(Find(*self._about, question, blank, self._link.label, report))
        if outcome is None:
            raise Postponed
        return (outcome, Try(stage_name(link), 0, 0, found_as=blank["attempt"])) if outcome else None

    async def _reserve(
        self, key: str, name: str, stage: ExecutableStage, prompt: Prompt, caller: Caller | None
    ) -> float:
        quote = _quote(stage, prompt)
        if budget.is_free(quote, from_fields(Evidence, loads(self._batch.evidence).get(name, {}))):
            return 0
        answer = await self.reservations.reserve(
            key,
            lambda held: self._writer.write(Reserve(*self._about, name, quote, held)),
            self._waiting(caller) if caller else None,
        )
        if not isinstance(answer, float):
            raise Postponed(Retry() if answer is None else answer)
        return answer

    def _limiters(self, stage: ExecutableStage, caller: Caller | None) -> list[RateLimiter]:
        batch, limiters = self._batch, self._facilities.limiters
        if not stage.engine:
            return []
        of_batch = [limiters.named(f"batch {batch.id}", batch.rpm, batch.tpm)] if batch.rpm or batch.tpm else []
        flow, engine = self._flow, stage.engine
        limits = limits_among([flow, caller.flow], engine) if caller else stated_limits(flow, engine)
        return [limiters.named(f"model {engine.endpoint}", *limits), *of_batch]

    def _waiting(self, caller: Caller | None) -> Callable[[asyncio.Future[None]], Awaitable[None]]:
        return partial(caller.function.wait, self._wait_for) if caller else self._wait_for

    async def _wait_for(self, permit: asyncio.Future[None]) -> None:
        self._permits.add(permit)
        if self.halted:
            self.halt()
        await permit
        self._permits.discard(permit)
        if self.halted:
            raise Postponed

    def _commit(
        self,
        link: Link,
        prompt: Prompt,
        outcome: Outcome,
        paid: Usage,
        made: Try | None,
        following: Following | None = None,
    ) -> Commit:
        parent = None if outcome.key == self._key else self._key
        token = made.found_as if made and made.found_as else self._facilities.new_attempt()
        tries = self._tries.get(outcome.key, NO_TRIES).count
        earlier_tries = tries - bool(tries and outcome.error and outcome.error.outage)
        checkpoint = checkpoints.new(
            self.handoff.run_id,
            link.label,
            prompt,
            outcome,
            paid,
            token or self._facilities.new_attempt(),
            earlier_tries,
            parent,
        )
        if made and made.report:
            checkpoint["basis"] = made.report.basis
        if made and made.request and not outcome.error:
            number = new_number(self._writer.store_time(monotonic()))
            checkpoint = findable(checkpoint, self._batch.id, made.request, number, outcome.usage.output_tokens)
        return Commit(*self._about, checkpoint, self._link.label, paid, outcome, made, following)


def _length_of(stop: Postponed | PlanPaused) -> tuple[int, float]:
    """When several calls inside one stage are put off, the stage stops for the one that may last longest."""
    if isinstance(stop, PlanPaused):
        return 2, 0
    return (1, bool(stop.then.reason)) if isinstance(stop.then, Park) else (0, stop.seconds)


def _quote(stage: ExecutableStage, prompt: Prompt) -> Quote | None:
    if not isinstance(stage, ModelCall):
        return None
    engine, tokens = stage.engine, stage.input_tokens(prompt)
    usual = min(budget.ASSUMED_OUTPUT_TOKENS, engine.max_tokens or budget.ASSUMED_OUTPUT_TOKENS)
    return Quote(engine.cost(tokens, 0) or 0, engine.cost(tokens, usual) or 0)
