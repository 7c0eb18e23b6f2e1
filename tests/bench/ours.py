"""This package as a fleet: worker processes on Redis, task events on, every checkpoint synced."""

import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.bench.memory import PeakMemory
from tests.bench.workload import IN_FLIGHT, PAUSE_SECONDS, expected, path_in, prompt

THREADS = 64
COMMAND = [sys.executable, "-m", "lazybridge_worker"]


@contextmanager
def fleet(target, processes):
    command = [*COMMAND, "worker", f"tests.bench.pipelines:{target}", "--processes=0"]
    workers = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(processes)]
    try:
        for worker in workers:
            assert any("ready" in line for line in worker.stderr), "a worker did not start"
        yield
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


def run_batch(pipeline, numbers):
    from tests.bench.pipelines import EXPECTED

    results = pipeline.batch(map(prompt, numbers), concurrency=IN_FLIGHT, progress=False).results()
    of_text = EXPECTED.get(pipeline.name)
    answer = (lambda number: of_text(prompt(number))) if of_text else expected
    assert all(result.text() == answer(number) for number, result in zip(numbers, results, strict=True))


def measure(workload, on_postgres=False, templated=False):
    from tests.bench import pipelines

    store = workload.postgres if on_postgres else path_in(workload, "ours.db")
    os.environ.update(LAZYBRIDGE_STORE_URL=store, LAZYBRIDGE_BROKER_URL=workload.redis)
    os.environ["LAZYBRIDGE_LOCAL_WORKER"] = "off" if workload.processes else "on"
    pipeline = getattr(pipelines, workload.kind if workload.calls_model else "templated" if templated else "trivial")
    with fleet(pipeline.name, workload.processes):
        run_batch(pipeline, range(-300, 0))  # enough to reach every worker
        if workload.kind == "single":
            return {"median_ms": 1000 * statistics.median(_one(pipeline, number) for number in range(workload.prompts))}
        if workload.kind == "submits":
            return _from_threads(pipeline, workload.prompts)
        if workload.kind == "large":
            return _large(pipeline, workload.prompts)
        with PeakMemory(os.getpid()) as memory:
            began = time.time()
            run_batch(pipeline, range(workload.prompts))
            seconds = time.time() - began
        redis_mb = _redis_mb(workload.redis)
        return {"seconds": seconds, "memory_mb": memory.total + redis_mb}


def _one(pipeline, number):
    time.sleep(PAUSE_SECONDS)
    began = time.perf_counter()
    assert pipeline.submit(prompt(number)).result(30).text() == expected(number)
    return time.perf_counter() - began


def _from_threads(pipeline, count):
    began = time.time()
    with ThreadPoolExecutor(THREADS) as pool:
        runs = list(pool.map(pipeline.submit, map(prompt, range(count))))
    accepted = time.time() - began
    assert all(run.result(60).text() == expected(number) for number, run in enumerate(runs))
    return {"accepted": accepted, "seconds": time.time() - began}


def _large(pipeline, count):
    texts, began = [f"{number:08d}".ljust(10**6, "x") for number in range(count)], time.time()
    results = pipeline.batch(texts, progress=False).results()
    assert all(result.text() == f"c(b(a({text})))" for text, result in zip(texts, results, strict=True))
    return {"seconds": time.time() - began}


def _redis_mb(url):
    import redis

    return redis.Redis.from_url(url).info("memory")["used_memory_rss"] / 2**20
