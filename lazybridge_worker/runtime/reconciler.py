"""The reconciler, which every worker runs: it takes work back from the dead, and sends again what the broker lost."""

import asyncio
import logging
import math
from collections.abc import Mapping, Sequence
from time import thread_time
from typing import TYPE_CHECKING, NamedTuple, Protocol

from lazybridge_worker.runtime import recovery, waiting
from lazybridge_worker.runtime.claimant import Peers
from lazybridge_worker.runtime.fleet_checks import FleetChecks
from lazybridge_worker.runtime.handoff import Route
from lazybridge_worker.runtime.runner import IN_TRANSIT_SECONDS, Runner
from lazybridge_worker.store import batches, dependencies, submissions, tickets, waits, workers
from lazybridge_worker.store.batches import Demand
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.tickets import OwnClaim
from lazybridge_worker.store.workers import WorkerRow

if TYPE_CHECKING:
    from lazybridge_worker.runtime.deadlines.tender import Tender

SWEEP_SECONDS = 0.5

log = logging.getLogger(__name__)


class Backlog(NamedTuple):
    """The defaults are for a broker that is out of reach. Times are the store's, and infinite for an empty queue."""

    emptied_at: float = 0  # when the broker was last found to have forgotten everything
    oldest: Mapping[Route, float] = {}  # when the oldest message in each of this worker's queues was sent
    oldest_in_inbox: float = math.inf


class Queues(Protocol):
    async def inspect(self) -> Backlog: ...

    def follow(self, demand: Sequence[Demand]) -> None:
        """Take from the queues that these batches, and the flows now served, call for."""


class Sweep(NamedTuple):
    missing: set[tuple[str, float]]  # tickets whose messages were not seen, with when they were sent
    claims: list[OwnClaim]
    demand: list[Demand]
    with_work: dict[int, str]
    unchecked: dict[int, str]


class Reconciler:
    def __init__(self, runner: Runner, queues: Queues) -> None:
        self._runner, self._queues = runner, queues
        self._missing: set[tuple[str, float]] = set()
        self._work_seconds, self._checks = 0.0, FleetChecks(runner)
        self._tender: Tender | None = None
        self._has_deadlines = False

    async def run(self) -> None:
        while True:
            try:
                await self.sweep()
            except Exception:
                log.exception("A sweep failed")
            await asyncio.sleep(max(SWEEP_SECONDS, min(5, 10 * self._work_seconds)))  # a long backlog is slow to read

    async def finish(self) -> None:
        """Once `run` has been cancelled."""
        if self._tender:
            await self._tender.stop()

    async def sweep(self) -> None:
        runner = self._runner
        emptied_at, oldest, oldest_in_inbox = await self._queues.inspect()
        deliveries, in_hand, flows = dict(runner.deliveries), set(runner.in_hand), list(runner.flows.by_hash)

        def work(tx: Transaction) -> Sweep:
            began, claimants = thread_time(), tickets.claimants(tx)
            living, gone = workers.roll_call(runner.database, tx, runner.heartbeat.trusts_leases)
            dead = list({*claimants, *gone} - {runner.heartbeat.worker, *(worker.id for worker in living)})
            runner.peers = Peers(worker.offer for worker in living if worker.id != runner.heartbeat.worker)
            long_ago = max(emptied_at, tx.now - IN_TRANSIT_SECONDS)
            unseen = [ticket for ticket in tickets.queued(tx, long_ago) if ticket.id not in in_hand]
            missing = [ticket for ticket in unseen if recovery.is_missing(ticket, oldest, emptied_at)]
            lost = [each for each in missing if each.due_at < emptied_at or (each.id, each.due_at) in self._missing]
            demand = batches.demand(tx, flows)
            recovery.repair(tx, dead, lost, self._orphans(tx, demand, living), runner.heartbeat.offer.owner or "")
            workers.forget(runner.database, tx, dead)
            claims = tickets.own_claims(tx, runner.heartbeat.worker) if runner.heartbeat.worker in claimants else []
            passed = min(long_ago, oldest_in_inbox)
            awaited = [claim for claim in claims if claim.id not in in_hand and claim.due_at < passed]
            suspects = {(each.id, each.due_at) for each in missing} | {(each.id, each.due_at) for each in awaited}
            unchecked = dependencies.unchecked_batches(tx, flows) if demand else {}
            findings = Sweep(suspects, claims, demand, batches.with_work(tx, flows), unchecked)
            self._work_seconds = thread_time() - began
            return findings

        found = await runner.writer.transact(work)
        wanted = {claim.id for claim in found.claims if claim.is_wanted}
        for ticket, delivery in deliveries.items():
            if ticket not in wanted:
                delivery.calls.halt()
        for ticket, grant in runner.claimed_ahead.copy().items():  # a submitter's thread may add to it
            if not runner.is_fresh(grant):
                del runner.claimed_ahead[ticket]
        for claim in found.claims:
            if (claim.id, claim.due_at) in found.missing and (claim.id, claim.due_at) in self._missing:
                runner.give_back(claim.id, claim.batch_id, claim.run_id)
        self._missing, owner = found.missing, runner.heartbeat.offer.owner
        runner.writer.refill(batch for batch, its_owner in found.with_work.items() if owner in (None, its_owner))
        self._checks.start(batch for batch, its_owner in found.unchecked.items() if owner in (None, its_owner))
        in_use = {each.flow for each in found.demand if each.owner == owner}
        runner.flows.drop_all_but(in_use | {flow.hash for flow in runner.in_hand.values()})
        self._queues.follow(found.demand)
        if self._has_deadlines or any(each.has_deadline for each in found.demand):
            await self._tend_deadlines(flows)
        if timed := [key for key, flow in list(runner.flows.by_hash.items()) if flow.has_timed_approvals]:
            await runner.writer.transact(lambda tx: waiting.expire(tx, waits.batches_with_overdue(tx, timed)))

    async def _tend_deadlines(self, flows: list[str]) -> None:
        from lazybridge_worker.runtime.deadlines.tender import Tender

        runner, writer = self._runner, self._runner.writer
        self._tender = self._tender or Tender(
            runner.database, writer.transact, runner.heartbeat.worker, runner.outlook, writer.refill
        )
        owners = await writer.transact(lambda tx: submissions.batches_to_tend(tx, flows))
        tended = [batch for batch, owner in owners.items() if runner.heartbeat.offer.owner in (None, owner)]
        self._has_deadlines = bool(tended)
        for batch_id in tended:
            await self._tender.tend(batch_id, runner.flow_of, runner.heartbeat.trusts_leases)

    def _orphans(self, tx: Transaction, demand: Sequence[Demand], living: Sequence[WorkerRow]) -> dict[int, str]:
        """Submitted runs that nobody is left to do, with their owners. A program with their flow takes them up."""
        own, lent = self._runner.heartbeat.offer.owner, self._runner.flows.lent
        others = [each for each in demand if each.submitted and each.flow in lent and own not in (None, each.owner)]
        offers = [worker.offer for worker in living] if others else []
        return {
            batch_id: each.owner
            for each in others
            if not any(offer.takes(each.flow, each.owner) for offer in offers)
            for batch_id in batches.submitted_by(tx, each.flow, each.owner)
        }
