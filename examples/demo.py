"""Run a batch, kill it midway, run it again, and then run it by a deadline. It needs no key, and leaves nothing."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from lazybridge_worker.testing.standin import StandIn

ROWS, CONCURRENCY, LATENCY_SECONDS = 300, 40, 0.2
RUN = f"run demo_pipeline.py:brief topics.txt -o briefs.jsonl --name briefs --concurrency {CONCURRENCY}"


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def start(command: str) -> subprocess.Popen[bytes]:
    print(f"$ lazybridge-worker {command}", flush=True)
    arguments = [sys.executable, "-m", "lazybridge_worker", *command.split()]
    return subprocess.Popen(arguments, stdin=subprocess.DEVNULL, start_new_session=True)


def finish(command: str) -> None:
    with start(command) as process:
        try:
            if status := process.wait():
                sys.exit(f"That ended with status {status}.")
        finally:
            process.terminate()


def kill_midway(provider: StandIn) -> None:
    with start(RUN) as process:
        try:
            while provider.stats()["calls"] < 2 * ROWS:
                if process.poll() is not None:
                    sys.exit(f"That ended early, with status {process.returncode}.")
                time.sleep(0.02)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                if sys.stderr.isatty():  # its live display had hidden the cursor
                    print("\x1b[?25h", file=sys.stderr)


def demonstrate(provider: StandIn) -> None:
    shutil.copy(Path(__file__).with_name("demo_pipeline.py"), ".")
    Path("topics.txt").write_text("".join(f"topic {number}\n" for number in range(1, ROWS + 1)))
    print(f"No real model is used. A local STAND-IN at {provider.url} answers")
    print("STAGE(PROMPT) and counts the calls that a provider would bill. Costs are made up.")

    heading(f"{ROWS} topics go through research, write and edit, with a judge")
    kill_midway(provider)
    heading("SIGKILL, to the command and its worker. The store has this much:")
    finish("status briefs")
    billed_before = provider.stats()["calls"]

    heading("The same command again")
    finish(RUN)
    finish("status briefs")

    bill = provider.stats()
    records = [json.loads(line) for line in Path("briefs.jsonl").read_text().splitlines()]
    right = sum(record["status"] == "done" and f"({record['prompt']})" in record["output"] for record in records)
    heading("The stand-in's bill")
    print(f"{right:6,} of {ROWS} rows have their own brief, such as {records[0]['output']!r}")
    print(f"{bill['calls']:6,} calls were billed in all, {billed_before:,} of them before the kill")
    print(f"{billed_before - bill['repeated']:6,} of those were not paid for again")
    print(f"{bill['repeated']:6,} were: they were in flight at the kill, and at most {CONCURRENCY} can be")
    if right < ROWS or bill["repeated"] > CONCURRENCY:
        sys.exit("That breaks the promise.")


def demonstrate_deadline(provider: StandIn) -> None:
    live = provider.stats()
    provider.reset()
    heading("New samples of the same, needed only in 12 hours. They go through the provider's batch API")
    finish(f"{RUN.replace('briefs', 'overnight')} --fresh --by 12h")

    bill, needed = provider.stats(), live["calls"] - live["repeated"]
    heading("The stand-in's bill")
    print(f"${live['dollars'] * needed / live['calls']:.4f} for {needed:,} live calls, without those repeated")
    print(f"${bill['dollars']:.4f} for {bill['calls']:,} calls with --by, sent in {len(provider.batches())} batches")
    if Path("overnight.jsonl").read_text().count('"done"') < ROWS or bill["batched"] < bill["calls"]:
        sys.exit("That breaks the promise.")


def main() -> None:
    for name in [name for name in os.environ if name.startswith("LAZYBRIDGE_")]:
        del os.environ[name]  # it must not touch a real store or broker
    with TemporaryDirectory() as folder, StandIn(latency=LATENCY_SECONDS) as provider:
        os.chdir(folder)
        os.environ["STAND_IN_URL"] = f"{provider.url}/v1"
        demonstrate(provider)
        demonstrate_deadline(provider)


if __name__ == "__main__":
    main()
