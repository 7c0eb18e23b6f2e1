"""`register`: a stock `celery worker` runs the stages beside its app's own tasks, with the same promises."""

import json
import signal
import sys
from contextlib import closing
from functools import partial
from importlib import import_module
from pathlib import Path

import celery
import psutil
import pytest
from celery import Celery

from lazybridge_worker import Agent, UsageError, register
from lazybridge_worker.client import deployment
from lazybridge_worker.queue.stock_pool import StagePool
from lazybridge_worker.runtime.stages import check_engines
from tests.support import fleet_pipelines as pipelines
from tests.support.fleet import PATIENCE_SECONDS, Fleet, queues
from tests.support.fleet_pipelines import chained, effects, numbered
from tests.support.servers import free_port
from tests.support.steering import LOGIN, ask_flower, tell
from tests.support.stock import CELERY, PROJECT, stock_worker
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(240)


@pytest.fixture(autouse=True)
def no_hosts(monkeypatch):
    """A registered app would give its broker to later tests."""
    yield
    deployment.hosts.clear()


@pytest.fixture
def project(standin, redis_server, monkeypatch):
    """No LAZYBRIDGE_BROKER_URL is set, so all use the app's."""
    monkeypatch.setenv("PROJECT_BROKER", redis_server.url)
    monkeypatch.setenv("LAZYBRIDGE_LOCAL_WORKER", "off")
    sys.modules.pop(PROJECT, None)
    project = import_module(PROJECT)
    for pipeline in (pipelines.chain, pipelines.joined):
        check_engines(pipeline.flow)  # or they would keep the address of an earlier test's stand-in
    with closing(project.app):
        yield project


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path) as fleet:
        yield fleet


def result_of(redis_server, sent):
    with redis_server.client() as redis:

        def ended():
            meta = json.loads(redis.get(f"celery-task-meta-{sent}") or "{}")
            return meta.get("status") in ("SUCCESS", "FAILURE") and meta

        return wait_until(ended, PATIENCE_SECONDS)["result"]


def texts(batch):
    batch.wait(PATIENCE_SECONDS)
    return [result.text() if result.ok else result.error.type for result in batch.results()]


def test_a_prefork_worker_alone_survives_lost_messages_and_deaths_and_repays_no_recorded_call(
    project, fleet, standin, redis_server
):
    batch = project.gated.batch(["wait", *(rows := numbered(6))], progress=False)
    with redis_server.client() as redis:
        redis.delete(*wait_until(lambda: queues(redis)))

    def arrivals():
        return sum(count for effect, count in effects().items() if effect[:2] == ("wait_at_gate", "wait"))

    worker = stock_worker(fleet, redis_server, "--concurrency=2").ready()
    wait_until(lambda: batch.status().done == len(rows) and arrivals() == 1, PATIENCE_SECONDS)
    ((claimant,),) = fleet.query("SELECT worker FROM lazybridge_ticket")
    (child,) = [child for child in psutil.Process(worker.pid).children() if claimant.startswith(f"{child.pid}.")]
    child.kill()
    wait_until(lambda: arrivals() == 2, PATIENCE_SECONDS)
    assert result_of(redis_server, project.add.delay(1, 2)) == 3

    worker.signal(signal.SIGTERM)
    wait_until(lambda: "Warm shutdown" in worker.log)
    Path("open").touch()
    assert worker.wait() == 0
    assert texts(batch) == ["wait", *rows]
    assert (arrivals(), standin.stats()["calls"]) == (2, 1 + len(rows))
    assert fleet.query("SELECT * FROM lazybridge_worker") == []


def test_a_task_that_holds_the_only_slot_gets_its_result_and_time_limits_cut_no_model_call(
    project, fleet, standin, redis_server
):
    worker = stock_worker(fleet, redis_server, "--concurrency=1", "--soft-time-limit=1.5").ready()
    assert f"@stock v{celery.__version__} " in worker.log
    assert texts(project.limited.batch(["dawdle", "[[slow:2]]"], progress=False)) == [
        "SoftTimeLimitExceeded",
        "a([[slow:2]])",
    ]
    assert standin.stats()["calls"] == 1

    revoked = pipelines.chain.submit("[[slow:60]]")
    wait_until(lambda: standin.stats()["in_flight"], PATIENCE_SECONDS)
    project.app.control.revoke(*fleet.tickets(), terminate=True)
    assert revoked.result(PATIENCE_SECONDS).error.type == "Revoked"

    asked = project.ask.apply_async(["x"], soft_time_limit=PATIENCE_SECONDS)
    assert result_of(redis_server, asked) == [pipelines.joined("x").text(), "X"]
    handed_in = project.hand_in.apply_async(["y"], soft_time_limit=PATIENCE_SECONDS)
    assert pipelines.chain.find(result_of(redis_server, handed_in)).result(PATIENCE_SECONDS).text() == chained("y")
    wait_until(lambda: "Task chain.c[" in worker.log.partition("hand_in")[2])
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert fleet.query("SELECT * FROM lazybridge_worker") == []
    with redis_server.client() as redis:
        assert len(redis.keys("celery-task-meta-*")) == 2, "a stage wrote to the app's result backend"


def test_a_threads_worker_shares_a_batch_with_ours_and_its_stages_show_in_the_apps_flower(
    project, fleet, standin, redis_server
):
    address = "--address=127.0.0.1", f"--port={(port := free_port())}", f"--basic-auth={LOGIN}"
    flower = fleet.start(*CELERY, "flower", *address)
    stock = stock_worker(fleet, redis_server, "--pool=threads", "--concurrency=3", "--queues=work", "--task-events")
    ours = fleet.worker(f"{pipelines.MODULE}:placed", "--queue=gpu", LAZYBRIDGE_BROKER_URL=redis_server.url)
    stock.ready(), ours.ready()
    wait_until(lambda: "Connected to" in flower.log, PATIENCE_SECONDS)
    wait_until(lambda: "@stock" in ask_flower(port, "/workers?json=1")[1], PATIENCE_SECONDS)
    batch = pipelines.placed.batch(numbered(20), progress=False)
    assert set(texts(batch)) == {str(ours.pid)}
    assert {result.steps["anywhere"].output for result in batch.results()} == {str(stock.pid)}

    def shown():  # Celery 5.5 loses some of a thread pool's events
        return {
            (task["name"], task["args"], task["result"])
            for task in json.loads(ask_flower(port, "/api/tasks")[1]).values()
        }

    rows = {("placed.anywhere", f"batch {batch.name!r} {row} {row!r}", f"'{stock.pid}'") for row in numbered(20)}
    wait_until(lambda: len(shown() & rows) >= 10)


def test_buttons_reach_a_stock_workers_stages_and_a_revoke_is_stored(project, fleet, standin, redis_server):
    worker = stock_worker(fleet, redis_server, "--pool=threads", "--concurrency=1", "--exclude-queues=gpu").ready()
    press = partial(tell, project.app)
    assert "--rpm" in press("rate_limit", task_name="lazybridge.stage", rate_limit="1/m")["error"]
    assert "ok" in press("rate_limit", task_name="add", rate_limit="1/s")
    assert "order-17" in press("revoke", task_id="order-17")["ok"]

    running = project.gated.submit("wait")
    wait_until(effects, PATIENCE_SECONDS)
    (at_gate,), queued = fleet.tickets(), pipelines.chain.submit("x")
    assert "ok" in press("revoke", task_id=list(fleet.tickets() - {at_gate}))
    assert queued.result(0).error.type == "Revoked"  # though no worker has had a slot for it
    assert "is running" in press("revoke", task_id=at_gate)["error"]
    assert "ok" in press("terminate", task_id=at_gate, signal="KILL")
    assert running.result(0).error.type == "Revoked"
    Path("open").touch()

    assert "ok" in press("cancel_consumer", queue="work")
    batch = pipelines.placed.batch(["x"], progress=False)
    assert batch.status().unserved == ["default"]
    assert "ok" in press("add_consumer", queue="work")
    wait_until(lambda: batch.status().unserved == ["gpu"])
    assert "ok" in press("add_consumer", queue="gpu")
    assert texts(batch) == [str(worker.pid)]
    assert standin.stats()["calls"] == 1 and "Traceback" not in worker.log


def test_registering_changes_no_setting_and_a_broker_that_is_not_redis_is_refused():
    app, agent = Celery(broker="amqp://user:hunter2secret@127.0.0.1//", set_as_current=False), Agent(str.upper)
    before = dict(app.conf)
    register(app, agent, str.lower)
    assert "lazybridge.stage" in app.tasks
    assert dict(app.conf) == before
    with pytest.raises(UsageError, match="Set LAZYBRIDGE_BROKER_URL to a Redis") as refusal:
        agent.submit("x")
    assert "hunter2" not in str(refusal.value)
    for arguments, complaint in [((agent, app), "app first"), ((app,), "no pipeline"), ((app, [agent]), "a list")]:
        with pytest.raises(UsageError, match=complaint):
            register(*arguments)


@pytest.mark.parametrize("settings", [{"task_always_eager": True}, {"broker_url": "memory://"}], ids=str)
def test_an_app_that_is_set_up_for_its_own_tests_needs_no_redis(settings):
    app, agent = Celery(set_as_current=False), Agent(str.upper)
    register(app, agent)
    app.conf.update(settings)
    assert agent.submit("x").result(PATIENCE_SECONDS).text() == "X"


def test_a_second_worker_in_one_process_does_not_use_what_the_first_closed():
    pool = StagePool(deployment.current, deployment.shutdown)
    pool.enter()
    first = pool.deployment
    pool.leave()
    assert first is not pool.deployment is deployment.current()


def test_a_worker_that_lacks_a_key_does_not_start(project, fleet, redis_server):
    worker = stock_worker(fleet, redis_server, OPENAI_API_KEY="", OPENAI_BASE_URL="")
    assert worker.wait() == 2
    assert "OPENAI_API_KEY" in worker.log and "Traceback" not in worker.log
