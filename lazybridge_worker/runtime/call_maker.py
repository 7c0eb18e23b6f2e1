"""The one door that every durable call passes: it is looked up, budgeted, limited, made, and its faults are judged."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from lazybridge_worker.codec import from_fields, loads
from lazybridge_worker.errors import PassingFault, PlanPaused, Refusal, StageError
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Call, Inline, Link
from lazybridge_worker.flow.values import FREE, Outcome
from lazybridge_worker.models.base import Reply
from lazybridge_worker.runtime import budget
from lazybridge_worker.runtime.attempt import WaitForPermit, after_tries, attempt, circumstances, failure_from, given_up
from lazybridge_worker.runtime.budget import Quote
from lazybridge_worker.runtime.changes import tries_of
from lazybridge_worker.runtime.claimant import Grant
from lazybridge_worker.runtime.drafts import AwaitsDecision
from lazybridge_worker.runtime.durable_caching import WorkerCaches
from lazybridge_worker.runtime.durable_calls import Caller, DurableCalls
from lazybridge_worker.runtime.evidence import Evidence, inner_stage_name, stage_name
from lazybridge_worker.runtime.faults import NO_TRIES, Fail, Park, Pause, Retry
from lazybridge_worker.runtime.handoff import Handoff
from lazybridge_worker.runtime.inner_calls import by_function
from lazybridge_worker.runtime.rate_limiter import RateLimiter, RateLimiters
from lazybridge_worker.runtime.recorder import DueCall, Recorder
from lazybridge_worker.runtime.replies import question_of
from lazybridge_worker.runtime.reservations import Reservations
from lazybridge_worker.runtime.stage_context import KeyValues, StageContext
from lazybridge_worker.runtime.stages import ExecutableStage, ModelCall, limits_among, stated_limits
from lazybridge_worker.runtime.trackers import track
from lazybridge_worker.runtime.writer import Writer
from lazybridge_worker.runtime.writes import Fault, HandOver, ReadInner, Reserve, Try, Wait

if TYPE_CHECKING:
    from lazybridge_worker.runtime.deadlines.door import Door, Outlook

log = logging.getLogger(__name__)


@dataclass
class Postponed(Exception):
    """The stage gives up its claim and its slot. The store says when it is due again."""

    then: Retry | Park | Wait | HandOver = Retry()  # noqa: RUF009 (a named tuple is immutable)

    @property
    def seconds(self) -> float:
        return self.then.seconds if isinstance(self.then, Retry) else 0

    def __str__(self) -> str:
        """As Flower shows it."""
        return "handed over to the provider's batch API" if isinstance(self.then, HandOver) else "held in the store"


class Facilities(NamedTuple):
    """What all of a worker's deliveries share."""

    writer: Writer
    limiters: RateLimiters
    key_values: KeyValues
    stream: Callable[[int, str, int, str], None]  # the batch, the call's key, an offset, and the text there
    new_attempt: Callable[[], str]
    read_file: Callable[[str], bytes]
    caches: WorkerCaches
    outlook: Callable[[], "Outlook"]  # for batches with deadlines


class CallMaker:
    """For the calls of one claimed ticket."""

    def __init__(self, facilities: Facilities, handoff: Handoff, flow: Flow, link: Link, grant: Grant) -> None:
        self.handoff, self.halted = handoff, False
        self.recorder = Recorder(facilities.writer, facilities.new_attempt, handoff, link)
        self.tries = tries_of(grant.ticket).by_call(self.recorder.key) if grant.ticket.tries else {}
        self.backoff = 0.0  # the seconds of its timeout that a postponement is to use
        self.stops: list[Postponed | PlanPaused] = []  # of the calls inside its stage
        self.model_calls_inside = 0  # under way
        self._facilities, self._writer, self._flow, self._link = facilities, facilities.writer, flow, link
        self._batch, self._inner = grant.batch, grant.inner
        self._permits: set[asyncio.Future[None]] = set()
        self._by_function: dict[str, dict[str, Outcome]] | None = None

    @cached_property
    def reservations(self) -> Reservations:
        return Reservations()

    @cached_property
    def _door(self) -> "Door":
        from lazybridge_worker.runtime.deadlines.door import Door

        return Door(self._facilities.outlook(), self._writer, self.recorder, self._flow, self._link, self.handoff.row)

    @property
    def has_budget(self) -> bool:
        return self._batch.max_cost is not None

    def halt(self) -> None:
        """It is to start no more calls."""
        self.halted = True
        for permit in self._permits:
            if not permit.done():
                permit.set_result(None)

    async def make(self, call: DueCall, caller: Caller | None = None) -> tuple[Outcome, Try]:
        """One try, left for the caller to commit. Raises Postponed if the call is put off."""
        link, batch, earlier = call.link, self._batch, self.tries.get(call.key, NO_TRIES)
        stage = link.stage
        assert isinstance(stage, ExecutableStage)
        name = inner_stage_name(link, self._link.label, loads(batch.evidence)) if caller else stage_name(link)
        made = Try(name, earlier.count)
        tracked = None if batch.submitted else track(self._flow, stage, batch, link.label, call.prompt)
        if tracked and isinstance(stage, ModelCall):
            made.report = tracked.report()
            if found := await self._find(call, stage, made):
                return found, made
            if batch.deadline and (collected := await self._by_deadline(call, stage, made)):
                return collected, made
        if self.has_budget:
            made.reserved = await self._reserve(call, name, caller)
        if self.halted:
            raise Postponed
        context = self._context_for(call, stage, caller)
        context.watch = tracked.watch if tracked else None
        if isinstance(stage, ModelCall) and stage.cache_terms:
            context.cache = self._facilities.caches.use(stage, call.prompt, name, batch)
        limiters, wait = self._limiters(stage, caller), self._waiting(caller)
        try:
            with tracked or nullcontext():
                outcome = await attempt(stage, call.prompt, context, call.seconds_left, limiters, wait)
        except (PassingFault, Refusal) as fault:
            outcome = await self._meet(fault, call, context, made)
        else:
            self._note_ending(call, outcome, context, made)
        made.report = tracked.report() if tracked else None
        return after_tries(context.totalled(outcome), earlier), made

    async def call_inside(self, call: Call, caller: Caller | None = None) -> Outcome:
        """Make and commit one of a tool loop's calls, or one that a function asked for."""
        due = DueCall(call.link, call.prompt, call.key, call.seconds_left, call.scope.setting.has_fallback)
        self.model_calls_inside += bool(call.link.stage.model)
        try:
            outcome, made = await self.make(due, caller)
            paid = FREE if made.found_as else outcome.paid
            batch = await self.recorder.record(self.recorder.commit_of(due, outcome, paid, made))
        except (Postponed, PlanPaused) as stop:
            if isinstance(stop, AwaitsDecision):
                stop.label = stop.label or call.link.label
            self.stops.append(stop)
            raise
        finally:
            self.model_calls_inside -= bool(call.link.stage.model)
            self.reservations.end(call.key)
        self.tries.pop(call.key, None)
        if not batch:
            raise Postponed
        self._batch = batch
        return outcome

    async def recorded_inside(self, key: str) -> dict[str, Outcome]:
        """The calls that the function with this key has already made."""
        if self._by_function is None:
            if not isinstance(self._link.stage, Inline):
                if not (grant := await self._writer.write(ReadInner(*self.recorder.about))):
                    raise Postponed
                self._inner = grant.inner
            self._by_function = by_function(self._inner)
        return self._by_function.get(key, {})

    async def _find(self, call: DueCall, stage: ModelCall, made: Try) -> Outcome | None:
        question = question_of(stage, call.prompt)
        found = await self.recorder.find(call, question, made)
        if found is None:
            raise Postponed
        made.request = "" if found else question.request
        return found or None

    async def _by_deadline(self, call: DueCall, stage: ModelCall, made: Try) -> Outcome | None:
        """Its outcome from a provider's batch, or None if it is to be made live. Raises Postponed to hand it over."""
        way = await self._door.admit(call, self._batch, made, lambda: self.model_calls_inside)
        if isinstance(way, HandOver | Retry):
            raise Postponed(way)
        if isinstance(way, Reply):
            return replace(stage.outcome_of(call.prompt, way), key=call.key, batched=True)
        if way.is_blamed:
            self.tries[call.key] = replace(self.tries.get(call.key, NO_TRIES), blamed=True)
        return None

    async def _reserve(self, call: DueCall, name: str, caller: Caller | None) -> float:
        quote = _quote(call)
        if budget.is_free(quote, from_fields(Evidence, loads(self._batch.evidence).get(name, {}))):
            return 0
        answer = await self.reservations.reserve(
            call.key,
            lambda held: self._writer.write(Reserve(*self.recorder.about, name, quote, held)),
            self._waiting(caller) if caller else None,
        )
        if not isinstance(answer, float):
            raise Postponed(Retry() if answer is None else answer)
        return answer

    def _context_for(self, call: DueCall, stage: ExecutableStage, caller: Caller | None) -> StageContext:
        facilities, batch = self._facilities, self._batch
        context = StageContext(call.key, facilities.key_values, not batch.submitted, read_file=facilities.read_file)
        if stage.engine and batch.watched:
            context.on_text = partial(facilities.stream, batch.id, call.key)
        if caller:
            caller.admit(context)
        if not stage.engine:
            context.inner = DurableCalls(self, context, call.link.label, call.seconds_left, call.has_fallback, caller)
        return context

    def _note_ending(self, call: DueCall, outcome: Outcome, context: StageContext, made: Try) -> None:
        made.began = self._writer.store_time(context.began)
        if self._batch.deadline and outcome.usage.calls:
            self._door.note_live_answer(call, self._batch, outcome.usage, context.cache)
        made.was_answered = bool(outcome.usage.calls) or not outcome.error
        made.shows_cost = made.was_answered or not isinstance(call.link.stage, ModelCall)
        if outcome.error and outcome.error.type == "TimeoutError" and (call.seconds_left or 0) > 0:
            made.unbilled = _quote(call)

    async def _meet(self, fault: StageError, call: DueCall, context: StageContext, made: Try) -> Outcome:
        """The row's failure. Raises Postponed if it is not time for that."""
        handoff, stage = self.handoff, call.link.stage
        seconds, failure = monotonic() - context.began, failure_from(fault)
        log.info("batch %r row %d stage %r: %s", handoff.batch, handoff.row, self._link.label, failure)
        assert isinstance(stage, ExecutableStage)
        seconds_left = None if call.seconds_left is None else call.seconds_left - seconds
        failed = Try(made.stage, began=self._writer.store_time(context.began))
        if isinstance(fault, PassingFault) and fault.may_be_billed:
            failed.unbilled = _quote(call)
        earlier = self.tries.get(call.key, NO_TRIES)
        write = Fault(
            *self.recorder.about,
            fault=fault,
            failure=failure._replace(stage=call.link.label),
            made=failed,
            earlier=earlier,
            around=circumstances(stage, not call.has_fallback, seconds_left),
            bill=fault.usage and self.recorder.commit_of(call, Outcome(error=failure, key=call.key), fault.usage, None),
        )
        decision, self.tries[call.key] = await self._writer.write(write) or (Retry(), earlier)
        if isinstance(decision, Fail):
            return given_up(fault, decision, call.key, seconds)
        if isinstance(decision, Retry) and decision.uses_timeout:
            self.backoff = max(self.backoff, seconds + decision.seconds)
        raise Postponed(Retry() if isinstance(decision, Pause) else decision)

    def _limiters(self, stage: ExecutableStage, caller: Caller | None) -> list[RateLimiter]:
        batch, limiters = self._batch, self._facilities.limiters
        if not stage.engine:
            return []
        of_batch = [limiters.named(f"batch {batch.id}", batch.rpm, batch.tpm)] if batch.rpm or batch.tpm else []
        flow, engine = self._flow, stage.engine
        limits = limits_among([flow, caller.flow], engine) if caller else stated_limits(flow, engine)
        return [limiters.named(f"model {engine.endpoint}", *limits), *of_batch]

    def _waiting(self, caller: Caller | None) -> WaitForPermit:
        return partial(caller.function.wait, self._wait_for) if caller else self._wait_for

    async def _wait_for(self, permit: asyncio.Future[None]) -> None:
        self._permits.add(permit)
        if self.halted:
            self.halt()
        await permit
        self._permits.discard(permit)
        if self.halted:
            raise Postponed


def _quote(call: DueCall) -> Quote | None:
    if not isinstance(stage := call.link.stage, ModelCall):
        return None
    engine, tokens = stage.engine, stage.input_tokens(call.prompt)
    usual = budget.usual_tokens(engine.max_tokens)
    return Quote(engine.cost(tokens, 0) or 0, engine.cost(tokens, usual) or 0)
