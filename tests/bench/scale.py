"""A large batch through the command line: running, exporting, reporting and running again."""

import json
import os
import subprocess
import time

from lazybridge_worker import open_batch
from lazybridge_worker.client.deployment import shutdown
from tests.bench import pipelines
from tests.bench.alone import check, print_figures, quietly, run_command, scratch, timed, write_rows
from tests.bench.memory import PeakMemory
from tests.bench.ours import COMMAND
from tests.bench.report import report_figures
from tests.bench.workload import IN_FLIGHT


def scale(options):
    """Ten thousand rows and a million, through the command line on two worker processes."""
    for rows in (10_000, options.rows):
        with scratch():
            print_figures(
                f"{rows:,} rows of {options.length} characters", _at_scale(options.pipeline, rows, options.length)
            )


def _at_scale(target, rows, length):
    def texts():
        return (f"{number:08d} ".ljust(length, "x") for number in range(rows))

    write_rows("in.jsonl", texts())
    command = run_command(target, "in.jsonl", f"--concurrency={IN_FLIGHT}", "--workers=2")
    began, status_seconds = time.time(), [0]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as run, PeakMemory(run.pid) as memory:
        while not (os.path.exists(".lazybridge/.gitignore") and _has_made_a_call()):
            time.sleep(0.1)
        first_call = time.time()
        while run.poll() is None:
            time.sleep(0.2)
            if time.time() - first_call > 60 * len(status_seconds):
                status_seconds.append(timed(quietly, *COMMAND, "status", "b"))
    assert run.returncode == 0
    ended = open_batch("b").status().updated_at
    with open("out.jsonl") as output:
        check(target, texts(), (json.loads(line)["output"] for line in output))
    yield "seconds to the first call", first_call - began
    yield "stages/s from then on", pipelines.CHECKPOINTS.get(target, 3) * rows / (ended - first_call)
    yield "largest process, MB", memory.largest
    yield "Redis, MB", memory.redis
    yield "slowest status command, seconds", max(*status_seconds, timed(quietly, *COMMAND, "status", "b"))
    exporting = [*COMMAND, "export", "b", "-o", "out.jsonl"]
    with subprocess.Popen(exporting, stderr=subprocess.DEVNULL) as export, PeakMemory(export.pid) as memory:
        seconds = timed(export.wait)
    yield "export, rows/s", rows / seconds
    yield "export, MB", memory.largest
    yield from report_figures(runs=3)
    yield (
        "rerun with nothing to do, rows/s",
        rows / timed(lambda: getattr(pipelines, target).batch("in.jsonl", name="b").wait()),
    )
    yield "the same command again, with its export, rows/s", rows / timed(quietly, *command)
    shutdown()
    yield "store, bytes a row", os.path.getsize(".lazybridge/store.db") / rows


def _has_made_a_call():
    try:
        return open_batch("b").status().stages[0].done > 0
    except ValueError:  # it is not stored yet
        return False
