"""Sentinel, a Unix socket, a restricted user and Cluster, each a real server."""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import pytest

from lazybridge_worker import Agent, UsageError
from lazybridge_worker.client import deployment as deployments
from lazybridge_worker.queue.app import create_app
from lazybridge_worker.queue.connection import BrokerAddress
from lazybridge_worker.queue.stock_worker import broker_url_of
from tests.support.cli import calls, open_gate, write_prompts
from tests.support.servers import RedisServer, SentinelServer, free_port
from tests.support.steering import LOGIN, ask_flower, name_of_worker, tell
from tests.support.waiting import wait_until

pytest_plugins = ["tests.support.cli"]
pytestmark = pytest.mark.skipif(not RedisServer.program, reason="redis-server is not installed")

MANUAL = (Path(__file__).parents[2] / "docs/fleet.md").read_text()
LEAST = re.search(r"ACL SETUSER lazybridge on >PASSWORD\n([^`]*)", MANUAL)[1].split()
PASSWORD, SENTINELS_PASSWORD = "zq@/;#1", "xj2"  # too short to be hidden as a known secret


def restrict(server, rule=LEAST):
    with server.client() as admin:
        admin.execute_command("ACL", "SETUSER", "lazybridge", "reset", "on", f">{PASSWORD}", *rule)


def refusal(monkeypatch, url):
    monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", url)
    with pytest.raises(UsageError) as refused:
        Agent(str.upper).submit("task")
    deployments.shutdown()
    assert not re.search("zq|xj|\n", str(refused.value))
    return str(refused.value)


def all_that_is_shown(app, port, worker):
    pages = [ask_flower(port, path) for path in ("/workers", f"/worker/{quote(worker)}", "/broker", "/api/workers")]
    assert {status for status, _ in pages} == {200}
    return json.dumps([pages, *(tell(app, question) for question in ("stats", "conf", "report"))])


def states_in_flower(port):
    return sorted(task["state"] for task in json.loads(ask_flower(port, "/api/tasks")[1]).values())


def test_the_manuals_least_user_does_everything_through_a_socket(cli, monkeypatch):
    with RedisServer(settings="--unixsocket redis.sock") as server:
        restrict(server)
        url = f"unix://lazybridge:{PASSWORD}@{server.folder}/redis.sock"
        monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", url)
        monkeypatch.setenv("LAZYBRIDGE_FLOWER_AUTH", LOGIN)
        flower = cli.start(f"flower --port {(port := free_port())}")
        worker = cli.start("worker pipeline.py:gated --concurrency 1").says("ready")
        flower.says("ready")
        write_prompts("wait", "good")
        running = cli.start("run pipeline.py:gated in.txt --workers 0").until(calls)

        with create_app(url) as app:
            name = name_of_worker(app)
            assert not re.search("zq[@%]", all_that_is_shown(app, port, name))
            (task,) = tell(app, "active")
        queues = json.loads(ask_flower(port, "/api/queues/length")[1])["active_queues"]
        assert sum(queue["messages"] for queue in queues) == 1

        def press(path):
            return ask_flower(port, f"/api/{path}", "POST")

        status, said = press(f"task/rate-limit/lazybridge.stage?workername={quote(name)}&ratelimit=1/s")
        assert status == 403 and "--rpm" in said
        status, said = press(f"task/revoke/{task['id']}")
        assert status == 403 and "is running" in said
        assert press(f"task/revoke/{task['id']}?terminate=true")[0] == 200
        open_gate()
        assert "Revoked" in running.ends(1).stderr
        wait_until(lambda: states_in_flower(port) == ["REVOKED", "SUCCESS", "SUCCESS"])
        assert press(f"worker/shutdown/{quote(name)}")[0] == 200
        worker.ends(0)
        with server.client() as admin:
            assert {entry["object"] for entry in admin.acl_log()} <= {"info", "client|setinfo"}


def test_each_permission_of_the_least_user_is_named_if_it_is_missing(redis_server, monkeypatch):
    url = f"redis://lazybridge:{PASSWORD}@127.0.0.1:{redis_server.port}/0"
    for missing in LEAST:
        restrict(redis_server, [each for each in LEAST if each != missing])
        kind = {"+": "run", "~": "use the key", "&": "use the channel"}[missing[0]]
        said = refusal(monkeypatch, url)
        assert kind in said and missing[1:].strip("*") in said.lower() and "ACL SETUSER" in said, missing


def test_a_permission_that_is_taken_away_later_is_one_line_in_the_log(redis_server, monkeypatch, caplog):
    restrict(redis_server)
    monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", f"redis://lazybridge:{PASSWORD}@127.0.0.1:{redis_server.port}/0")
    assert Agent(str.upper).submit("task").result(30).ok
    with redis_server.client() as admin:
        admin.execute_command("ACL SETUSER", "lazybridge", "-brpop")
        wait_until(lambda: any(each["object"] == "brpop" and each["count"] > 3 for each in admin.acl_log()))
    deployments.shutdown()
    (line,) = caplog.messages
    assert "'brpop'" in line and "ACL SETUSER" in line


def test_the_control_connection_starts_again_when_the_broker_loses_one(redis_server, monkeypatch):
    """Its own may be to a primary that has gone silent."""
    monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", redis_server.url)
    assert Agent(str.upper).submit("task").result(30).ok
    with redis_server.client() as admin, create_app(redis_server.url) as app:

        def clients(command):
            return {client["id"] for client in admin.client_list() if client["cmd"] == command}

        listening = wait_until(lambda: clients("psubscribe"))
        admin.client_kill_filter(min(wait_until(lambda: clients("brpop"))))
        wait_until(lambda: clients("psubscribe") - listening)
        assert name_of_worker(app) == deployments.current().worker.name
    deployments.shutdown()


def test_work_control_and_flower_follow_a_sentinels_failover(cli, monkeypatch, closed_url):
    with ExitStack() as stack:
        quick = "--repl-diskless-sync-delay 0 --masterauth admin"
        primary = stack.enter_context(RedisServer("admin", settings=quick))
        replica = stack.enter_context(RedisServer("admin", settings=f"{quick} --replicaof 127.0.0.1 {primary.port}"))
        with primary.client() as admin:
            wait_until(lambda: admin.info("replication").get("slave0", {}).get("state") == "online")
        sentinel = stack.enter_context(SentinelServer(primary, SENTINELS_PASSWORD))
        for server in primary, replica:
            restrict(server)
        hosts = f"{closed_url.removeprefix('http://')},127.0.0.1:{sentinel.port}"
        url = f"sentinel://lazybridge:{PASSWORD}@{hosts}/0?master_name=main"
        assert "sentinel_password=" in refusal(monkeypatch, url)
        url += f"&sentinel_password={SENTINELS_PASSWORD}"
        assert "primary named 'other'" in refusal(monkeypatch, url.replace("=main", "=other"))
        assert "sentinel://" in refusal(monkeypatch, sentinel.url)

        monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", url)
        monkeypatch.setenv("LAZYBRIDGE_FLOWER_AUTH", LOGIN)
        flower = cli.start(f"flower --port {(port := free_port())}")
        write_prompts(*(rows := [f"wait {number}" for number in range(10)]))
        running = cli.start("run pipeline.py:gated in.txt --workers 1 --concurrency 4").until(lambda: len(calls()) == 4)
        flower.says("ready")

        primary.kill()
        with sentinel.client() as watching, replica.client() as admin:  # a replica drops its clients when promoted
            wait_until(lambda: watching.execute_command("SENTINEL MASTER", "main")["port"] == replica.port)
            wait_until(lambda: admin.pubsub_numpat() == 2)  # for control commands, and for Flower's events
        with create_app(url) as app:
            shown = all_that_is_shown(app, port, name_of_worker(app))
            assert len(tell(app, "active")) == 4
        open_gate()
        running.ends(0)
        assert sorted(calls()) == rows
        wait_until(lambda: "SUCCESS" in states_in_flower(port))
        assert not re.search("zq[@%]|xj2|Traceback", shown + running.stderr + flower.stderr)


@pytest.mark.parametrize("database", [0, 1])
def test_a_cluster_is_refused_with_the_next_step(monkeypatch, database):
    with RedisServer(settings=f"--cluster-enabled yes --cluster-port {free_port()}") as server:
        url = f"redis://127.0.0.1:{server.port}/{database}"
        assert "cluster mode off" in refusal(monkeypatch, url)
        with server.client() as admin:
            admin.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        assert "cluster mode off" in refusal(monkeypatch, url)


@pytest.mark.parametrize(
    ("celerys", "ours"),
    [
        ("redis+socket://:pw@/run/redis.sock?virtual_host=2", "unix://:pw@/run/redis.sock?db=2"),
        (
            "sentinel://:pw@a:1/2;sentinel://:pw@b/2?master_name=m&sentinel_password=s",
            "sentinel://:pw@a:1,b/2?master_name=m&sentinel_password=s",
        ),
    ],
)
def test_celerys_spelling_of_an_address_is_understood(celerys, ours):
    assert BrokerAddress(celerys).url == ours
    assert broker_url_of(create_app(ours)) == celerys


def test_celerys_spelling_of_whether_to_check_a_certificate_is_understood(monkeypatch):
    with RedisServer(tls=True) as server:
        url = server.url.partition("?")[0]
        assert "verify failed" in refusal(monkeypatch, f"{url}?ssl_cert_reqs=CERT_REQUIRED")
        monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", f"{url}?ssl_cert_reqs=CERT_NONE")
        assert Agent(str.upper).submit("task").result(30).ok
        deployments.shutdown()
