"""The public API explains itself in an editor, and holds callers to what it says."""

import inspect
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import pytest

import lazybridge_worker
from lazybridge_worker import (
    Agent,
    AgentTeam,
    Envelope,
    Memory,
    ParallelAgent,
    Pipeline,
    Plan,
    Step,
    Store,
    TeamAgent,
    UsageError,
    compose,
    step,
    testing,
    when,
)
from lazybridge_worker.agents import keywords
from lazybridge_worker.agents.composable import BatchOptions
from lazybridge_worker.client.limits import LimitOptions, Limits
from lazybridge_worker.testing import MockAgent, ScriptedModel

PUBLIC = {name: getattr(module, name) for module in (lazybridge_worker, testing) for name in module.__all__}
PUBLIC |= {"compose(...)": compose(str.strip, str.upper), "when.field(...)": when.field("kind")}
MEMBER = TeamAgent("writer", "Writes", str.upper)


def definition_of(value):
    return value if inspect.isclass(value) or inspect.isfunction(value) else type(value)


def methods_of(kind):
    for name in dir(kind) if inspect.isclass(kind) else ():
        member = inspect.getattr_static(kind, name)
        member = member.func if isinstance(member, cached_property) else getattr(member, "fget", member)
        member = getattr(member, "__func__", member)
        if not name.startswith("_") and inspect.isfunction(member) and member.__module__.startswith("lazybridge_"):
            yield member


def test_every_public_name_and_method_has_a_docstring_of_its_own():
    definitions = {definition_of(value) for value in PUBLIC.values()}
    definitions |= {method for kind in definitions for method in methods_of(kind)}
    # A dataclass with no docstring is given its signature as one.
    bare = [each for each in definitions if not each.__doc__ or each.__doc__.startswith(f"{each.__name__}(")]
    assert [each.__qualname__ for each in bare] == []


def test_names_that_are_imported_late_are_listed_for_completion():
    assert set(lazybridge_worker.__all__) <= set(dir(lazybridge_worker))


def test_mypy_accepts_the_good_uses_and_rejects_each_bad_one():
    root = Path(__file__).parents[2]
    command = [sys.executable, "-m", "mypy", "tests/unit/typed_uses.py"]
    checked = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


@pytest.mark.parametrize(
    ("options", "function", "others"),
    [
        (
            keywords.ModelAgentOptions,
            Agent,
            {"engine", "model", "llm", "output", "version", "allow_dangerous_native_tools"},
        ),
        (keywords.ParallelOptions, ParallelAgent, {"branches"}),
        (BatchOptions, Agent.batch, {"self", "rows"}),
        (LimitOptions, Limits, set()),
    ],
)
def test_keywords_that_are_passed_on_match_those_that_are_taken(options, function, others):
    assert options.__annotations__.keys() == inspect.signature(function).parameters.keys() - others


@pytest.mark.parametrize(
    ("built", "option"),
    [
        (Plan(Step(str.upper)), "steps"),
        (Plan(Step(str.upper)), "max_iterations"),
        (Pipeline(step("a", fn=str.upper)), "name"),
        (AgentTeam(coordinator=ScriptedModel(""), agents=[MEMBER]), "agents"),
        (compose(str.strip, str.upper), "name"),
    ],
)
def test_what_is_built_refuses_assignment(built, option):
    with pytest.raises(UsageError, match=f"{option} cannot change"):
        setattr(built, option, None)


@pytest.mark.parametrize(
    ("build", "says"),
    [
        (lambda: Agent(str.upper, verfy=3), "Did you mean verify="),
        (lambda: Agent("gpt-5", temperature=0), "Give it to LLMEngine"),
        (lambda: Agent("gpt-5", tools="search"), "tools is 'search'. It must be a list"),
        (lambda: Agent("gpt-5", llm="gpt-5"), "only one of them"),
        (lambda: Agent(str.upper, prompt="Be brief."), "prompt= cannot"),
        (lambda: Agent(str.upper, queue="gpu\n"), "queue is"),
        (lambda: Agent(str.upper).run_many(["a"], concurrency="2"), "concurrency is '2'"),
        (lambda: Agent(str.upper).resume("first", max_cots=1), "Did you mean max_cost="),
        (lambda: Step(str.upper, parallel="no"), "parallel is 'no'"),
        (lambda: TeamAgent("writer", "Writes", str.upper, "prose"), "capabilities is 'prose'"),
        (lambda: Memory(max_turns=0), "max_turns is 0"),
        (lambda: Limits(max_cost=True), "max_cost is True"),
    ],
)
def test_a_wrong_option_is_refused_by_name(build, says):
    with pytest.raises(UsageError, match=says):
        build()


@pytest.mark.parametrize("keyword", ["store", "memory", "mcps"])
def test_an_address_in_the_wrong_place_is_not_repeated(keyword):
    with pytest.raises(UsageError, match=keyword) as refused:
        Agent("gpt-5", **{keyword: "postgresql://me:hunter2@localhost/db"})
    assert "hunter2" not in str(refused.value)


def test_a_store_takes_a_path_as_well_as_text(tmp_path):
    Store(tmp_path / "values.db").write("kept", 1)
    assert Store(str(tmp_path / "values.db")).read("kept") == 1


def test_prompt_sets_the_system_prompt_of_one_agent_alone():
    model = ScriptedModel(lambda request: request.system, system="Shared.")
    brief, usual = Agent(llm=model, prompt="Be brief."), Agent(llm=model)
    assert (brief("x").text(), usual("x").text()) == ("Be brief.", "Shared.")
    assert brief.node.signature == Agent(model.replace(system="Be brief.")).node.signature


def test_a_team_member_serves_as_a_step_under_its_own_name():
    scorer = TeamAgent("scorer", "Scores", MockAgent({"*": {"points": 3}}, output=dict[str, int]))
    assert Pipeline(step("a", agent=MEMBER, prompt="on {topic}")).run(topic="tides").output == "ON TIDES"
    for composition in (Agent.chain(MEMBER, scorer), Plan(Step(MEMBER), Step(scorer))):
        result = composition("tides")
        assert (result.steps["writer"].output, result.steps["scorer"].payload) == ("TIDES", {"points": 3})


def test_a_function_may_say_what_its_envelope_holds():
    def count(text: str) -> Envelope[list[int]]:
        return Envelope(payload=[len(text)])

    assert Agent(count)("tides").payload == [5]
