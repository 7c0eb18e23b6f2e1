"""One random history of one batch: mishaps and commands while it runs, then calm, and then its rows are checked."""

import asyncio
import random
import secrets
from collections import Counter
from contextlib import closing

import pytest

from lazybridge_worker import Agent, PlanPaused
from lazybridge_worker.client.batch import Batch
from lazybridge_worker.client.intake import Intake
from lazybridge_worker.client.launch import Launch
from lazybridge_worker.client.limits import Limits
from lazybridge_worker.errors import AccountFault, PassingFault
from lazybridge_worker.runtime import faults, runner, window
from lazybridge_worker.runtime.loop import cancel
from lazybridge_worker.runtime.stage_context import current_stage
from lazybridge_worker.store import results, runs, sqlite, workers
from lazybridge_worker.store.database import Database
from tests.support.invariants import Tables
from tests.support.random_flows import FaultyModel, RandomFlow, number
from tests.support.simulated_fleet import Broker, Worker, delivering, without_threads
from tests.support.virtual_time import VirtualLoop

CALL_COST = 0.001
MOST_CALLS = 30  # of a row; a flow that makes more, or only one, is drawn again
LEASE_SECONDS = 3
PATIENCE_SECONDS = 300


class SimulatedModel(FaultyModel):
    """In a worker it takes time, meets the provider's spells, and numbers each reply by its input tokens."""

    def __init__(self, script, model, flow):
        self.world = flow.world
        super().__init__(script, model, flow)

    def fault(self, luck, tries):
        """A refusal that lasts can rightly pause a small batch for good. Here they come in spells."""
        return (None, None) if luck == 12 and not self.has_fallback else super().fault(luck, tries)

    async def complete(self, request, on_text=None):
        world, (worker, recorded) = self.world, delivering.get((None, None))
        if not worker:
            return await super().complete(request, on_text)
        # Once a worker is given up for dead, two may hold the same call, and one may record it under the other.
        if current_stage.get().key in recorded & world.tables.recorded and not world.suspects:
            world.fail(AssertionError("a recorded call was made again"))
        await asyncio.sleep(world.chance.choice([0.01, 0.01, 0.05, 0.05, 0.3, 1, 3]))
        if world.asks_first and number(request.prompt) % 5 == 0:
            world.seen["PlanPaused"] += 1
            raise PlanPaused("Ask first.")
        if world.spell and not self.has_fallback:
            raise world.spell()
        try:
            reply = await super().complete(request, on_text)
        except PassingFault as fault:
            fault.usage = fault.usage and world.numbered(fault.usage, worker)
            raise
        reply.usage = world.numbered(reply.usage, worker)
        return reply


class WorldsFlow(RandomFlow):
    def __init__(self, world, seed):
        self.world = world
        super().__init__(seed, SimulatedModel, wrapped=seed % 4 > 1)


def summary(outcome, steps):
    error = outcome.error and (outcome.error.type, outcome.error.message, outcome.error.stage)
    return outcome.text, error, {name: step.text for name, step in steps.items()}


class World:
    def __init__(self, seed, loop, database):
        self.chance, self.loop, self.database, self.tables = random.Random(seed), loop, database, Tables(database.path)
        self.seed = seed
        self.seen, self.payers, self.workers, self.suspects = Counter(), [], [], set()
        self.is_calm, self.spell, self.asks_first, self.failure = False, None, False, loop.create_future()
        self.broker, self.owner, self.ceiling, self.allowance = Broker(self), "", 0, 0
        self.courier, self.worker = self.broker.courier, None  # it stands in for the client's deployment

    def has_workers(self, tx, batch):
        return bool(workers.served(self.database, tx, batch.flow, batch.owner))

    def happens(self, mishap, odds):
        if does := not self.is_calm and self.chance.random() < odds:
            self.seen[mishap] += 1
        return does

    def numbered(self, usage, worker):
        self.payers.append(worker)
        return usage._replace(input_tokens=len(self.payers))

    def fail(self, error):
        if not self.failure.done():
            self.failure.set_result(error)

    def check(self, by_client=False):
        self.tables.check(by_client)
        replies = [usage["input_tokens"] for usage in self.tables.bill]
        assert len(replies) == len(set(replies)), "a reply is in the bill twice"
        assert not any("Revocation" in (run.cause or "") for run in self.tables.runs.values()), "a key failed a row"
        batch = self.tables.batch
        if batch.max_cost and not self.suspects:  # a crash repays the calls in flight
            cost = sum(usage["cost_usd"] for usage in self.tables.bill)
            assert cost <= max(self.allowance, 1.1 * batch.max_cost, batch.max_cost + CALL_COST) + 1e-9, "overshot"

    async def live(self):
        chance = self.chance
        self.rows = [f"row {chance.randrange(12)}" for _ in range(chance.randint(1, 7))]
        while not 1 < len((drawn := await self.draw_flow()).calls) <= MOST_CALLS:
            pass
        self.agents = [drawn.agent, Agent.chain(drawn.agent, Agent(drawn.model("edited")), name="edited")]
        self.agent, self.flows = drawn.agent, [agent.flow for agent in self.agents]
        self.asks_first = chance.random() < 0.25
        self.restart()
        for _ in range(chance.randint(1, 3)):
            self.hire()
        events = [self.kill, self.cut_off, self.cut_off, self.replace, self.weather, self.weather, self.flush_broker]
        if chance.random() < 0.2:
            self.weather()
        events += [self.pause, self.cancel, self.restart, self.restart, self.edit, self.edit_rows, self.hand_over]
        kinds = list(dict.fromkeys(events))  # they take turns to come first, so that a few histories have them all
        for event in (kinds[self.seed % len(kinds)], *chance.choices(events, k=chance.randint(1, 7))):
            await asyncio.sleep(chance.choice([0.02, 0.2, 0.5, 0.5, 1, 3]))
            self.seen[event.__name__] += 1
            event()
            if self.tables.batch.state != "active" and chance.random() < 0.6:
                await asyncio.sleep(chance.choice([0, 0.1, 2]))
                self.restart()
        await self.come_to_rest()
        if chance.random() < 0.35:  # with no call out and no worker lost, a budget can be held to its promise
            self.suspects.clear()
            self.start(Limits(50, self.tables.batch.spent + 2.5 * CALL_COST), fresh=True)
            await self.come_to_rest()
        self.is_calm, self.spell, self.asks_first = True, None, False
        if chance.random() < 0.4:
            self.edit()
        for _ in range(2):  # a failure that was in flight, or on a branch of an unfinished row, takes the second
            self.start(Limits(5))
            await self.come_to_rest()
        await self.check_ending()

    async def draw_flow(self):
        flow = WorldsFlow(self, self.chance.getrandbits(32))
        await flow.agent.run(self.rows[0])
        return flow

    def hire(self):
        self.workers.append(Worker(self, self.owner or None, self.chance.choice([1, 3, 10])))

    def any_worker(self):
        return self.chance.choice([worker for worker in self.workers if not (worker.is_dead or worker.is_stopping)])

    def lose_worker(self):
        """Its lease runs out, or has all but run out already."""
        self.suspects.add(worker := self.any_worker())
        if self.chance.random() < 0.7:
            with self.tables.connection as store:
                store.execute("DELETE FROM lazybridge_worker WHERE id = ?", [worker.runner.heartbeat.worker])
        self.hire()
        return worker

    def kill(self):
        self.lose_worker().die()

    def cut_off(self):
        """It comes back as a zombie, with replies in hand."""
        self.lose_worker().cut_off_until = self.loop.time() + self.chance.choice([0.1, 0.3, 1, 1.5 * LEASE_SECONDS])

    def replace(self):
        self.any_worker().stop()
        self.hire()

    def weather(self):
        spells = [
            lambda: PassingFault("InternalServerError", "Down.", 2),
            lambda: AccountFault("PaymentRequired", "Empty."),
            *[lambda: AccountFault("SpellOfRevocation", "Revoked.", certain=True)] * 2,
        ]
        self.spell = self.chance.choice(spells)
        self.loop.call_later(self.chance.choice([0.3, 2, 10]), setattr, self, "spell", None)

    def flush_broker(self):
        self.broker.queues.clear()

    def pause(self):
        self.batch.pause()
        self.check(by_client=True)

    def cancel(self):
        self.batch.cancel()
        self.check(by_client=True)

    def edit(self):
        self.agent = self.agents[self.agent is self.agents[0]]
        self.restart()

    def edit_rows(self):
        self.rows = self.chance.sample([*self.rows, f"row {self.chance.randrange(12)}"], len(self.rows))
        self.restart()

    def hand_over(self):
        self.owner = self.chance.choice(["first", "second"])
        self.hire()
        self.restart()

    def restart(self):
        chance, spent = self.chance, self.tables.batch.spent if self.tables.batch else 0
        budget = spent + chance.uniform(0.001, 0.012) if chance.random() < 0.4 else None
        limit = chance.randint(1, len(self.rows)) if chance.random() < 0.2 else None
        self.start(Limits(chance.choice([1, 2, 4, 50]), budget), limit, fresh=chance.random() < 0.1)

    def start(self, limits, limit=None, fresh=False):
        flow, batch = self.agent.flow, self.tables.batch
        # Calls that were granted under the last budget are not this one's to stop.
        self.allowance = float("inf") if batch and any(each.worker for each in self.tables.tickets.values()) else 0
        intake = Intake(flow, self.rows)
        with closing(intake.spool):
            self.batch = Batch(self, Launch(self, flow, self.owner).rows("batch", intake, limits, limit, fresh, None))
        self.check(by_client=True)

    async def come_to_rest(self):
        deadline = self.loop.time() + PATIENCE_SECONDS
        while self.tables.batch.state == "active" or any(worker.running for worker in self.workers):
            assert self.loop.time() < deadline, "the batch is stuck"
            await asyncio.sleep(0.1)
        status = self.batch.status()
        assert status.max_cost or "budget" not in status.reason, "it paused for a budget that it does not have"
        self.seen["budget pause"] += "budget" in status.reason

    async def check_ending(self):
        batch = self.tables.batch
        assert (batch.state, self.tables.tickets, self.tables.waits) == ("finished", {}, []), "the batch is stuck"
        billed = {usage["input_tokens"] for usage in self.tables.bill}
        for reply, worker in enumerate(self.payers, 1):
            assert reply in billed or worker.is_dead, "a reply is missing from the bill"
        with self.database.reading() as tx:
            stored = results.read(tx, runs.page(tx, batch, 0, len(self.rows) + 1))
        for row, (outcome, steps) in zip(self.rows, stored, strict=True):
            direct = await self.agent.run(row)
            error = direct.error and (direct.error.type, direct.error.message, direct.error.stage)
            expected = direct.text(), error, {name: step.text() for name, step in direct.steps.items()}
            assert summary(outcome, steps) == expected, "a result differs from a direct run's"
        self.seen["replies"] += len(self.payers)


def simulate(seed, store_path):
    """Returns how often each thing happened. Raises if an invariant was broken. The store must have no batch."""

    async def run(world):
        life = asyncio.create_task(world.live())
        await asyncio.wait([life, world.failure], return_when=asyncio.FIRST_COMPLETED)
        if world.failure.done():
            raise world.failure.result()
        await life

    async def end_all():
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.gather(*map(cancel, tasks))

    names = random.Random(seed)
    with pytest.MonkeyPatch.context() as patch, closing(VirtualLoop()) as loop:
        loop.adopt_package(patch)
        without_threads(patch)
        patch.setattr(sqlite, "SETTINGS", ("synchronous = OFF",))
        patch.setenv("LAZYBRIDGE_LEASE_SECONDS", str(LEASE_SECONDS))
        patch.setattr(window, "SPARE_ROWS", 1)
        patch.setattr(runner, "GUILTY", 100)  # here no stage is the cause of a death
        patch.setattr(faults, "random", random.Random(seed))
        patch.setattr(secrets, "token_hex", lambda size: names.randbytes(size).hex())
        with closing(Database(str(store_path))) as database:
            world = World(seed, loop, database)
            try:
                loop.run_until_complete(run(world))
            finally:
                for worker in world.workers:
                    worker.die()
                loop.run_until_complete(end_all())
                world.tables.connection.close()
    return world.seen
