"""Registered stages on stock Celery workers, and plain Celery's tasks on the same pools."""

import os
import subprocess
import sys
import time

from celery import Celery

from lazybridge_worker import register
from tests.bench import pipelines
from tests.bench.ours import run_batch
from tests.bench.workload import STOCK_POOLS, path_in

app = Celery("stock", broker=os.environ.get("LAZYBRIDGE_BROKER_URL"), set_as_current=False)
register(app, pipelines.trivial, pipelines.model)


def measure(workload, pool):
    store = path_in(workload, "ours.db")
    os.environ.update(LAZYBRIDGE_STORE_URL=store, LAZYBRIDGE_BROKER_URL=workload.redis, LAZYBRIDGE_LOCAL_WORKER="off")
    command = [sys.executable, "-m", "celery", "-A", __name__, "worker", f"--pool={pool}", "--without-gossip"]
    command += ["--without-mingle", "--without-heartbeat", f"--concurrency={STOCK_POOLS[pool]}"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    workers = [
        subprocess.Popen([*command, f"--hostname={shard}@stock"], **quiet) for shard in range(workload.processes)
    ]
    pipeline = pipelines.model if workload.calls_model else pipelines.trivial
    try:
        run_batch(pipeline, [-1])
        time.sleep(1)  # for the other worker
        run_batch(pipeline, range(-20, -1))
        began = time.time()
        run_batch(pipeline, range(workload.prompts))
        return {"seconds": time.time() - began}
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
