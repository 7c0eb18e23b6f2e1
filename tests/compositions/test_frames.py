from datetime import date

import pandas
import polars
import pyarrow
import pytest

from lazybridge_worker import Pipeline, UsageError, step
from tests.compositions.cast import echo

COLUMNS = {"Text": ["a", "b"], "n": [1.5, None], "day": [date(2030, 1, 2), None], "tags": [["x"], ["y", "z"]]}
FRAMES = {
    "pandas": lambda: pandas.DataFrame(COLUMNS),
    "pandas with arrays and NA": lambda: pyarrow.table(COLUMNS).to_pandas().convert_dtypes(),
    "polars": lambda: polars.DataFrame(COLUMNS),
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
        run_rows(echo("a"), polars.LazyFrame(COLUMNS))
    with pytest.raises(UsageError, match="two columns"):
        run_rows(echo("a"), pandas.DataFrame([[1, 2]], columns=["a", "a"]))


def test_a_file_with_no_header_keeps_its_first_row(tmp_path):
    (tmp_path / "words.csv").write_text("apple\npear, ripe\n")
    agent = echo("a")
    with pytest.raises(UsageError, match="--column no-header"):
        agent.batch("words.csv", progress=False)
    batch = agent.batch("words.csv", column="no-header", progress=False)
    assert [env.output for env in batch.results()] == ["a(apple)", "a(pear, ripe)"]
    assert len(list(agent.resume(batch.name).results())) == 2
