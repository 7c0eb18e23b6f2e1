import asyncio
import threading
from datetime import date
from functools import partial

import pytest

from lazybridge_worker import Agent, Pipeline, Plan, PlanCompileError, Step, compose, idempotency_key, step
from lazybridge_worker.testing import MockAgent, ScriptedModel, call_tool
from tests.compositions.cast import DONE, assign, broken, caller, cost_of, delegate, echo, team_of


def weekday(day: date, short: bool = False, language: str = "en") -> str:
    """Name a date's day of the week.

    Args:
        day: The date.
    """
    return f"{language}:{day:%a}" if short else f"{language}:{day:%A}"


def test_a_functions_hints_and_docstring_make_its_schema(run):
    agent = caller(call_tool("weekday", day="2030-01-02", short=True), tools=[partial(weekday, language="x")])
    assert run(agent, "x").text() == "x:Wed"
    name, description, schema = agent.engine.requests[0].tools[0]
    assert (name, description, schema["required"]) == ("weekday", "Name a date's day of the week.", ["day"])
    assert list(schema["properties"]) == ["day", "short"]
    assert {"type": "string", "format": "date", "description": "The date."}.items() <= schema["properties"][
        "day"
    ].items()


def test_calls_of_one_turn_run_at_once_each_with_its_own_idempotency_key(run):
    together = threading.Barrier(2, timeout=10)

    def meet():
        together.wait()
        return idempotency_key()

    first, second = run(caller(call_tool("meet"), call_tool("meet"), tools=[meet]), "x").text().split(" + ")
    assert first != second and (first + second).isalnum()


def test_whatever_goes_wrong_in_a_tool_is_shown_to_the_model(run):
    async def hang():
        await asyncio.sleep(60)

    calls = call_tool("weekday", day="soon"), call_tool("absent"), delegate("broken"), delegate("broken", other=1)
    env = run(caller(*calls, call_tool("hang"), tools=[weekday, broken(), hang], tool_timeout=0.3), "x")
    kinds = [result.split(": ")[1] for result in env.text().split(" + ")]
    assert (env.ok, kinds) == (
        True,
        ["ValidationError", "UnknownTool", "BadRequestError", "BadArguments", "TimeoutError"],
    )


def test_a_model_that_never_stops_calling_tools_fails(run):
    model = ScriptedModel(call_tool("weekday", day="2030-01-02"))
    model = model.replace(max_turns=3)
    env = run(Agent(model, tools=[weekday]), "x")
    assert (env.error.type, env.metadata.cost_usd) == ("MaxTurnsExceeded", cost_of(3))


HELPERS = {
    "agent": (lambda: echo("helper"), "helper(t)", 1),
    "chain": (lambda: Agent.chain(echo("a"), echo("b"), name="helper"), "b(a(t))", 2),
    "parallel": (lambda: Agent.parallel(echo("a"), echo("b"), name="helper"), "[a]\na(t)\n\n[b]\nb(t)", 2),
    "plan": (lambda: Plan(Step(echo("a")), name="helper"), "a(t)", 1),
    "pipeline": (lambda: Pipeline(step("a", agent=echo("a"), prompt="<{topic}>"), name="helper"), "a(<t>)", 1),
    "team": (lambda: team_of([assign("a"), DONE], echo("a"), name="helper"), "a(t)", 3),
    "pipe": (lambda: compose(echo("a"), echo("b")).as_tool("helper"), "b(a(t))", 2),
    "tool user": (lambda: caller(delegate("a"), tools=[echo("a")]).as_tool("helper"), "a(t)", 3),
    "judged": (lambda: MockAgent(["no", "yes"]).as_tool("helper", verify=lambda text: text == "yes"), "yes", 2),
}


@pytest.mark.parametrize("kind", HELPERS)
def test_any_composition_is_a_tool_and_its_cost_rolls_up(run, kind):
    build, answer, calls = HELPERS[kind]
    env = run(Agent.chain(caller(delegate("helper"), tools=[build()])), "x")
    assert (env.text(), env.metadata.cost_usd, list(env.steps)) == (answer, cost_of(2 + calls), ["caller"])


def test_a_pipeline_with_several_inputs_has_a_parameter_for_each(run):
    pipeline = Pipeline(step("s", agent=echo("s"), prompt="{a}-{b}"), name="pair", description="Joins two.")
    agent = caller(delegate("pair", a="1", b="2"), tools=[pipeline])
    assert run(agent, "x").text() == "s(1-2)"
    offered = agent.engine.requests[0].tools[0]
    assert (offered.description, offered.parameters["required"]) == ("Joins two.", ["a", "b"])


def test_a_tools_second_call_does_not_see_the_steps_of_its_first(run):
    branches = {"['x']": step("fresh", fn=lambda _: "fresh")}
    helper = Pipeline(step("route", prompt="{x}", router=lambda seen: list(seen), branches=branches), name="helper")
    model = ScriptedModel([delegate("helper"), delegate("helper"), "end"])
    run(Agent(model, tools=[helper]), "x")
    assert [exchange.results[0].text for exchange in model.requests[-1].exchanges] == ["fresh", "fresh"]


def test_a_retry_repeats_neither_earlier_turns_nor_a_sub_agent(key):
    helper = echo("helper")
    model = ScriptedModel([delegate("helper"), ValueError("once"), "end"])
    agent = Agent(model, tools=[helper])
    assert agent.submit("x", key=key).result(30).error.type == "ValueError"
    env = agent.submit("x", key=key).result(30)
    assert (env.text(), env.metadata.cost_usd, len(helper.calls), len(model.requests)) == ("end", cost_of(3), 1, 3)


def test_tools_that_a_model_could_not_use_are_refused():
    def needs_a_thread(thread: threading.Thread):
        return thread

    mistakes = {"without a name": [MockAgent("hi")], "named 'a'": [echo("a"), echo("a")], "must be": ["search"]}
    for says, tools in (mistakes | {"cannot fill in": [needs_a_thread]}).items():
        with pytest.raises(PlanCompileError, match=says):
            caller(tools=tools)
