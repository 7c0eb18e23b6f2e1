"""A typed value is validated once, and comes back from a checkpoint as it went in."""

import json
import math
import random
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum, StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy
import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    HttpUrl,
    PrivateAttr,
    RootModel,
    SecretStr,
    field_serializer,
    field_validator,
    model_validator,
)

from lazybridge_worker import Agent, ContentGuard, GuardAction, Plan, Step, Store, when
from lazybridge_worker.errors import StageError
from lazybridge_worker.flow.payloads import decode, encode, kind_of
from lazybridge_worker.testing import MockAgent
from tests.compositions.cast import caller, delegate

validated = []


class Percent(BaseModel):
    score: float = Field(ge=1)

    @field_validator("score")
    @classmethod
    def scale(cls, score):
        validated.append(score)
        return score / 100


class Report(BaseModel):
    parts: list[Percent]
    title: str = Field("", alias="Title")

    @model_validator(mode="after")
    def mark(self):
        self.title += "!"
        return self


class Animal(BaseModel):
    weight: float = 1.0
    extra: Any = None


class Dog(Animal):
    tricks: int


class Hidden(BaseModel):
    shown: str = ""
    kept: str = Field("", exclude=True)
    _count: int = PrivateAttr(0)


class Price(BaseModel):
    amount: float

    @field_validator("amount")
    @classmethod
    def from_cents(cls, cents):
        return cents / 100

    @field_serializer("amount")
    def to_cents(self, amount):
        return amount * 100


class Page(BaseModel):
    url: HttpUrl
    path: Path


@dataclass(slots=True)
class Box:
    side: int
    area: int = field(init=False)

    def __post_init__(self):
        self.side += 1
        self.area = self.side**2


class Point(NamedTuple):
    x: int
    y: Any


class Colour(StrEnum):
    RED = "red"


class Paint(BaseModel, use_enum_values=True):
    colour: Colour


class Size(Enum):
    BIG = (1, 2)


def test_validators_run_once_however_the_value_is_reached(run):
    def keep(given: Percent) -> Percent:
        return given

    def several(given: Percent):
        return [given]

    store, scorer = Store(), MockAgent('{"score": 80}', output=Percent, output_validator=lambda given: given)
    plan = Plan(
        Step(scorer, name="score", writes="score", routes={"keep": when.field("score").equals(0.8)}),
        Step(keep, output=Percent),
        Step(several),
        Step(lambda given: given[0], name="first", input=list[Percent]),
        store=store,
    )
    validated.clear()
    env = run(Agent(plan, output=Percent), "x")
    scores = env.payload.score, env.metadata.parsed.score, env.steps["score"].payload.score, store.read("score").score
    assert (scores, env.text(), env.to_dict()["parsed"]) == ((0.8,) * 4, '{"score":0.8}', {"score": 0.8})
    assert validated == [80]


def test_nested_and_annotated_validators_run_once(run):
    report = run(MockAgent('{"parts": [{"score": 80}], "Title": "a"}', output=Report), "x").payload
    assert (report.parts[0].score, report.title) == (0.8, "a!")
    assert run(MockAgent("[80]", output=list[Annotated[float, AfterValidator(lambda n: n / 100)]]), "x").payload == [
        0.8
    ]


def test_a_retry_is_told_the_parse_error(run):
    agent = MockAgent(['{"score": 80,}', '{"score": 80}'], output=Percent)
    assert run(agent, "x").payload.score == 0.8
    assert "Expecting property name" in agent.calls[1].system or "trailing comma" in agent.calls[1].system


def counted():
    hidden = Hidden(kept="k")
    hidden._count = 3
    return hidden


VALUES = [
    *(Dog(tricks=2), Animal(weight=math.inf), Animal(extra=Dog(tricks=1)), counted(), Price(amount=250), Box(1)),
    *(Page(url="http://a.example", path="a/b"), RootModel[list[int]]([1]), Point(1, (2,)), Colour.RED, Size.BIG),
    *({(1, 2): "a"}, {1: "a", "1": "b"}, {"a": (1, {2})}, frozenset({"a", 1}), Counter("aab"), [Decimal("1.10"), b"x"]),
    *(
        date(2030, 1, 2),
        [datetime(2030, 1, 2, tzinfo=UTC), timedelta(1)],
        {Colour.RED: [Colour.RED]},
        [HttpUrl("http://a.example")],
        2**70,
        True,
    ),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_what_comes_back_is_what_went_in(value):
    back = Agent(lambda _: value, version="1").submit("x").result(30).payload
    assert (back, type(back)) == (value, type(value))


def test_values_come_back_in_a_process_that_has_not_seen_them():
    program = (
        f"import json, sys; from {__name__} import VALUES, decode; "
        "assert [decode(*each) for each in json.load(sys.stdin)] == VALUES"
    )
    stored = json.dumps([encode(value) for value in VALUES])
    subprocess.run([sys.executable, "-c", program], input=stored, text=True, check=True, cwd=Path(__file__).parents[2])


def test_a_subclass_keeps_its_fields_where_its_base_was_declared(run):
    def fetch(_) -> Animal:
        return Dog(tricks=2, weight=math.nan)

    def show(animal: Animal):
        return f"{type(animal).__name__} {animal.tricks} {animal.weight}"

    env = run(Agent.chain(fetch, show), "x")
    assert (env.text(), json.loads(env.steps["fetch"].text())["tricks"]) == ("Dog 2 nan", 2)


def test_the_text_of_a_dataclass_has_its_subclass_fields():
    @dataclass
    class Crate(Box):
        label: str

    assert json.loads(encode([Crate(1, "a")], kind_of(list[Box]))[0]) == [{"side": 2, "area": 4, "label": "a"}]


def test_numpy_scalars_come_back_as_the_numbers_that_equal_them():
    assert decode(*encode(numpy.float32(0.5))) == 0.5
    assert encode({"n": numpy.int64(3), "b": numpy.bool_(True)}) == ('{"n": 3, "b": true}', "json")
    assert decode(*encode({numpy.int64(3): (numpy.float64("inf"),)})) == {3: (math.inf,)}


@pytest.mark.parametrize(
    ("value", "name"),
    [({"a": numpy.zeros(2)}, "ndarray"), (Animal(extra=SecretStr("s")), "SecretStr"), ([iter([1])], "list_iterator")],
)
def test_what_would_not_come_back_is_refused_by_name(value, name):
    with pytest.raises(StageError, match=f"holds a {name} cannot be checkpointed.*Turn the {name} into"):
        encode(value)


def test_a_tool_may_return_what_only_the_model_reads(run):
    def look():
        return {"key": SecretStr("s")}

    assert run(caller(delegate("look")._replace(arguments="{}"), tools=[look]), "x").text() == '{"key": "**********"}'


def test_a_guard_that_rewrites_a_value_leaves_nothing_of_the_old_one(run):
    guard = ContentGuard(output_fn=lambda text: GuardAction.modify(text.replace("secret", "***")))
    assert run(Agent(lambda _: {"a": ("secret",)}, guard=guard), "x").payload == {"a": ["***"]}


def test_a_later_function_runs_again_when_only_a_hidden_field_changes(key):
    def read(hidden: Hidden):
        return hidden.kept

    for kept in ("old", "new"):
        chain = Agent.chain(Agent(lambda _, kept=kept: Hidden(kept=kept), name="make", version=kept), read)
        assert [env.text() for env in chain.batch(["x"], name=key, progress=False).results()] == [kept]


def test_stored_text_never_drifts_and_still_loads():
    assert encode({"a": [1, math.nan, "é"]}) == ('{"a": [1, NaN, "é"]}', "json")
    assert encode(Animal()) == ('{"weight":1.0,"extra":null}', kind_of(Animal))
    assert encode({"day": date(2030, 1, 2), "pair": (1, 2)})[0] == '{"day": "2030-01-02", "pair": [1, 2]}'
    assert decode('{"score":0.8}', kind_of(Percent)).score == 0.8
    assert decode('{"colour":"red"}', kind_of(Paint)).colour.__class__ is str
    assert decode('{"amount":250.0}', kind_of(Price)).amount == 2.5


def test_stored_text_can_make_no_instance_of_any_other_class():
    exact = json.dumps(["object", ["subprocess", "Popen", None, [["dict", []]]]])
    assert decode("{}", f"json\n{exact}") == {}


def test_any_nesting_of_values_comes_back():
    chance = random.Random(0)
    keys = [1, "1", None, 0.5, (1, "a"), Colour.RED, date(2030, 1, 2)]

    def value(depth):
        if not depth:
            return chance.choice([*keys, math.nan, False, Box(2), Percent(score=5), {3}])
        one, other = value(depth - 1), value(chance.randrange(depth))
        return chance.choice(
            [[one, other], (one,), {chance.choice(keys): one}, Point(1, one), Dog(tricks=1, extra=one)]
        )

    for _ in range(400):
        made = value(chance.randint(1, 4))
        assert repr(decode(*encode(made))) == repr(made)
