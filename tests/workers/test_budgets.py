"""A budget holds on every composition, at any concurrency."""

import pytest

from lazybridge_worker import Agent, LLMEngine, open_batch
from lazybridge_worker.testing import MockAgent, ScriptedModel, call_tool
from tests.support.cli import CALL_COST, write_prompts
from tests.support.random_flows import RandomFlow

pytest_plugins = ["tests.support.cli"]
ROWS = [f"q{number}" for number in range(1500)]
DEAR = 0.05


def cheap(name="cheap"):
    return MockAgent(str.upper, cost_usd=0.00001, delay=0.01, name=name)


def dear(name="dear"):
    return MockAgent(str.lower, cost_usd=DEAR, delay=0.01, name=name)


def with_dear_tools():
    def reply(request):
        return "done" if len(request.exchanges) == 2 else tuple(call_tool("dear", task=task) for task in "abcd")

    return Agent(ScriptedModel(reply, cost_usd=0.00001), tools=[dear().as_tool()])


def calling_inside_a_function():
    inner = dear()
    return Agent.chain(cheap(), lambda text: inner(text))


SHAPES = {
    "cheap then dear": lambda: Agent.chain(cheap(), dear()),
    "dear branches": lambda: Agent.chain(cheap(), Agent.parallel(*(dear(name) for name in "abcdef"))),
    "a dear judge": lambda: Agent.chain(cheap(), verify=MockAgent("rejected: no", cost_usd=DEAR)),
    "dear tools": with_dear_tools,
    "a function's cost": calling_inside_a_function,
}


@pytest.mark.parametrize(("shape", "concurrency"), [("cheap then dear", 1000), *((shape, 100) for shape in SHAPES)])
def test_the_overshoot_is_at_most_one_call(shape, concurrency):
    status = SHAPES[shape]().batch(ROWS, max_cost=1, concurrency=concurrency).wait(60)
    assert (status.state, "budget" in status.reason) == ("paused", True)
    assert 1 <= status.cost_usd <= 1 + DEAR + 0.001


@pytest.mark.parametrize("seed", range(4))
def test_a_budget_changes_no_result_of_any_flow(seed):
    rows, agent = ROWS[:12], RandomFlow(seed).agent
    expected = agent.run_many(rows)
    cap = sum(result.metadata.cost_usd for result in expected) / 2 or 1
    batch = agent.batch(rows, max_cost=cap)
    assert batch.wait(60).cost_usd <= max(1.1 * cap, cap + 0.001) + 1e-9
    assert [result.text() for result in batch.resume(max_cost=None).results()] == [each.text() for each in expected]


def test_the_cost_that_a_reply_states_is_what_is_reserved(standin):
    standin.configure(cost=0.04, latency=0.01)
    status = Agent(LLMEngine("gpt-4o-mini")).batch(ROWS[:300], max_cost=1, concurrency=1000).wait(60)
    assert status.cost_usd == pytest.approx(0.04 * standin.stats()["calls"])
    assert 1 <= status.cost_usd <= 1.04


def test_free_stages_go_on_under_a_budget_pause():
    paid = dear()
    batch = Agent.chain(paid, str.strip, Agent.parallel(str.title, str.upper)).batch(ROWS, name="b", max_cost=1)
    assert batch.wait(60).done == len(paid.calls) == 20
    edited = Agent.chain(paid, str.strip, str.swapcase).batch(ROWS, name="b")
    assert (edited.wait(60).done, len(paid.calls)) == (20, 20)


def test_a_budget_stays_until_it_is_lifted():
    agent = dear()
    for options in ({"max_cost": 0.2}, {}):
        assert agent.batch(ROWS[:10], name="b", **options).wait(30).done == 4
    assert agent.batch(ROWS[:10], name="b", max_cost=None).wait(30).done == 10


def test_a_command_keeps_the_budget_until_it_is_given_none(cli, standin):
    write_prompts(*ROWS[:10])
    for option in (f"--max-cost {2.5 * CALL_COST}", ""):
        assert "budget" in cli(f"run pipeline.py:single in.txt --name b {option}", status=3).stderr
        assert standin.stats()["calls"] == 3
    assert "or none" in cli("resume b --max-cost plenty", status=2).stderr
    cli("resume b --max-cost None")
    assert (standin.stats()["calls"], open_batch("b").status().max_cost) == (10, None)
