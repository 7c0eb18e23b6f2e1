"""No thread is still running when the interpreter ends, where it could crash it, and no call is lost."""

import os
import signal
import sys
from pathlib import Path

import pytest

from tests.support.fleet import PATIENCE_SECONDS, ROOT, Fleet
from tests.support.fleet_pipelines import MODULE, chain, joined
from tests.support.servers import free_port
from tests.support.waiting import wait_until

# Python imports it first, so its handler is the last to run.
SITECUSTOMIZE = """
import atexit, faulthandler, os, sys, threading

@atexit.register
def report():
    if "lazybridge_worker" in sys.modules:
        others = [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]
        os.write(2, f"At exit: {others}, faulthandler {faulthandler.is_enabled()}\\n".encode())
"""


@pytest.fixture
def fleet(tmp_path, standin):
    Path("sitecustomize.py").write_text(SITECUSTOMIZE)
    with Fleet(tmp_path) as fleet:
        yield fleet


def watched():
    return {"PYTHONPATH": os.pathsep.join([str(ROOT), os.getcwd()])}


def reports(process):
    assert process.wait() == 0, process.log
    return [line for line in process.log.splitlines() if line.startswith("At exit")]


def test_a_program_that_ran_its_own_worker_leaves_no_thread(fleet):
    program = f"from {MODULE} import joined; assert joined('now').ok and joined.submit('later').result(60).ok"
    assert reports(fleet.start(sys.executable, "-c", program, **watched())) == ["At exit: [], faulthandler False"]


def test_a_call_that_is_starting_when_its_program_ends_is_saved(fleet):
    program = f"""
import sys, time
from {MODULE} import chain
chain.submit("task", key="key")
while "openai" not in sys.modules:
    time.sleep(0.001)
"""
    assert reports(fleet.start(sys.executable, "-c", program, **watched())) == ["At exit: [], faulthandler False"]
    status = chain.find("key").status()
    assert status.calls and not status.failed


def test_a_worker_and_its_child_leave_no_thread(fleet, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_LOCAL_WORKER", "off")
    worker = fleet.worker(f"{MODULE}:joined", processes=1, **watched()).ready()
    assert joined.submit("task").result(PATIENCE_SECONDS).ok
    worker.signal(signal.SIGTERM)
    assert reports(worker) == ["At exit: [], faulthandler True"] * 2


def test_flower_leaves_no_thread(fleet):
    flower = fleet.command("flower", "--port", free_port(), **watched())
    wait_until(lambda: "http://" in flower.log or not flower.is_alive, PATIENCE_SECONDS)
    flower.signal(signal.SIGTERM)
    assert reports(flower) == ["At exit: [], faulthandler True"]
