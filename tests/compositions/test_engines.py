"""Engines do not change once built, and users can bring their own."""

import pickle
from dataclasses import dataclass

import pytest

from lazybridge_worker import Agent, LLMEngine, UsageError
from lazybridge_worker.models import Engine, PassingFault, Reply, StageError, ToolCall, Usage
from lazybridge_worker.testing import MockAgent, ScriptedModel


class Shouter(Engine):
    model = "shouter"

    def __init__(self, marks="!", system=""):
        self.marks, self.system, self._calls = marks, system, 0

    async def complete(self, request, on_text=None):
        self._calls += 1
        if request.prompt == "flaky" and self._calls == 1:
            raise PassingFault("Busy", "Later.")
        if request.prompt == "bad":
            raise StageError("Unusable", "No.", usage=Usage(3, 0, 0.5, 1))
        if request.tools and not request.exchanges:
            return Reply("", Usage(1, 1, 0.25, 1), [ToolCall("1", request.tools[0].name, '{"word": "a"}')], said="turn")
        text = request.exchanges[-1].results[0].text if request.exchanges else request.prompt
        return Reply(request.system + text.upper() + self.marks, Usage(1, 1, 0.25, 1))


def twice(word: str) -> str:
    return word * 2


@pytest.mark.parametrize("engine", [LLMEngine("gpt-5.5"), ScriptedModel("x"), Shouter()], ids=lambda each: each.model)
def test_an_engines_option_cannot_change_under_its_agent(engine):
    agent = Agent(engine)
    for name, value in (("system", "new"), ("model", "other"), ("max_turns", 2), ("max_tokens", 2)):
        with pytest.raises(UsageError, match=rf"engine\.replace\({name}=\.\.\.\)"):
            setattr(agent.engine, name, value)
    with pytest.raises(UsageError):
        del engine.system
    changed = engine.replace(system="new")
    assert (engine.system, changed.system) == ("", "new")
    assert Agent(changed).node.signature != agent.node.signature
    assert Agent(engine.replace(max_retries=1, rpm=5)).node.signature == agent.node.signature
    with pytest.raises(UsageError, match="max_turns is 0"):
        engine.replace(max_turns=0)


@pytest.mark.parametrize("name", ["engine", "tools", "verify", "output", "timeout", "name"])
def test_an_agents_option_cannot_change_once_it_is_built(name):
    for agent in (Agent("gpt-5.5"), MockAgent("x"), Agent.chain(twice)):
        with pytest.raises(UsageError, match=f"Build another, with {name}="):
            setattr(agent, name, None)


def test_options_are_copied_and_cannot_be_changed_from_inside():
    stop, body, headers = ["a"], {"options": {"names": ["x"]}}, {"X-A": "b"}
    engine = LLMEngine("gemini-3.5-flash", stop=stop, extra_body=body, extra_headers=headers)
    before = engine.identity()
    stop.append("b"), body["options"]["names"].append("y"), headers.clear()
    assert (engine.identity(), engine.extra_headers) == (before, {"X-A": "b"})
    assert engine.extra_body["options"]["names"] == ("x",)
    for mapping in (engine.extra_body, engine.extra_body["options"], engine.extra_headers):
        with pytest.raises(TypeError):
            mapping["new"] = "x"
    assert pickle.loads(pickle.dumps(engine)).identity() == engine.replace().identity() == before


def test_a_changed_copy_works_everything_out_again(standin):
    engine = LLMEngine("gpt-5.5", system="s", extra_body={"metadata": {"a": "b"}})
    engine.check()
    claude = engine.replace(model="claude-haiku-4-5")
    assert (claude.provider, claude.cost(100, 50), Agent(claude)("x").text()) == ("anthropic", 0.00035, "s(x)")
    assert standin.requests()[0]["metadata"] == {"a": "b"}


def test_an_engine_of_ones_own_has_tools_retries_and_costs(run):
    env = run(Agent(Shouter(system=">"), tools=[twice]), "x")
    assert (env.text(), env.metadata.cost_usd, env.metadata.model) == (">AA!", 0.5, "shouter")
    assert run(Agent(Shouter(), retry_delay=0), "flaky").text() == "FLAKY!"
    failed = run(Agent(Shouter()), "bad")
    assert (failed.error.type, failed.metadata.cost_usd) == ("Unusable", 0.5)


def test_a_batch_on_ones_own_engine_is_reused_until_the_engine_changes():
    def texts_and_calls(engine):
        return [each.text() for each in Agent(engine).batch(["a"], name="own").results()], engine._calls

    assert texts_and_calls(Shouter()) == (["A!"], 1)
    assert texts_and_calls(Shouter()) == (["A!"], 0)
    assert texts_and_calls(Shouter("?")) == (["A?"], 1)


@pytest.mark.parametrize("frozen", [False, True])
def test_an_engine_may_be_a_dataclass(run, frozen):
    @dataclass(frozen=frozen)
    class Constant(Engine):
        reply: str
        model: str = "constant"

        async def complete(self, request, on_text=None):
            return Reply(self.reply, Usage())

    assert run(Agent(Constant("a").replace(reply="b")), "x").text() == "b"
