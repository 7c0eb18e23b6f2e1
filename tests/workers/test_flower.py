import json
import os
import socket
import subprocess
import sys
from urllib.parse import quote

import pytest

from tests.support.cli import calls, open_gate, write_prompts
from tests.support.servers import RedisServer, free_port
from tests.support.steering import LOGIN, ask_flower
from tests.support.waiting import wait_until

pytest_plugins = ["tests.support.cli"]

BROKER_PASSWORD = "broker-password"


def tasks_once(port, states):
    """By name and arguments, when they are in these states."""

    def listed():
        tasks = json.loads(ask_flower(port, "/api/tasks")[1]).values()
        return sorted(task["state"] for task in tasks) == states and {(t["name"], t["args"]): t for t in tasks}

    return wait_until(listed)


def test_flower_and_celerys_own_commands_see_a_workers_stages_and_no_password(cli, monkeypatch):
    if not RedisServer.program:
        pytest.skip("redis-server is not installed")
    with RedisServer(password=BROKER_PASSWORD) as redis:
        monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", redis.url)
        monkeypatch.setenv("LAZYBRIDGE_FLOWER_AUTH", LOGIN)
        write_prompts("good", "bad", "wait")
        flower = cli.start(f"flower --port {(port := free_port())}").says("ready")
        running = cli.start("run pipeline.py:gated in.txt --name b").until(lambda: len(calls()) == 3)

        tasks = tasks_once(port, ["FAILURE", "STARTED", "SUCCESS", "SUCCESS"])
        first, second = tasks["gated.gate", "batch 'b' row 1 'good'"], tasks["gated.strip", "batch 'b' row 1 'GOOD'"]
        assert (first["result"], second["parent_id"]) == ("'GOOD'", first["uuid"])
        assert "ValueError" in tasks["gated.gate", "batch 'b' row 2 'bad'"]["exception"]
        assert ask_flower(port, "/tasks", login="admin:wrong")[0] == 401

        worker = first["worker"]
        paths = "/metrics", "/workers", f"/worker/{quote(worker)}", "/broker", f"/task/{first['uuid']}", "/api/workers"
        pages = {path: ask_flower(port, path) for path in paths}
        assert {status for status, _ in pages.values()} == {200}
        assert not [path for path, (_, page) in pages.items() if BROKER_PASSWORD in page or "flower-password" in page]
        assert f'_bucket{{le="120.0",task="gated.strip",worker="{worker}"}} 1.0' in pages["/metrics"][1]

        answers = {"status": f"{worker}: OK", "inspect active": "batch 'b' row 3", "inspect stats": '"max-concurrency"'}
        answers |= {"inspect registered": "lazybridge.stage", "inspect active_queues": ".default"}
        for question, answer in answers.items():
            asking = [sys.executable, "-m", "celery", "-b", redis.url, *question.split(), "-d", worker, "-t", "20"]
            assert answer in subprocess.run(asking, capture_output=True, text=True, check=True).stdout

        open_gate()
        running.ends(1)
        flower.process.terminate()
        flower.ends(0)


def test_flower_comes_and_goes_with_a_run_and_shows_no_text_with_previews_off(cli, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_PREVIEWS", "off")
    monkeypatch.setenv("LAZYBRIDGE_FLOWER_AUTH", LOGIN)
    monkeypatch.setenv("PATH", os.devnull)  # so the embedded broker is the one that needs no redis-server
    write_prompts("secret", "bad secret", "wait secret")
    running = cli.start(f"run pipeline.py:gated in.txt --name b --flower --flower-port {(port := free_port())}")
    running.says(f"http://127.0.0.1:{port}")

    tasks = tasks_once(port, ["FAILURE", "STARTED", "SUCCESS", "SUCCESS"])
    assert ("gated.strip", "batch 'b' row 1") in tasks
    assert "secret" not in json.dumps(list(tasks.values())).lower()
    open_gate()
    running.ends(1)
    assert not cli.left_behind()


def test_flower_refuses_an_open_address_without_a_login(cli, closed_url):
    held_port = closed_url.rpartition(":")[2]  # so that it could not listen even if it tried
    assert "LAZYBRIDGE_FLOWER_AUTH" in cli(f"flower --address 0.0.0.0 --port {held_port}", 2).stderr


def test_a_run_whose_flower_cannot_listen_spends_nothing(cli):
    write_prompts("a")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = cli(f"run pipeline.py:gate in.txt --flower --flower-port {taken.getsockname()[1]}", 2)
    assert "Choose another port" in refused.stderr
    assert (calls(), cli.left_behind()) == ([], [])
