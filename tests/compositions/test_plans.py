from datetime import date
from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel

from lazybridge_worker import (
    Agent,
    Envelope,
    Memory,
    Plan,
    PlanCompileError,
    PlanPaused,
    Step,
    Store,
    UsageError,
    from_agent,
    from_memory,
    from_parallel,
    from_parallel_all,
    from_prev,
    from_start,
    from_step,
    when,
)
from lazybridge_worker.testing import MockAgent
from tests.compositions.cast import broken, cost_of, echo, prompts, systems


class Colour(Enum):
    RED = "red"


class Line(BaseModel):
    colour: Colour
    due: date


class Order(BaseModel):
    lines: list[Line]


class Triage(BaseModel):
    kind: Literal["bug", "idea"] | None


ORDER = Order(lines=[Line(colour=Colour.RED, due=date(2030, 1, 2))])


def always(envelope):
    return True


def named(name, **options):
    return Step(echo(name), **options)


def pausing(times):
    """A step that stops the run the first few times that it is reached."""
    reached = []

    def gate(text):
        reached.append(text)
        if len(reached) <= times:
            raise PlanPaused("not yet")
        return text

    return gate


def test_a_linear_plan_is_a_chain(run):
    env = run(Agent(engine=Plan(Step(target=echo("a"), name="a"), Step(str.upper)), name="p"), "x")
    assert (env.text(), list(env.steps)) == ("A(X)", ["a", "upper"])


def test_sentinels_choose_a_steps_task_and_context(run):
    last, after = echo("d"), echo("e")
    steps = named("a"), named("b", task=from_start), named("c", task="{literal}")
    context = [from_prev, "note", from_step("b")]
    env = run(Plan(*steps, Step(last, task=from_step("a"), context=context, sources=["s"]), Step(after)), "x")
    assert env.text() == "e(d(a(x)))"
    assert (systems(last), systems(after)) == (["Context:\ns\n\nc({literal})\n\nnote\n\nb(x)"], [""])


def test_a_band_sees_the_state_before_it_and_hands_on_all_its_results(run):
    band = named("b", parallel=True), named("c", parallel=True)
    later = named("one", task=from_parallel("b")), named("all", task=from_parallel_all("b"))
    steps, folded = run(Plan(named("a"), *band, named("next"), *later), "x").steps, "[b]\nb(a(x))\n\n[c]\nc(a(x))"
    assert [steps[name].output for name in ("next", "one", "all")] == [
        f"next({folded})",
        "one(b(a(x)))",
        f"all({folded})",
    ]
    assert run(Plan(*band), "a(x)").text() == folded


def test_a_step_may_name_a_tool_of_its_agent(run):
    plan = Plan(Step("a"), Step("upper"), Step("renamed"))
    assert run(Agent(plan, tools=[echo("a"), str.upper, echo("b").as_tool("renamed")]), "x").text() == "b(A(X))"


@pytest.mark.parametrize(
    ("kind", "after", "visited"),
    [
        ("bug", "close", ["bug", "close"]),
        ("idea", "close", ["idea", "close"]),
        (None, "close", ["close"]),
        ("idea", None, ["idea", "close"]),
        ("bug", None, ["bug", "idea", "close"]),
        (None, None, ["bug", "idea", "close"]),
    ],
)
def test_a_route_jumps_and_after_branches_rejoins(run, kind, after, visited):
    predicates = {name: when.field("kind").equals(name) for name in ("bug", "idea")}
    for routing in ({"routes_by": "kind"}, {"routes": predicates}):
        first = Step(MockAgent(Triage(kind=kind)), name="triage", output=Triage, after_branches=after, **routing)
        assert list(run(Plan(first, named("bug"), named("idea"), named("close")), "x").steps) == ["triage", *visited]


def test_the_first_true_route_wins_and_its_target_gets_the_routers_output(run):
    plan = Plan(named("a", routes={"c": always, "b": always}), named("b"), named("c"))
    assert run(plan, "x").text() == "c(a(x))"


def test_a_backward_route_loops_until_max_iterations(run):
    def plan(**options):
        return Plan(named("a"), Step(str.strip, routes={"a": lambda env: env.text().count("a") < 3}), **options)

    assert run(plan(), "x").text() == "a(a(a(x)))"
    env = run(plan(max_iterations=4), "x")
    assert (env.error.type, env.payload) == ("MaxIterationsExceeded", "a(a(x))")


def test_an_error_can_be_routed(run):
    plan = Plan(Step(broken(), routes={"skipped": always, "rescue": when.errored()}), named("skipped"), named("rescue"))
    assert run(plan, "x").text() == "rescue(BadRequestError: refused)"


def test_a_raising_predicate_or_a_skipped_step_is_an_error_in_the_envelope(run):
    assert run(Plan(named("a", routes={"a": lambda env: 1 / 0})), "x").error.type == "ZeroDivisionError"
    env = run(Plan(named("a", routes={"c": always}), named("b"), named("c", task=from_step("b"))), "x")
    assert (env.error.type, "'b'" in env.error.message) == ("PlanRuntimeError", True)


def test_when_tests_a_field_of_the_payload():
    env, n, word = Envelope(payload={"n": 2, "word": "tea", "list": []}), when.field("n"), when.field("word")
    true = [n.equals(2), n.not_equals(3), n.in_([2]), n.not_in_([3]), n.greater_than(1), n.less_than(3)]
    true += [word.matches("^t"), word.not_empty(), when.field("list").empty(), when.field("absent").is_(None)]
    true += [when.payload(lambda payload: "n" in payload), when.envelope(always)]
    false = [n.equals(3), n.not_equals(2), n.in_([]), n.not_in_([2]), n.greater_than(2), n.less_than(2), n.empty()]
    false += [n.matches("2"), when.field("absent").greater_than(0), when.errored()]
    assert [bool(test(env)) for test in true + false] == [True] * len(true) + [False] * len(false)


def test_types_survive_hand_offs_writes_and_results(run):
    def first_line(order: Order) -> list[Line]:
        return order.lines[:1]

    store = Store()
    read = Step(MockAgent(ORDER), name="read", output=Order, writes="order")
    env = run(Agent(Plan(read, Step(first_line), Step(lambda lines: lines[0], input=list[Line])), store=store), "x")
    assert (env.payload, env.steps["first_line"].payload) == (ORDER.lines[0], ORDER.lines)
    assert env.steps["read"].payload == store.read("order") == ORDER
    assert env.to_dict()["parsed"] == {"colour": "red", "due": "2030-01-02"}


def test_a_value_that_cannot_be_checkpointed_fails_the_same_way_everywhere(run):
    assert run(Plan(Step(lambda text: object())), "x").error.type == "TypeError"


def test_from_agent_and_from_memory_read_what_an_agent_left(run):
    store, reader = Store(), echo("reader")
    plan = Plan(Step(reader, context=[from_agent("elsewhere")]), store=store)
    elsewhere = echo("elsewhere", store=store)
    run(plan, "x"), run(elsewhere, "y"), run(plan, "x")
    assert systems(reader) == ["", "Context:\nelsewhere(y)"]
    plan = Plan(Step(echo("a", memory=Memory())), named("b", task=from_memory("a")))
    assert run(plan, "x").text() == "b(User: x\nAssistant: a(x))"


def test_a_row_reads_its_own_output_and_history_and_no_other_rows(run_rows):
    early = echo("early")
    steps = Step(early, context=from_agent("a")), Step(echo("a", memory=Memory(), store=Store()), task=from_start)
    plan = Plan(*steps, named("said", task=from_agent("a")), named("heard", task=from_memory("a")))
    results = [(env.steps["said"].output, env.text()) for env in run_rows(plan, ["1", "2"])]
    assert results == [(f"said(a({row}))", f"heard(User: {row}\nAssistant: a({row}))") for row in "12"]
    assert systems(early) == ["", ""]


MISTAKES = {
    "named 'a'": lambda: Plan(named("a"), named("a")),
    "Wrap it in Step": lambda: Plan(echo("a")),
    "refers to 'z'": lambda: Plan(named("a", task=from_step("z"))),
    "'b', which has not run": lambda: Plan(named("a", context=from_step("b")), named("b")),
    "'a', which has not run": lambda: Plan(named("a", parallel=True), named("b", parallel=True, task=from_step("a"))),
    "refers to 'nowhere'": lambda: Plan(named("a", routes={"nowhere": always})),
    "which is parallel": lambda: Plan(named("a", routes={"b": always}), named("b", parallel=True)),
    "cannot route": lambda: Plan(named("a", parallel=True, routes={"b": always}), named("b")),
    "Keep one": lambda: Plan(named("a", routes={"a": always}, routes_by="kind")),
    "routes is .* names to functions": lambda: Plan(named("a", routes={"a": True})),
    "Literal field": lambda: Plan(named("a", output=Order, routes_by="lines")),
    "refers to 'idea'": lambda: Plan(named("a", output=Triage, routes_by="kind"), named("bug")),
    "but no routes=": lambda: Plan(named("a", after_branches="b"), named("b")),
    "a later step": lambda: Plan(named("a"), named("b", routes={"a": always}, after_branches="a")),
    "band's first step": lambda: Plan(named("a"), named("b", task=from_parallel_all("a"))),
    "takes Triage, but 'a' gives Order": lambda: Plan(named("a", output=Order), named("b", input=Triage)),
    "enclosing agent's tools": lambda: Agent(Plan(Step("search"))),
    "no Step targets": lambda: Agent(Plan(named("a")), tools=[always]),
    "memory of 'a'": lambda: Plan(named("a"), named("b", context=from_memory("a"))),
    "need a checkpoint_key": lambda: Plan(named("a"), resume=True),
    "max_iterations": lambda: Plan(named("a"), max_iterations=0),
    "store is a str": lambda: Plan(named("a"), store="plan.db"),
    "inside another": lambda: Agent.chain(Agent(Plan(named("a"), checkpoint_key="k"))),
}


@pytest.mark.parametrize("says", MISTAKES)
def test_a_mistake_is_refused_when_the_plan_is_built(says):
    with pytest.raises(PlanCompileError, match=says):
        MISTAKES[says]()


def test_resuming_repeats_only_the_paused_step_on_the_same_route(key):
    triage, idea = MockAgent(Triage(kind="bug"), output=Triage, name="triage"), echo("idea")
    steps = Step(triage, routes_by="kind", after_branches="close"), Step(pausing(1), name="bug"), Step(idea)
    plan = Plan(*steps, Step(lambda _: ORDER, name="close"), store=Store(), checkpoint_key=key, resume=True)
    agent = Agent(plan, name="desk")
    assert agent("x").error.type == "PlanPaused"
    for env in (agent("x"), agent("x"), agent.submit("x").result(30), agent.find(key).result(30)):
        assert (env.payload, env.steps["triage"].payload) == (ORDER, Triage(kind="bug"))
        assert (env.metadata.cost_usd, len(triage.calls), idea.calls) == (cost_of(1), 1, [])
    with pytest.raises(UsageError, match="different task"):
        agent("y")


def test_resuming_keeps_finished_branches_and_paid_drafts(key):
    sibling, gate = echo("sibling"), pausing(1)
    writer = MockAgent(["bad", "fine"], name="writer", verify=lambda text: text != "bad" and gate(text) == "fine")
    plan = Plan(Step(writer, parallel=True), Step(sibling, parallel=True), checkpoint_key=key)
    assert plan("x").error.type == "PlanPaused"
    env = plan("x")
    assert (env.text(), env.metadata.cost_usd) == ("[writer]\nfine\n\n[sibling]\nsibling(x)", cost_of(3))
    assert (len(writer.calls), len(sibling.calls)) == (2, 1)


def test_a_pending_step_that_was_renamed_still_runs(key):
    first = echo("a")
    assert not Plan(Step(first), Step(pausing(1), name="old"), checkpoint_key=key, resume=True)("x").ok
    assert Plan(Step(first), named("new"), checkpoint_key=key, resume=True)("x").text() == "new(a(x))"
    assert len(first.calls) == 1


def test_without_resume_a_finished_key_starts_anew(key):
    agent = echo("a")
    plan = Plan(Step(agent), checkpoint_key=key)
    assert [plan(task).text() for task in "xxy"] == ["a(x)", "a(x)", "a(y)"]
    assert prompts(agent) == list("xxy")


def test_fork_gives_each_task_a_checkpoint_of_its_own(key):
    agent = echo("a")
    plan = Plan(Step(agent), checkpoint_key=key, resume=True, on_concurrent="fork")
    for _ in range(2):
        assert [env.text() for env in plan.run_many(["x", "y"])] == ["a(x)", "a(y)"]
    assert len(agent.calls) == 2


@pytest.mark.parametrize("name", ["reserch", "later", "renamed"])
def test_from_agent_of_a_name_that_can_have_no_output_is_refused_before_any_spend(run_rows, name):
    first = echo("research")
    steps = Step(first, name="renamed"), named("write", context=from_agent(name)), Step(echo("later"))
    with pytest.raises(PlanCompileError, match=f"from_agent\\('{name}'\\)"):
        run_rows(Plan(*steps, store=Store()), ["x"])
    assert first.calls == []


def test_from_agent_reads_what_another_program_stored(tmp_path):
    echo("elsewhere", store=Store(tmp_path / "kept.db"))("y")
    plan = Plan(named("a", task=from_agent("elsewhere")), store=Store(tmp_path / "kept.db"))
    assert plan("x").text() == "a(elsewhere(y))"


def test_a_band_writes_all_of_its_results_or_none(run):
    def band(last, store):
        return Plan(named("a", parallel=True, writes="a"), Step(last, parallel=True, writes="b"), store=store)

    store = Store()
    assert (run(band(broken(), store), "x").ok, store.read_all()) == (False, {})
    assert (run(band(echo("b"), store), "x").ok, store.read_all()) == (True, {"a": "a(x)", "b": "b(x)"})
