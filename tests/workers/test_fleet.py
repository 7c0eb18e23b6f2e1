"""Workers in processes of their own, which know each other only through the two URLs."""

import json
import os
import re
import runpy
import signal
import stat
import sys
from pathlib import Path

import pytest

from lazybridge_worker import UsageError, open_batch
from lazybridge_worker.queue.app import create_app
from tests.support.fleet import PATIENCE_SECONDS, Fleet, queues
from tests.support.fleet_pipelines import MODULE, careless, chain, chained, effects, gated, numbered, placed
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(240)

CHAIN = f"{MODULE}:chain"
VERSIONED = """
from lazybridge_worker import Agent
from tests.support.fleet_pipelines import model

def stamp(text):
    return text + " by VERSION"

versioned = Agent.chain(model("a"), stamp, model("b-VERSION"), name="versioned")
"""


@pytest.fixture
def fleet(tmp_path, standin, redis_server, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", redis_server.url)
    monkeypatch.setenv("LAZYBRIDGE_LOCAL_WORKER", "off")
    with Fleet(tmp_path) as fleet:
        yield fleet


@pytest.fixture
def on_postgres(postgres_server, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", postgres_server.new_database())


def outputs(batch):
    assert batch.wait(PATIENCE_SECONDS).state == "finished"
    return [envelope.output for envelope in batch.results()]


@pytest.mark.usefixtures("on_postgres")
def test_a_batch_outlives_its_submitter_while_workers_join_and_leave(fleet, standin):
    rows = numbered(300)
    program = f"from {MODULE} import *; chain.batch(numbered({len(rows)}), name='left behind', concurrency=10)"
    submitter, first = fleet.start(sys.executable, "-c", program), fleet.worker(CHAIN, "--concurrency", 5)
    standin.configure(latency=0.5)
    assert submitter.wait() == 0, submitter.log
    first.ready()
    wait_until(lambda: fleet.claims(first))
    second = fleet.worker(CHAIN).ready()
    wait_until(lambda: fleet.claims(second) and fleet.claims(first))
    first.signal(signal.SIGTERM)
    assert first.wait() == 0, first.log

    standin.configure(latency=0)
    assert outputs(open_batch("left behind")) == list(map(chained, rows))
    assert standin.stats()["calls"] == 3 * len(rows)


def test_sigterm_to_a_supervisor_saves_the_calls_in_flight_and_starts_no_more(fleet, standin):
    worker = fleet.worker(f"{MODULE}:gated", "--concurrency", 5, processes=1).ready()
    batch = gated.batch(["wait"] * 20)
    wait_until(lambda: len(effects()) == 5, PATIENCE_SECONDS)
    worker.signal(signal.SIGTERM)
    wait_until(lambda: "in flight" in worker.log)
    Path("open").touch()
    assert worker.wait() == 0, worker.log

    status = batch.status()
    assert (status.stages[0].done, status.calls_in_flight, len(effects())) == (5, 0, 5)
    assert standin.stats()["calls"] == 0


def test_a_stage_waits_for_a_worker_on_its_queue_and_status_says_so(fleet):
    plain = fleet.worker(f"{MODULE}:placed", "--queue", "default").ready()
    batch = placed.batch(numbered(10), name="placed")
    wait_until(lambda: batch.status().stages[0].done == 10)
    shown = fleet.command("status", "placed", "--json")
    assert shown.wait() == 0, shown.log
    assert json.loads(shown.log)["unserved"] == ["gpu"]

    special = fleet.worker(f"{MODULE}:placed", "--queue", "gpu")
    assert set(outputs(batch)) == {str(special.pid)}
    assert {envelope.steps["anywhere"].output for envelope in batch.results()} == {str(plain.pid)}


def test_a_submitted_task_overtakes_a_large_batch(fleet, standin):
    fleet.worker(CHAIN, "--concurrency", 2).ready()
    standin.configure(latency=0.1)
    chain.batch(numbered(2000), concurrency=2000)
    wait_until(lambda: standin.stats()["calls"], PATIENCE_SECONDS)
    assert chain.submit("urgent").result(PATIENCE_SECONDS).output == chained("urgent")
    assert standin.stats()["calls"] < 500


def test_a_worker_that_starts_after_a_cancel_does_not_run_the_messages_left_in_redis(fleet, standin, redis_server):
    batch = chain.batch(numbered(20))
    with redis_server.client() as client:
        wait_until(lambda: queues(client))
        batch.cancel()
        fleet.worker(CHAIN).ready()
        wait_until(lambda: not queues(client))
    assert chain.submit("later").result(PATIENCE_SECONDS).ok
    assert standin.stats()["calls"] == 3


@pytest.mark.parametrize("tls", [False, True], ids=["password", "password and TLS"])
def test_a_protected_redis_carries_the_work_and_refuses_a_wrong_password(tls, fleet, monkeypatch):
    with RedisServer(password="p@ss/word:1", tls=tls) as server:
        monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", server.url)
        worker = fleet.worker(CHAIN).ready()
        assert outputs(chain.batch(numbered(5))) == list(map(chained, numbered(5)))
        with server.client() as client:  # Celery's own connection, which answers `celery inspect`
            wait_until(lambda: any(int(each["psub"]) for each in client.client_list()))
        assert "word" not in worker.log

        monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", server.url.replace("word", "wrong"))
        with pytest.raises(UsageError, match="Cannot use the broker") as refusal:
            chain.submit("task")
        assert "wrong" not in str(refusal.value)


def test_a_redis_whose_certificate_is_not_trusted_is_refused(fleet, monkeypatch):
    with RedisServer(tls=True) as server:
        monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", server.url.partition("?")[0])
        with pytest.raises(UsageError, match="certificate"):
            chain.submit("task")


def test_deployments_on_one_redis_do_not_mix_and_one_with_no_worker_is_told_why(fleet, monkeypatch):
    def use(name):
        monkeypatch.setenv("LAZYBRIDGE_STORE_URL", f"sqlite:///{name}.db")

    workers, batches = {}, {}
    for name in ("red", "blue"):
        use(name)
        workers[name] = fleet.worker(f"{MODULE}:placed", LAZYBRIDGE_NAMESPACE=name)
    for worker in workers.values():
        worker.ready()
    for name in workers:
        use(name)
        batches[name] = placed.batch(numbered(50), name="same")
    for name, worker in workers.items():
        assert set(outputs(batches[name])) == {str(worker.pid)}

    monkeypatch.setenv("LAZYBRIDGE_NAMESPACE", "red")
    with create_app(os.environ["LAZYBRIDGE_BROKER_URL"]) as app:
        (answering,) = wait_until(app.control.inspect().ping)
    assert f".{workers['red'].pid}." in answering

    use("mistyped")
    with pytest.raises(UsageError, match=r"different store.*LAZYBRIDGE_STORE_URL"):
        placed.submit("task").result(PATIENCE_SECONDS)


@pytest.mark.usefixtures("on_postgres")
def test_a_rolling_change_of_code_neither_mixes_versions_nor_serves_stale_results(fleet, standin):
    def release(version):
        Path(f"{version}.py").write_text(VERSIONED.replace("VERSION", version))
        return runpy.run_path(f"{version}.py")["versioned"]

    old, new, rows = release("old"), release("new"), numbered(200)
    fleet.worker("old.py:versioned").ready()
    standin.configure(latency=0.3)
    batch = old.batch(rows, name="rolling", concurrency=10)
    wait_until(lambda: batch.status().done >= 10, PATIENCE_SECONDS)

    batch = new.batch(rows, name="rolling")
    wait_until(lambda: not fleet.claims())
    billed, status = standin.stats()["calls"], batch.status()
    assert (status.done, status.unserved) == (0, ["default"])
    assert old.submit("late").result(PATIENCE_SECONDS).output == "b-old(a(late) by old)"
    assert standin.stats()["calls"] == billed + 2

    standin.configure(latency=0)
    fleet.worker("new.py:versioned")
    assert outputs(batch) == [f"b-new(a({row}) by new)" for row in rows]
    assert standin.stats()["repeated"] == 0


def test_a_stage_and_a_tool_keep_their_idempotency_keys_across_a_crash(fleet):
    worker = fleet.worker(f"{MODULE}:gated").ready()
    batch = gated.batch(["wait", "wait", "[[tools:1]]wait"])  # the last waits in its tool, which is not given the mark
    wait_until(lambda: len(effects()) == 4, PATIENCE_SECONDS)
    worker.kill()
    waiting = {effect for effect in effects() if effect[1] == "wait"}
    assert len(waiting) == 3

    Path("open").touch()
    fleet.worker(f"{MODULE}:gated")
    assert outputs(batch) == ["a(wait)"] * 3
    assert len(effects()) == 4
    assert {effect for effect, times in effects().items() if times == 2} == waiting


def test_the_embedded_store_is_private_to_its_owner(fleet, monkeypatch):
    monkeypatch.delenv("LAZYBRIDGE_BROKER_URL")
    usual = os.umask(0)
    try:
        fleet.worker(CHAIN).ready()
        assert chain.submit("private").result(PATIENCE_SECONDS).ok
    finally:
        os.umask(usual)
    modes = {path.name: path.stat().st_mode for path in [Path(".lazybridge"), *Path(".lazybridge").rglob("*")]}
    assert {"store.db", "store.db-wal", "broker.url"} <= modes.keys()
    assert {name for name, mode in modes.items() if mode & (stat.S_IRWXG | stat.S_IRWXO)} <= {".gitignore"}


def test_an_api_key_in_an_error_reaches_neither_the_store_nor_redis_nor_the_log(fleet, standin, redis_server):
    key = standin.env["OPENAI_API_KEY"]
    with redis_server.client() as client, redis_server.client() as watcher, watcher.monitor() as monitor:
        (listener := client.pubsub()).psubscribe("*")  # or no events would be sent
        worker = fleet.worker(f"{MODULE}:careless").ready()
        failure = careless.submit("task").result(PATIENCE_SECONDS).error
        worker.signal(signal.SIGTERM)
        assert worker.wait() == 0, worker.log
        listener.close()
        client.echo("the end")
        commands = "\n".join(iter(lambda: monitor.next_command()["command"], "ECHO the end"))
    stored = b"".join(path.read_bytes() for path in Path(".lazybridge").glob("store.db*") if path.is_file())

    for place in (failure.message, commands, stored.decode("latin-1"), worker.log):
        assert "Refused: ***" in place
        assert key not in place
    assert re.search(r"batch 'careless/\w+' row 1 stage 'show_the_key'", worker.log)
