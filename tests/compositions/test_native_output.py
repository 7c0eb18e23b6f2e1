"""Typed stages ask the server to hold the answer to the schema, and do without where it cannot."""

import json
import uuid
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field, TypeAdapter

from lazybridge_worker import Agent, LLMEngine
from lazybridge_worker.models import requests
from lazybridge_worker.models.schemas import strict_form


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Label(BaseModel):
    title: str = Field(description="What it is", max_length=99)
    pet: Cat | Dog = Field(discriminator="kind")
    score: int = Field(1, ge=1)
    note: str | None = None
    tags: list[str] = Field(default_factory=list)


class Tree(BaseModel):
    branches: list["Tree"]


class Score(BaseModel):
    n: int


class WithId(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


class WithDict(BaseModel):
    counts: dict[str, int]


class Open(BaseModel, extra="allow"):
    n: int


def look_up(query: str) -> str:
    return "found"


@pytest.fixture
def standin(shared_standin, monkeypatch):
    shared_standin.configure(schemas="obeyed")
    monkeypatch.setattr(requests, "_refused_schemas", set())
    return shared_standin


@pytest.fixture(params=["claude-haiku-4-5", "gpt-5.5", "local"])
def engine(request, standin):
    return LLMEngine(request.param, base_url=standin.url if request.param == "local" else None)


def natively(standin):
    return ["json_schema" in json.dumps(body) for body in standin.requests()]


def strict(output, with_bounds=True):
    return strict_form(json.dumps(TypeAdapter(output).json_schema()), with_bounds)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (Label, Label(title="x", pet=Cat(kind="cat"), note="x", tags=["x"])),
        (list[Score], [Score(n=1)]),
        (Literal["1", "2"], "1"),
        (bool, True),
    ],
)
def test_a_typed_stage_is_held_to_its_schema_in_one_call(engine, standin, output, expected):
    assert Agent(engine, output=output)("x").payload == expected
    assert natively(standin) == [True]
    assert "valid under this schema" in json.dumps(standin.requests())


def test_a_server_that_refuses_the_schema_is_asked_without_it_from_then_on(engine, standin):
    standin.configure(schemas="refused")
    agent = Agent(engine, output=Score, max_output_retries=0)
    assert [agent("x").metadata.output_tokens for _ in range(2)] == [50, 50]
    assert natively(standin) == [True, False, False]


def test_a_row_that_is_refused_either_way_does_not_turn_schemas_off(engine, standin):
    standin.refuse(400, "Not this one", containing="bad")
    agent = Agent(engine, output=Score)
    assert (agent("bad").error.type, agent("good").payload) == ("BadRequestError", Score(n=1))
    assert natively(standin) == [True, False, True]


def test_an_outage_is_not_taken_for_a_refusal_of_the_schema(engine, standin):
    standin.configure(account="down")
    assert not Agent(engine, output=Score, max_retries=0)("x").ok
    assert natively(standin) == [True]


def test_a_schema_is_not_sent_where_it_would_stop_tool_calls(engine, standin):
    Agent(engine, tools=[look_up], output=Score, max_output_retries=0)("x[[tools:1]]")
    assert natively(standin) == [engine.model != "local"] * 2


def test_it_can_be_turned_off_and_that_changes_no_checkpoint(engine, standin):
    agents = [Agent(engine.replace(native_output=on), output=Score, max_output_retries=0) for on in (False, True)]
    agents[0]("x")
    assert natively(standin) == [False]
    assert agents[0].node.signature == agents[1].node.signature


@pytest.mark.parametrize("output", [dict[str, int], WithDict, Open, WithId, tuple[int, str], list[Any], Any])
def test_a_schema_whose_strict_form_would_mean_something_else_is_not_sent(output):
    assert strict(output) is None


@pytest.mark.parametrize("output", [Label, Tree, list[Label], Cat | Dog, Literal[1, "a", None], set[int]])
def test_a_strict_schema_has_only_closed_objects_whose_fields_are_all_required(output):
    def rules(rule):
        yield rule
        inner = [*rule.get("properties", {}).values(), *rule.get("$defs", {}).values(), *rule.get("anyOf", ())]
        for each in [*inner, *([rule["items"]] if "items" in rule else [])]:
            yield from rules(each)

    schema = strict(output, with_bounds=False).schema
    assert schema["type"] == "object"
    for rule in rules(schema):
        assert "$ref" not in rule or len(rule) == 1
        assert not rule.keys() & {"default", "oneOf", "const", "minimum", "maxLength", "uniqueItems"}
        if rule.get("type") == "object":
            assert (rule["required"], rule["additionalProperties"]) == (list(rule["properties"]), False)


def test_bounds_are_kept_for_servers_that_take_them():
    assert strict(Annotated[int, Field(ge=3)]).schema["properties"]["output"] == {"type": "integer", "minimum": 3}


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ('{"output": [0.10000000000000000001]}', "[0.10000000000000000001]"),
        ('<think>Hm.</think>```json\n{ "output" : [1] }\n```', "[1]"),
        ("[1]", "[1]"),
        ('{"output": [1], "more": 2}', '{"output": [1], "more": 2}'),
    ],
)
def test_an_answer_comes_out_of_its_wrapper_untouched(text, answer):
    assert strict(list[float]).answer_in(text) == answer
