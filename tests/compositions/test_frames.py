from datetime import date
from itertools import repeat

import pandas
import polars
import pyarrow
import pytest

from lazybridge_worker import Pipeline, UsageError, step
from lazybridge_worker.files import held_rows
from tests.compositions.cast import echo

COLUMNS = {"Text": ["a", "b"], "n": [1.5, None], "day": [date(2030, 1, 2), None], "tags": [["x"], ["y", "z"]]}
FRAMES = {
    "pandas": lambda: pandas.DataFrame(COLUMNS),
    "pandas with arrays and NA": lambda: pyarrow.table(COLUMNS).to_pandas().convert_dtypes(),
    "polars": lambda: polars.DataFrame(COLUMNS),
    "lazy polars": lambda: polars.LazyFrame(COLUMNS),
    "pandas with times": lambda: pandas.DataFrame(COLUMNS, index=[7, 7]).astype({"day": "date32[pyarrow]"}),
    "arrow": lambda: pyarrow.table(COLUMNS),
    "arrow batch": lambda: pyarrow.record_batch(COLUMNS),
    "arrow stream": lambda: pyarrow.table(COLUMNS).to_reader(),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_a_frame_runs_row_by_row(run_rows, kind):
    pipeline = Pipeline(step("a", fn=str, prompt="{text}|{n}|{day}|{tags[-1]}"))
    assert [env.output for env in run_rows(pipeline, FRAMES[kind]())] == ["a|1.5|2030-01-02|x", "b|||z"]


def test_a_plain_agent_takes_a_frames_prompt_column(run_rows):
    agent, frame = echo("a"), pandas.DataFrame(COLUMNS)
    with pytest.raises(UsageError, match="Which column"):
        run_rows(agent, frame)
    for rows in frame[["Text"]], frame["Text"], frame.rename(columns={"Text": "prompt"}), polars.Series(["a", "b"]):
        assert [env.output for env in run_rows(agent, rows)] == ["a(a)", "a(b)"]
    assert [env.output for env in agent.run_many(frame, column="text")] == ["a(a)", "a(b)"]


def test_a_frames_records_may_hold_arrays_and_missing_values():
    records = [{"n": pandas.NA, "tags": pandas.Series(range(2000)).to_numpy()}]
    (env,) = Pipeline(step("a", fn=str, prompt="{n}|{tags[1000]}")).batch(records, progress=False).results()
    assert env.output == "|1000"


def test_a_frame_that_cannot_be_read_is_refused(run_rows):
    with pytest.raises(UsageError, match="Collect it first"):
        run_rows(echo("a"), type("Remote", (), {"columns": ["a"]})())
    with pytest.raises(UsageError, match="two columns"):
        run_rows(echo("a"), pandas.DataFrame([[1, 2]], columns=["a", "a"]))


def test_a_frame_of_many_chunks_keeps_its_order_and_a_lazy_one_is_read_as_needed():
    columns = {"prompt": [str(number) for number in range(2500)]}
    for frame in pandas.DataFrame(columns), polars.LazyFrame(columns), pyarrow.table(columns).to_reader(700):
        assert [row["prompt"] for row in held_rows(frame)] == columns["prompt"]
    batch = pyarrow.record_batch(columns)
    endless = pyarrow.RecordBatchReader.from_batches(batch.schema, repeat(batch))
    assert echo("a").dry_run(endless, limit=3).rows == 3


def test_missing_times_are_empty_and_splits_are_named():
    frame = pandas.DataFrame({"at": pandas.to_datetime(["2030-01-02 03:04", None]), 0: ["a", None]})
    assert list(held_rows(frame)) == [{"at": "2030-01-02T03:04:00", "0": "a"}, {"at": None, "0": None}]
    with pytest.raises(UsageError, match=r"Choose one, as in rows\['train'\]"):
        echo("a").batch({"train": frame, "test": frame})


def test_a_file_with_no_header_keeps_its_first_row(tmp_path):
    (tmp_path / "words.csv").write_text("apple\npear, ripe\n")
    agent = echo("a")
    with pytest.raises(UsageError, match="--column no-header"):
        agent.batch("words.csv", progress=False)
    batch = agent.batch("words.csv", column="no-header", progress=False)
    assert [env.output for env in batch.results()] == ["a(apple)", "a(pear, ripe)"]
    assert len(list(agent.resume(batch.name).results())) == 2
