"""Agent.map, Agent.sample, keep, Skip and majority."""

import asyncio
import json
from dataclasses import dataclass
from datetime import date
from itertools import count

import pytest
from pydantic import BaseModel, field_validator
from typing_extensions import TypedDict

from lazybridge_worker import (
    Agent,
    Pipeline,
    Plan,
    PlanCompileError,
    Session,
    Skip,
    Step,
    keep,
    majority,
    step,
    when,
)
from lazybridge_worker.flow import mapping, planner
from lazybridge_worker.testing import MockAgent
from tests.compositions.cast import broken, caller, cost_of, delegate, echo, prompts, systems


def words(text: str) -> list[str]:
    return text.split()


def letters(text: str) -> list[str]:
    return list(text)


def join(parts: list[str]) -> str:
    return "+".join(parts)


def is_short(text):
    return len(text) < 4


def drop(text):
    raise Skip(f"no use for {text}")


def counting(name="counter"):
    """Each call has another answer, as a real model's does."""
    numbers = count(1)
    return MockAgent(lambda prompt: f"{prompt}{next(numbers)}", name=name)


def texts(batch):
    return [result.text() for result in batch.results()]


class Person(BaseModel):
    name: str
    born: date = date(2000, 1, 1)

    @field_validator("name")
    @classmethod
    def titled(cls, name):
        return f"Dr {name}"


class Team(BaseModel):
    people: list[Person]


def test_each_item_keeps_its_place_its_steps_and_its_cost(run):
    result = run(Agent.chain(words, Agent.map(Agent.chain(echo("a"), echo("b"))), join), "x y z")
    assert result.text() == "b(a(x))+b(a(y))+b(a(z))"
    assert result.metadata.cost_usd == result.steps["map"].metadata.cost_usd == cost_of(6)
    items = result.steps["map"].items
    assert [(item.task, item.steps["a"].output, item.output) for item in items] == [
        (word, f"a({word})", f"b(a({word}))") for word in "xyz"
    ]
    assert items[0].metadata.cost_usd == cost_of(2)
    assert result.steps["map"].payload == [item.output for item in items]


def test_maps_nest_and_an_empty_list_makes_no_call(run):
    inner = echo("e")
    result = run(Agent.map(Agent.map(Agent.map(inner))), [[["a", "b"], []], [["a"]], []])
    assert result.payload == [[["e(a)", "e(b)"], []], [["e(a)"]], []]
    assert result.items[0].items[0].items[1].steps["e"].output == "e(b)"
    assert result.to_dict()["items"][1]["items"][0]["input"] == '["a"]'
    assert len(inner.calls) == 3


def test_an_item_of_a_pipeline_fills_its_templates_and_sees_only_its_own_steps(run):
    each = Pipeline(step("hi", agent=echo("e"), prompt="{name}"), step("all", fn=str, prompt="{hi} {age}"))
    outer = Pipeline(step("each", agent=Agent.map(each), prompt="{people}"), step("last", fn=str, prompt="{each[1]}"))
    result = run(outer, people=[{"name": "Al", "age": 3}, {"name": "Bo", "age": 4}])
    assert (result.steps["each"].payload, result.text()) == (["e(Al) 3", "e(Bo) 4"], "e(Bo) 4")


def test_a_pipelines_function_may_make_the_list(run):
    pipeline = Pipeline(step("w", fn=words), step("m", agent=Agent.map(str.upper)), step("j", fn=join))
    assert run(pipeline, 'it\'s "so"').text() == 'IT\'S+"SO"'


def test_a_map_is_a_tool_too(run):
    tool = Agent.chain(words, Agent.map(echo("e")), join).as_tool("each")
    assert run(caller(delegate("each", task="a b"), tools=[tool]), "go").text() == "e(a)+e(b)"


def test_typed_items_are_validated_once_from_end_to_end(run):
    def same(person: Person) -> Person:
        return person

    def names(people: list[Person]) -> str:
        return ", ".join(f"{person.name} {person.born.year}" for person in people)

    team = MockAgent({"*": {"people": [{"name": "Al"}, {"name": "Bo"}]}}, output=Team)
    result = run(Agent.chain(team, Agent.map(same, over="people"), names), "who")
    assert result.text() == "Dr Al 2000, Dr Bo 2000"
    assert [type(person) for person in result.steps["map"].payload] == [Person, Person]


def test_a_list_parameter_has_its_items_in_the_type_that_it_declares():
    def total(numbers: list[int]) -> int:
        return sum(numbers)

    assert Agent.chain(Agent.map(len), join)(["a", "bc"]).text() == "1+2"
    assert Agent.chain(Agent.map(str.strip), total)([" 1", "2 "]).payload == 3
    assert Agent(total)("one, two").error.type == "NotAList"


def test_over_names_a_column_or_a_field_inside_one(run_rows):
    rows = [{"id": 1, "book": {"pages": ["a", "b"]}, "tags": ["t"]}]
    assert run_rows(Agent.map(str.upper, over="book.pages"), rows)[0].payload == ["A", "B"]
    assert run_rows(Agent.map(str.upper, over="tags"), rows)[0].payload == ["T"]


@pytest.mark.parametrize(
    ("over", "task", "advice"),
    [
        (None, "see [1]", "output=list"),
        (None, {"a": [1]}, "over="),
        ("b.c", {"b": {"a": [1]}}, "Its fields are 'a'"),
        ("a", {"a": "xyz"}, "not a list"),
    ],
)
def test_what_is_not_a_list_fails_with_the_next_step_and_no_call(over, task, advice):
    agent = echo("e")
    error = Agent.map(agent, over=over)(task).error
    assert (error.type, advice in error.message, agent.calls) == ("NotAList", True, [])


@pytest.mark.parametrize(
    "build",
    [
        lambda: Agent.map(str, on_error="ignore"),
        lambda: Agent.map(str, concurrency_limit=-1),
        lambda: Agent.map(str, over=""),
        lambda: Agent.map([str]),
        lambda: Agent.sample(str, 0),
        lambda: Agent.sample(str, 10**9),
        lambda: keep(MockAgent("x", output=Person)),
    ],
)
def test_a_mistake_is_refused_when_it_is_built(build):
    with pytest.raises(PlanCompileError):
        build()


def test_an_inserted_item_is_all_that_is_paid_for_and_equal_items_are_distinct(key):
    model = counting()

    def answers(*items):
        pipeline = Agent.chain(lambda _: items, Agent.map(model), join)
        return texts(pipeline.batch(["doc"], name=key))[0].split("+")

    before = answers("a", "b", "a")
    after = answers("new", "a", "b", "a", "a")
    assert after[1:4] == before
    assert (len(set(after)), sorted(prompts(model)[3:])) == (5, ["a", "new"])


def test_a_rerun_pays_only_for_the_items_that_failed(key):
    replies = iter([ValueError("once"), "b!"])
    model = MockAgent(lambda prompt: next(replies) if prompt == "b" else prompt, name="m")
    batch = Agent.chain(words, Agent.map(Agent.chain(model, keep(is_short)))).batch(["a b long"], name=key)
    (result,) = batch.results()
    assert (result.error.stage, [item.ok for item in result.items]) == ("map.m", [True, False, False])
    assert (texts(batch.resume()), sorted(prompts(model))) == (['["a", "b!"]'], ["a", "b", "b", "long"])


def test_on_error_skip_drops_the_item_and_says_so(run):
    def number(text):
        return int(text)

    result = run(Agent.map(number, on_error="skip"), ["1", "x", "3"])
    assert (result.payload, result.detours) == ([1, 3], ("item failed at number",))
    assert result.items[1].skip_reason.startswith("ValueError: invalid literal")


def test_an_outage_is_never_taken_for_a_bad_item(standin):
    standin.configure(account="revoked")
    agent = Agent.map(Agent("gpt-5-mini"), on_error="skip")
    assert agent(["a", "b"]).error.type == "AuthenticationError"


def test_the_limit_on_items_under_way_holds(run):
    state = {"now": 0, "most": 0}

    async def slow(text):
        state["now"] += 1
        state["most"] = max(state["most"], state["now"])
        await asyncio.sleep(0.02)
        state["now"] -= 1
        return text

    assert len(run(Agent.map(slow, concurrency_limit=3), list("abcdefghij")).payload) == 10
    assert state["most"] == 3


def test_a_judge_of_the_whole_list_gives_each_item_its_feedback():
    model = MockAgent(["a", "b", "A", "B"])
    result = Agent.map(model, concurrency_limit=1, verify=lambda text: text.isupper() or "Shout.")(["x", "y"])
    assert result.payload == ["A", "B"]
    assert ["Shout." in system for system in systems(model)] == [False, False, True, True]


def test_too_many_items_are_refused_before_their_calls(monkeypatch, run):
    monkeypatch.setattr(mapping, "MOST_ITEMS", 5)
    monkeypatch.setattr(planner, "MOST_ITEMS", 5)
    model, session = echo("e"), Session()
    for agent, task in (Agent.map(model), list("abcdef")), (Agent.map(Agent.map(model), session=session), [[1, 2]] * 2):
        error = run(agent, task).error
        assert (error.type, "It has 6 items" in error.message, model.calls) == ("TooManyItems", True, [])
    assert "TooManyItems" in session.events[-1].payload["error"]


# Dropping


def test_a_dropped_item_leaves_the_list_and_pays_for_nothing_more(run):
    later = echo("later")
    result = run(Agent.map(Agent.chain(keep(is_short), later)), ["a", "too long", "b"])
    assert (result.ok, result.payload, len(later.calls)) == (True, ["later(a)", "later(b)"], 2)
    assert [item.skip_reason for item in result.items] == [None, "is_short did not keep it.", None]


def test_keep_takes_typed_values_columns_and_agents(run_rows):
    def is_old(person: Person, year: int):
        return person.born.year < year

    person = MockAgent({"*": {"name": "Al"}}, output=Person)
    judge = MockAgent(["Perhaps.", "true"], name="judge")
    rows = [{"prompt": "who", "year": 2001}, {"prompt": "who", "year": 1999}]
    kept, dropped = run_rows(Agent.chain(person, keep(is_old), keep(judge)), rows)
    assert (kept.payload.name, dropped.skipped, len(judge.calls)) == ("Dr Al", True, 2)


def test_keep_never_takes_an_envelope_for_true():
    no, prose = MockAgent("false", output=bool), MockAgent("no")
    assert keep(lambda text: no(text))("x").skipped
    assert keep(lambda text: prose(text))("x").error.type == "TypeError"


@pytest.mark.parametrize(
    "around",
    [
        lambda other: Agent(drop, fallback=other),
        lambda other: Agent(drop, verify=other),
        lambda other: Agent(str, verify=drop, fallback=other),
        lambda other: Agent(str, output_validator=drop, fallback=other),
        lambda other: Plan(Step(drop, routes={"other": when.errored()}), Step(other)),
        lambda other: Agent.chain(Agent.parallel(broken(), drop), fallback=other),
        lambda other: Agent.chain(caller(delegate("drop", text="x"), tools=[drop]), other),
        lambda other: Agent.chain(lambda text: Agent(drop)(text), other),
    ],
    ids=["fallback", "judge", "in a judge", "validator", "route", "parallel", "tool", "inner call"],
)
def test_a_skip_is_no_failure_and_sets_nothing_off(around, run):
    other = echo("other")
    result = run(around(other), "x")
    assert (result.skipped, result.skip_reason, result.error, result.ok) == (True, "no use for x", None, False)
    assert (result.text(), result.payload, result.detours, other.calls) == ("", None, (), [])


def test_a_skipped_row_is_counted_and_not_retried(key):
    asked = []

    def check(text):
        asked.append(text)
        return drop(text) if text == "bad" else text

    batch = Agent.chain(check, echo("e")).batch(["good", "bad"], name=key)
    status = batch.wait(30)
    assert (status.state, status.done, status.skipped, status.failed, status.waiting) == ("finished", 1, 1, 0, 0)
    assert (status.errors, [stage.done for stage in status.stages]) == ([], [2, 1])
    assert (batch.resume().wait(30).skipped, sorted(asked)) == (1, ["bad", "good"])
    found = [(each["status"], each["output"], each["error"], each["skip_reason"]) for each in batch.records()]
    assert found == [("done", "e(good)", None, None), ("skipped", None, None, "no use for bad")]
    assert (batch.show(2).status, batch.show(2).error, batch.show(2).skip_reason) == ("skipped", None, "no use for bad")


# Samples


def test_raising_the_count_pays_only_for_the_new_samples(key):
    model = counting()
    three, five = (json.loads(texts(Agent.sample(model, n).batch(["q"], name=key))[0]) for n in (3, 5))
    assert (five[:3], len(set(five)), len(model.calls)) == (three, 5, 5)


def test_each_sample_of_a_pipeline_has_the_rows_columns(run_rows):
    pipeline = Pipeline(step("s", agent=echo("e"), prompt="{a}{b}"))
    assert run_rows(Agent.sample(pipeline, 2), [{"a": 1, "b": 2}])[0].payload == ["e(12)", "e(12)"]


@pytest.mark.parametrize(
    ("answers", "winner"),
    [
        (["b", "a", "a ", "c"], "a"),
        (["b", "a", "a", "b"], "b"),
        ([True, 1, 1.0, "1"], 1),
        ([{"a": 0}, {"a": 1, "b": [2]}, {"b": [2.0], "a": 1}], {"a": 1, "b": [2]}),
        ([3, None, None], None),
    ],
)
def test_majority_counts_by_value_and_a_tie_goes_to_the_first(answers, winner):
    assert repr(Agent(majority)(answers).payload) == repr(winner)


def test_typed_answers_vote_by_value_and_the_winner_keeps_its_type(run):
    replies = ['{"name": "Al"}', '{"name":"Bo"}', '```json\n{"born": "2000-01-01", "name": "Bo"}\n```']
    solver = MockAgent(replies, output=Person)
    assert run(Agent.chain(Agent.sample(solver, 3), majority), "who").payload == Person(name="Bo")


def test_a_vote_with_no_answers_skips_its_row():
    assert Agent.chain(Agent.sample(drop, 2), majority)("q").skip_reason == "There are no answers to vote on."


# Watching and estimating


def test_items_share_a_line_of_status_and_are_told_apart_in_a_trace(key):
    each = Agent.chain(keep(is_short), letters, Agent.map(echo("e")))
    batch = Agent.chain(words, Agent.map(each)).batch(["ab long c"], name=key)
    stages = [(stage.name, stage.done, stage.rejections) for stage in batch.wait(30).stages]
    assert stages == [("words", 1, 0), ("map.is_short", 3, 1), ("map.letters", 2, 0), ("map.map.e", 3, 0)]
    calls = [(call.item, call.input) for call in batch.show(1).calls if call.stage in ("words", "map.map.e")]
    assert sorted(calls) == [("", "ab long c"), ("1.1", "a"), ("1.2", "b"), ("3.1", "c")]
    assert [name for name in next(batch.records()) if name.endswith(".output")] == ["words.output", "map.output"]


def test_events_and_verbose_say_which_item(run, capsys):
    session = Session()
    run(Agent.map(Agent.chain(keep(is_short), echo("e")), session=session, verbose=True), ["long", "a"])
    replies = [event.payload for event in session.events if event.type == "model_response"]
    assert [(reply["item"], reply["output"]) for reply in replies] == [((2,), "e(a)")]
    printed = capsys.readouterr().out
    assert "skipped (item 1): is_short did not keep it." in printed
    assert "e  model=mock  item 2]" in printed


def test_a_stream_gives_the_list_whole_and_ends_well_for_a_skip():
    async def pieces(agent, task):
        return [piece async for piece in agent.stream(task)]

    assert asyncio.run(pieces(Agent.map(echo("e")), ["a b", "c"])) == ['["e(a b)", "e(c)"]']
    last = list(Agent(drop).submit("x").stream())[-1]
    assert (last.type, last.payload["skip_reason"]) == ("run_completed", "no use for x")


def test_a_dry_run_counts_known_items_and_says_what_it_assumes_of_others(key):
    model = echo("e")
    assert Agent.map(Agent.chain(keep(is_short), model)).dry_run(['["a", "b", "c"]']).calls == 3
    assert Agent.chain(Agent.sample(model, 5), majority).dry_run(["q", "r"]).calls == 10
    pipeline = Agent.chain(words, Agent.map(model), join)
    unknown = pipeline.dry_run(["a b"], name=key)
    assert (unknown.calls, "10 items" in unknown.basis, model.calls) == (10, True, [])
    pipeline.batch(["a b"], name=key).wait(30)
    edited = Agent.chain(words, Agent.map(Agent.chain(model, echo("f")))).dry_run(["a b"], name=key)
    assert (edited.reused, edited.calls) == (2, 2)


def test_a_budget_stops_a_row_between_its_items(key):
    model = echo("e")
    batch = Agent.map(model).batch([json.dumps(list(range(60)))], name=key, max_cost=0.02)
    status = batch.wait(30)
    assert (status.state, 20 <= len(model.calls) <= 22) == ("paused", True)
    assert len(next(batch.resume(max_cost=None).results()).payload) == len(model.calls) == 60


@dataclass
class Box:
    side: int


class Sides(TypedDict):
    side: int


@pytest.mark.parametrize(
    ("hint", "item", "given"),
    [
        (int, 2, 2),
        (float, 2, 2.0),
        (bool, False, False),
        (dict, {"side": 2}, {"side": 2}),
        (dict[str, float], {"side": 2}, {"side": 2.0}),
        (Sides, {"side": "2"}, {"side": 2}),
        (Box, {"side": 2}, Box(2)),
        (str | int, 2, "2"),
    ],
)
def test_an_item_has_the_type_that_its_function_is_annotated_with(hint, item, given):
    def spell(value: hint):
        return repr(value)

    assert Agent.map(spell)([item]).payload == [repr(given)]


def test_a_row_that_is_skipped_since_all_its_samples_failed_says_so(key):
    def broken(text):
        raise ValueError("no")

    batch = Agent.chain(Agent.sample(broken, 2, on_error="skip"), majority).batch(["a"], name=key)
    assert batch.wait(30).detoured == 1
    (record,) = batch.records()
    assert (record["status"], record["detours"]) == ("skipped", "item failed at sample.broken")
