"""PlanPaused: the row waits, holding nothing, and no fallback or model is asked to work round it."""

import threading
from pathlib import Path

import pytest

from lazybridge_worker import Agent, PlanPaused
from lazybridge_worker.testing import MockAgent, ScriptedModel, call_tool
from tests.support.cli import column, write_prompts

pytest_plugins = ["tests.support.cli"]


@pytest.fixture
def go_ahead():
    return threading.Event()


@pytest.fixture
def check(go_ahead):
    def check(text: str) -> str:
        if "ask" in text and not go_ahead.is_set():
            raise PlanPaused("Ask Dana first.")
        return text

    return check


def test_waiting_rows_leave_their_room_to_the_others(store_url, monkeypatch, check, go_ahead):
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", store_url)
    draft, rows = MockAgent(str.lower, name="draft"), ["ask"] * 300 + ["go"] * 20
    batch = Agent.chain(draft, check, str.upper).batch(rows, concurrency=5)
    status = batch.wait(60)
    assert (status.state, status.done, status.failed, status.waiting, status.running) == ("paused", 20, 0, 300, 0)
    assert [(wait.stage, wait.rows, wait.reason) for wait in status.waits] == [("check", 300, "Ask Dana first.")]
    record = next(batch.records())
    assert (record["status"], record["error"]) == ("waiting", "PlanPaused: Ask Dana first.")
    assert (record["draft.output"], record["cost_usd"]) == ("ask", 0.001)
    assert [result.ok for result in batch.results()] == [False] * 300 + [True] * 20
    go_ahead.set()
    assert [result.text() for result in batch.resume().results()] == [row.upper() for row in rows]
    assert len(draft.calls) == 320


@pytest.mark.parametrize("way", ["direct", "submit"])
def test_it_sets_off_no_fallback_and_is_not_shown_to_a_model(check, way):
    spare, model = MockAgent("spare"), ScriptedModel([call_tool("check", text="ask"), "I could not."])
    for agent in (Agent.chain(check, fallback=spare), Agent(model, tools=[check])):
        result = agent("ask") if way == "direct" else agent.submit("ask").result(30)
        assert str(result.error) == "PlanPaused: Ask Dana first."
    assert (spare.calls, len(model.requests), result.metadata.cost_usd) == ([], 1, 0.001)


def test_other_branches_finish_and_a_tool_loop_goes_on_from_its_wait(check, go_ahead):
    model = ScriptedModel([call_tool("check", text="ask"), "checked"])
    other = [MockAgent(str.upper, delay=0.05, name=name) for name in "abcdefg"]
    agent = Agent.parallel(Agent(model, tools=[check], name="careful"), Agent.chain(*other, name="other"))
    run = agent.submit("task", key="k")
    assert (run.result(30).error.type, run.done(), len(other[-1].calls)) == ("PlanPaused", False, 1)
    assert list(run.stream())[-1].type == "run_failed"
    go_ahead.set()
    assert agent.submit("task", key="k").result(30).text() == "[careful]\nchecked\n\n[other]\nTASK"
    assert (len(model.requests), len(other[-1].calls)) == (2, 1)


def test_a_command_writes_its_output_and_exits_with_4(cli):
    Path("asking.py").write_text(
        "import os\nfrom lazybridge_worker import PlanPaused\n"
        "def check(text):\n"
        "    if text == 'ask me' and not os.path.exists('yes'):\n        raise PlanPaused('Touch yes.')\n"
        "    return text\n"
    )
    write_prompts("ask me", "just go")
    assert "Touch yes." in cli("run asking.py:check in.txt -o out.jsonl --name b", status=4).stderr
    assert column("status") == ["waiting", "done"]
    Path("yes").touch()
    cli("resume b")
    assert column("status") == ["done", "done"]
