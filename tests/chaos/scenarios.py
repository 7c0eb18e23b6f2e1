"""One fault each. A scenario raises AssertionError if a promise is broken, and otherwise returns its Findings."""

import json
import resource
import signal
import sqlite3
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import psutil

from lazybridge_worker.runtime.reconciler import SWEEP_SECONDS
from tests.chaos.broker_scenarios import BROKER_SCENARIOS
from tests.chaos.deadline_scenarios import DEADLINE_SCENARIOS
from tests.chaos.rig import CALLS_A_ROW, SLOTS, Rig, Scenario
from tests.chaos.stock_scenarios import STOCK_SCENARIOS
from tests.chaos.store_scenarios import STORE_SCENARIOS
from tests.support import fleet_pipelines as pipelines
from tests.support.fleet import PATIENCE_SECONDS, queues
from tests.support.waiting import wait_until

PROMISED_RECOVERY_SECONDS = 15
MALFORMED = (b"\xff\x00", b"not JSON", b"[]", b"{}", b'{"headers": {}, "properties": {}, "body": 1}')


def kill_one_of_three(rig):
    rig.get_midway(workers=3)
    victim = rig.chance.choice(rig.workers)
    while not rig.freeze(victim):  # it was between calls
        victim.signal(signal.SIGCONT)
        wait_until(lambda: rig.fleet.claims(victim))
    since = time.monotonic()
    victim.kill()
    rig.workers.remove(victim)
    rig.recover(since)
    return rig.finish()


def kill_at(point, repaid, rig):
    """With one call out at a time, the bill is known exactly."""
    rig.get_midway(rows=24, concurrency=1)
    Path(point).touch()
    rig.workers.remove(wait_until(lambda: next((each for each in rig.workers if not each.is_alive), None)))
    rig.allowed = repaid
    rig.recover(time.monotonic())
    findings = rig.finish()
    assert findings.repeated == repaid
    return findings


def freeze_past_the_lease(rig):
    rig.get_midway()
    Path("holding its locks").touch()
    victim = wait_until(lambda: next((each for each in rig.workers if each.is_frozen), None))
    since = time.monotonic()
    assert rig.freeze(victim)
    rig.recover(since)
    victim.signal(signal.SIGCONT)
    rig.finish()
    wait_until(lambda: rig.batch.status().calls == rig.billed > CALLS_A_ROW * len(rig.rows))  # its late commits
    return rig.finish()


def lose_messages(fault, rig):
    rig.get_midway()
    with rig.redis.client() as client:
        wait_until(lambda: queues(client))
    since = time.monotonic()
    fault(rig)
    rig.recover(since)
    return rig.finish()


@contextmanager
def postgres_down(rig):
    """One worker reconnects a sweep later than the other, which must not take it for dead."""
    rig.postgres.kill()
    try:
        yield
        rig.workers[0].signal(signal.SIGSTOP)
    finally:
        rig.postgres.start()
    time.sleep(1.5 * SWEEP_SECONDS)
    assert not rig.fleet.query("SELECT id FROM lazybridge_ticket WHERE deaths > 0")
    rig.workers[0].signal(signal.SIGCONT)


@contextmanager
def sqlite_locked(rig):
    with closing(sqlite3.connect("store.db", timeout=PATIENCE_SECONDS, isolation_level=None)) as other_program:
        other_program.execute("BEGIN IMMEDIATE")
        yield
        wait_until(lambda: any("Replies are kept" in worker.log for worker in rig.workers))


@contextmanager
def disk_full(rig):
    """A limit on the size of files makes each write fail, with no need for a file system of its own."""
    workers, (usual, ceiling) = (
        [psutil.Process(each.pid) for each in rig.workers],
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    for worker in workers:
        worker.rlimit(psutil.RLIMIT_FSIZE, (0, ceiling))
    yield
    for worker in workers:
        worker.rlimit(psutil.RLIMIT_FSIZE, (usual, ceiling))


def lose_the_store(outage, rig):
    rig.get_midway()
    with outage(rig):
        before = rig.billed
        time.sleep(1.5 * rig.lease)
        assert rig.billed - before <= SLOTS * len(rig.workers), "calls were made with no claim"
    rig.recover(time.monotonic())
    findings = rig.finish()
    assert rig.batch.status().calls == rig.billed
    return findings


def deliver_twice(rig):
    Path("twice").touch()
    rig.get_midway()
    findings = rig.finish()
    with rig.redis.client() as client:
        assert int(client.get("doubled")) >= rig.billed
    return findings


def last_ten_leases(rig):
    rig.workers = rig.fleet.workers(2, f"{pipelines.MODULE}:lasting")
    row = f"[[slow:{10 * rig.lease:g}]]"
    rig.start_batch(pipelines.lasting, [row])
    output = f"[a]\na({row})\n\n[block_a_thread]\n{row}\n\n[block_the_loop]\n{row}"
    findings = rig.finish(lambda _: output, calls_a_row=1, seconds=20 * rig.lease + PATIENCE_SECONDS)
    assert pipelines.effects() == {("block_a_thread",): 1, ("block_the_loop",): 1}
    return findings


def kill_own_process(rig):
    slots, tries, rows = 4, 3, pipelines.numbered(30)
    rig.workers = [rig.fleet.worker(f"{pipelines.MODULE}:joined", "--concurrency", slots, processes=1).ready()]
    rows.insert(rig.chance.randrange(20), "kill")
    rig.allowed = tries * (slots - 1)
    rig.start_batch(pipelines.joined, rows)
    findings = rig.finish(lambda row: f"b([a]\na({row})\n\n[misbehave]\n{row})", failures={"kill": "WorkerLost"})
    assert pipelines.effects()["misbehave", "kill"] == tries
    return findings


def hang_or_raise(rig):
    """The worker has one slot, so the later rows show that it came back."""
    failures = {"hang": "TimeoutError", "exit": "SystemExit", "cancel": "CancelledError"}
    rig.workers = rig.fleet.workers(1, f"{pipelines.MODULE}:timed", "--concurrency", 1)
    rig.start_batch(pipelines.timed, [*rig.chance.sample(list(failures), 3), *pipelines.numbered(10)])
    findings = rig.finish(lambda row: f"a({row})", failures=failures)
    assert pipelines.effects() == {("misbehave", row): 1 for row in rig.rows}
    return findings


def fail_at_the_provider(rig):
    rig.standin.configure(error_rate=0.2)
    rig.get_midway(workers=1, rows=100)
    wait_until(lambda: rig.standin.stats()["refused"][500])
    assert rig.standin.stats()["repeated"] == 0
    rig.standin.configure(cut_rate=0.3, latency=0.05)
    wait_until(lambda: rig.standin.stats()["repeated"])
    rig.standin.configure(cut_rate=0)  # a call that is billed and cut three times fails its row
    rig.allowed = None
    findings = rig.finish()
    assert rig.batch.status().calls == CALLS_A_ROW * len(rig.rows)
    return findings


def send_malformed_messages(rig):
    rig.get_midway(workers=1, rows=100)
    with rig.redis.client() as client:
        queue = wait_until(lambda: queues(client))[0]
        whole = wait_until(lambda: client.lindex(queue, 0))
        fields = json.loads(whole)
        (handoff, _, *link), *rest = json.loads(fields["body"])
        no_such_stage = json.dumps(fields | {"body": json.dumps([[handoff, 999, *link], *rest])})
        messages = [*MALFORMED, whole[: len(whole) // 2], no_such_stage]
        client.rpush(queue, *messages)
    findings = rig.finish()
    assert rig.workers[0].log.count("Dropped a malformed message") == len(messages), rig.workers[0].log
    return findings


SCENARIOS = (
    Scenario("a stage that lasts ten leases", last_ten_leases, is_quick=False),
    Scenario("SIGKILL of one of three workers", kill_one_of_three, is_quick=False),
    Scenario("SIGKILL after the claim", partial(kill_at, "after the claim", 0), is_quick=False),
    Scenario("SIGKILL after the reply", partial(kill_at, "after the reply", 1)),
    Scenario("SIGKILL after the commit", partial(kill_at, "after the commit", 0), is_quick=False),
    Scenario("SIGKILL before the publish", partial(kill_at, "before the publish", 0), is_quick=False),
    Scenario("SIGSTOP past the lease, holding locks", freeze_past_the_lease),
    Scenario("Redis killed and restarted empty", partial(lose_messages, Rig.restart_redis)),
    Scenario("Redis FLUSHALL", partial(lose_messages, Rig.flush_redis), is_quick=False),
    Scenario("Redis connections dropped", partial(lose_messages, Rig.drop_redis_connections), is_quick=False),
    Scenario("PostgreSQL killed and restarted", partial(lose_the_store, postgres_down), is_quick=False),
    Scenario("SQLite locked", partial(lose_the_store, sqlite_locked), on_postgres=False, is_quick=False),
    Scenario("SQLite's disk full", partial(lose_the_store, disk_full), on_postgres=False, is_quick=False),
    Scenario("every message delivered twice", deliver_twice, is_quick=False),
    Scenario("a function kills its own process", kill_own_process),
    Scenario("a function hangs, exits or is cancelled", hang_or_raise),
    Scenario("provider 500s and cut replies", fail_at_the_provider, is_quick=False),
    Scenario("malformed messages", send_malformed_messages, is_quick=False),
    *STORE_SCENARIOS,
    *STOCK_SCENARIOS,
    *BROKER_SCENARIOS,
    *DEADLINE_SCENARIOS,
)
