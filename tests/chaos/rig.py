"""What a scenario runs on: a store, a broker, workers, and a stand-in provider that keeps the bill."""

import os
import random
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, chdir, contextmanager
from typing import NamedTuple
from unittest.mock import patch

from lazybridge_worker.client.deployment import shutdown
from lazybridge_worker.store.workers import lease_seconds
from lazybridge_worker.testing.standin import StandIn
from tests.support import fleet_pipelines as pipelines
from tests.support.fleet import PATIENCE_SECONDS, Fleet
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

TRAPPED_CHAIN = "tests.chaos.traps:chain"
CALLS_A_ROW = 3
SLOTS = 10


class Scenario(NamedTuple):
    fault: str
    play: Callable
    on_postgres: bool = True
    is_quick: bool = True  # enough for the test suite
    can_run: bool = True  # its programs are installed


class Findings(NamedTuple):
    repeated: int
    allowed: int | None  # None where the provider cuts replies that it has billed
    recovery_seconds: float | None


@contextmanager
def open_rig(folder, postgres, seed, lease=None):
    """With no `postgres` server the store is SQLite. Every setting but the lease is the default."""
    with ExitStack() as stack:
        stack.enter_context(chdir(folder))
        standin, redis = stack.enter_context(StandIn()), stack.enter_context(RedisServer())
        settings = {name: value for name, value in os.environ.items() if not name.startswith("LAZYBRIDGE_")}
        settings |= standin.env | {"LAZYBRIDGE_BROKER_URL": redis.url, "LAZYBRIDGE_LOCAL_WORKER": "off"}
        settings["LAZYBRIDGE_STORE_URL"] = postgres.new_database() if postgres else f"sqlite:///{folder}/store.db"
        settings |= {"LAZYBRIDGE_LEASE_SECONDS": str(lease)} if lease else {}
        stack.enter_context(patch.dict(os.environ, settings, clear=True))
        stack.callback(shutdown)
        yield Rig(stack.enter_context(Fleet(folder)), standin, redis, postgres, random.Random(seed))


class Rig:
    def __init__(self, fleet, standin, redis, postgres, chance):
        self.fleet, self.standin, self.redis, self.postgres, self.chance = fleet, standin, redis, postgres, chance
        self.lease = lease_seconds()
        self.workers = []  # those that must not exit
        self.allowed = 0  # repeated calls
        self.recovery_seconds = None

    @property
    def billed(self):
        return self.standin.stats()["calls"]

    def start_batch(self, pipeline, rows, concurrency=100):
        self.rows, self.batch = rows, pipeline.batch(rows, name="chaos", concurrency=concurrency, progress=False)

    def get_midway(self, workers=2, rows=200, concurrency=60):
        """Start the chain, with more messages than the workers have slots, and return at a random moment."""
        self.workers = self.fleet.workers(workers, TRAPPED_CHAIN, "--concurrency", SLOTS)
        self.get_going(rows, concurrency)

    def get_going(self, rows=200, concurrency=60):
        self.standin.configure(latency=0.4)
        self.start_batch(pipelines.chain, pipelines.numbered(rows), concurrency)
        calls = self.chance.randint(rows // 4, rows // 2)
        wait_until(lambda: self.billed >= calls, PATIENCE_SECONDS)

    def add_worker(self, slots=SLOTS, **settings):
        self.workers.append(self.fleet.worker(TRAPPED_CHAIN, "--concurrency", slots, **settings))
        return self.workers[-1]

    def freeze(self, worker):
        """Its calls in flight may now be repeated. Returns how many they are."""
        worker.signal(signal.SIGSTOP)
        time.sleep(0.1)  # a commit that it has already sent may still add claims
        self.allowed += (in_flight := self.fleet.claims(worker))
        return in_flight

    def kill(self, worker):
        in_flight = self.freeze(worker)
        worker.kill()
        self.workers.remove(worker)
        return in_flight

    def flush_redis(self):
        with self.redis.client() as client:
            client.flushall()

    def restart_redis(self):
        self.redis.kill()
        self.redis.start()

    def drop_redis_connections(self):
        with self.redis.client() as client:
            return sum(client.client_kill_filter(_type=kind) for kind in ("normal", "pubsub"))

    def recover(self, since):
        """The fleet has recovered once every stage that is due or running now has been committed."""
        stranded = wait_until(self.fleet.tickets)
        self.standin.configure(latency=0.05)
        wait_until(lambda: time.sleep(0.05) or stranded.isdisjoint(self.fleet.tickets()), PATIENCE_SECONDS)
        self.recovery_seconds = time.monotonic() - since

    def finish(self, output_of=pipelines.chained, calls_a_row=CALLS_A_ROW, failures=None, seconds=PATIENCE_SECONDS):
        """Each row must end right and once. `failures` gives the error's type for the rows that must fail."""
        failures = failures or {}
        self.standin.configure(latency=0)
        status = self.batch.wait(seconds)
        assert (status.state, status.done, status.failed) == ("finished", len(self.rows) - len(failures), len(failures))
        for row, result in zip(self.rows, self.batch.results(), strict=True):
            if row in failures:
                assert result.error.type == failures[row], (row, result.error)
            else:
                assert result.ok and result.output == output_of(row), (row, result.output, result.error)
        bill = self.standin.stats()
        if not failures:
            assert bill["calls"] - bill["repeated"] == calls_a_row * len(self.rows), bill
            assert {stage.done for stage in status.stages} == {len(self.rows)}, status.stages
        assert self.allowed is None or bill["repeated"] <= self.allowed, (bill, self.allowed)
        for worker in self.workers:
            assert worker.is_alive, worker.log
        return Findings(bill["repeated"], self.allowed, self.recovery_seconds)
