"""One claimed stage in a worker: performing it, and then committing it and handing its text on, or giving it up."""

import asyncio
from dataclasses import replace

from lazybridge_worker.errors import PlanPaused
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Inline, Link, seed_in
from lazybridge_worker.flow.planner import Planner
from lazybridge_worker.flow.scope import PlanSetting, Scope
from lazybridge_worker.flow.values import FREE, Outcome
from lazybridge_worker.runtime.attempt import failure_from
from lazybridge_worker.runtime.call_maker import CallMaker, Facilities, Postponed
from lazybridge_worker.runtime.claimant import Grant
from lazybridge_worker.runtime.drafts import AwaitsDecision
from lazybridge_worker.runtime.driver import drive
from lazybridge_worker.runtime.faults import Park, Retry, Tries
from lazybridge_worker.runtime.handoff import Handoff
from lazybridge_worker.runtime.recorder import DueCall
from lazybridge_worker.runtime.writes import Following, HandOver, Release, Try, Wait
from lazybridge_worker.store import tickets


class Delivery:
    def __init__(self, facilities: Facilities, handoff: Handoff, flow: Flow, link: Link, grant: Grant) -> None:
        self.handoff, self.calls = handoff, CallMaker(facilities, handoff, flow, link, grant)
        self._writer, self._recorder, self._inner = facilities.writer, self.calls.recorder, grant.inner
        self._seconds = grant.ticket.seconds  # of its timeout, used up by earlier deliveries
        prompt = handoff.prompt or grant.prompt
        assert prompt
        left = None if handoff.seconds_left is None else handoff.seconds_left - self._seconds
        self._call = DueCall(link, prompt, self._recorder.key, left, handoff.has_fallback)
        self._made: Try | None = None

    async def perform(self) -> Outcome:
        """Raises Postponed if a call is put off."""
        try:
            if isinstance(stage := self._call.link.stage, Inline):
                outcome = await self._perform_inside(stage)
            else:
                outcome, self._made = await self.calls.make(self._call)
        except Postponed as postponed:
            raise max([postponed, *self.calls.stops], key=_length_of) from None
        outcome.seconds += self._seconds
        return outcome

    async def commit(self, outcome: Outcome, then: Link | None) -> Handoff | None:
        """The next link's hand-off, if this delivery is to send it."""
        handoff, call, following = self.handoff, self._call, None
        made, self._made, outcome.key = self._made, None, call.key
        if made and made.found_as:  # the planner has taken over
            return None
        if then and then.path and not outcome.error:
            handed = call.prompt.after(outcome, call.link.stage.reads_context)
            key = then.key(seed_in(call.key), handed)
            left = None if handoff.seconds_left is None else handoff.seconds_left - outcome.seconds
            ticket = tickets.ticket_id(key, tickets.generation_of(handoff.ticket))
            following = Following(ticket, then, handed, left, handoff.has_fallback)
        paid = FREE if isinstance(call.link.stage, Inline) else outcome.paid
        commit = self._recorder.commit_of(call, outcome, paid, made, following)
        commit.expected = None if following or outcome.error else then
        if not (batch := await self._recorder.record(commit)) or not (following := commit.following):
            return None
        return handoff._replace(
            ticket=following.ticket,
            owner=batch.owner,
            sent_at=self._writer.committed_at,
            seconds_left=following.seconds_left,
            has_fallback=following.has_fallback,
            prompt=following.prompt,
        )

    def wait_for(self, paused: PlanPaused) -> Wait:
        """Every draft inside its stage is put before a person at once."""
        stops = dict.fromkeys(stop for stop in (paused, *self.calls.stops) if isinstance(stop, PlanPaused))
        reasons = (failure_from(stop).message for stop in stops if not isinstance(stop, AwaitsDecision))
        return Wait(next(reasons, None), [stop for stop in stops if isinstance(stop, AwaitsDecision)])

    async def release(self, then: Retry | Park | Wait | HandOver) -> None:
        tries = Tries.of_ticket(self.calls.tries, self._call.key)
        await self._writer.write(Release(*self._recorder.about, then, tries, self._seconds + self.calls.backoff))
        if isinstance(then, Retry) and then.seconds:  # or it would wait for the next sweep
            asyncio.get_running_loop().call_later(then.seconds + 0.002, self._writer.refill, [self.handoff.batch_id])

    async def _perform_inside(self, stage: Inline) -> Outcome:
        link, prompt, key, seconds_left, has_fallback = self._call
        setting = PlanSetting(seed_in(key), inside=True, deadline=seconds_left, has_fallback=has_fallback)
        scope = Scope(setting, names=(link.label,) if link.label else ())
        planner = Planner(stage.plan_inside(scope, prompt, key), scope.trail)
        earlier = (replace(outcome, seconds=0) for outcome in self._inner)  # their time is in the ticket's
        try:
            return replace(await drive(planner, self.calls.call_inside, planner.feed(earlier)))
        except Postponed:
            self._seconds += max((call.scope.trail.seconds for call in planner.due.values()), default=0)
            raise


def _length_of(stop: Postponed | PlanPaused) -> tuple[int, float]:
    """When several calls inside one stage are put off, the stage stops for the one that may last longest."""
    if isinstance(stop, PlanPaused):
        return 2, 0
    if isinstance(stop.then, HandOver):  # or the others would wait for the provider too
        return -1, 0
    return (1, bool(stop.then.reason)) if isinstance(stop.then, Park) else (0, stop.seconds)
