"""A worker's side of a message: claim its ticket, have it delivered, and give the claim up or hand the text on."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from lazybridge_worker.errors import PlanPaused
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Inline, Link
from lazybridge_worker.flow.values import Outcome
from lazybridge_worker.runtime.attempt import failure_from
from lazybridge_worker.runtime.call_maker import Facilities, Postponed
from lazybridge_worker.runtime.changes import GUILTY, SUSPECT
from lazybridge_worker.runtime.claimant import Claimant, Grant, Peers
from lazybridge_worker.runtime.delivery import Delivery
from lazybridge_worker.runtime.dispatch import Outgoing
from lazybridge_worker.runtime.durable_caching import WorkerCaches
from lazybridge_worker.runtime.faults import NO_TRIES, Retry
from lazybridge_worker.runtime.handoff import Handoff
from lazybridge_worker.runtime.heartbeat import Heartbeat
from lazybridge_worker.runtime.isolation import Isolation
from lazybridge_worker.runtime.rate_limiter import Edit, RateLimiters
from lazybridge_worker.runtime.served import ServedFlows
from lazybridge_worker.runtime.writer import Writer
from lazybridge_worker.runtime.writes import Alone, Claim, Release
from lazybridge_worker.store import entries, files
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.database import Database

if TYPE_CHECKING:
    from lazybridge_worker.runtime.deadlines.door import Outlook

IN_TRANSIT_SECONDS = 1.0  # a message this young may not have reached the broker, or may be on its way from there


class Publisher(Protocol):
    def send(self, outgoing: Outgoing) -> None: ...

    def stream(self, batch_id: int, key: str, offset: int, text: str) -> None: ...


class Runner:
    def __init__(self, database: Database, sender: Publisher, free_slots: Callable[[], int]) -> None:
        self.database, self.heartbeat, self.flows = database, Heartbeat(database), ServedFlows()
        self.writer = Writer(database, self.heartbeat, self.flow_of, self.claimant, self.send)
        self.limiters = RateLimiters(self._share)
        self.in_hand: dict[str, Flow] = {}  # tickets whose messages have come
        self.deliveries: dict[str, Delivery] = {}  # those of them that are claimed
        self.claimed_ahead: dict[str, Grant] = {}  # tickets whose messages are on their way here
        self.peers = Peers()
        self._sender, self._free_slots, self._isolation, self._stopping = sender, free_slots, Isolation(), False
        prefix, attempts = self.heartbeat.worker.partition("@")[0], count()
        self._facilities = Facilities(
            self.writer,
            self.limiters,
            entries.StoredKeyValues(database),
            sender.stream,
            lambda: f"{prefix}.{next(attempts)}",
            partial(files.read, database),
            WorkerCaches(self.writer),
            lambda: self.outlook,
        )

    @cached_property
    def outlook(self) -> "Outlook":
        from lazybridge_worker.runtime.deadlines.door import Outlook

        return Outlook()

    def claimant(self) -> Claimant:
        free_slots = -(2**31) if self._stopping else self._free_slots()
        claims = len(self.in_hand) + len(self.claimed_ahead)
        return Claimant(self.heartbeat.worker, self.heartbeat.offer, free_slots, claims, self.peers)

    def expect(self, outgoing: Outgoing) -> None:
        """From any thread. Its claims take their slots from now, though their messages may be sent later."""
        self.claimed_ahead.update(outgoing.claimed)

    def send(self, outgoing: Outgoing) -> None:
        self.expect(outgoing)
        for batch_id, started_at in outgoing.finished.items():
            self.flows.forget_start(batch_id, started_at)
        self._sender.send(outgoing)
        if self._stopping:
            self.halt_all()

    def halt_all(self) -> None:
        self._stopping = True
        for delivery in self.deliveries.values():
            delivery.calls.halt()
        for grant in list(self.claimed_ahead.values()):
            self.give_back(grant.ticket.id, grant.ticket.batch_id, grant.ticket.run_id)

    def give_back(self, ticket: str, batch_id: int, run_id: int) -> None:
        """For a claim whose message has not come."""
        if ticket not in self.in_hand:
            self.claimed_ahead.pop(ticket, None)
            self.writer.write(Release(ticket, batch_id, run_id, Retry(), NO_TRIES, 0))

    def is_fresh(self, grant: Grant) -> bool:
        """An older claim may have been given back or taken over, or its batch paused."""
        return self.writer.store_time(monotonic()) - grant.ticket.due_at < IN_TRANSIT_SECONDS

    async def deliver(
        self, handoff: Handoff, flow: Flow, link: Link, then: Link | None
    ) -> tuple[Outcome, Handoff | None] | None:
        """The outcome, with the next link's hand-off if this delivery is to send it. None if it had no call to make.

        Raises Postponed if the call is put off.
        """
        if handoff.ticket in self.in_hand:
            return None
        self.in_hand[handoff.ticket] = flow
        try:
            if not (grant := await self._claim(handoff, link)):
                return None
            delivery = self.deliveries[handoff.ticket] = Delivery(self._facilities, handoff, flow, link, grant)
            delivery.calls.halted = self._stopping
            outcome, following = await self._see_through(delivery, link, then, grant.ticket.deaths)
        finally:
            del self.in_hand[handoff.ticket]
            self.deliveries.pop(handoff.ticket, None)
        claimant = self.heartbeat.worker if following and following.ticket in self.claimed_ahead else None
        return outcome, following and following._replace(claimant=claimant)

    async def _claim(self, handoff: Handoff, link: Link) -> Grant | None:
        grant = self.claimed_ahead.pop(handoff.ticket, None)
        if grant and self.is_fresh(grant):
            return grant
        about = handoff.ticket, handoff.batch_id, handoff.run_id
        answer = await self.writer.write(Claim(*about, not handoff.prompt, isinstance(link.stage, Inline)))
        if isinstance(answer, Retry):
            raise Postponed
        return answer

    async def _see_through(
        self, delivery: Delivery, link: Link, then: Link | None, deaths: int
    ) -> tuple[Outcome, Handoff | None]:
        try:
            outcome = await (self._perform_apart(delivery, deaths) if link.stage.runs_user_code else delivery.perform())
            return outcome, await delivery.commit(outcome, then)
        except PlanPaused as paused:
            await delivery.release(wait := delivery.wait_for(paused))
            raise Postponed(wait) from None
        except Postponed as postponed:
            await delivery.release(postponed.then)
            raise
        except Exception as error:  # or the claim would be held, and the row stuck, while this worker lives
            outcome = Outcome(error=failure_from(error))
            return outcome, await delivery.commit(outcome, None)

    async def _perform_apart(self, delivery: Delivery, deaths: int) -> Outcome:
        """User code that was running at several deaths is run with none beside it, to see whether it is the cause."""
        if deaths >= GUILTY:
            return Outcome.failed("WorkerLost", "Its worker died each time it ran, the last time with it alone.")
        if deaths >= SUSPECT:
            async with self._isolation.alone() as alone:
                if alone and not delivery.calls.halted:
                    handoff = delivery.handoff
                    await self.writer.write(Alone(handoff.ticket, handoff.batch_id, handoff.run_id))
                return await delivery.perform()
        await self._isolation.enter()
        try:
            return await delivery.perform()
        finally:
            self._isolation.leave()

    def flow_of(self, batch: BatchRow) -> Flow | None:
        return self.flows.get(batch.flow, batch.id)

    async def _share(self, name: str, edit: Edit) -> Any:
        return await self.writer.transact(lambda tx: entries.change(tx, f"rate {name}", lambda old: edit(old, tx.now)))
