"""What a comparison's figures say, with and without a scorer."""

import asyncio
import json
from pathlib import Path

import pytest
from pydantic import BaseModel

from lazybridge_worker import (
    Agent,
    Pipeline,
    Skip,
    UsageError,
    acompare,
    compare,
    open_batch,
    open_comparison,
    step,
)
from lazybridge_worker.testing import MockAgent, ScriptedModel
from tests.compositions.cast import cost_of, prompts
from tests.compositions.test_comparing import ROWS, model, two_endings


def test_replies_from_earlier_batches_count_at_their_price_and_what_was_paid_is_apart():
    variants, *_ = two_endings(model("draft", delay=0.02))
    variants["old"].batch(ROWS, name="earlier").wait()
    compare(variants, ROWS)
    open_batch("earlier").delete()
    result = compare(variants, ROWS, score=len)
    assert [each.cost_per_row for each in result.variants] == [cost_of(2)] * 2
    assert min(each.seconds_per_row for each in result.variants) >= 0.02
    assert (result.paid_usd, result.paid_calls) == (cost_of(6), 6)
    assert [(stage.name, stage.cost_per_row) for stage in result["new"].stages] == [
        ("draft", cost_of(1)),
        ("new", cost_of(1)),
    ]
    assert [call.stage for call in result.show("new", 1).calls] == ["draft", "new", "score"]


def test_a_scorer_takes_columns_and_steps_and_equal_answers_get_one_score():
    variants, *_ = two_endings(model("draft"))
    rows = [{"prompt": "q", "gold": "new(draft(q))"}]
    result = compare(variants, rows, score=lambda text, gold, draft: text == gold and draft == "draft(q)")
    assert [each.score.value for each in result.variants] == [0, 1]

    judge = model("judge", "0.5")
    scorer = Pipeline(step("grade", agent=judge, prompt="{prompt}|{draft}|{output}|{gold}", output_schema=float))
    result = compare({**variants, "again": Agent.chain(model("draft"), model("old"))}, rows, score=scorer)
    assert prompts(judge) == [f"q|draft(q)|{name}(draft(q))|new(draft(q))" for name in ("old", "new")]
    assert [each.score.value for each in result.variants] == [0.5] * 3


@pytest.mark.parametrize("given", [None, "1", "yes", float("nan"), [True], {"score": 1}, "model", "raises"])
def test_anything_but_a_number_or_a_truth_value_is_an_error(given):
    score = model("judge", "8/10") if given == "model" else lambda text: 1 / 0 if given == "raises" else given
    with pytest.raises(UsageError, match="Row 1 of 'a' cannot be scored"):
        compare({"a": str.upper, "b": str.lower}, ["x"], score=score)


def test_rows_that_the_scorer_fails_on_are_named_and_cannot_flatter_a_variant():
    variants, rows = {"good": str.strip, "bad": lambda text: "?" if int(text) < 20 else text}, map(str, range(30))
    result = compare(variants, rows, score=lambda text: int(text) >= 0)
    assert (result.scored_rows, result["bad"].verdict) == (10, "unfinished")
    assert "20 of bad's answers" in result.warnings[0]


@pytest.mark.parametrize(("score", "mean"), [(lambda text: True, 0.5), (lambda text: -int(text), -(21 + 6 * 24) / 12)])
def test_a_row_with_no_answer_counts_against_its_variant(score, mean):
    def flaky(text):
        if int(text) > 6:
            raise Skip("no") if text == "12" else ValueError(text)
        return text

    rows = [str(number) for number in range(1, 13)]
    result = compare({"steady": str.strip, "flaky": flaky}, rows, score=score)
    flaky = result["flaky"]
    assert (flaky.failed, flaky.skipped, flaky.changed, flaky.worse, flaky.better) == (5, 1, 6, 6, 0)
    assert flaky.score.value == pytest.approx(mean)
    assert flaky.difference.value == pytest.approx(flaky.score.value - result["steady"].score.value)


class Label(BaseModel):
    kind: str
    urgent: bool


def test_with_no_scorer_it_gives_agreement_by_field():
    def labeller(script):
        return MockAgent(script, output=Label)

    old = labeller(lambda text: {"kind": "bug", "urgent": False})
    new = labeller(lambda text: {"urgent": text < "row 2", "kind": "bug"} if text != "row 5" else "no JSON")
    result = asyncio.run(acompare({"old": old, "<new>": new}, ROWS))
    found = result["<new>"]
    assert (found.changed, found.agreement.value, found.score, found.verdict) == (3, 0.5, None, None)
    assert {name: share.value for name, share in found.field_agreement.items()} == {"kind": 5 / 6, "urgent": 0.5}
    assert "on urgent" in str(result) and "&lt;new&gt;" in result._repr_html_()
    assert json.loads(json.dumps(result.to_dict()))["variants"][1]["field_agreement"]["kind"]["high"] < 1


class Tagged(BaseModel):
    tags: set[int]
    steps: list[int]


def test_the_order_of_a_set_is_no_difference_and_that_of_a_list_is():
    old, new = (MockAgent(f'{{"tags": {each}, "steps": {each}}}', output=Tagged) for each in ([0, 8], [8, 0]))
    found = compare({"old": old, "new": new}, ["a"])["new"]
    assert {name: share.value for name, share in found.field_agreement.items()} == {"tags": 1, "steps": 0}


def test_a_judges_one_unreadable_grade_costs_one_row_and_one_more_call():
    judge = model("judge", ["8/10", *["8"] * 4])
    for scored in 1, 2:
        assert compare({"a": str.upper, "b": str.lower}, ["x", "y"], score=judge).scored_rows == scored
    assert len(judge.calls) == 5


def test_a_result_never_shows_what_a_later_start_made():
    def length(text):
        return len(text)

    variants = {"old": model("old", "x"), "new": Agent(ScriptedModel(["short", "a longer answer"]), name="new")}
    earlier = compare(variants, ["a"], name="same", score=length)
    compare(variants, ["a"], name="same", score=length, redo="new")
    earlier.report("report.html")
    assert "a longer answer" in (page := Path("report.html").read_text()) and "score 15," in page

    compare({"old": str.upper, "new": str.lower}, ["a"], name="same")
    with pytest.raises(UsageError, match="started again with other code"):
        earlier.show("new", 1)


def test_a_failure_is_worse_than_a_best_score_of_zero_and_no_worse_than_false():
    variants = {"steady": str.strip, "flaky": lambda text: text if text < "3" else 1 / 0}
    assert compare(variants, list("1234"), score=lambda text: -1.0 if text == "1" else 0.0)["flaky"].worse == 2
    assert compare(variants, list("1234"), score=lambda text: text == "4")["flaky"].worse == 1
    as_numbers = compare(variants, list("1234"), score=lambda text: int(text == "4"))["flaky"]
    assert as_numbers.difference.value == -1 / 4


def test_variants_that_drop_the_same_rows_agree():
    def label(text) -> Label:
        if text < "row 4":
            raise Skip("spam")
        return Label(kind="bug", urgent=False)

    found = compare({"old": label, "new": Agent.chain(str.strip, label)}, ROWS)["new"]
    assert (found.skipped, found.changed, found.agreement.value, found.field_agreement["kind"].value) == (4, 0, 1, 1)


def test_a_stored_batchs_score_step_is_no_part_of_its_answer_cost_or_failures():
    def passes(text):
        return 1 / ("3" not in text) > 0

    for name in "ab":
        Agent.chain(model(name), Agent.chain(model("judge"), passes, name="grade")).batch(ROWS, name=name).wait()
    result = open_comparison("a", "b", score="grade")
    found = result["b"]
    assert (found.changed, found.failed, found.cost_per_row, found.score.value) == (6, 0, cost_of(1), 1)
    assert result.scored_rows == 5 and result.show("b", 1).output == "b(row 0)"


def test_stored_batches_are_paired_by_their_rows_content():
    def right(text):
        return text != "X"

    Agent.chain(str.upper, right).batch(list("xyzz"), name="a").wait()
    Agent.chain(str.lower, right).batch(list("zqxz"), name="b").wait()
    result = open_comparison("a", "b", score="right")
    assert [[each.number for each in row.variants] for row in result.rows()] == [[1, 3], [3, 1], [4, 4]]
    assert (result["b"].better, result.unpaired_rows) == (1, 1)
