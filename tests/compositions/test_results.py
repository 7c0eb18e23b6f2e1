"""What comes back from a batch: typed columns, models, frames, selections and displays."""

import csv
import json
from datetime import UTC, date, datetime
from html.parser import HTMLParser
from pathlib import Path
from typing import Any, Literal

import openpyxl
import polars
import pyarrow.parquet
import pytest
from pydantic import BaseModel, Field

from lazybridge_worker import Agent, BatchPaused, Pipeline, UsageError, keep, majority, open_batch, step
from lazybridge_worker.cli import views
from lazybridge_worker.errors import StageError
from lazybridge_worker.testing import MockAgent, ScriptedModel
from tests.compositions.cast import echo

OWN = ["status", "output", "error", "cost_usd", "input_tokens", "output_tokens"]


class Place(BaseModel):
    city: str
    floor: int | None = None


class Label(BaseModel):
    kind: Literal["bug", "=1+1"]
    score: float
    is_urgent: bool = Field(alias="urgent")
    due: date
    tags: list[str]
    home: Place | None
    seen: list[Place]
    extra: dict[str, Any]


SEEN = [{"city": "Rome", "floor": None}]
SAID = {"kind": "=1+1", "score": 1.0, "urgent": True, "due": "2030-01-02", "tags": ["a"], "seen": SEEN}
SAID |= {"home": {"city": "Oslo", "floor": 2}, "extra": {"n": 1}}
FIELDS = {"kind": "=1+1", "score": 1.0, "urgent": True, "due": "2030-01-02", "tags": ["a"]}
FIELDS |= {"home.city": "Oslo", "home.floor": 2, "seen": SEEN, "extra": {"n": 1}}


def finished(composition, rows, **options):
    """The batch as another process would have it, without its code."""
    batch = composition.batch(rows, progress=False, **options)
    batch.wait(30)
    return open_batch(batch.name)


def labelled(rows):
    model = ScriptedModel({"bad": StageError("BadRequestError", "refused"), "*": SAID}, model="small")
    return finished(Pipeline(step("label", agent=Agent(model), output_schema=Label)), rows)


def test_a_typed_output_adds_its_fields_after_the_other_columns():
    done, failed = labelled(["good", "bad"]).records()
    added = {f"{label}output.{name}": value for label in ("", "label.") for name, value in FIELDS.items()}
    assert list(done) == list(failed) == ["prompt", *OWN, "label.output", *added, "model", "label.model"]
    assert {name: done[name] for name in added} == added
    assert json.loads(done["output"]) == json.loads(done["label.output"]) == SAID
    assert {failed[name] for name in added} == {None}


def test_every_format_has_the_fields_and_a_spreadsheet_evaluates_none():
    batch = labelled(["good"])
    for extension in "jsonl", "csv", "xlsx", "parquet":
        batch.export(f"out.{extension}")
    assert [json.loads(Path("out.jsonl").read_text())] == list(batch.records())
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["output.kind"], row["output.urgent"], row["output.tags"]) == ("'=1+1", "true", '["a"]')
    cells = {
        head.value: (cell.value, cell.data_type) for head, cell in openpyxl.load_workbook("out.xlsx").active.columns
    }
    assert [cells[f"output.{name}"] for name in ("kind", "urgent", "home.floor")] == [
        ("=1+1", "s"),
        (True, "b"),
        (2, "n"),
    ]
    (row,) = pyarrow.parquet.read_table("out.parquet").to_pylist()
    assert {name: row[f"output.{name}"] for name in FIELDS} == FIELDS | {"extra": '{"n": 1}', "due": date(2030, 1, 2)}


def test_columns_have_the_same_types_whichever_rows_are_done():
    done, failed = labelled(["good"]), labelled(["bad"])
    done.export("done.parquet"), failed.export("failed.parquet")
    assert pyarrow.parquet.read_schema("done.parquet") == pyarrow.parquet.read_schema("failed.parquet")
    assert done.to_polars().schema == failed.to_polars().schema
    assert done.to_pandas().dtypes.equals(failed.to_pandas().dtypes)


def test_frames_hold_values_in_their_own_types():
    rows = [{"prompt": "good", "n": 2**60, "odd": 1, "l": [1]}, {"prompt": "bad", "odd": "x", "l": []}]
    batch = labelled(rows)
    frame = batch.to_pandas()
    types = {name: str(frame[name].dtype) for name in ("n", "output.urgent", "output.home.floor", "output.score")}
    assert list(types.values()) == ["Int64", "boolean", "Int64", "float64"]
    assert (frame["n"][0], list(frame["odd"]), frame["output.seen"][0]) == (2**60, [1, "x"], SEEN)
    table = batch.to_polars()
    assert table.columns == list(frame.columns)
    assert table.schema["output.seen"] == polars.List(polars.Struct({"city": polars.String, "floor": polars.Int64}))
    assert table.select("odd", "l", "output.tags").rows() == [("1", [1], ["a"]), ("x", [], None)]


def test_a_frame_waits_for_its_batch_and_is_refused_if_that_pauses():
    rows = [str(number) for number in range(8)]
    assert set(echo("a", delay=0.02).batch(rows, concurrency=2).to_pandas()["status"]) == {"done"}
    batch = echo("a").batch(rows, concurrency=1, max_cost=0.002, fresh=True)
    with pytest.raises(BatchPaused):
        batch.to_polars()
    assert set(batch.to_polars(wait=False)["status"]) == {"done", "pending"}


class Tree(BaseModel):
    name: str
    parent: "Tree | None" = None
    children: list["Tree"] = []


def place(text) -> Place:
    return Place(city=text)


def test_fields_come_from_annotations_routes_and_nested_steps():
    tree = Agent(lambda text: Tree(name=text, children=[Tree(name="leaf")]), output=Tree)
    branches = {"p": step("p", agent=Agent.chain(str.upper, place)), "t": step("t", agent=tree)}
    pipeline = Pipeline(step("pick", router=lambda seen: seen["prompt"].output, branches=branches))
    batch = finished(Agent.chain(pipeline), ["p", "t"])
    one, other = batch.records()
    assert (one["output.city"], one["pipeline.p.place.output.city"], one["output.name"]) == ("P", "P", None)
    assert (other["output.city"], other["pipeline.t.output.children"][0]["name"]) == (None, "leaf")
    assert "model" not in one
    assert [name for name in one if name.startswith("output.parent")] == ["output.parent"]
    batch.export("out.parquet")
    assert pyarrow.parquet.read_table("out.parquet")["output.name"].to_pylist() == [None, "t"]


def test_results_say_which_model_answered():
    small = ScriptedModel({"hard": StageError("BadRequestError", "refused"), "*": SAID}, model="small")
    large = Agent(ScriptedModel({"*": SAID}, model="large"), output=Label)
    agent = Agent(small, output=Label, name="label", fallback=large)
    assert [row["model"] for row in finished(agent, ["easy", "hard"]).records()] == ["small", "large"]
    rows = finished(Agent.chain(agent, str.upper), ["easy", "hard"]).records()
    assert [(row["model"], row["label.model"]) for row in rows] == [("small", "small"), ("large", "large")]


def test_an_inputs_columns_keep_their_names_unless_they_are_old_results():
    agent = MockAgent(Place(city="new"), output=Place)
    (row,) = finished(agent, [{"prompt": "x", "model": "T", "output.city": "mine"}]).records()
    assert [row[name] for name in ("model", "output.city", "result.output.city")] == ["T", "mine", "new"]
    assert row["result.model"] == agent.engine.model
    (row,) = finished(agent, [{"prompt": "x", "output": "{}", "output.city": "old"}]).records()
    assert (row["output.city"], row["input.output.city"]) == ("new", "old")


def number(text):
    return int(text)


MIXED = ["1", "x", "y", "z", "5", "w"]


def test_a_status_selects_rows_and_failed_ones_have_their_numbers():
    batch = finished(Agent(number), MIXED)
    assert [row["prompt"] for row in batch.records(status="failed")] == ["x", "y", "z", "w"]
    assert len(list(batch.records(status=["done", "failed"]))) == len(list(batch.records(status="Done, failed"))) == 6
    assert list(batch.to_pandas(status="done")["output"]) == ["1", "5"]
    assert batch.to_polars(status="pending").shape == (0, 7)
    for wrong in "faild", "", [], 3:
        with pytest.raises(UsageError, match="Choose one or more of"):
            batch.records(status=wrong)
    assert batch.status().failed_rows == [2, 3, 4, 6]
    assert "Failed rows: 2-4,6\n" in views.summary(batch.status(), None, None, True, False)


@pytest.mark.parametrize("extension", ["jsonl", "json", "csv", "xlsx", "parquet"])
@pytest.mark.parametrize("status", ["failed", "done"])
def test_a_selection_keeps_the_fuller_file_that_it_replaces(extension, status):
    batch, path = finished(Agent(number), MIXED), Path(f"out.{extension}")
    batch.export(path)
    whole = path.read_bytes()
    batch.export(path, status=status)
    batch.export(path, status=status)
    assert [kept.read_bytes() for kept in Path().glob("out.kept-*")] == [whole]


def test_a_trace_has_the_traceback_without_keys_and_of_bounded_length(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", secret := "sk-" + "abc123" * 5)

    def deep(text):
        raise ValueError(f"{text} " * 5000)

    def outer(text):
        return deep(text)

    traceback = finished(Agent(outer), [secret]).show(1).calls[0].traceback
    assert traceback.startswith(f'Traceback (most recent call last):\n  File "{__file__}"')
    assert "return deep(text)" in traceback
    assert "ValueError: ***" in traceback
    assert "abc123" not in traceback
    assert len(traceback) <= 4000


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_a_notebook_shows_text_as_text(key):
    markup = "<img src=x>"
    chain = Agent.chain(echo(markup), number)
    batch = finished(chain, [{"prompt": markup, markup: [markup]}] * 7, name=markup + key)
    for shown, says in (batch, "The first 5 of 7"), (batch.status(), "Failed rows: 1-7"), (batch.show(1), "Traceback"):
        page = Page(shown)
        assert "img" not in page.tags
        assert "table" in page.tags
        assert markup in page.text
        assert says in page.text


def test_a_vote_has_the_columns_and_the_model_of_what_was_voted_on(key):
    samples = Agent.sample(MockAgent({"*": Place(city="Oslo")}, output=Place), 3)
    chain = Agent.chain(samples, keep(lambda text, sample: True), majority, keep(lambda text, sample: True))
    for voting in chain, Pipeline(step("sample", agent=samples), step("majority", fn=majority)):
        batch = voting.batch(["where"], name=key)
        batch.wait(30)
        (record,) = batch.records()
        assert (record["output.city"], record["majority.output.city"], record["model"]) == ("Oslo", "Oslo", "mock")


def test_a_pipelines_function_is_typed_by_a_return_annotation_that_has_fields(key):
    def find(text) -> Place:
        return Place(city=text, floor=2)

    def words(text) -> list[str]:
        return text.split()

    batch = Pipeline(step("find", fn=find), step("words", fn=words, prompt="in {find.city}")).batch(["Oslo"], name=key)
    batch.wait(30)
    (record,) = batch.records()
    assert (record["find.output.floor"], record["output"]) == (2, "['in', 'Oslo']")


class Visit(BaseModel):
    at: datetime
    days: list[date]


@pytest.mark.parametrize("explode", [False, True])
def test_dates_come_back_as_dates_from_inputs_and_from_typed_outputs(key, explode):
    day, noon = date(2030, 1, 2), datetime(2030, 1, 2, 12)
    columns = {"prompt": ["a"], "day": [day], "noon": pyarrow.array([noon], "timestamp[ns]"), "text": [str(day)]}
    pyarrow.parquet.write_table(pyarrow.table(columns), "in.parquet")
    agent = MockAgent({"*": {"at": "2030-01-02T14:00:00+02:00", "days": [str(day)]}}, output=Visit)
    expected = {"day": day, "noon": noon, "text": str(day), "output.at": noon.replace(tzinfo=UTC), "output.days": [day]}
    frame = polars.read_parquet("in.parquet")
    for rows in "in.parquet", frame, frame.to_dicts(), pyarrow.table(columns):
        batch = finished(agent, rows, name=key)
        batch.export("out.parquet", explode=explode)
        for frame in batch.to_polars(explode=explode), polars.read_parquet("out.parquet"):
            assert frame.select(*expected).to_dicts() == [expected]
        row = batch.to_pandas(explode=explode).iloc[0]
        assert {name: row[name] for name in expected} == expected | {"day": datetime(2030, 1, 2)}


@pytest.mark.parametrize("other", ["soon", "2030-01-02T12:00:00Z", "2030-01-02T12:00:00.000000001", "2030-13-01"])
def test_times_that_no_one_type_holds_stay_text(key, other):
    rows = [{"prompt": "a", "at": datetime(2030, 1, 2, 12)}, {"prompt": "b", "at": other}]
    assert finished(echo("a"), rows, name=key).to_polars()["at"].to_list() == ["2030-01-02T12:00:00", other]
