"""Writing a report of a large batch, and opening it in headless Chromium."""

import statistics
import subprocess
import time
from pathlib import Path

from tests.bench.alone import quietly, run_command, scratch, timed, write_rows
from tests.bench.memory import PeakMemory
from tests.bench.ours import COMMAND
from tests.bench.workload import IN_FLIGHT
from tests.support.browser import chromium

PAINTED = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def report(options):
    """Writing and opening the page of a batch of --rows, and of a comparison of a tenth as many."""
    compared = [f"tests.bench.pipelines:{name}" for name in ("trivial", "verify")]
    flight = f"--concurrency={IN_FLIGHT}"
    commands = {
        "batch": (options.rows, run_command("trivial", "in.jsonl", flight, "--workers=2")),
        "comparison": (options.rows // 10, [*COMMAND, "compare", *compared, "in.jsonl", "--name=b", flight]),
    }
    for kind in options.only or commands:
        rows, command = commands[kind]
        with scratch():
            write_rows("in.jsonl", (f"{number:08d} ".ljust(options.length, "x") for number in range(rows)))
            quietly(*command)
            print(f"\nA {kind} of {rows:,} rows of {options.length} characters")
            for title, figure in _figures(options.runs):
                print(f"{title:48}{figure:12,.{0 if figure > 99 else 2}f}", flush=True)


def _figures(runs):
    writing = [*COMMAND, "report", "b", "-o", "report.html"]
    with subprocess.Popen(writing, stderr=subprocess.DEVNULL) as command, PeakMemory(command.pid) as memory:
        yield "seconds to write", timed(command.wait)
    assert command.returncode == 0
    yield "its process, MB", memory.largest
    yield "the page, MB", Path("report.html").stat().st_size / 2**20
    with chromium() as browser:
        rows, opening, searching = map(statistics.median, zip(*(_visit(browser) for _ in range(runs)), strict=True))
    yield "rows on the page", rows
    yield "seconds to open, until it is drawn", opening
    yield "seconds for the first search", searching


def _visit(browser):
    with browser.new_page() as page:
        began = time.perf_counter()
        page.goto(Path("report.html").resolve().as_uri())
        page.evaluate(PAINTED)
        opened = time.perf_counter()
        page.fill("#search", "00001")
        page.evaluate(PAINTED)
        searched = time.perf_counter()
        return page.locator("#rows tbody").count(), opened - began, searched - opened
