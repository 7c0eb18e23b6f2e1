"""What one stage costs PostgreSQL and Redis, from which their limits can be worked out."""

import time
from contextlib import contextmanager
from unittest.mock import patch

import psutil
import psycopg

from lazybridge_worker.store.database import Database
from tests.bench import pipelines
from tests.bench.alone import scratch
from tests.bench.ours import run_batch
from tests.bench.workload import STAGES
from tests.support.servers import PostgresServer, RedisServer

ROWS = 20_000


def cpu_seconds(server):
    process = psutil.Process(server.process.pid)
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()))


def servers(options):
    """Server CPU, bytes and time under the batch's lock, for each trivial stage."""
    writing, locked = Database.writing, [0.0]

    @contextmanager
    def timed_writing(database):
        began = time.perf_counter()
        with writing(database) as tx:
            yield tx
        locked[0] += time.perf_counter() - began

    with PostgresServer() as postgres, RedisServer() as redis, patch.object(Database, "writing", timed_writing):
        store = postgres.new_database()

        def totals():
            with psycopg.connect(store) as connection, redis.client() as client:
                log = connection.execute("SELECT pg_current_wal_lsn() - '0/0'").fetchone()[0]
                return {
                    "in write transactions, µs": locked[0] * 1e6,
                    "PostgreSQL CPU, µs": cpu_seconds(postgres) * 1e6,
                    "PostgreSQL log, bytes": float(log),
                    "Redis CPU, µs": cpu_seconds(redis) * 1e6,
                    "sent to Redis, bytes": client.info("stats")["total_net_input_bytes"],
                }

        with scratch(LAZYBRIDGE_STORE_URL=store, LAZYBRIDGE_BROKER_URL=redis.url):
            run_batch(pipelines.trivial, range(-100, 0))
            before = totals()
            run_batch(pipelines.trivial, range(ROWS))
            after = totals()
    print("\nFor each stage")
    for title, total in after.items():
        print(f"{title:38}{(total - before[title]) / ROWS / len(STAGES):9,.0f}")
