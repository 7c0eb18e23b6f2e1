import json
import random
from dataclasses import dataclass
from datetime import date
from enum import Enum
from typing import Annotated, Any, Literal

import pytest
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    RootModel,
    create_model,
    model_validator,
)
from typing_extensions import TypedDict

from lazybridge_worker.flow.parsing import parse
from lazybridge_worker.flow.schemas import adapter_of, is_plain


class Score(BaseModel):
    score: int = Field(le=10)


class Note(BaseModel):
    title: str | None = Field(None, validation_alias=AliasChoices("title", "heading"))


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date
    more: list["Strict"] = []


class Renamed(BaseModel):
    title: str = ""

    @model_validator(mode="before")
    @classmethod
    def rename(cls, fields):
        return {"title": fields["name"]}


class Loose(TypedDict, total=False):
    title: str


@dataclass
class Plain:
    title: str = ""


TWO, Words = Score(score=2), Annotated[list[str], BeforeValidator(str.split)]
MEANT = [
    (Score, 'Per source [1]: {"score": 2}', TWO),
    (Score, '```json\n{"score": 2}\n```\nI left out {reason}, and {"notes": ...} too.', TWO),
    (Score, '<think>{"score": 9}?</think>{"score": 2}', TWO),
    (Score, 'Given {"text": "a } b"}, I say {"score": 2}. Again: {"score": 2}', TWO),
    (bool, "```json\ntrue\n```", True),
    (bool, "Sure:\n```\nfalse\n```\nSee [1].", False),
    (int, "```7```", 7),
    (Literal["1", "2"], "1", "1"),
    (Literal["spam", "ham"], "```\nham\n```", "ham"),
    (Literal["[1]", "no way"], '"no way"', "no way"),
    (list[int], "[1]", [1]),
    (list[int], "By [2], they are [1999, 2004].", [1999, 2004]),
    (list[int], "Here: [1, 2, 3]", [1, 2, 3]),
    (list[int], "None were found:\n[]", []),
    (int | None, "null", None),
    (Note, "{}", Note()),
    (Note, '{"heading": "a", "other": 1}', Note(title="a")),
    (Note, r'{"title": "\\frac\nnext\tto"}', Note(title="\\frac\nnext\tto")),
    (Strict, 'See {"day": "2030-01-02"}', Strict(day=date(2030, 1, 2))),
    (Renamed, 'By [1]: {"name": "a"}', Renamed(name="a")),
    (Words, "a b", ["a", "b"]),
    (RootModel[list[str]], 'So ["a"]', RootModel[list[str]](["a"])),
]
DOUBTFUL = [
    *((kind, '{"properties": {"title": "a"}}', "They are: title") for kind in (Note, Loose, Plain)),
    (Note, '{"title": "Note", "type": "object", "properties": {}}', "not a schema"),
    (list[Note], '[{"name": "a"}]', "They are: title"),
    (list[int], "I cannot find any years [1].", "neither JSON"),
    (list[int], "I cannot find any [1, 2].\n[3] Smith", "neither JSON"),
    (list[int], '{"years": [1999, 2004], oops}', "Expecting property name"),
    (list[int], '{"years": [1999, 2004]', "Expecting ','"),
    (list[int], "{years: [1999, 2004]}", "broken"),
    (list[int], '"years": [1999, 2004]}', "do not pair up"),
    (list[int], "[1999 2004]", "Expecting ','"),
    (Note, '{"title": "a"}, "more": 1}', "do not pair up"),
    (Note, r'{"title": "\frac{1}{2}"}', "backslash as two"),
    (Note, r'{"title": "2 \times 3"}', "backslash as two"),
    (Note, r'{"title": "\sqrt{2}"}', "Invalid .escape"),
    (Score, '{"score": 1} or {"score": 2}', "several"),
    (Score, 'As in {"score": 1}, mine is {"score": "high"}', "several"),
    (Score, 'As in {"score": 1}, mine is {"score": 2', "broken"),
    (Score, '{"score": 1, "score": 2}', "twice"),
    (Score, 'Per [1]: {"score": 11}', "less than or equal to 10"),
    (Any, "[" * 101 + "]" * 101, "100 levels"),
]


@pytest.mark.parametrize(("annotation", "reply", "value"), MEANT)
def test_the_json_that_was_meant_is_found(annotation, reply, value):
    assert parse(reply, "", annotation) == value


@pytest.mark.parametrize(("annotation", "reply", "told"), DOUBTFUL)
def test_broken_or_doubtful_json_is_refused_with_the_reason(annotation, reply, told):
    with pytest.raises(ValueError, match=told):
        parse(reply, "", annotation)


def test_words_around_an_object_change_nothing_and_no_part_of_it_passes_for_the_whole():
    chance, asides = random.Random(0), ["See [1].", "{name}", "it's", '5" long', "[x]", "\n", "a[0]", "[1, 2] says"]

    def value(depth):
        text = "".join(chance.choices('{}[]"\\`, :a', k=4))
        inner = [[value(depth - 1)], {text: value(depth - 1)}] if depth else []
        return chance.choice([text, chance.randint(0, 2000), None, *inner, *inner])

    for _ in range(300):
        meant = {"a": value(3), "b": value(2)}
        text = json.dumps(meant, indent=chance.choice([None, 1]))
        before, after = (" ".join(chance.choices(asides, k=3)) for _ in "ab")
        wrapped = chance.choice([text, f"```json\n{text}\n```"])
        assert parse(f"{before} {wrapped} {after}", "", dict[str, Any]) == meant
        with pytest.raises(ValueError):
            parse(f"{before} {text[: chance.randrange(1, len(text))]}", "", dict[str, Any] | list[Any])


@pytest.mark.parametrize("piece", ["{", "[1] ", '{"a"} ', '{"a": 1} ', '\\"', "``` ", "{ ", " "])
def test_a_long_reply_is_read_in_one_pass(piece):
    with pytest.raises(ValueError):
        parse("x" + piece * 10_000 + "x", "", Score)


class Lenient(Enum):
    A = "a"

    @classmethod
    def _missing_(cls, value):
        return cls.A


class Started(BaseModel):
    def model_post_init(self, context):
        pass


class Built(BaseModel):
    def __init__(self, **fields):
        super().__init__(**fields)


def holding(annotation, default=...):
    return list[create_model("Holder", field=(annotation, default)) | None]


@pytest.mark.parametrize(
    "annotation",
    [
        holding(Annotated[int, BeforeValidator(lambda value: value)]),
        holding(str, Field(default_factory=lambda: "made")),
        holding(dict[Annotated[str, BeforeValidator(lambda value: value)], int]),
        *map(holding, (Lenient, Started, Built)),
    ],
)
def test_a_type_that_runs_its_users_code_is_never_read_on_the_loop(annotation):
    assert not is_plain(adapter_of(annotation))


def test_a_type_of_fields_and_bounds_needs_no_thread():
    assert is_plain(adapter_of(holding(dict[str, Literal[1, 2] | date], Field(default_factory=dict, max_length=3))))
