import json
import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from lazybridge_worker import Agent, AgentTeam, BatchPaused, TeamAgent
from lazybridge_worker.agents import mcp
from lazybridge_worker.testing import ScriptedModel, call_tool
from tests.compositions.cast import DONE, assign, caller
from tests.support.waiting import wait_until

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]


@contextmanager
def serving(down):
    with subprocess.Popen([*COMMAND, "http", down], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/mcp"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def down(tmp_path_factory):
    return tmp_path_factory.mktemp("mcp") / "down"


@pytest.fixture(scope="module")
def url(down):
    with serving(down) as url:
        yield url


@pytest.fixture(autouse=True)
def short_idle_time(monkeypatch, quick_retries):
    monkeypatch.setattr(mcp, "IDLE_SECONDS", 0.4)


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    return True


def test_a_team_member_uses_the_tools_of_a_server_over_http(run, url):
    model = caller(call_tool("add", a=2, b=3), call_tool("add", a="two"), tools=[]).engine
    member = TeamAgent.with_builtins(name="a", role="adds", llm=model, mcps=[url])
    env = run(AgentTeam(coordinator=ScriptedModel([assign("a"), DONE]), agents=[member]), "x")
    assert env.output.startswith("5 + Error: ToolError")
    offered = model.requests[0].tools[0]
    assert (offered.name, offered.description, offered.parameters["required"]) == (
        "add",
        "Add two numbers.",
        ["a", "b"],
    )


def test_a_command_that_dies_is_started_again_unseen_by_the_model_and_is_stopped_when_idle(run, tmp_path):
    crash = call_tool("crash", unless=str(tmp_path / "died"))
    model = ScriptedModel([call_tool("pid"), call_tool("pid"), crash, "end"])
    assert run(Agent(model, mcps=[COMMAND]), "x").text() == "end"
    first, same, second = (exchange.results[0] for exchange in model.requests[-1].exchanges)
    assert (first.text == same.text != second.text, second.failed, len(model.requests)) == (True, False, 4)
    wait_until(lambda: has_ended(first.text) and has_ended(second.text))


def test_a_server_that_dies_for_good_stops_the_run_and_the_model_is_not_told(outage_of, down):
    model = ScriptedModel([call_tool("crash"), "Sorry, the tool is down."])
    with serving(down) as url:
        assert "MCP" in outage_of(Agent(model, mcps=[url]), "x")
    assert len(model.requests) == 1


def test_a_row_that_met_a_gateways_error_goes_on_from_that_call_when_it_is_run_again(url, down, key):
    def script(request):
        if request.exchanges:
            return request.exchanges[0].results[0].text
        down.touch()
        return call_tool("add", a=2, b=3)

    model = ScriptedModel(script)
    agent = Agent(model, mcps=[url])
    try:
        with pytest.raises(BatchPaused, match="MCP"):
            agent.submit("x", key=key).result(30)
    finally:
        down.unlink()
    assert (agent.submit("x", key=key).result(30).text(), len(model.requests)) == ("5", 2)


def test_every_tool_is_offered_under_a_legal_name_of_its_own(url):
    def script(request):
        if request.exchanges:
            return [result.text for result in request.exchanges[0].results]
        return tuple(call_tool(tool.name) for tool in request.tools[-5:])

    model = ScriptedModel(script)
    assert json.loads(Agent(model, mcps=[url])("x").text()) == [
        "files.read",
        "files/read",
        "files_read",
        "x" * 70,
        "x" * 71,
    ]
    names = [tool.name for tool in model.requests[0].tools]
    assert names[-3] == "files_read"
    assert all(re.fullmatch(r"[\w-]{1,64}", name) for name in names)


def test_resources_links_and_structured_content_reach_the_model(url):
    assert caller(call_tool("report"), tools=[], mcps=[url])("x").text().splitlines() == [
        "Found one.",
        "[resource file:///notes.txt]",
        "Tides turn.",
        "[link to more: file:///more.txt]",
        "[image left out]",
        '{"rows": 1}',
    ]


def test_a_command_does_not_outlive_the_program_that_used_it():
    program = (
        "import sys; from lazybridge_worker import BatchPaused, Agent; from lazybridge_worker.testing import *\n"
        "script = lambda sent: sent.exchanges[0].results[0].text if sent.exchanges else call_tool('pid')\n"
        "print(Agent(ScriptedModel(script), mcps=[sys.argv[1:]])('x'))"
    )
    ended = subprocess.run([sys.executable, "-c", program, *COMMAND], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, "")
    wait_until(lambda: has_ended(ended.stdout))


def test_a_server_that_cannot_be_reached_stops_the_run_before_any_spend(outage_of, closed_url):
    agent = caller(tools=[], mcps=[closed_url])
    assert "MCP" in outage_of(agent, "x")
    assert agent.engine.requests == []


def test_a_command_that_does_not_exist_is_not_tried_again(tmp_path):
    error = caller(tools=[], mcps=[[tmp_path / "absent"]])("x").error
    assert (error.retryable, "Check its command" in error.message) == (False, True)


def test_a_name_that_two_tools_have_fails_the_run(url):
    def add(a: int):
        return a

    assert caller(tools=[add], mcps=[url])("x").error.type == "DuplicateTool"
