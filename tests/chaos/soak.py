"""One large batch on three workers, with random faults spread over its length. They overlap."""

import signal
import time
from collections import Counter
from pathlib import Path

import psycopg

from lazybridge_worker.settings import setting
from tests.chaos.rig import CALLS_A_ROW, TRAPPED_CHAIN
from tests.chaos.scenarios import MALFORMED
from tests.support import fleet_pipelines as pipelines
from tests.support.fleet import PATIENCE_SECONDS, queues

WORKERS = 3
LAST_FAULT_AT = 0.85  # of the calls


class Soak:
    def __init__(self, rig, rows, faults):
        self.rig, self.rows, self.calls = rig, rows, CALLS_A_ROW * rows
        self.slots = min(200, max(5, rows // 200))
        weights = {
            self.kill_a_worker: 5,
            self.freeze_a_worker: 2,
            self.drain_a_worker: 1,
            rig.restart_redis: 2,
            rig.flush_redis: 2,
            rig.drop_redis_connections: 2,
            self.restart_postgres: 1,
            self.drop_postgres_connections: 1,
            self.deliver_twice: 1,
            self.refuse_calls: 2,
            self.send_malformed_messages: 1,
        }
        moments = sorted(rig.chance.uniform(1, LAST_FAULT_AT * self.calls) for _ in range(faults))
        self.plan = list(zip(moments, rig.chance.choices(list(weights), list(weights.values()), k=faults), strict=True))
        self.injected = Counter()
        self.endings = {}  # how each lasting fault ends → when
        self.drained = []

    def run(self):
        rig = self.rig
        rig.workers = rig.fleet.workers(WORKERS, TRAPPED_CHAIN, "--concurrency", self.slots)
        rig.standin.configure(latency=0.1)
        rig.start_batch(pipelines.chain, pipelines.numbered(self.rows), concurrency=2 * WORKERS * self.slots)
        for moment, fault in self.plan:
            self.wait_for_calls(moment)
            assert self.progress() < self.calls, "the batch ended before its faults: give it more rows"
            fault()
            self.injected[fault.__name__.replace("_", " ")] += 1
        self.wait_for_calls(self.calls)
        for end in self.endings:
            end()
        findings = rig.finish()
        for worker in self.drained:
            assert worker.wait() == 0, worker.log
        return findings

    def progress(self):
        bill = self.rig.standin.stats()
        return bill["calls"] - bill["repeated"]

    def wait_for_calls(self, calls):
        seen, moved_at = 0, time.monotonic()
        self.tend()
        while (now := self.progress()) < calls or not self.fit_workers():
            if now > seen:
                seen, moved_at = now, time.monotonic()
            assert time.monotonic() - moved_at < PATIENCE_SECONDS, f"stuck at {seen:,} calls"
            time.sleep(0.05)
            self.tend()

    def tend(self):
        workers = self.rig.workers
        for end in [end for end, when in self.endings.items() if when < time.monotonic()]:
            del self.endings[end]
            end()
        for worker in [each for each in workers if not each.is_alive]:
            assert not worker.is_ready, worker.log  # only one that started while a server was down may exit
            workers.remove(worker)
        while len(workers) < WORKERS:
            workers.append(self.rig.fleet.worker(TRAPPED_CHAIN, "--concurrency", self.slots))

    def fit_workers(self):
        return [worker for worker in self.rig.workers if worker.is_ready and not worker.is_frozen]

    def end_within(self, seconds, end):
        self.endings[end] = time.monotonic() + self.rig.chance.uniform(0, seconds)

    def kill_a_worker(self):
        self.rig.kill(self.rig.chance.choice(self.fit_workers()))

    def freeze_a_worker(self):
        worker = self.rig.chance.choice(self.fit_workers())
        self.rig.freeze(worker)
        self.end_within(2 * self.rig.lease, lambda: worker.signal(signal.SIGCONT))

    def drain_a_worker(self):
        worker = self.rig.chance.choice(self.fit_workers())
        worker.signal(signal.SIGTERM)
        self.rig.workers.remove(worker)
        self.drained.append(worker)

    def restart_postgres(self):
        self.rig.postgres.kill()
        self.rig.postgres.start()

    def drop_postgres_connections(self):
        with psycopg.connect(setting("LAZYBRIDGE_STORE_URL")) as connection:
            others = "datname = current_database() AND pid != pg_backend_pid()"
            connection.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")

    def deliver_twice(self):
        Path("twice").touch()
        self.end_within(3, lambda: Path("twice").unlink(missing_ok=True))

    def refuse_calls(self):
        self.rig.standin.configure(error_rate=0.2)
        self.end_within(3, lambda: self.rig.standin.configure(error_rate=0))

    def send_malformed_messages(self):
        with self.rig.redis.client() as client:
            for queue in queues(client):
                client.rpush(queue, *MALFORMED)
