import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from lazybridge_worker import Agent, AgentTeam, TeamAgent
from lazybridge_worker.agents import mcp
from lazybridge_worker.testing import ScriptedModel, call_tool
from tests.compositions.cast import DONE, assign, caller
from tests.support.waiting import wait_until

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]


@pytest.fixture(scope="module")
def url():
    with subprocess.Popen([*COMMAND, "http"], stdout=subprocess.PIPE, text=True) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}/mcp"
        server.kill()


@pytest.fixture(autouse=True)
def short_idle_time(monkeypatch):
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


def test_a_command_is_started_again_if_it_dies_and_is_stopped_when_idle():
    model = ScriptedModel([call_tool("pid"), call_tool("pid"), call_tool("crash"), call_tool("pid"), "end"])
    assert Agent(model, mcps=[COMMAND]).submit("x").result(60).text() == "end"
    first, same, crash, second = (exchange.results[0] for exchange in model.requests[-1].exchanges)
    assert (first.text == same.text != second.text, crash.failed, second.failed) == (True, True, False)
    wait_until(lambda: has_ended(first.text) and has_ended(second.text))


def test_a_command_does_not_outlive_the_program_that_used_it():
    program = (
        "import sys; from lazybridge_worker import Agent; from lazybridge_worker.testing import *\n"
        "script = lambda sent: sent.exchanges[0].results[0].text if sent.exchanges else call_tool('pid')\n"
        "print(Agent(ScriptedModel(script), mcps=[sys.argv[1:]])('x'))"
    )
    ended = subprocess.run([sys.executable, "-c", program, *COMMAND], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, "")
    wait_until(lambda: has_ended(ended.stdout))


def test_a_server_that_cannot_be_reached_fails_the_run_before_any_spend(run, closed_url, tmp_path):
    for server in (closed_url, [tmp_path / "absent"]):
        env = run(caller(tools=[], mcps=[server]), "x")
        assert (env.error.type, env.metadata.cost_usd) == ("MCPError", 0)


def test_a_name_that_two_tools_have_fails_the_run(url):
    def add(a: int):
        return a

    assert caller(tools=[add], mcps=[url])("x").error.type == "DuplicateTool"
