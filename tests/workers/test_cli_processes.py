import signal
from pathlib import Path

import psutil
import pytest
from redis import Redis

from lazybridge_worker import open_batch
from tests.support.cli import calls, column, open_gate, write_prompts
from tests.support.waiting import wait_until

pytest_plugins = ["tests.support.cli"]

RUN = "run pipeline.py:gate in.txt -o out.jsonl --name b --concurrency 2"
WAITING = [f"wait {number}" for number in range(5)]


def start_and_block(cli, line=RUN):
    write_prompts(*WAITING)
    return cli.start(line).until(lambda: len(calls()) == 2)


def workers_of(command):
    children = psutil.Process(command.process.pid).children()
    return [child for child in children if child.status() != psutil.STATUS_ZOMBIE and "worker" in child.cmdline()]


@pytest.mark.parametrize(("number", "has_redis"), [(signal.SIGINT, True), (signal.SIGTERM, False)])
def test_the_first_signal_saves_the_calls_in_flight_and_leaves_no_process(cli, monkeypatch, number, has_redis):
    if not has_redis:
        monkeypatch.setenv("PATH", "/nonexistent")
    running = start_and_block(cli)
    running.signal_group(number)
    running.says("Saving the calls in flight")
    open_gate()
    assert "lazybridge-worker resume b" in running.ends(130).stderr
    assert not cli.left_behind()
    assert column("status").count("done") == len(calls()) >= 2

    cli("resume b")
    assert column("output") == [prompt.upper() for prompt in WAITING]
    assert sorted(calls()) == WAITING


def test_a_second_ctrl_c_stops_at_once_and_leaves_no_process(cli):
    running = start_and_block(cli)
    running.signal_group(signal.SIGINT)
    running.says("Ctrl-C again").signal_group(signal.SIGINT)
    assert "Traceback" not in running.ends(130).stderr
    assert not cli.left_behind()


def test_the_workers_of_a_killed_command_save_their_calls_and_end(cli):
    start_and_block(cli).process.kill()
    open_gate()
    wait_until(lambda: not cli.left_behind())
    assert open_batch("b").status().done == len(calls()) >= 2


def test_the_same_batch_twice_at_once_on_a_configured_redis_pays_once(cli, redis_server, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", redis_server.url)
    write_prompts(*WAITING)
    first, second = cli.start(RUN), cli.start(RUN.replace("out.jsonl", "again.jsonl"))
    first.until(lambda: len(calls()) == 2 and len(list(Path(".lazybridge").rglob("worker-*.lock"))) == 2)
    open_gate()
    first.ends()
    second.ends()
    assert sorted(calls()) == WAITING
    assert column("output") == column("output", "again.jsonl") == [prompt.upper() for prompt in WAITING]
    with Redis.from_url(redis_server.url) as redis:
        assert redis.info("commandstats")["cmdstat_lpush"]["calls"]


def test_a_dead_worker_is_replaced_unless_the_code_has_changed(cli):
    running = start_and_block(cli)
    workers_of(running)[0].kill()
    running.says("was killed by signal 9").until(lambda: len(calls()) == 4)

    Path("pipeline.py").write_text(Path("pipeline.py").read_text().replace("upper", "title"))
    workers_of(running)[0].kill()
    assert "has changed since this command loaded it" in running.ends(2).stderr
    assert not cli.left_behind()


def test_workers_that_keep_dying_at_start_up_are_given_up(cli):
    Path("fatal.py").write_text(
        "import os, sys\nif 'worker' in sys.argv:\n    os._exit(7)\ndef same(text):\n    return text\n"
    )
    write_prompts("a")
    assert "died while starting. The last ended with status 7" in cli("run fatal.py:same in.txt", 2).stderr


def test_a_worker_full_of_hung_threads_is_replaced(cli):
    Path("hung.py").write_text("from pipeline import *\nhasty = Agent(gate, timeout=0.1)\n")
    write_prompts(*(f"wait {number}" for number in range(120)))
    worker = cli.start("worker hung.py:hasty").says("ready")
    (first,) = workers_of(worker)
    cli("run hung.py:hasty in.txt --workers 0 --concurrency 120", 1)
    worker.says("120 functions that timed out are still running").says("Starting another")
    assert not first.is_running()


@pytest.mark.parametrize("processes", [0, 2])
def test_a_worker_takes_up_a_waiting_batch_logs_its_rows_and_drains_on_sigterm(cli, monkeypatch, processes):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-for-logs")
    write_prompts("bad sk-not-for-logs", "wait")
    running = cli.start(f"{RUN} --workers 0")
    if not processes:
        running.says("No live worker can run this version of 'gate'")
    worker = cli.start(f"worker pipeline.py:gate pipeline:single --processes {processes} --log-level debug")
    worker.says("ready").says("batch 'b' row 1 stage").until(lambda: "wait" in calls())
    assert len(workers_of(worker)) == processes

    worker.process.terminate()
    open_gate()
    assert worker.ends(0).stderr.count("ready") == 1
    assert "sk-not-for-logs" not in worker.stderr + running.ends(1).stderr
    assert column("status") == ["failed", "done"]
    assert not cli.left_behind()
