"""Faults of a Redis that stays up."""

import os
import time
from functools import partial

from lazybridge_worker.client.deployment import shutdown
from tests.chaos.rig import Scenario
from tests.support import fleet_pipelines as pipelines
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

FREE_BYTES = 1_000_000


def fail_over(rig):
    """As with a managed Redis: the address leads to the new primary, and open connections stay with the old."""
    with Proxy(rig.redis.url) as proxy, RedisServer() as successor, rig.redis.client() as old:
        os.environ["LAZYBRIDGE_BROKER_URL"] = proxy.url
        rig.get_midway(rows=100)
        proxy.port, since = successor.port, time.monotonic()
        old.replicaof("127.0.0.1", successor.port)
        rig.recover(since)
        findings = rig.finish()
        assert "errorstat_READONLY" in old.info("errorstats")
        shutdown()
        return findings


def run_short_of_memory(policy, rig):
    """The batch's window is four times the memory that is free."""
    for worker in [rig.add_worker(50), rig.add_worker(50)]:
        worker.ready()
    with rig.redis.client() as client:
        client.config_set("maxmemory-policy", policy)
        client.config_set("maxmemory", client.info("memory")["used_memory"] + FREE_BYTES)
    rows = [f"{row} {'word ' * 4000}." for row in pipelines.numbered(200)]
    since = time.monotonic()
    rig.start_batch(pipelines.chain, rows, concurrency=len(rows))
    rig.recover(since)
    return rig.finish(seconds=30)


def fill_up_for_a_while(rig):
    rig.get_midway(rows=100)
    with rig.redis.client() as client:
        client.config_set("maxmemory", 1)
        wait_until(lambda: any("Redis is short of memory" in worker.log for worker in rig.workers))
        time.sleep(2 * rig.lease / 3)
        client.config_set("maxmemory", 0)
    rig.recover(time.monotonic())
    return rig.finish()


BROKER_SCENARIOS = (
    Scenario("Redis fails over, and answers READONLY", fail_over),
    Scenario("Redis is short of memory, and refuses", partial(run_short_of_memory, "noeviction")),
    Scenario("Redis is short of memory, and evicts", partial(run_short_of_memory, "allkeys-lru"), is_quick=False),
    Scenario("Redis is full for a while", fill_up_for_a_while, is_quick=False),
)
