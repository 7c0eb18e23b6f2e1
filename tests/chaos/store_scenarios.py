"""Faults between the workers and PostgreSQL."""

import os
import signal
import time
from contextlib import ExitStack
from functools import partial

import psycopg

from lazybridge_worker.client.deployment import shutdown
from tests.chaos.rig import Scenario
from tests.support import fleet_pipelines as pipelines
from tests.support.fleet import PATIENCE_SECONDS
from tests.support.proxy import Proxy
from tests.support.servers import PgBouncer
from tests.support.waiting import wait_until

STORE = "LAZYBRIDGE_STORE_URL"
SESSION = """
    SELECT name FROM pg_settings WHERE source = 'session' AND setting <> reset_val AND name <> 'application_name'
    UNION ALL SELECT statement FROM pg_prepared_statements
"""
REFUSE = """
    CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF NEW::text LIKE '%b(a(poison%' THEN RAISE program_limit_exceeded USING MESSAGE = 'too large for me'; END IF;
        RETURN NEW;
    END $$;
    CREATE TRIGGER refuse BEFORE INSERT ON lazybridge_checkpoint FOR EACH ROW EXECUTE FUNCTION refuse()
"""


def stall_with_locks_held(workers, rig):
    """The first worker's connections stall while it is writing a reply. Its new ones work."""
    with Proxy(os.environ[STORE]) as proxy:
        stalled = rig.add_worker(**{STORE: proxy.url})
        for worker in [stalled, *(rig.add_worker() for _ in range(workers - 1))]:
            worker.ready()
        rig.get_going()
        proxy.stall_at(b"a(row ")
        wait_until(lambda: proxy.has_stalled)
        rig.recover(time.monotonic())
        assert "the connection has stalled" in stalled.log
        return rig.finish()


def fetchers(rig):
    """The most workers that wait on the flow's queues at once, over half a second. Each also waits on its inbox."""
    with rig.redis.client() as client:
        return max(time.sleep(0.01) or client.info("clients")["blocked_clients"] for _ in range(50)) - 2


def cut_one_worker_off(rig):
    with Proxy(os.environ[STORE]) as proxy:
        cut_off, healthy = rig.add_worker(1000, **{STORE: proxy.url}), rig.add_worker()
        cut_off.ready(), healthy.ready()
        assert fetchers(rig) == 2
        port, since = proxy.port, time.monotonic()
        proxy.cut()
        wait_until(lambda: fetchers(rig) == 1)
        assert "takes no more work" in cut_off.log
        rig.get_going(rows=40)
        rig.recover(since)
        proxy.port = port
        healthy.signal(signal.SIGTERM)  # so that the rest shows that the other one is back
        rig.workers.remove(healthy)
        return rig.finish()


def pool_by_transaction(rig):
    with PgBouncer(os.environ[STORE]) as pooler, ExitStack() as others:
        others.callback(shutdown)
        os.environ[STORE] = pooler.url
        rig.get_midway(rows=100)
        findings = rig.finish()
        for worker in rig.workers:
            assert "WARNING" not in worker.log and "Traceback" not in worker.log, worker.log
        for _ in range(pooler.pool_size):  # each keeps its transaction open, so the next gets another session
            assert others.enter_context(psycopg.connect(pooler.url)).execute(SESSION).fetchall() == []
        return findings


def refuse_one_write(rig):
    rig.add_worker().ready()
    with psycopg.connect(os.environ[STORE]) as connection:
        connection.execute(REFUSE)
    rows = pipelines.numbered(40)
    rows.insert(20, "poison")
    rig.start_batch(pipelines.chain, rows)
    findings = rig.finish(failures={"poison": "StoreRefused"})
    assert [result.error.message for result in rig.batch.results() if result.error] == [
        "The store refused it: too large for me"
    ]
    return findings


def refuse_heartbeats(rig):
    """Every write of the heartbeat fails for a while, in a way that no outage does."""
    rig.get_midway(workers=1, rows=60)
    with psycopg.connect(os.environ[STORE], autocommit=True) as connection:
        connection.execute("ALTER TABLE lazybridge_worker ADD CONSTRAINT never CHECK (false) NOT VALID")
        wait_until(lambda: "takes no more work" in rig.workers[0].log, PATIENCE_SECONDS)
        connection.execute("ALTER TABLE lazybridge_worker DROP CONSTRAINT never")
    rig.recover(time.monotonic())
    return rig.finish()


STORE_SCENARIOS = (
    Scenario("PostgreSQL stalls, for the only worker", partial(stall_with_locks_held, 1), is_quick=False),
    Scenario("PostgreSQL stalls, for one of two", partial(stall_with_locks_held, 2), is_quick=False),
    Scenario("one worker cut off from PostgreSQL", cut_one_worker_off),
    Scenario("PgBouncer in transaction mode", pool_by_transaction, can_run=bool(PgBouncer.program)),
    Scenario("PostgreSQL refuses one row's write", refuse_one_write),
    Scenario("PostgreSQL refuses heartbeats", refuse_heartbeats, is_quick=False),
)
