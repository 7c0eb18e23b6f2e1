import pytest

from lazybridge_worker import Agent, Pipeline, Plan, Step, step, when
from lazybridge_worker.testing import call_tool
from tests.compositions.cast import DONE, assign, broken, caller, delegate, echo, team_of


def lookup():
    raise LookupError("no such order")


def detours(envelope):
    assert envelope.ok, envelope.error
    return envelope._outcome.detours


def stumbling():
    return caller(call_tool("lookup"), call_tool("lookup"), tools=[lookup], fallback=echo("unused"))


def rescued():
    return broken(fallback=echo("backup"))


AROUND = {
    "alone": lambda agent: agent,
    "chain": lambda agent: Agent.chain(Agent.chain(agent, echo("b")), echo("c"), verify=bool),
    "parallel": lambda agent: Agent.parallel(echo("a"), agent),
    "plan": lambda agent: Plan(Step(agent), Step(echo("b"))),
    "pipeline": lambda agent: Pipeline(step("a", agent=agent, prompt="{x}"), step("b", fn=str)),
    "team": lambda agent: team_of([assign(agent.name), DONE], agent),
    "tool": lambda agent: caller(delegate("inner"), tools=[agent.as_tool("inner")]),
}


@pytest.mark.parametrize("around", AROUND)
def test_a_result_names_the_faults_that_it_was_reached_past(run, around):
    assert detours(run(AROUND[around](stumbling()), "x")) == ("tool lookup failed",)
    assert detours(run(AROUND[around](rescued()), "x")) == ("fallback backup",)


def test_detours_are_in_declared_order_and_a_clean_run_has_none(run):
    routed = Plan(Step(broken(), routes={"b": when.errored()}), Step(echo("b")))
    everything = Agent.parallel(
        rescued(), stumbling(), routed, Agent.chain(caller(call_tool("invented"), tools=[lookup]))
    )
    assert detours(run(everything, "x")) == (
        "fallback backup",
        "tool lookup failed",
        "step broken failed",
        "unknown tool",
    )
    assert detours(run(echo("a", fallback=echo("backup")), "x")) == ()
