"""Faults of stock Celery workers, which run the stages of a registered pipeline."""

import re
import signal
import time
from functools import partial

import psutil
from celery import Celery

from tests.chaos.rig import Rig, Scenario
from tests.support import fleet_pipelines as pipelines
from tests.support.fleet import PATIENCE_SECONDS
from tests.support.stock import stock_worker
from tests.support.waiting import wait_until


def start(rig, *options, **settings):
    rig.workers.append(worker := stock_worker(rig.fleet, rig.redis, *options, **settings).ready())
    return worker


def send(rig, task, *arguments, queue="work"):
    with Celery(broker=rig.redis.url, set_as_current=False) as app:
        app.conf.update(broker_transport_options={"global_keyprefix": "project:"}, task_serializer="pickle")
        app.send_task(task, arguments, queue=queue)


def finish_a_small_batch(rig):
    rig.standin.reset()
    rig.start_batch(pipelines.chain, pipelines.numbered(5, "other"))
    return rig.finish()


def kill_children(rig):
    worker = start(rig, "--concurrency=4", "--max-tasks-per-child=20")
    rig.get_going(rows=60, concurrency=20)
    since = time.monotonic()
    for child in psutil.Process(worker.pid).children()[:2]:
        child.kill()
        rig.allowed += 1
    rig.recover(since)
    return rig.finish()


def kill_beside_ours(rig):
    victim = start(rig, "--pool=threads", "--concurrency=10")
    rig.add_worker().ready()
    rig.get_going()
    wait_until(lambda: rig.fleet.claims(victim))
    since = time.monotonic()
    rig.kill(victim)
    rig.recover(since)
    return rig.finish()


def kill_and_leave_to_a_solo_pool(rig):
    victim = start(rig, "--concurrency=4")
    rig.get_going(rows=20, concurrency=4)
    rig.allowed += 4
    rig.workers.remove(victim)
    victim.kill()
    start(rig, "--pool=solo")
    return rig.finish()


def stop_warmly(rig):
    leaving = start(rig, "--concurrency=4")
    start(rig, "--pool=threads", "--concurrency=4")
    rig.get_going(rows=60, concurrency=20)
    leaving.signal(signal.SIGTERM)
    assert leaving.wait() == 0
    rig.workers.remove(leaving)
    return rig.finish()


def lose_redis(fault, rig):
    """The app asks Celery to end its running tasks then, which must not touch a call that is being paid for."""
    start(rig, "--concurrency=6")
    rig.get_going(rows=60, concurrency=20)
    since = time.monotonic()
    fault(rig)
    rig.recover(since)
    return rig.finish()


def outlast_the_hard_time_limit(rig):
    start(rig, "--concurrency=3", "--time-limit=2")
    expected = {row: pipelines.joined(row).text() for row in ["[[slow:3]]", *pipelines.numbered(10)]}
    rig.standin.reset()
    rig.start_batch(pipelines.joined, ["hang", *expected])
    findings = rig.finish(expected.get, failures={"hang": "WorkerLost"})
    assert pipelines.effects()["misbehave", "hang"] == 3
    return findings


def wait_for_a_rate_limit(rig):
    """The one slot is not kept from the app's own tasks."""
    worker = start(rig, "--concurrency=1")
    batch = pipelines.chain.batch(pipelines.numbered(30), rpm=1, progress=False)
    wait_until(lambda: "retry" in worker.log, PATIENCE_SECONDS)
    send(rig, "add", 20, 22)
    wait_until(lambda: ": 42" in worker.log, 10)
    batch.cancel()
    return finish_a_small_batch(rig)


def wait_for_what_an_ended_child_left(rig):
    """The second task holds the only slot, and the run belongs to the first one's process."""
    worker = start(rig, "--concurrency=1", "--max-tasks-per-child=1", "--prefetch-multiplier=2")
    send(rig, "give_up", "[[slow:1]]")
    send(rig, "read", "[[slow:1]]")
    wait_until(lambda: re.search(rf"read.* succeeded.*{re.escape(pipelines.chained('[[slow:1]]'))}", worker.log), 30)
    return finish_a_small_batch(rig)


def wait_on_a_worker_without_keys(rig):
    web = start(rig, "--concurrency=1", "--queues=web", OPENAI_API_KEY="", OPENAI_BASE_URL="")
    start(rig, "--pool=threads")
    send(rig, "give_up", "[[slow:1]]", queue="web")
    send(rig, "read", "[[slow:1]]", queue="web")
    wait_until(lambda: pipelines.chained("[[slow:1]]") in web.log, 30)
    assert "Task chain." not in web.log
    return finish_a_small_batch(rig)


def meet_a_deadline(pool, batched, rig):
    """Half the calls are made by an agent inside a function. On prefork only a child knows it, so those go live."""
    start(rig, f"--pool={pool}", "--concurrency=2", LAZYBRIDGE_BATCH_LAG="0.3")
    batch = pipelines.nested.batch(["x", "y"], by="1h", progress=False)
    batch.wait(PATIENCE_SECONDS)
    assert [result.text() for result in batch.results()] == ["inner(a(x))", "inner(a(y))"]
    bill = rig.standin.stats()
    assert (bill["calls"], bill["batched"]) == (4, batched)
    return finish_a_small_batch(rig)


STOCK_SCENARIOS = [
    Scenario(f"Stock worker: {fault}", play, is_quick=False)
    for fault, play in {
        "SIGKILL for two children": kill_children,
        "SIGKILL, beside ours": kill_beside_ours,
        "SIGKILL, then a solo pool": kill_and_leave_to_a_solo_pool,
        "SIGTERM": stop_warmly,
        "Redis restarts": partial(lose_redis, Rig.restart_redis),
        "connections dropped": partial(lose_redis, Rig.drop_redis_connections),
        "hard time limit": outlast_the_hard_time_limit,
        "a rate limit": wait_for_a_rate_limit,
        "a waiting child ends": wait_for_what_an_ended_child_left,
        "a waiter has no keys": wait_on_a_worker_without_keys,
        "a deadline, on prefork": partial(meet_a_deadline, "prefork", 2),
        "a deadline, on threads": partial(meet_a_deadline, "threads", 4),
    }.items()
]
