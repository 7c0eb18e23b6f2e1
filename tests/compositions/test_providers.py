"""The official SDKs, and the lazybridge package's own agents, against the stand-in."""

import asyncio
from functools import partial

import anthropic
import lazybridge
import pytest

from lazybridge_worker import Agent, AgentTeam, LLMEngine, Plan, Step, TeamAgent, UsageError
from lazybridge_worker.testing import ScriptedModel
from tests.compositions.cast import DONE, assign, caller, delegate

CLAUDE, GPT = "claude-haiku-4-5", "gpt-5-mini"


@pytest.fixture
def standin(shared_standin):
    return shared_standin


@pytest.fixture(params=["messages", "responses", "chat"])
def engine(request, standin):
    if request.param == "chat":
        return LLMEngine("local", system="s", base_url=f"{standin.url}/v1", price=(1, 2))
    return LLMEngine(CLAUDE if request.param == "messages" else GPT, system="s")


def look_up(query: str) -> str:
    return f"found {query}"


def upstream(system="up", **options):
    return lazybridge.Agent(engine=lazybridge.LLMEngine(CLAUDE, system=system), name="up", **options)


def test_a_tool_loop_with_a_function_and_an_agent_bills_each_call_once(run, engine, standin):
    env = run(Agent(engine, tools=[look_up, Agent(engine, name="helper")]), "x[[tools:2]]")
    assert (env.text(), standin.stats()["calls"]) == ("s(found x,s(x))", 5)
    assert env.metadata.cost_usd == pytest.approx(5 * engine.cost(100, 50))


def test_a_reply_streams_in_pieces(engine):
    async def collect():
        return [piece async for piece in Agent(engine, tools=[look_up]).stream("some more words[[tools:1]]")]

    pieces = asyncio.run(collect())
    assert ("".join(pieces), len(pieces) > 1) == ("s(found some more words)", True)


def test_each_stage_has_its_own_model_and_the_costs_add_up(run, standin):
    first, second = LLMEngine(CLAUDE, system="a"), LLMEngine(GPT, system="b")
    env = run(Agent.chain(Agent(first), Agent(second)), "x")
    assert (env.text(), list(env.steps)) == ("b(a(x))", [CLAUDE, GPT])
    assert env.metadata.cost_usd == pytest.approx(first.cost(100, 50) + second.cost(100, 50))


def test_a_reply_that_is_cut_off_fails_and_is_still_paid_for(run, standin):
    env = run(Agent(CLAUDE), "[[cut]]")
    assert (env.error.type, env.metadata.output_tokens) == ("TruncatedReply", 50)


def test_a_lasting_fault_is_sent_once_and_then_max_retries_times(standin):
    standin.configure(error_rate=1)
    assert Agent(CLAUDE, max_retries=3, retry_delay=0)("x").error.retryable
    assert standin.stats()["refused"] == {500: 4}


def test_a_late_stages_missing_key_is_found_before_any_spend(run, standin, monkeypatch):
    monkeypatch.delenv("GEMINI_BASE_URL")
    with pytest.raises(UsageError, match="GEMINI_API_KEY"):
        run(Agent.chain(Agent(CLAUDE), Agent("gemini-2.5-flash")), "x")
    assert standin.stats()["calls"] == 0


@pytest.mark.parametrize("model", [CLAUDE, GPT])
def test_with_builtins_offers_hosted_search_and_nothing_else(run, standin, model):
    shared = LLMEngine(model)
    member = TeamAgent.with_builtins(name="scout", role="looks", llm=shared)
    env = run(AgentTeam(coordinator=ScriptedModel([assign("scout"), DONE]), agents=[member]), "x")
    assert (env.output, shared.system) == ("You are scout. Your role: looks(x)", "")
    assert [tool["type"][:10] for tool in standin.requests()[0]["tools"]] == ["web_search"]


def test_with_builtins_is_refused_where_there_is_no_hosted_search(standin):
    with pytest.raises(UsageError, match="no hosted search"):
        Agent.with_builtins(LLMEngine("local", base_url=standin.url))


@pytest.fixture
def no_kept_connections(monkeypatch):
    """lazybridge never closes its SDK clients, so a connection kept for reuse would outlive its event loop."""
    closing = partial(anthropic.AsyncAnthropic, default_headers={"Connection": "close"})
    monkeypatch.setattr(anthropic, "AsyncAnthropic", closing)


def test_a_lazybridge_agent_is_a_stage_whose_cost_is_counted(run, standin, no_kept_connections):
    theirs = lazybridge.Agent.chain(upstream(), lazybridge.Agent(engine=lazybridge.LLMEngine(CLAUDE, system="2")))
    env = run(Agent.chain(theirs, str.upper), "x")
    assert (env.text(), env.metadata.input_tokens) == ("2(UP(X))", 200)
    assert env.metadata.cost_usd == pytest.approx(2 * upstream()("x").metadata.cost_usd) != 0


def test_a_lazybridge_agent_is_a_tool_a_judge_and_a_step_and_brings_its_error(run, standin, no_kept_connections):
    assert run(caller(delegate("up"), tools=[upstream()], verify=upstream("approved\n")), "x").text() == "up(t)"
    assert run(Plan(Step(upstream())), "[[400]]").error.type == "BadRequestError"


@pytest.mark.parametrize(
    "build",
    [
        upstream,
        lambda system: lazybridge.Agent.chain(upstream(system)),
        lambda system: lazybridge.Agent.parallel(upstream(system)),
        lambda system: upstream(tools=[upstream(system)]),
        lambda system: upstream(tools=[upstream(system).as_tool("helper")]),
        lambda system: upstream(fallback=upstream(system)),
        lambda system: upstream(verify=upstream(system)),
        lambda system: lazybridge.Agent(engine=lazybridge.Plan(lazybridge.Step(upstream(), task=system)), name="p"),
    ],
)
def test_editing_a_prompt_anywhere_in_a_lazybridge_agent_changes_its_stage(standin, build):
    first, again, edited = (Agent.chain(build(system)).flow.stages[0].signature for system in ("a", "a", "b"))
    assert first == again != edited
