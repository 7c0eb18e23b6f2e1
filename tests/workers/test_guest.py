"""The package is a guest in the program that imports it."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from lazybridge_worker import Agent, Session
from lazybridge_worker.client import deployment
from lazybridge_worker.runtime import runner, served
from lazybridge_worker.runtime.dispatch import Dispatch
from lazybridge_worker.runtime.loop import block_on
from lazybridge_worker.testing import MockAgent
from tests.support.waiting import wait_until

PROGRAM = """
import gc, os
os.environ["LAZYBRIDGE_PROGRAM"] = "mine"

def settings():
    ours = {name: value for name, value in os.environ.items() if name.startswith("LAZYBRIDGE_")}
    return gc.get_threshold(), gc.get_freeze_count(), gc.isenabled(), ours

before = settings()
from lazybridge_worker import Agent, LLMEngine
assert Agent(engine=LLMEngine("gpt-5-mini"), name="a").submit("x").result(60).ok
assert settings() == before, (before, settings())
"""


def test_running_a_worker_changes_neither_the_collector_nor_the_environment(standin):
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)


def test_waiting_streams_leave_the_default_executor_free():
    opened = threading.Event()
    agent = Agent(lambda text: opened.wait(30) and text)

    async def use():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))

        async def last_event(run):
            return [event async for event in run.astream()][-1].type

        streams = [asyncio.create_task(last_event(agent.submit("task"))) for _ in range(10)]
        await asyncio.sleep(0.2)
        await asyncio.wait_for(asyncio.to_thread(opened.set), 10)
        return await asyncio.gather(*streams)

    assert asyncio.run(use()) == ["run_completed"] * 10


def test_flows_that_are_no_longer_used_are_dropped(monkeypatch):
    monkeypatch.setattr(served, "IDLE_SECONDS", 0)
    tenants = [Agent(str.upper, name=f"tenant{number}") for number in range(40)]
    assert {tenant.submit("a").result(30).text() for tenant in tenants} == {"A"}
    worker = deployment.current().worker
    wait_until(lambda: len(worker.runner.flows.by_hash) == served.KEPT_IDLE)
    wait_until(lambda: len(block_on(worker.inspect())[1]) == 2 * served.KEPT_IDLE)
    assert tenants[0].submit("b").result(30).text() == "B"


def test_a_session_counts_each_call_once_however_often_it_is_read():
    session = Session()
    agent = Agent.chain(MockAgent("x"), MockAgent([ValueError("no"), "y", "y"]), session=session)
    batch = agent.batch(["a", "b"], name="b", concurrency=1)
    list(batch.results())
    events = len(session.events)
    list(batch.results())
    assert len(session.events) == events
    list(batch.resume().results())
    assert session.usage_summary()["total"]["calls"] == batch.status().calls == 4


def test_a_submitted_chain_of_three_takes_four_synced_transactions(store_url, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", store_url)
    monkeypatch.setattr(runner, "IN_TRANSIT_SECONDS", 30)  # or a stall on a busy machine would add a claim
    agent, closed, close = Agent.chain(str.upper, str.strip, str.title), [], Dispatch.close
    agent.submit("warm").result(30)
    monkeypatch.setattr(Dispatch, "close", lambda dispatch: closed.append(dispatch) or close(dispatch))
    assert agent.submit(" a task").result(30).text() == "A Task"
    assert len(closed) == 4
