"""A process may fork at any moment: no run is lost, nothing hangs, and no call is repeated."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import psutil
import pytest

from lazybridge_worker import Store
from tests.support.fleet import PATIENCE_SECONDS, ROOT, Fleet
from tests.support.fleet_pipelines import chain, chained, numbered
from tests.support.servers import free_port
from tests.support.waiting import wait_until

PROGRAMS = "tests.support.forking_programs"


@pytest.fixture(autouse=True)
def settings(store_url, standin, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", store_url)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def run(*arguments):
    """Returns when its descendants have ended too."""
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def assert_stored(tasks):
    for task in tasks:
        assert chain.find(task).result(0).text() == chained(task)


def test_a_child_that_outlives_its_parent_loses_no_run(store_url, standin):
    assert run("-m", PROGRAMS, "outlive_the_parent") == "The child is done.\n"
    assert_stored(["parent", "inherited", "beside", *numbered(20)])
    assert Store(db=store_url).read_all() == {"parent": 1, "child": 2}
    assert standin.stats()["repeated"] == 0


@pytest.mark.parametrize(  # a spawned child inherits no connection, so its kind of store makes no difference
    ("store_url", "method", "count"),
    [("sqlite", "fork", 5), ("postgresql", "fork", 5), ("sqlite", "spawn", 2)],
    indirect=["store_url"],
)
def test_children_submit_while_their_parent_runs_a_batch(method, count, standin):
    standin.configure(latency=0.05)
    run("-m", PROGRAMS, "children_beside_a_batch", method, str(count))
    assert_stored(numbered(count, "child"))
    assert standin.stats()["repeated"] == 0


def test_a_child_that_exits_leaves_its_parents_connections_alone(standin):
    standin.configure(latency=0.05)
    run("-m", PROGRAMS, "children_that_only_exit")
    assert (standin.stats()["calls"], standin.stats()["repeated"]) == (300, 0)


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
def test_a_child_inherits_no_lock_from_the_thread_that_answers_celerys_commands():
    run("-m", PROGRAMS, "forks_while_kombu_is_slow")


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("load", [("127.0.0.1", "20", "100"), ("localhost", "300", "30")], ids=["a number", "a name"])
def test_a_child_can_connect_though_its_parent_was_connecting(load):
    run("-m", PROGRAMS, "forks_amid_look_ups", *load)


def test_the_workers_of_a_preloading_gunicorn_submit(tmp_path, standin):
    port, tasks = free_port(), [f"task{number}" for number in range(12)]

    def ask(task):
        with urlopen(f"http://127.0.0.1:{port}/{task}", timeout=PATIENCE_SECONDS) as reply:
            return reply.read().decode().split()

    with Fleet(tmp_path) as fleet, ThreadPoolExecutor(4) as clients:
        options = ["--preload", "--workers=2", f"--bind=127.0.0.1:{port}", "--no-control-socket"]
        server = fleet.start(sys.executable, "-m", "gunicorn", *options, f"{PROGRAMS}:application()")
        wait_until(lambda: server.log.count("Booting worker") == 2 or not server.is_alive, PATIENCE_SECONDS)
        replies = list(clients.map(ask, tasks[:8]))
        retired = psutil.Process(int(replies[0][0]))
        retired.terminate()  # its successor is forked from a master that has long been at work
        wait_until(lambda: server.log.count("Booting worker") == 3, PATIENCE_SECONDS)
        replies += clients.map(ask, tasks[8:])
        server.signal(signal.SIGTERM)
        assert server.wait() == 0, server.log
    assert [text for _, text in replies] == [chained(task) for task in tasks]
    assert len({process for process, _ in replies}) > 1
    assert "Traceback" not in server.log
    assert_stored(["master", *tasks])
    assert standin.stats()["repeated"] == 0


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
def test_a_child_forked_inside_a_transaction_refuses_the_file(store_url):
    program = f"""
import os
from lazybridge_worker.store.database import Database
with Database({store_url!r}).writing():
    if not os.fork():
        try:
            Database({store_url!r})
        except ValueError as refusal:
            print(refusal, flush=True)
        os._exit(0)
    os.wait()
"""
    assert "forked in the middle of a transaction" in run("-c", program)
