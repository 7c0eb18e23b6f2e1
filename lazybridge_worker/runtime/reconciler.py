"""The reconciler, which every worker runs: it takes work back from the dead, and sends again what the broker lost."""

import asyncio
import logging
from collections.abc import Mapping
from time import thread_time
from typing import Protocol

from lazybridge_worker.runtime.runner import Runner
from lazybridge_worker.store import batches, tickets, workers
from lazybridge_worker.store.sql import Row, Transaction

SWEEP_SECONDS = 0.5
IN_TRANSIT_SECONDS = 1.0  # a message this young may not have reached the broker, or may be on its way to a claim

log = logging.getLogger(__name__)
Route = tuple[str, str, bool]  # flow, queue, urgent


class Evidence(Protocol):
    async def inspect(self) -> tuple[float, Mapping[Route, float]]:
        """When the broker was last found emptied, and when the oldest message in each of this worker's queues was
        sent (infinity for none). With the broker out of reach, 0 and no queues."""


class Reconciler:
    def __init__(self, runner: Runner, broker: Evidence) -> None:
        self._runner, self._broker = runner, broker
        self._missing: set[tuple[str, float]] = set()
        self._work_seconds = 0.0

    async def run(self) -> None:
        while True:
            try:
                await self.sweep()
            except Exception:
                log.exception("A sweep failed")
            await asyncio.sleep(max(SWEEP_SECONDS, min(5, 10 * self._work_seconds)))  # a long backlog is slow to read

    async def sweep(self) -> None:
        runner = self._runner
        emptied_at, oldest = await self._broker.inspect()
        claimed = [delivery for delivery in runner.deliveries.values() if delivery.grant]
        in_hand, flows = set(runner.deliveries), list(runner.flows)

        def work(tx: Transaction) -> tuple[set[tuple[str, float]], list[Row], set[str]]:
            began, claimants = thread_time(), tickets.claimants(tx)
            living, gone = workers.roll_call(runner.database, tx, runner.heartbeat.trusts_leases)
            dead = list({*claimants, *gone} - {runner.heartbeat.worker, *(worker.id for worker in living)})
            unclaimed = tickets.unclaimed(tx, max(emptied_at, tx.now - IN_TRANSIT_SECONDS))
            missing = [
                ticket for ticket in unclaimed if ticket.id not in in_hand and _passed(ticket, oldest, emptied_at)
            ]
            lost = [
                ticket
                for ticket in missing
                if ticket.due_at < emptied_at or (ticket.id, ticket.due_at) in self._missing
            ]
            touched = [*tickets.batches_claimed_by(tx, dead), *{ticket.batch_id for ticket in lost}]
            if touched:
                batches.lock(tx, touched)
                tickets.take_over(tx, dead, touched)
                tickets.mark_lost(tx, [ticket.id for ticket in lost])
            workers.forget(runner.database, tx, dead)
            wanted = tickets.wanted_from(tx, runner.heartbeat.worker) if claimed else set()
            with_work = batches.with_work(tx, flows)
            self._work_seconds = thread_time() - began
            return {(ticket.id, ticket.due_at) for ticket in missing}, with_work, wanted

        self._missing, with_work, wanted = await runner.writer.transact(work)
        runner.writer.refill(batch.id for batch in with_work if workers.tends(runner.heartbeat.only, batch))
        for delivery in claimed:
            if delivery.handoff.ticket not in wanted:
                delivery.halt()


def _passed(ticket: Row, oldest: Mapping[Route, float], emptied_at: float) -> bool:
    """Its queue is empty, or has moved past it. Age alone proves nothing: it may be deep in a backlog."""
    return bool(ticket.due_at < max(emptied_at, oldest.get((ticket.flow, ticket.queue, bool(ticket.submitted)), 0)))
