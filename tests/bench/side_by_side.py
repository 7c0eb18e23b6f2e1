"""This package and its peers on the same workloads, in turns, as medians of several runs."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, replace

from lazybridge_worker.testing.standin import StandIn
from tests.bench.delay import delayed
from tests.bench.workload import STAGES, STOCK_POOLS, Workload
from tests.support.servers import PostgresServer, RedisServer

DURABLE = ["ours", "ours_on_postgres", "lazybridge", "dbos", "langgraph", "plain_celery"]
TITLES = {
    "ours": "lazybridge_worker on SQLite",
    "ours_on_postgres": "lazybridge_worker on PostgreSQL",
    "ours_templated": "lazybridge_worker, templates, timeouts",
    "ours_in_process": "lazybridge_worker, its own worker",
    "our_call": "lazybridge_worker, direct call",
    "lazybridge": "lazybridge, a SQLite file each",
    "lazybridge_call": "lazybridge, no checkpoints",
    "dbos": "DBOS on PostgreSQL",
    "langgraph": "LangGraph, a SQLite file each",
    "plain_celery": "plain Celery on gevent",
    "plain_celery_on_prefork": "plain Celery on prefork",
    "plain_celery_on_threads": "plain Celery on threads",
    "stock_on_prefork": "registered, on stock prefork",
    "stock_on_threads": "registered, on stock threads",
    "no_durability": "asyncio and the SDK, no durability",
}


def once(name, workload, postgres, delay_ms=0):
    with ExitStack() as stack:
        folder, redis = stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_context(RedisServer())
        standin = stack.enter_context(StandIn(workload.latency))
        standin.configure(schemas="obeyed")
        urls = [stack.enter_context(delayed(url, delay_ms)) for url in (redis.url, postgres.new_database())]
        placed = replace(workload, folder=folder, redis=urls[0], postgres=urls[1])
        command = [sys.executable, "-m", "tests.bench.contender", name, json.dumps(asdict(placed))]
        env = {**os.environ, **standin.env, "DO_NOT_TRACK": "1", "LANGSMITH_TRACING": "false"}
        figures = json.loads(subprocess.check_output(command, env=env).splitlines()[-1])
        bill = standin.stats()
        assert bill["repeated"] == 0
        rows = bill["calls"] / len(STAGES)
        assert not workload.calls_model or 0 <= rows - workload.prompts <= 300, (name, rows)  # with those that warm up
    return {**figures, "rate": workload.prompts * len(STAGES) / figures.get("seconds", 1)}


def medians(names, workload, options, delay_ms=0):
    names = [name for name in names if not options.only or name in options.only]
    with PostgresServer() as postgres:
        rounds = [{name: once(name, workload, postgres, delay_ms) for name in names} for _ in range(options.runs)]
    return {
        name: {figure: statistics.median(each[name][figure] for each in rounds) for figure in rounds[0][name]}
        for name in names
    }


def print_rates(title, figures):
    print(f"\n{title}\n{'':38}{'stages/s':>9}  ours is")
    ours = next(iter(figures.values()))["rate"]
    for name, each in figures.items():
        memory = f"   {each['memory_mb']:.0f} MB in all" if "memory_mb" in each else ""
        print(f"{TITLES[name]:38}{each['rate']:9,.0f}  {ours / each['rate']:6.2f}x{memory}", flush=True)
    return {TITLES[name]: each["rate"] for name, each in figures.items()}


def trivial(options):
    """Three trivial stages on two worker processes."""
    return print_rates("Trivial stages", medians(DURABLE, Workload("trivial", options.prompts), options))


def templated(options):
    """A Pipeline with a template and a timeout on each stage, against plain chains."""
    names = ["ours_templated", "ours", "lazybridge"]
    print_rates("A templated Pipeline", medians(names, Workload("trivial", options.prompts), options))


def one_process(options):
    """The same on one worker process, against plain Celery; and model calls on one, for their memory."""
    workload = Workload("trivial", options.prompts, processes=1)
    print_rates("Trivial stages, one process", medians(["ours", "plain_celery"], workload, options))
    print_rates("Model calls, one process", medians(["ours"], replace(workload, kind="model"), options))


def model(options):
    """Three model calls of 0.5 s, 1,000 in flight."""
    return print_rates("Model calls", medians([*DURABLE, "no_durability"], Workload("model", options.prompts), options))


def fast_model(options):
    """Three model calls of 50 ms, where the processor is the limit."""
    workload = Workload("model", options.prompts, latency=0.05)
    print_rates("Model calls of 50 ms", medians([*DURABLE, "no_durability"], workload, options))


def judged(options):
    """Model calls of 50 ms: a draft, a typed output, and a model that judges it."""
    names = [*(name for name in DURABLE if name != "plain_celery"), "no_durability"]
    print_rates(
        "A typed output and a judge", medians(names, Workload("judged", options.prompts, latency=0.05), options)
    )


def submits(options):
    """Trivial chains, each submitted by itself from 64 threads."""
    print(f"\nSubmits from threads{'':18}{'taken/s':>9}{'done/s':>9}")
    for name, each in medians(DURABLE[:2], Workload("submits", options.prompts), options).items():
        print(f"{TITLES[name]:38}{options.prompts / each['accepted']:9,.0f}{options.prompts / each['seconds']:9,.0f}")


def large(options):
    """Trivial stages on 200 prompts of 1 MB."""
    print_rates("Hand-offs of 1 MB", medians(DURABLE[:2], Workload("large", 200), options))


def stock(options):
    """Registered stages on two stock Celery workers, against plain Celery's tasks on the same pools."""
    for kind, pool in ("trivial", "prefork"), ("trivial", "threads"), ("model", "threads"):
        figures = medians([f"stock_on_{pool}", f"plain_celery_on_{pool}"], Workload(kind, options.prompts), options)
        print_rates(f"{kind.capitalize()} stages, {STOCK_POOLS[pool]} slots in each worker", figures)


def network(options):
    """Trivial stages with 1 ms added to each round trip to Redis and PostgreSQL."""
    figures = medians(["ours_on_postgres", "dbos"], Workload("trivial", options.prompts), options, delay_ms=1)
    print_rates("Trivial stages over a slower network", figures)


def single(options):
    """One chain at a time on an idle system."""
    names = ["ours", "ours_in_process", "ours_on_postgres", "dbos", "our_call", "lazybridge_call"]
    print(f"\nOne chain on an idle system\n{'':38}{'median ms':>9}")
    for name, each in medians(names, Workload("single", 100, processes=1), options).items():
        print(f"{TITLES[name]:38}{each['median_ms']:9.2f}", flush=True)
