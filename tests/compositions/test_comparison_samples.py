"""Which rows a comparison draws, and what changes them."""

import json
import tracemalloc
from contextlib import closing

import pytest

from lazybridge_worker import (
    Agent,
    compare,
)
from lazybridge_worker.client.comparing.sampling import Choice, ChosenRows
from tests.compositions.cast import cost_of
from tests.compositions.test_comparing import model, shuffle, two_endings


def test_a_sample_grows_and_a_scorer_changes_without_repaying():
    rows = [{"prompt": f"q{number}", "gold": number} for number in range(200)]
    variants, old, _ = two_endings(shuffle)
    small = [row.cells for row in compare(variants, rows, sample=5).rows()]
    large = compare(variants, iter(rows), sample=12, score=lambda text, gold: gold % 2 == 0)
    assert [row.cells for row in large.rows()][:5] == small and [each["gold"] for each in small] != [*range(5)]
    again = compare(variants, rows, sample=12, score=len)
    assert (len(old.calls), again.paid_calls, again["new"].score.value) == (12, 24, len("new(12345678)"))
    assert again["new"].projected_cost == cost_of(200)
    assert [row.cells for row in compare(variants, rows, sample=5, seed=1).rows()] != small


def drawn(rows, sample, column=None):
    chosen = ChosenRows(Agent(str.upper).flow, rows, column, None, Choice(sample))
    with closing(chosen.spool) as spool:
        return [json.loads(cells) for chunk in spool.chunks("") for _, cells in chunk]


@pytest.mark.parametrize("column", ["prompt", "Question"])
def test_a_sample_outlasts_new_rows_another_order_and_other_columns(column):
    def sample_of(rows):
        return {row[column] for row in drawn(rows, 20, None if column == "prompt" else column.lower())}

    before = sample_of({"line": number, column: f"q{number}"} for number in range(100))
    edited = [{"line": at, column: f"q{number}", "gold": 1} for at, number in enumerate([-1, *range(100)[::-1]])]
    assert sample_of(edited) - before <= {"q-1"}


def test_a_sampled_row_is_traced_to_its_place_in_the_input_which_no_variant_sees():
    judge, rows = model("judge", "approved"), [{"ask": f"row {number}"} for number in range(1, 51)]
    variants = {"judged": model("a", verify=judge), "broken": lambda text: 1 / 0}
    result = compare(variants, rows, sample=3)
    records = list(result.batches[0].resume().records())
    assert [record["ask"] for record in records] == [f"row {record['row of input']}" for record in records]
    assert f"row 1 of the sample, which is {records[0]['ask']} of the input" in str(result)
    assert result.batches[0].wait().calls == 6 and "row of input" not in repr(judge.calls)


def test_equal_prompts_are_drawn_one_by_one():
    sample = drawn([{"prompt": "ab"[number % 2], "line": number} for number in range(400)], 100)
    assert 35 < sum(row["prompt"] == "a" for row in sample) < 65
    assert {row["line"] // 100 for row in sample} == {0, 1, 2, 3}


def test_a_sample_is_drawn_in_flat_memory_and_from_the_whole_input():
    rows = ({"prompt": f"{number} {'x' * 5000}"} for number in range(5000))
    tracemalloc.start()
    numbers = [int(row["prompt"].split()[0]) for row in drawn(rows, 100)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12_000_000  # half of the input. Other threads count too.
    assert len(set(numbers)) == 100 and {number // 1000 for number in numbers} == {0, 1, 2, 3, 4}
