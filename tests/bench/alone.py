"""This package by itself, with nothing configured, through Python and the command line."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

from lazybridge_worker import Agent
from lazybridge_worker.client.deployment import shutdown
from lazybridge_worker.files import read_rows, write_records
from lazybridge_worker.testing.standin import StandIn
from tests.bench import pipelines
from tests.bench.ours import COMMAND
from tests.bench.workload import IN_FLIGHT, prompt

ROOT = Path(__file__).parents[2]


@contextmanager
def scratch(**env):
    with tempfile.TemporaryDirectory() as folder, chdir(folder), patch.dict(os.environ, PYTHONPATH=str(ROOT), **env):
        try:
            yield
        finally:
            shutdown()


def timed(work, *arguments, **options):
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


def print_figures(title, figures):
    print(f"\n{title}")
    for name, figure in figures:
        print(f"{name:48}{figure:12,.{0 if figure > 99 else 2}f}", flush=True)


def quietly(*command):
    subprocess.run(command, check=True, capture_output=True)


def run_command(target, source, *options, output="out.jsonl"):
    return [*COMMAND, "run", f"tests.bench.pipelines:{target}", source, "-o", output, "--name=b", *options]


def write_rows(path, texts):
    write_records(path, ["prompt"], ({"prompt": text} for text in texts))


def check(target, texts, outputs):
    right = pipelines.EXPECTED.get(target, lambda text: f"c(b(a({text})))")
    assert all(output == right(text) for text, output in zip(texts, outputs, strict=True))


def startup(options):
    """Import, --help, and ten rows from cold."""

    def ten_rows(target):
        with StandIn() as standin, scratch(**standin.env):
            write_rows("in.csv", map(prompt, range(10)))
            return timed(quietly, *run_command(target, "in.csv"))

    print("\nStart-up, in seconds")
    for title, measure in {
        "importing Agent": lambda: timed(quietly, sys.executable, "-c", "from lazybridge_worker import Agent"),
        "--help": lambda: timed(quietly, *COMMAND, "--help"),
        "run, 10 rows of functions": lambda: ten_rows("trivial"),
        "run, 10 rows of model calls": lambda: ten_rows("model"),
    }.items():
        print(f"{title:38}{statistics.median(measure() for _ in range(options.runs)):9.2f}", flush=True)


def corners(options):
    """Each composition, file format and broker, at one size and ten times it. The command line's include start-up."""
    names = "trivial", "blocking", "parallel", "verify", "plan", "pipeline", "templated", "team", "tools"
    cases = [(name, name, {}) for name in (*names, "mapped", "sampled", "inner")]
    cases += [("1 MB hand-offs", "trivial", {"length": 10**6, "rows": 20})]
    cases += [("fakeredis", "trivial", {"env": {"PATH": os.devnull}})]
    cases += [(f"{kind} in and out", "trivial", {"kind": kind}) for kind in ("csv", "json", "xlsx", "parquet")]
    print(f"\nCheckpoints/s{'':13}{'rows':>7}{'call':>9}{'submit':>9}{'batch':>9}{'run':>9}")
    for title, target, case in cases:
        if not options.only or title.split()[0] in options.only:
            for rows in (case.get("rows", 500) * scale for scale in (1, 10)):
                texts = [f"{number} " + "x" * case.get("length", 1000) for number in range(rows)]
                seconds = _corner(target, texts, case.get("kind"), case.get("env", {}))
                rates = (
                    f"{rows * pipelines.CHECKPOINTS.get(target, 3) / each:9,.0f}" if each else " " * 9
                    for each in seconds
                )
                print(f"{title:26}{rows:7}{''.join(rates)}", flush=True)


def _corner(target, texts, kind, env):
    pipeline, source, output = getattr(pipelines, target), f"in.{kind or 'jsonl'}", f"out.{kind or 'jsonl'}"

    def call():
        check(target, texts, (result.text() for result in pipeline.run_many(texts)))

    def submit():
        check(target, texts, (run.result().text() for run in [pipeline.submit(text) for text in texts]))

    def batch():
        started = pipeline.batch(source, progress=False)
        check(target, texts, (result.text() for result in started.results()))
        if kind:
            started.export(output)

    with scratch(**env):
        write_rows(source, texts)
        pipeline.submit("warm").result()
        seconds = [None if kind else timed(call), None if kind else timed(submit), timed(batch)]
        shutdown()
        shutil.rmtree(".lazybridge")
        seconds.append(timed(quietly, *run_command(target, source, output=output)))
        check(target, texts, (row["output"] for row in read_rows(output)))
    return seconds


def shapes(options):
    """One long chain, one wide fan-out and one long loop, each at a tenth of its size and in full."""

    async def count(text):
        return str(int(text) + 1)

    def loop(rounds):
        async def draft(text, context):
            return str(int(context.rpartition(" ")[2] or 0) + 1)

        return Agent.chain(draft, verify=lambda text: int(text) == rounds or f"not {text}", max_verify=rounds)

    print(f"\nOne run, in seconds{'':12}{'size':>7}{'call':>9}{'submit':>9}")
    for title, full, build, right in (
        ("chain", 1000, lambda size: Agent.chain(*[count] * size), lambda size, result: result.text() == str(size)),
        ("fan-out", 1000, lambda size: Agent.parallel(*[count] * size), lambda size, result: len(result.steps) == size),
        ("verify loop", 200, loop, lambda size, result: result.text() == str(size)),
    ):
        for size in (full // 10, full):
            with scratch():
                agent, results = build(size), []
                agent.submit("0").result()
                seconds = [timed(_keep, results, agent, way) for way in ("call", "submit")]
                assert all(result.ok and right(size, result) for result in results)
            print(f"{title:31}{size:7}{seconds[0]:9.3f}{seconds[1]:9.3f}", flush=True)


def _keep(results, agent, way):
    results.append(agent("0") if way == "call" else agent.submit("0").result())


def rates(options):
    """A provider that allows 200 requests a second, for a minute: with no limit given, and with --rpm just under it."""
    print(f"\nAgainst 200 requests/s{'':16}{'used':>9}{'refused':>9}")
    for title, limit in (("no limit given", []), ("--rpm 11700", ["--rpm=11700"])):
        with StandIn(latency=0.5, rps=200) as standin, scratch(**standin.env):
            write_rows("in.jsonl", map(prompt, range(12_000)))
            quietly(*run_command("one_call", "in.jsonl", f"--concurrency={IN_FLIGHT}", "--workers=2", *limit))
            bill = standin.stats()
        assert (bill["calls"], bill["repeated"]) == (12_000, 0)
        used, refused = bill["calls"] / (bill["last_call_at"] - bill["first_call_at"]) / 200, bill["refused"][429]
        print(f"{title:38}{used:9.1%}{refused / (refused + bill['calls']):9.1%}", flush=True)
