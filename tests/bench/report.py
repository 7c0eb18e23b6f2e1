"""Writing a report of a large batch, and opening it in headless Chromium."""

import statistics
import subprocess
import time
from pathlib import Path

from tests.bench.alone import print_figures, quietly, scratch, timed, write_rows
from tests.bench.memory import PeakMemory
from tests.bench.ours import COMMAND
from tests.bench.workload import IN_FLIGHT
from tests.support.browser import chromium

PAINTED = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def report(options):
    """Writing and opening the page of a comparison of a hundredth of --rows. That of a batch is part of scale."""
    rows, compared = options.rows // 100, [f"tests.bench.pipelines:{name}" for name in ("trivial", "verify")]
    with scratch():
        write_rows("in.jsonl", (f"{number:08d} ".ljust(options.length, "x") for number in range(rows)))
        quietly(*COMMAND, "compare", *compared, "in.jsonl", "--name=b", f"--concurrency={IN_FLIGHT}")
        print_figures(f"A comparison of {rows:,} rows of {options.length} characters", report_figures(options.runs))


def report_figures(runs):
    writing = [*COMMAND, "report", "b", "-o", "report.html"]
    with subprocess.Popen(writing, stderr=subprocess.DEVNULL) as command, PeakMemory(command.pid) as memory:
        yield "report, seconds to write", timed(command.wait)
    assert command.returncode == 0
    yield "report, MB", memory.largest
    yield "its page, MB", Path("report.html").stat().st_size / 2**20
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
