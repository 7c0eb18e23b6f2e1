"""One delivery of one stage in a worker: claim, call, commit, and hand the text on."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from time import monotonic
from typing import Any, NamedTuple, Protocol

from lazybridge_worker.errors import AccountFault, PassingFault
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Call, Inline, Link
from lazybridge_worker.flow.planner import Planner
from lazybridge_worker.flow.scope import Scope, Setting
from lazybridge_worker.flow.values import FREE, Outcome, Prompt, Usage
from lazybridge_worker.runtime.attempt import attempt, failure_from
from lazybridge_worker.runtime.direct import drive
from lazybridge_worker.runtime.dispatch import Outgoing
from lazybridge_worker.runtime.faults import Faults, Postponed, Try
from lazybridge_worker.runtime.heartbeat import Heartbeat
from lazybridge_worker.runtime.isolation import Isolation
from lazybridge_worker.runtime.job import Job
from lazybridge_worker.runtime.ledger import DEFERRED, Alone, Claim, Commit, Grant, Release
from lazybridge_worker.runtime.pacing import Edit, Gates
from lazybridge_worker.runtime.rows import seed_in
from lazybridge_worker.runtime.stages import Work, stated_limits
from lazybridge_worker.runtime.writer import Writer
from lazybridge_worker.store import checkpoints, entries, tickets
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.sql import Row

log = logging.getLogger(__name__)


class Handoff(NamedTuple):
    """What a message says: which ticket is due, and its prompt unless that is too large to send."""

    ticket: str
    batch_id: int
    run_id: int
    batch: str
    row: int
    flow: str
    urgent: bool
    sent_at: float
    seconds_left: float | None
    prompt: Prompt | None


class Courier(Protocol):
    def send(self, outgoing: Outgoing) -> None: ...

    def stream(self, batch_id: int, key: str, offset: int, text: str) -> None: ...


@dataclass(slots=True)
class Delivery:
    handoff: Handoff
    flow: Flow
    link: Link
    grant: Grant | None = None
    tries: int = 0
    halted: bool = False  # it is to start no more calls
    permits: set[asyncio.Future[None]] = field(default_factory=set)

    @property
    def about(self) -> tuple[str, int, int]:
        return self.handoff.ticket, self.handoff.batch_id, self.handoff.run_id

    def halt(self) -> None:
        self.halted = True
        for permit in self.permits:
            if not permit.done():
                permit.set_result(None)

    async def wait_for(self, permit: asyncio.Future[None]) -> None:
        self.permits.add(permit)
        if self.halted:
            self.halt()
        await permit
        self.permits.discard(permit)
        if self.halted:
            raise Postponed


class Runner:
    def __init__(self, database: Database, courier: Courier) -> None:
        self.database, self.heartbeat, self._courier = database, Heartbeat(database), courier
        self.flows: dict[str, Flow] = {}
        self._own_flows: dict[int, Flow] = {}
        self.writer = Writer(database, self.heartbeat, self._flow_of, self._send)
        self.deliveries: dict[str, Delivery] = {}
        self.gates = Gates(self._share)
        self._faults, self._isolation, self._attempts = Faults(), Isolation(), count()
        self._shelf = entries.Entries(database)
        self._prefix = self.heartbeat.worker.partition("@")[0]
        self._stopping = False

    def prefer(self, flow: Flow, batch_id: int) -> None:
        """Equal hashes can still differ in what is not hashed, such as a key. A batch keeps its caller's own flow."""
        if self.flows.get(flow.hash, flow) is flow:
            self._own_flows.pop(batch_id, None)
        else:
            self._own_flows[batch_id] = flow

    def flow_for(self, flow_hash: str, batch_id: int) -> Flow | None:
        own = self._own_flows.get(batch_id)
        return own if own and own.hash == flow_hash else self.flows.get(flow_hash)

    def _flow_of(self, batch: Row) -> Flow | None:
        return self.flow_for(batch.flow, batch.id)

    def _send(self, outgoing: Outgoing) -> None:
        for batch_id in outgoing.finished:
            self._own_flows.pop(batch_id, None)
        self._courier.send(outgoing)

    def halt_all(self) -> None:
        self._stopping = True
        for delivery in self.deliveries.values():
            delivery.halt()

    async def deliver(
        self, handoff: Handoff, flow: Flow, link: Link, then: Link | None
    ) -> tuple[Outcome, Handoff | None] | None:
        """The outcome, with the next link's hand-off if this delivery is to send it. None if it had no call to make.

        Raises Postponed if the call is put off.
        """
        if handoff.ticket in self.deliveries:
            return None
        delivery = self.deliveries[handoff.ticket] = Delivery(handoff, flow, link, halted=self._stopping)
        try:
            grant = await self.writer.write(Claim(*delivery.about, not handoff.prompt, isinstance(link.stage, Inline)))
            if grant is DEFERRED:
                raise Postponed
            if grant is None:
                return None
            delivery.grant, delivery.tries = grant, grant.tries
            prompt = handoff.prompt or grant.prompt
            try:
                outcome = await self._run(delivery, grant, prompt)
                return outcome, await self._commit(delivery, prompt, outcome, then)
            except Postponed as put_off:
                tries = delivery.tries + put_off.counts
                await self.writer.write(Release(*delivery.about, put_off.seconds, tries, put_off.pause))
                raise
            except Exception as error:  # or the claim would be held, and the row stuck, while this worker lives
                outcome = Outcome(error=failure_from(error), key=tickets.key_of(handoff.ticket))
                return outcome, await self._commit(delivery, prompt, outcome, None)
        finally:
            del self.deliveries[handoff.ticket]

    async def _run(self, delivery: Delivery, grant: Grant, prompt: Prompt) -> Outcome:
        stage, key = delivery.link.stage, tickets.key_of(delivery.handoff.ticket)
        work: Callable[[], Any] = partial(self._call, delivery, stage, prompt, key, delivery.handoff.seconds_left)
        if isinstance(stage, Inline):
            work = partial(self._run_inside, delivery, stage, prompt, key, grant)
        outcome: Outcome
        if not stage.runs_user_code:
            outcome = await work()
        elif grant.deaths >= tickets.GUILTY:
            outcome = Outcome.failed("WorkerLost", "Its worker died each time it ran, the last time with it alone.")
        elif grant.deaths >= tickets.SUSPECT:
            async with self._isolation.alone() as alone:
                if alone and not delivery.halted:
                    await self.writer.write(Alone(*delivery.about))
                outcome = await work()
        else:
            await self._isolation.enter()
            try:
                outcome = await work()
            finally:
                self._isolation.leave()
        outcome.key = key
        return outcome

    async def _call(
        self, delivery: Delivery, stage: Any, prompt: Prompt, key: str, seconds_left: float | None
    ) -> Outcome:
        assert isinstance(stage, Work) and delivery.grant
        if delivery.halted:
            raise Postponed
        batch, engine, gates = delivery.grant.batch, stage.engine, []
        job, began = Job(key, self._shelf, not batch.submitted), monotonic()
        if engine:
            if batch.rpm or batch.tpm:
                gates.append(self.gates.named(f"batch {batch.id}", batch.rpm, batch.tpm))
            gates.append(self.gates.named(f"model {engine.endpoint}", *stated_limits(delivery.flow, engine)))
            job.on_text = partial(self._courier.stream, batch.id, key) if batch.watched else None
        try:
            outcome = await attempt(stage, prompt, job, seconds_left, gates, delivery.wait_for)
        except (PassingFault, AccountFault) as fault:
            handoff = delivery.handoff
            log.info(
                "batch %r row %d stage %r: %s", handoff.batch, handoff.row, delivery.link.label, failure_from(fault)
            )
            self._faults.postpone(fault, engine, Try(delivery.handoff.run_id, delivery.tries, began, batch))
            return Outcome(error=failure_from(fault), key=key)
        if engine and outcome.usage.calls:
            self._faults.answered(engine)
        return outcome

    async def _run_inside(self, delivery: Delivery, stage: Inline, prompt: Prompt, key: str, grant: Grant) -> Outcome:
        async def perform(call: Call) -> Outcome:
            outcome = await self._call(delivery, call.link.stage, call.prompt, call.key, call.seconds_left)
            if not await self._write(delivery, call.link.label, call.prompt, outcome, outcome.usage, key, None):
                raise Postponed
            delivery.tries = 0
            return outcome

        label = delivery.link.label
        scope = Scope(Setting(seed_in(key), inside=True, deadline=delivery.handoff.seconds_left))
        scope.names = (label,) if label else ()
        planner = Planner(stage.plan_inside(scope, prompt, key), scope.trail)
        earlier = (replace(outcome, seconds=0) for outcome in grant.inner)  # each try has its whole timeout
        return replace(await drive(planner, perform, planner.feed(earlier)))

    async def _commit(self, delivery: Delivery, prompt: Prompt, outcome: Outcome, then: Link | None) -> Handoff | None:
        handoff, (stage, _, label, _) = delivery.handoff, delivery.link
        paid, following = FREE if isinstance(stage, Inline) else outcome.usage, None
        handed = prompt.after(outcome, stage.reads_context)
        if then and not outcome.error:
            following = (
                tickets.ticket_id(then.key(seed_in(outcome.key), handed), tickets.generation_of(handoff.ticket)),
                then,
            )
        if not await self._write(delivery, label, prompt, outcome, paid, None, following) or not following:
            return None
        left = None if handoff.seconds_left is None else handoff.seconds_left - outcome.seconds
        return handoff._replace(ticket=following[0], sent_at=self.writer.committed_at, seconds_left=left, prompt=handed)

    def _write(
        self,
        delivery: Delivery,
        label: str,
        prompt: Prompt,
        outcome: Outcome,
        paid: Usage,
        parent: str | None,
        following: tuple[str, Link] | None,
    ) -> asyncio.Future[bool]:
        token = f"{self._prefix}.{next(self._attempts)}"
        checkpoint = checkpoints.new(
            delivery.handoff.run_id, label, prompt, outcome, paid, token, delivery.tries, parent
        )
        return self.writer.write(Commit(*delivery.about, checkpoint, delivery.link.label, paid, outcome, following))

    async def _share(self, name: str, edit: Edit) -> Any:
        return await self.writer.transact(lambda tx: entries.change(tx, f"meter {name}", lambda old: edit(old, tx.now)))
