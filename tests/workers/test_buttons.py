"""`celery control`, on a worker in this process and a real Redis."""

import asyncio
import threading

import pytest

from lazybridge_worker import Agent
from lazybridge_worker.client import deployment as deployments
from lazybridge_worker.errors import PassingFault
from lazybridge_worker.queue.app import create_app
from lazybridge_worker.store import tickets
from lazybridge_worker.testing import MockAgent, ScriptedModel
from tests.support.steering import name_of_worker, tell
from tests.support.waiting import wait_until


@pytest.fixture
def app(redis_server, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", redis_server.url)
    with create_app(redis_server.url) as app:
        yield app
    deployments.shutdown()


def serve(app, agent, **options):
    worker = deployments.current().start_worker(agent.flow, **options)
    name_of_worker(app)
    return worker


def tickets_in(state, batch_id=1):
    with deployments.current().database.reading() as tx:
        return [ticket.id for ticket in tickets.of_batch(tx, batch_id) if ticket.state == state]


def test_a_revoked_stage_fails_its_row_until_the_batch_is_run_again(app):
    model = ScriptedModel([PassingFault("Overloaded", "Later.", 60), "answered"])
    agent = Agent.chain(Agent(model, name="a"), str.upper)
    serve(app, agent)
    batch = agent.batch(["task"], name="rows", progress=False)
    wait_until(lambda: model.requests)
    (ticket,) = wait_until(lambda: tickets_in("held"))

    assert ticket in tell(app, "revoke", task_id=ticket)["ok"]
    (result,) = batch.results()
    assert (result.error.type, result.error.stage, len(model.requests)) == ("Revoked", "a", 1)
    assert ticket in tell(app, "revoked")
    assert "not a stage that is due" in tell(app, "revoke", task_id=["another", "\0"])["error"]
    assert [result.text() for result in agent.batch(["task"], name="rows", progress=False).results()] == ["ANSWERED"]


def test_a_running_stage_is_given_up_only_by_terminate_and_its_cost_is_kept(app):
    release, last = threading.Event(), MockAgent("never")
    model = ScriptedModel(lambda request: asyncio.to_thread(lambda: release.wait(30) and "late"))
    agent = Agent.chain(Agent(model, name="a", timeout=60), last)
    serve(app, agent)
    batch = agent.batch(["task"], progress=False)
    wait_until(lambda: model.requests)
    (ticket,) = tickets_in("claimed")

    assert "is running" in tell(app, "revoke", task_id=ticket)["error"]
    assert "left to end" in tell(app, "terminate", task_id=[ticket], signal="KILL")["ok"]
    assert [result.error.type for result in batch.results()] == ["Revoked"]
    release.set()
    wait_until(lambda: batch.status().cost_usd == pytest.approx(0.001))
    assert (last.calls, [result.error.type for result in batch.results()]) == ([], ["Revoked"])


def test_slots_and_queues_change_and_what_cannot_is_refused_with_a_next_step(app):
    release = threading.Event()
    agent = Agent(lambda text: release.wait(30) and text, queue="gpu", version="1")
    worker = serve(app, agent)

    assert "no longer takes" in tell(app, "cancel_consumer", queue="gpu")["ok"]
    assert not [queue for queue in tell(app, "active_queues") if ".gpu" in queue["name"]]
    batch = agent.batch(list("abcdef"), progress=False)
    assert (batch.status().unserved, len(tickets_in("queued"))) == (["gpu"], 6)
    assert "They use: default, gpu" in tell(app, "add_consumer", queue="tpu")["error"]

    assert tell(app, "pool_shrink", n=worker.slots - 1) == {"ok": "Its slots are now 1."}
    assert all("above 0" in tell(app, "pool_shrink", n=n)["error"] for n in (1, -1, "2"))
    assert "now takes" in tell(app, "add_consumer", queue="gpu")["ok"]
    wait_until(lambda: len(tickets_in("claimed")) == 1)
    assert tell(app, "pool_grow", n=3) == {"ok": "Its slots are now 4."}
    wait_until(lambda: len(tickets_in("claimed")) == 4)
    assert tell(app, "stats")["pool"]["max-concurrency"] == 4

    next_steps = {"rate_limit": "--rpm", "time_limit": "timeout=", "pool_restart": "SIGTERM", "autoscale": "pool_grow"}
    for command, next_step in next_steps.items():
        assert next_step in tell(app, command, task_name="lazybridge.stage")["error"]
    release.set()
    assert batch.wait().done == 6
    assert "ok" in tell(app, "shutdown")
    wait_until(worker.asked_to_stop.is_set)


def test_a_programs_own_worker_is_not_shut_down_under_it(app):
    agent = Agent(str.upper)
    serve(app, agent, owner="program")
    assert "belongs to" in tell(app, "shutdown")["error"]
    assert not deployments.current().worker.asked_to_stop.is_set()


def test_an_apps_pickled_commands_are_ignored_with_one_line_in_the_log(app, redis_server, caplog):
    worker = serve(app, Agent(str.upper))
    with create_app(redis_server.url) as theirs:
        theirs.conf.task_serializer = "pickle"
        theirs.control.shutdown(), theirs.control.ping(timeout=0.01)
    assert tell(app, "ping") == {"ok": "pong"} and not worker.asked_to_stop.is_set()
    (line,) = caplog.messages
    assert "not JSON" in line
