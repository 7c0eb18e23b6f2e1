import json
import random

import pytest
from pydantic import BaseModel

from lazybridge_worker import Agent, Pipeline, Plan, PlanCompileError, Step, UsageError, from_prev, from_start, step
from lazybridge_worker.flow.fields import Field
from lazybridge_worker.testing import MockAgent, ScriptedModel
from tests.compositions.cast import echo, prompts


class Address(BaseModel):
    city: str


class Person(BaseModel):
    name: str
    score: float
    homes: list[Address]


ANN = Person(name="Ann", score=0.256, homes=[Address(city="Oslo")])
ROW = {"price": "3.5", "n": 1234, "zip": "007", "turns": ["hi", {"a b": None}], "user": {"name": "Bo", "output": 1}}


def shown(prompt):
    return Pipeline(step("shown", fn=str, prompt=prompt))


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("{price:.2f} {price:.0%} {price:.3} {price:.2s}|{price: .1f}", "3.50 350% 3.5 3.| 3.5"),
        ("{n:,} {n:08d} {n:x} {zip:>5} {zip:d}", "1,234 00001234 4d2   007 7"),
        ("{ price }", "3.5"),
        ("{n} { price } { nobody }", "1234 3.5 { nobody }"),
        ("{turns[0]} {turns[-1]} <{turns[1]['a b']}>", 'hi {"a b": null} <>'),
        ("{user.name} {user[name]} {user.output.name} {user[output]}", "Bo Bo Bo 1"),
        (
            r"\boxed{{price}} {price: number} {n, zip} p{width:50%}",
            r"\boxed{3.5} {price: number} {n, zip} p{width:50%}",
        ),
    ],
)
def test_braces_reach_into_data_and_format_it(run_rows, prompt, text):
    assert run_rows(shown(prompt), [ROW])[0].output == text


def test_a_typed_step_gives_its_fields_and_a_plain_one_its_name(run):
    pipeline = Pipeline(
        step("who", agent=MockAgent(ANN), prompt="{x}", output_schema=Person),
        step("nested", agent=Agent.chain(MockAgent(ANN, output=Person))),
        step("plain", agent=echo("plain")),
        step("end", fn=str, prompt="{who.name} {who.score:.1%} {who.output.homes[0].city} {nested.name} {plain.name}"),
    )
    assert run(pipeline, x="x").output == "Ann 25.6% Oslo Ann plain"


def test_a_dry_run_counts_the_steps_after_a_field():
    who = step("who", agent=MockAgent(ANN), output_schema=Person)
    assert Pipeline(who, step("end", agent=echo("end"), prompt="{who.score:.1f}")).dry_run(["a", "b"]).calls == 4


@pytest.mark.parametrize("prompt", ["{who.age}", "{who.homes[0].town}", "{who.name.first}", "{who.homes.city}"])
def test_a_field_that_the_type_lacks_is_refused_when_built(prompt):
    with pytest.raises(PlanCompileError, match="no "):
        Pipeline(step("who", agent=MockAgent(ANN, output=Person)), step("end", fn=str, prompt=prompt))


@pytest.mark.parametrize(
    "prompt",
    ["{turns[2]}", "{user.age}", "{user.__class__}", "{price.real}", "{zip[0]}", "{user:.2f}", "{n} {price:d}"],
)
def test_an_input_that_cannot_fill_a_late_step_pays_for_no_early_one(run_rows, prompt):
    first = echo("first")
    (env,) = run_rows(Pipeline(step("a", agent=first, prompt="{n}"), step("b", fn=str, prompt=prompt)), [ROW])
    assert (env.error.type, first.calls) == ("UnfilledTemplate", [])


UNFILLED = ["{{ price }}", "{{price}}", "{{ row.price | round }}", "{price!r}", "{price * 2}", "{price:money}"]
UNFILLED += ["{price:>999999999}", "{price:.999f}", "{price:5}", "{price.upper()}", "{Due date}", "{ Due date }"]
UNFILLED += ["{Due, date}", "{round(price, 2)}", "{price or 'free'}", "{price if price else 0}", "{% if price %}"]


@pytest.mark.parametrize("braces", UNFILLED)
def test_braces_that_name_a_column_and_cannot_be_filled_are_refused(run_rows, braces):
    agent = echo("a")
    with pytest.raises(UsageError, match=r"(?i)write \{(price|due_date)\}"):
        run_rows(Pipeline(step("a", agent=agent, prompt="{n} " + braces)), [ROW | {"Due, date": "May"}])
    assert agent.calls == []


@pytest.mark.parametrize("braces", ["{{ draft }}", "{draft!s}", "{draft|upper}"])
def test_braces_that_name_a_step_and_cannot_be_filled_are_refused(braces):
    with pytest.raises(PlanCompileError, match="step named 'draft'"):
        Pipeline(step("draft", fn=str), step("end", fn=str, prompt=braces))


def test_a_system_prompt_or_a_literal_task_may_not_name_a_column_or_an_earlier_step(run_rows):
    model, rows = ScriptedModel("ok", system="Write in {language} about {draft}."), [{"prompt": "x", "language": "da"}]
    for pipeline in Agent(model), Pipeline(step("a", agent=Agent(model), prompt="{prompt}")):
        with pytest.raises(UsageError, match=r"system prompt has \{language\}"):
            run_rows(pipeline, rows)
    with pytest.raises(UsageError, match="the step 'draft'"):
        run_rows(Agent.chain(echo("draft"), Agent(model)), ["x"])
    with pytest.raises(UsageError, match=r"prompt has \{language\}"):
        run_rows(Plan(Step(echo("a"), context="In {language}")), rows)
    assert model.requests == []


def test_examples_in_a_system_prompt_are_text(run_rows):
    system = r'End with \boxed{answer}, {"answer": 1}, {answer: number} or {other}.'
    model = ScriptedModel("ok", system=system)
    assert run_rows(Agent(model, name="other"), [{"prompt": "x", "answer": "1"}])[0].ok
    assert model.requests[0].system == system


def test_a_key_missing_from_a_later_row_fails_that_row():
    agent = echo("a")
    pipeline = Pipeline(step("a", agent=agent, prompt="{x}/{ y }"))
    rows = [{"x": 1, "y": 2}, {"y": 3}, {"x": 4}, {"X": 5, "y": None}]
    assert pipeline.dry_run(rows).calls == 2
    errors = [env.error and env.error.type for env in pipeline.batch(rows, progress=False).results()]
    assert (errors, sorted(prompts(agent))) == ([None, "MissingInput", "MissingInput", None], ["1/2", "5/"])


def test_braces_that_name_a_key_of_later_rows_alone_are_refused():
    with pytest.raises(UsageError, match="the input 'y'"):
        shown("{x} { y }").batch([{"x": 1}, {"x": 2, "y": 3}], progress=False)


def test_a_pipeline_that_never_reads_its_rows_is_refused(run_rows):
    agent = echo("a")
    constant = Pipeline(step("a", agent=agent, prompt="Summarise <text>."), step("b", fn=str))
    for deaf in constant, Agent.chain(constant, str.upper), Plan(Step(agent, task="Go."), Step(str.upper)):
        with pytest.raises(UsageError, match="No step reads the rows"):
            run_rows(deaf, ["x", "y"])
    assert agent.calls == []
    for reader in (
        Agent.parallel(constant, str.upper),
        Plan(Step(agent, task="Go.", context=from_prev)),
        Plan(Step(agent, task="Go."), Step(str.upper, task=from_start)),
        Pipeline(step("a", agent=agent, prompt="Go."), step("b", fn=str, prompt="{a} {prompt}")),
    ):
        assert run_rows(reader, ["x"])[0].ok


def test_templates_give_what_python_would_in_one_pass_and_leave_other_braces_alone():
    chance = random.Random(7)
    inert = [json.dumps({"a": {"b": 1}}), "{}", "{ z }", "{0}", "{a b}", "\\1 ", "%s", "$a", "é\n", "{a: 1}", "{z!r}"]
    active = ["{a}", "{b}", "{{ a }}", "{a.output}", "{first}", "{n:.2f}", "{nobody}"]
    for _ in range(300):
        a, b = ("".join(chance.choices(inert + active, k=3)) for _ in range(2))
        n, place = chance.choice([chance.randint(-(10**6), 10**6), chance.uniform(-1e4, 1e4)]), chance.randint(-2, 1)
        spec = "".join(map(chance.choice, (["", ">", "*^"], ["", "+"], ["", "9"], ["", ","], [".2f", ".0%", ".3e"])))
        meanings = {"{a}": a, "{ a }": a, "{b.output}": b, "{first.output}": b, "{first.name}": "first"}
        meanings |= {f"{{n:{spec}}}": format(n, spec), f"{{d.n:{spec}}}": format(n, spec), "{a:>40}": f"{a:>40}"}
        meanings |= {f"{{d.both[{place}]}}": [a, b][place], "{first:.4}": b[:4]}
        pieces = chance.choices([*inert, *meanings], k=chance.randint(1, 8))
        pipeline = Pipeline(step("first", fn=str, prompt="{b}"), step("second", fn=str, prompt="".join(pieces)))
        env = pipeline.run(a=a, b=b, n=chance.choice([n, str(n)]), d={"n": n, "both": [a, b]})
        assert env.output == "".join(meanings.get(piece, piece) for piece in pieces)


def test_any_template_is_built_or_refused_and_never_sends_a_named_column_unfilled():
    chance = random.Random(11)
    marks = [*"{{{}}}[].:!' ,0-", "price", "price", ".2f", "output", "name"]
    for _ in range(2000):
        prompt = "{n}" + "".join(chance.choices(marks, k=chance.randint(1, 8)))
        try:
            env = shown(prompt)(**ROW)
        except UsageError:
            continue
        assert env.error.type == "UnfilledTemplate" if env.error else "{price}" not in env.output.replace(" ", "")


def test_a_long_path_that_is_no_field_is_read_in_one_pass():
    assert Field.parse("{turns" + "[0]" * 90 + "!r}") is None
