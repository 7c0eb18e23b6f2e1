"""Batches with --by, through the command line, against the stand-in.

python -m tests.bench.deadlines saving FILE      GSM8K's test.jsonl through three stages and a judge, live and by 3d
python -m tests.bench.deadlines late [ROWS]      a provider that never finishes, and --by 60s
python -m tests.bench.deadlines scale [ROWS]...  rows that all wait at the provider, and are then collected
"""

import json
import os
import subprocess
import sys
import time
import zlib
from contextlib import suppress

from lazybridge_worker import Agent, LLMEngine, UsageError, open_batch
from lazybridge_worker.testing.standin import StandIn
from tests.bench.alone import scratch, write_rows
from tests.bench.memory import PeakMemory
from tests.bench.ours import COMMAND


def agent(name, model="gpt-5-mini"):
    return Agent(LLMEngine(model, system=name), name=name)


def verdict(review: str) -> str:
    """The stand-in only repeats what it is sent, so this sends back one first draft in ten for it."""
    return "rejected: check it" if "Feedback" not in review and zlib.crc32(review.encode()) % 10 == 0 else "approved"


single = agent("a")
chain = Agent.chain(agent("a"), agent("b", "claude-haiku-4-5"), agent("c"), name="chain")
judged = Agent.chain(chain, verify=Agent.chain(agent("judge", "claude-haiku-4-5"), verdict), name="judged")


def command(target, source, *options):
    return [*COMMAND, "run", f"tests.bench.deadlines:{target}", source, "-o", "out.jsonl", "--name=b", *options]


def outputs():
    with open("out.jsonl") as lines:
        yield from (json.loads(line)["output"] for line in lines)


def saving(path):
    path, bills, results = os.path.abspath(path), [], []
    for options in [], ["--by=3d"]:
        with StandIn() as provider, scratch(**provider.env):
            subprocess.run(command("judged", path, "--column=question", *options), check=True)
            bills.append(bill := provider.stats())
            results.append(list(outputs()))
            print(
                f"{' '.join(options) or 'live'}: {bill['calls']:,} calls, {bill['batched']:,} of them in "
                f"{len(provider.batches())} batches; billed ${bill['dollars']:.6f}, "
                f"booked ${open_batch('b').status().cost_usd:.6f}"
            )
    assert results[0] == results[1]
    print(f"The same {len(results[0]):,} results cost {bills[1]['dollars'] / bills[0]['dollars']:.1%} of live.")


def late(rows=100):
    prompts = [f"row {number}" for number in range(int(rows))]
    with StandIn(latency=0.5) as provider, scratch(**provider.env):
        provider.configure_batches(finishes=0.5, cancel_seconds=2)
        write_rows("in.jsonl", prompts)
        began = time.time()
        subprocess.run(command("chain", "in.jsonl", "--by=60s"), check=True)
        seconds, bill = time.time() - began, provider.stats()
        right = sum(output == f"c(b(a({prompt})))" for prompt, output in zip(prompts, outputs(), strict=True))
        print(f"{right} of {len(prompts)} rows are right, {seconds:.1f} s after the command was given.")
        print(f"{bill['calls']} calls were billed, {bill['batched']} in batches and {bill['repeated']} twice.")
        print(f"Billed ${bill['dollars']:.6f}, booked ${open_batch('b').status().cost_usd:.6f}.")


def scale(*sizes):
    for rows in map(int, sizes or (20_000, 200_000)):
        with StandIn() as provider, scratch(**provider.env):
            provider.configure_batches(seconds=86_400)
            write_rows("in.jsonl", (f"{number:08d} ".ljust(200, "x") for number in range(rows)))
            began, running = time.time(), command("single", "in.jsonl", "--by=3d", "--concurrency=1000")
            with subprocess.Popen(running, stderr=subprocess.DEVNULL) as run, PeakMemory(run.pid) as memory:
                while _at_provider() < rows:
                    assert run.poll() is None
                    time.sleep(1)
                handing, waiting_memory = time.time() - began, memory.largest
                provider.configure_batches(seconds=0)
                while not open_batch("b").status().batched_calls:  # the next poll, which is no work
                    time.sleep(0.5)
                began = time.time()
                assert run.wait() == 0
            collecting, bill = open_batch("b").status().updated_at - began, provider.stats()
            assert all(output.startswith(f"a({number:08d} ") for number, output in enumerate(outputs()))
            assert (bill["calls"], bill["batched"], bill["files"]) == (rows, rows, 0)
            print(
                f"{rows:,} rows: handed over at {rows / handing:,.0f} a second, collected at {rows / collecting:,.0f}; "
                f"largest process {waiting_memory:.0f} MB by then, {memory.largest:.0f} MB in all",
                flush=True,
            )


def _at_provider():
    if os.path.exists(".lazybridge/.gitignore"):
        with suppress(UsageError):  # it is not stored yet
            return sum(each.calls for each in open_batch("b").status().at_provider if each.state == "running")
    return 0


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (saving, late, scale)}
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        sys.exit(__doc__)
    benchmarks[sys.argv[1]](*sys.argv[2:])
