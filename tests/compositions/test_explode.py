"""A record for each item."""

import json

import pyarrow.parquet
import pytest
from pydantic import BaseModel

from lazybridge_worker import Agent, Skip, keep, majority, open_batch
from lazybridge_worker.testing import MockAgent
from tests.compositions.cast import cost_of, echo
from tests.compositions.test_lists import is_short, join, letters, words


class Pair(BaseModel):
    question: str
    level: int


def picky(text):
    if text == "bad":
        raise ValueError("bad item")
    if text == "none":
        raise Skip("nothing here")
    return text


def exploded(key, stages, rows, *columns, **options):
    """Those columns, read as a program that lacks the pipeline would."""
    Agent.chain(*stages).batch(rows, name=key).wait(30)
    records = list(open_batch(key).records(explode=True, **options))
    return [tuple(record[name] for name in columns) for record in records] if columns else records


def test_an_item_has_its_rows_columns_its_place_and_its_own_steps(key):
    stages = words, Agent.map(Agent.chain(keep(is_short), echo("ask"), echo("answer")))
    first, second = exploded(key, stages, [{"prompt": "a dropped b", "item": "mine"}])
    assert second == {
        "prompt": "a dropped b",
        "input.item": "mine",
        "item": 3,
        "item.input": "b",
        "status": "done",
        "output": "answer(ask(b))",
        "error": None,
        "cost_usd": cost_of(2),
        "input_tokens": 200,
        "output_tokens": 100,
        "is_short.output": "b",
        "ask.output": "ask(b)",
        "answer.output": "answer(ask(b))",
        "model": "mock",
    }
    assert first["item"] == 1
    (dropped,) = open_batch(key).records(explode=True, status="skipped")
    assert (dropped["item"], dropped["skip_reason"]) == (2, "is_short did not keep it.")


def test_maps_flatten_where_an_item_ends_with_one(key):
    stages = words, Agent.map(Agent.chain(str.upper, letters, Agent.map(echo("e"))))
    records = exploded(key, stages, ["ab c"])
    found = [(each["item"], each["map.item"], each["upper.output"], each["map.e.output"]) for each in records]
    assert found == [(1, 1, "AB", "e(A)"), (1, 2, "AB", "e(B)"), (2, 1, "C", "e(C)")]
    assert not {"letters.output", "map.output"} & records[0].keys()


def test_an_item_that_reduces_its_own_list_is_one_record(key):
    stages = words, Agent.map(Agent.chain(Agent.sample(echo("e"), 3), majority))
    assert exploded(key, stages, ["a b"], "item", "output") == [(1, "e(a)"), (2, "e(b)")]


def test_the_list_is_the_answer_or_else_the_last_maps(key):
    def distinct(parts: list[str]) -> list[str]:
        return sorted(set(parts))

    maps = words, Agent.map(str.upper), Agent.map(echo("e"))
    assert exploded(key, (*maps, join), ["b a"], "item.input", "output") == [("B", "e(B)"), ("A", "e(A)")]
    assert exploded(key, (*maps, distinct), ["b a b"], "item", "output") == [(1, "e(A)"), (2, "e(B)")]
    assert exploded(key, [str.upper], ["a"], "item", "output") == [(None, "A")]


def test_a_list_that_is_only_checked_keeps_its_items_columns(key):
    stages = words, Agent.map(echo("e")), keep(lambda text: "e(a)" in text)
    assert exploded(key, stages, ["b a"], "item.input", "output") == [("b", "e(b)"), ("a", "e(a)")]


def test_what_a_validator_took_out_of_the_list_stays_out(key):
    filtered = Agent.map(str.upper, output=list[str], output_validator=lambda items: items[1:])
    assert exploded(key, (words, filtered), ["a b"], "output") == [("B",)]


def test_no_failure_is_hidden_and_no_half_made_item_passes_for_a_result(key):
    rows, columns = ["a bad none", "bad", "none"], ("item", "status", "output")
    assert exploded(key, (picky, words, Agent.map(picky)), rows, *columns) == [
        (1, "done", "a"),
        (2, "failed", None),
        (None, "failed", None),
    ]
    stages = words, Agent.map(picky), Agent.map(echo("e"))
    assert exploded(key, stages, ["a bad"], *columns, "error") == [(None, "failed", None, "ValueError: bad item")]


def test_typed_items_have_typed_columns_in_a_file(key):
    writer = MockAgent(lambda word: {"question": word, "level": len(word)}, output=Pair, name="write")
    batch = Agent.chain(words, Agent.map(Agent.chain(writer, keep(bool)))).batch(["a bb"], name=key)
    batch.wait(30)
    batch.export("items.parquet", explode=True)
    table = pyarrow.parquet.read_table("items.parquet")
    assert table["output.level"].to_pylist() == table["write.output.level"].to_pylist() == [1, 2]
    assert list(batch.to_pandas(explode=True)["output.question"]) == ["a", "bb"]


def test_a_list_that_no_map_made_gives_its_objects_fields(key):
    writer = MockAgent(json.dumps([{"question": "why", "level": 2}]), output=list[Pair])
    assert exploded(key, [writer], ["x"], "item", "output.question", "output.level") == [(1, "why", 2)]


def test_a_dropped_item_takes_its_inner_items_with_it(key):
    stages = [Agent.map(Agent.map(picky), on_error="skip")]
    assert exploded(key, stages, ['[["a", "bad"], ["b"]]'], "item", "output") == [(2, "b")]


def pair_writer():
    return MockAgent(lambda word: {"question": word, "level": len(word)}, output=Pair, name="write")


def pairs(text) -> list[Pair]:
    return [Pair(question=text, level=1)]


@pytest.mark.parametrize(
    "stages",
    [
        lambda: [words, Agent.map(Agent.chain(str.upper, pair_writer(), keep(bool)))],
        lambda: [words, Agent.map(Agent.chain(str.upper, letters, Agent.map(pair_writer())))],
        lambda: [words, Agent.map(Agent.chain(Agent.sample(pair_writer(), 2), majority))],
        lambda: [Agent.chain(words, Agent.map(pair_writer(), timeout=30), name="inner"), join],
        lambda: [Agent.sample(pair_writer(), 2), majority],
        lambda: [pairs],
        lambda: [pairs, Agent.map(keep(bool))],
        lambda: [words, Agent.map(Agent(lambda text: int(text), fallback=pair_writer()))],
        lambda: [pair_writer()],
    ],
)
def test_the_columns_are_the_same_whichever_rows_are_done(key, stages):
    batch = Agent.chain(picky, *stages()).batch(["a", "bad"], name=key)
    done, failed = (batch.to_polars(explode=True, status=status) for status in ("done", "failed"))
    assert done["output.level"].to_list() in ([1], [1, 1])
    assert done.schema == failed.schema
    assert [name for name in done.columns if done[name].null_count()] in (
        ["error"],
        ["item.input", "error"],
        ["item", "item.input", "error"],
    )
