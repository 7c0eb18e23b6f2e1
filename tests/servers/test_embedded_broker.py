import asyncio
import random
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from urllib.parse import urlsplit

import psutil
import pytest
import redis
import redis.asyncio

from lazybridge_worker.errors import LazyBridgeError
from lazybridge_worker.queue.embedded import EmbeddedBroker
from tests.support.waiting import wait_until

USER = """
import pathlib, sys
from lazybridge_worker.queue.embedded import EmbeddedBroker
broker = EmbeddedBroker(pathlib.Path(sys.argv[1]))
print(broker.url, flush=True)
sys.stdin.read()
"""


@pytest.fixture(params=["redis", "fakeredis"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "fakeredis":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif not (shutil.which("redis-server") or shutil.which("valkey-server")):
        pytest.skip("redis-server is not installed")
    return tmp_path / "state"


@pytest.fixture
def broker(folder):
    with closing(EmbeddedBroker(folder)) as broker:
        yield broker


def connect(url, **options):
    return redis.Redis.from_url(url, socket_timeout=30, retry=None, **options)


def answers(url):
    with suppress(redis.ConnectionError), connect(url) as client:
        return client.ping()


def keepers(parent):
    return [child for child in parent.children() if runs(child) and "keeper.py" in " ".join(child.cmdline())]


def processes(parent=None):
    """The one keeper that `parent` started, then its server if that is a process."""
    (keeper,) = keepers(parent or psutil.Process())
    return [keeper, *keeper.children()]


def runs(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_the_broker_is_private(broker, folder):
    address = urlsplit(broker.url)
    assert answers(broker.url)
    for password in (None, "wrong"):
        for protocol in (2, 3):
            with pytest.raises(redis.AuthenticationError):
                redis.Redis(address.hostname, address.port, password=password, protocol=protocol, retry=None).get("a")
    listening = [each.laddr for each in processes()[-1].net_connections() if each.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", address.port)]
    assert not any(address.password in str([each.cmdline(), each.environ()]) for each in processes())
    assert folder.stat().st_mode & 0o777 == 0o700
    assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o600}


def test_it_lasts_until_its_last_user_leaves_and_keeps_nothing(broker, folder):
    started = processes()
    with closing(EmbeddedBroker(folder)) as second:
        connect(broker.url).set("a", 1)
        broker.close()
        broker.close()
        assert connect(second.url).get("a") == b"1"
    assert not any(map(runs, started[1:]))
    wait_until(lambda: not runs(started[0]))  # the kernel may still be clearing it away
    broker.revive()
    assert not keepers(psutil.Process())
    with closing(EmbeddedBroker(folder)) as later:
        assert connect(later.url).get("a") is None


def test_it_outlives_a_killed_starter_and_ends_with_a_killed_last_user(folder):
    def user():
        return psutil.Popen([sys.executable, "-c", USER, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    with user() as first:
        url = first.stdout.readline()
        started = processes(first)
        with user() as second:
            assert second.stdout.readline() == url
            first.kill()
            first.wait()
            assert answers(url.decode().strip())
            second.kill()
    wait_until(lambda: not any(map(runs, started)))


def test_users_that_start_at_once_share_one_broker(folder):
    with ThreadPoolExecutor(8) as pool:
        brokers = list(pool.map(EmbeddedBroker, [folder] * 8))
        started = processes()
        assert len({broker.url for broker in brokers}) == 1
        list(pool.map(EmbeddedBroker.close, brokers))
    wait_until(lambda: not any(map(runs, started)))


def test_joining_while_the_keeper_ends_gives_a_live_broker(folder):
    for _ in range(3):
        EmbeddedBroker(folder)._close_files()  # what the death of a process does
        with closing(EmbeddedBroker(folder)) as broker:
            assert answers(broker.url)


@pytest.mark.parametrize("folder", ["redis"], indirect=True)
def test_a_killed_server_comes_back_by_itself(broker):
    server = processes()[1]
    server.kill()
    wait_until(lambda: not runs(server) and answers(broker.url))


def test_a_killed_keeper_takes_its_server_along_and_is_revived_at_the_same_address(broker):
    url, started = broker.url, processes()
    broker.revive()
    assert processes() == started
    started[0].kill()
    wait_until(lambda: not any(map(runs, started)))
    wait_until(lambda: broker.revive() or answers(url))


def test_an_address_left_by_a_crash_is_not_used_again(folder):
    folder.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        (folder / "broker.url").write_text(f"redis://:old@127.0.0.1:{taken.getsockname()[1]}/0")
        with closing(EmbeddedBroker(folder)) as broker:
            assert answers(broker.url)


def test_the_folder_may_be_deleted_while_it_runs(broker, folder):
    started = processes()
    shutil.rmtree(folder)
    broker.revive()
    broker.close()
    assert not any(map(runs, started))


def test_a_server_that_cannot_start_is_reported(tmp_path, monkeypatch):
    (tmp_path / "redis-server").write_text("#!/bin/sh\necho out of order; exit 3")
    (tmp_path / "redis-server").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LazyBridgeError, match=r"broker\.log says why"):
        EmbeddedBroker(tmp_path / "state")
    assert "out of order" in (tmp_path / "state/broker.log").read_text()


@pytest.mark.parametrize("protocol", [2, 3])
def test_it_answers_what_workers_ask(broker, protocol):
    client = connect(broker.url, protocol=protocol)
    pipe = client.pipeline(transaction=False)
    pipe.lpush("q", "a", "b", "c", "d").lindex("q", -1).rpop("q", 2).rpop("none", 2)
    pipe.set("k", 1, nx=True, ex=60).set("k", 2, nx=True).get("k")
    pipe.hset("h", mapping={"a": "\r\n"}).expire("h", 60).hgetall("h")
    assert pipe.execute() == [4, b"a", [b"a", b"b"], None, True, None, b"1", 1, True, {b"a": b"\r\n"}]
    assert list(client.brpop(["none", "q"], 1)) == [b"q", b"c"]
    assert client.pipeline(transaction=False).brpop("none", 0.01).llen("q").execute() == [None, 1]
    assert client.pipeline().set("t", 1, px=1).llen("q").execute() == [True, 1]
    wait_until(lambda: client.get("t") is None)
    with pytest.raises(redis.ResponseError, match="WRONGTYPE"):
        client.get("q")
    large = random.Random(1).randbytes(8 * 2**20)
    client.lpush("large", large, b"x" * len(large))
    assert client.rpop("large", 2) == [large, b"x" * len(large)]


def test_waiting_clients_are_woken(broker):
    async def scenario():
        async with redis.asyncio.Redis.from_url(broker.url) as client, client.pubsub() as listener:
            await listener.subscribe("news")
            await listener.psubscribe("ne*")
            messages = listener.listen()
            assert [(await anext(messages))["type"] for _ in range(2)] == ["subscribe", "psubscribe"]
            pops = asyncio.gather(*(client.brpop(["a", "b"], 0) for _ in range(2)))
            assert await client.brpop("none", 0.05) is None
            await client.lpush("b", 1, 2)
            assert sorted(value for _, value in await pops) == [b"1", b"2"]
            assert await client.publish("news", "hello") == 2
            assert [(await anext(messages))["data"] for _ in range(2)] == [b"hello"] * 2

    asyncio.run(scenario())


def test_a_client_that_left_while_waiting_takes_no_message(broker):
    client = connect(broker.url)
    leaver = client.connection_pool.make_connection()
    leaver.send_command("BRPOP", "q", 0)
    assert client.brpop("none", 0.05) is None
    leaver.disconnect()
    assert client.brpop("none", 0.05) is None
    client.lpush("q", "a")
    assert client.rpop("q") == b"a"
