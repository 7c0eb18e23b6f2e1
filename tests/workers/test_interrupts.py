"""Interrupting a wait, in a real notebook kernel and in a script."""

import json
import signal
import sys
from pathlib import Path
from textwrap import indent

import pytest
from jupyter_client.manager import start_new_kernel

from lazybridge_worker import open_batch
from tests.support.cli import calls, open_gate
from tests.support.waiting import wait_until

pytest_plugins = ["tests.support.cli"]

START = """
import asyncio, contextlib, signal, threading, time
from pathlib import Path
from pipeline import gated

def soon_ready():
    threading.Timer(0.2, Path("ready").touch).start()

def start(name):
    return gated.batch(["first", "wait", "last"], name=name, concurrency=1)
"""
WAITS = [
    "soon_ready(); batch.wait()",
    "soon_ready(); list(batch.results())",
    "for result in batch.results():\n    soon_ready(); time.sleep(60)",
    "results = batch.results()\nfor result in results:\n    soon_ready(); time.sleep(60)",
    "soon_ready(); await batch.finished()",
    "soon_ready(); [result async for result in batch.aresults()]",
    # Short sleeps, because the kernel cancels a cell only when its event loop next wakes.
    "async for result in batch.aresults():\n    soon_ready(); [await asyncio.sleep(0.05) for _ in range(999)]",
]
ORDINARY_ENDINGS = [
    "for result in batch.results():\n    break",
    "async for result in batch.aresults():\n    break",
    "with contextlib.suppress(TimeoutError):\n    batch.wait(0.05)",
    "with contextlib.suppress(TimeoutError):\n    await asyncio.wait_for(batch.finished(), 0.05)",
    "task = asyncio.create_task(batch.finished())\nawait asyncio.sleep(0.05)\ntask.cancel()",
]


class Notebook:
    def __init__(self):
        self.kernel, self.client = start_new_kernel(kernel_name="tested")

    def run(self, cell, interrupt=False):
        """What it wrote to standard error."""
        sent, said = self.client.execute(cell, stop_on_error=False), ""
        if interrupt:
            wait_until(Path("ready").exists)
            Path("ready").unlink()
            self.kernel.interrupt_kernel()
        while True:
            message = self.client.get_iopub_msg(timeout=30)
            content = message["content"]
            said += content.get("text", "")
            assert interrupt or message["msg_type"] != "error", content
            if message["parent_header"].get("msg_id") == sent and content.get("execution_state") == "idle":
                return said


@pytest.fixture
def notebook(cli, tmp_path, monkeypatch):
    for name in "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR":
        monkeypatch.setenv(name, str(tmp_path))
    Path("kernels/tested").mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    Path("kernels/tested/kernel.json").write_text(json.dumps({"argv": command, "display_name": "tested"}))
    opened = Notebook()
    try:
        opened.run(START)
        yield opened
    finally:
        opened.client.stop_channels()
        opened.kernel.shutdown_kernel(now=True)


def test_interrupting_a_cell_that_waits_pauses_the_batch_and_nothing_else_does(notebook):
    notebook.run("batch = start('left')")
    for cell in ORDINARY_ENDINGS:
        notebook.run(cell)
    notebook.run(f"{ORDINARY_ENDINGS[0]}\nsoon_ready(); time.sleep(60)", interrupt=True)
    assert open_batch("left").status().state == "active"
    notebook.run("batch.cancel()")

    for number, cell in enumerate(WAITS):
        notebook.run(f"batch = start('b{number}')")
        said = notebook.run(cell, interrupt=True) + notebook.run("time.sleep(0.1)")
        assert open_batch(f"b{number}").status().state == "paused", cell
        assert said.count(f"pipeline.resume('b{number}')") == 1, cell
    open_gate()
    notebook.run("batch.wait()")
    assert "last" not in calls()
    notebook.run("assert gated.resume(batch.name).wait().done == 3")
    assert calls().count("last") == 1


@pytest.mark.parametrize("wait", [WAITS[0], WAITS[2], "soon_ready(); asyncio.run(batch.finished())"])
def test_ctrl_c_in_a_script_pauses_the_batch_and_leaves_the_handler_as_it_was(cli, wait):
    script = f"""{START}
signal.signal(signal.SIGINT, signal.default_int_handler)
batch = start("b")
with contextlib.suppress(KeyboardInterrupt):
{indent(wait, "    ")}
assert batch.status().state == "paused"
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
Path("open").touch()
"""
    running = cli.python("-c", script).until(Path("ready").exists)
    running.signal_group(signal.SIGINT)
    assert "pipeline.resume('b')" in running.ends().stderr


def test_a_fleets_batch_is_left_alone(cli, redis_server, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", redis_server.url)
    cli.start("worker pipeline.py:gated").says("Worker ready")
    script = f"{START}\nsignal.signal(signal.SIGINT, signal.default_int_handler)\nbatch = start('b')\n{WAITS[0]}"
    running = cli.python("-c", script).until(Path("ready").exists)
    running.signal_group(signal.SIGINT)
    assert "paused" not in running.ends(-signal.SIGINT).stderr
    open_gate()
    assert open_batch("b").wait(30).done == 3
