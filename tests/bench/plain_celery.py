"""Plain Celery, tuned: gevent, late acks, and Redis as broker and result backend, synced once a second."""

import json
import os
import subprocess
import sys
import time
from functools import cache

import redis
from celery import Celery, chain

from tests.bench.workload import IN_FLIGHT, MODEL, STAGES, STOCK_POOLS, expected, messages, prompt

app = Celery("plain", set_as_current=False)


def configure(url):
    app.conf.update(
        broker_url=url,
        result_backend=url,
        task_acks_late=True,
        result_backend_thread_safe=True,
        worker_enable_remote_control=False,
        worker_disable_rate_limits=True,
        redis_max_connections=4000,
        broker_transport_options={"max_connections": 4000},
    )


configure(os.environ.get("PLAIN_CELERY_URL"))


@cache
def client():
    import openai

    return openai.OpenAI()


@app.task(name="stage", shared=False)
def stage(text, name, calls_model):
    if not calls_model:
        return f"{name}({text})"
    return client().chat.completions.create(model=MODEL, messages=messages(name, text)).choices[0].message.content


def _run(server, workload, numbers):
    """Results are read with MGET, which costs far less than waiting on each."""
    keys = {}
    for number in numbers:
        result = chain(*(stage.s(name, workload.calls_model) for name in STAGES)).apply_async((prompt(number),))
        keys[number] = app.backend.get_key_for_task(result.id)
    deadline = time.time() + 120
    while keys:
        assert time.time() < deadline, "plain Celery did not finish"
        time.sleep(0.05)
        for number, stored in zip(list(keys), server.mget(keys.values()), strict=True):
            if stored:
                assert json.loads(stored)["result"] == expected(number)
                del keys[number]


def measure(workload, pool="gevent"):
    slots = STOCK_POOLS.get(pool, IN_FLIGHT // workload.processes)
    configure(workload.redis)
    server = redis.Redis.from_url(workload.redis)
    server.config_set("appendonly", "yes")
    command = [sys.executable, "-m", "celery", "-A", __name__, "worker", f"--pool={pool}", "--without-gossip"]
    command += ["--without-mingle", "--without-heartbeat", f"--concurrency={slots}"]
    options = {
        "env": {**os.environ, "PLAIN_CELERY_URL": workload.redis, "C_FORCE_ROOT": "1"},
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
    }
    workers = [
        subprocess.Popen([*command, f"--hostname={shard}@plain"], **options) for shard in range(workload.processes)
    ]
    try:
        _run(server, workload, [-1])
        time.sleep(1)  # for the other worker
        _run(server, workload, range(-20, -1))
        began = time.time()
        _run(server, workload, range(workload.prompts))
        return {"seconds": time.time() - began}
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
