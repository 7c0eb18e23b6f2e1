"""Comparing pipelines: what is shared, and what is paid for."""

import itertools
import json
import secrets
from datetime import date
from decimal import Decimal
from pathlib import Path

import pandas
import pytest
from PIL import Image

from lazybridge_worker import (
    Agent,
    LLMEngine,
    Pipeline,
    Store,
    UsageError,
    compare,
    majority,
    open_batch,
    step,
)
from lazybridge_worker.errors import StageError
from lazybridge_worker.testing import ScriptedModel, call_tool
from tests.compositions.cast import cost_of, prompts

ROWS = [f"row {number}" for number in range(6)]


def model(name, script=lambda request: f"{request.system}({request.prompt})", delay=0, **options):
    """Models differ by their system prompts, as real ones with one script would."""
    engine = ScriptedModel(script, system=name, delay=delay)
    agent = Agent(engine, **{"name": name, **options})
    agent.calls = engine.requests
    return agent


def at_random(request):
    return secrets.token_hex(4)


def shuffle(text):
    return secrets.token_hex(4)


def outputs(comparison):
    return [[variant.outcome.text for variant in row.variants] for row in comparison.rows()]


def two_endings(first):
    old, new = model("old"), model("new")
    return {"old": Agent.chain(first, old), "new": Agent.chain(first, new)}, old, new


def test_equal_rows_get_a_sample_each_which_all_variants_share_and_the_winner_reuses():
    variants, old, new = two_endings(draft := model("draft", at_random))
    result = compare(variants, ["invent"] * 20, sample=8)
    assert all(ours == theirs.replace("old", "new") for theirs, ours in outputs(result))
    assert (len({*prompts(old)}), len(draft.calls), result.paid_calls) == (8, 8, 24)

    answers = [each.text() for each in variants["new"].batch(["invent"] * 20, name="any").results()]
    assert (len({*answers}), len(draft.calls), len(new.calls)) == (20, 20, 20)


@pytest.mark.parametrize("kind", ["function", "search", "judged", "tools", "votes"])
def test_a_shared_stage_is_the_same_for_all_variants_whatever_it_is_called(kind):
    verdicts = itertools.cycle(["rejected: again", "approved"])
    first = {
        "function": lambda: shuffle,
        "search": lambda: model("search", at_random, native_tools=["web_search"]),
        "judged": lambda: model("draft", at_random, verify=model("judge", lambda _: next(verdicts))),
        "tools": lambda: model(
            "use",
            lambda r: r.exchanges[-1].results[0].text if r.exchanges else call_tool("shuffle", text="t"),
            tools=[shuffle],
        ),
        "votes": lambda: Agent.chain(Agent.sample(model("vote", at_random), 3), majority),
    }[kind]
    shared = first()
    variants = {"alone": shared, "then": Agent.chain(shared, str.upper), "deep": Agent.chain(Agent.chain(first()), str)}
    if kind == "judged":  # whose judge holds a state, and so cannot be built twice
        variants["deep"] = Agent.chain(Agent.chain(shared), str)
    result = compare(variants, ["same", "same", "other"], concurrency=1)
    assert [[alone, alone.upper(), alone] for alone, _, _ in outputs(result)] == outputs(result)
    assert len({alone for alone, _, _ in outputs(result)}) == 3
    assert [each.cost_per_row for each in result.variants] == [pytest.approx(result.paid_usd / 3)] * 3


def test_different_functions_that_ask_one_agent_share_its_replies_and_samples_stay_distinct():
    draft = model("draft", at_random, delay=0.01)

    def once(text):
        return draft(text).text()

    def thrice(text):
        return " ".join(draft(text).text() for _ in range(3))

    variants = {"once": once, "thrice": thrice, "sampled": Agent.sample(draft, 4)}
    result = compare(variants, ["same", "same"])
    for one, three, four in outputs(result):
        assert one == three.split()[0] and set(three.split()) < set(json.loads(four))
    assert len({each for row in outputs(result) for each in json.loads(row[2])}) == len(draft.calls) == 8
    assert [each.cost_per_row for each in result.variants] == [cost_of(1), cost_of(3), cost_of(4)]
    assert result["thrice"].seconds_per_row >= 0.03

    variants["sampled"].batch(["same", "same"]).wait()
    assert len(draft.calls) == 8


def test_a_reply_that_moves_to_another_row_is_taken_from_all_variants_of_the_row_that_had_it():
    invent = model("invent", at_random)
    variants = {"plain": lambda text: invent("a name").text(), "loud": lambda text: invent("a name").text().upper()}
    for rows in ["a"], ["b"], ["a", "b"]:
        found = outputs(compare(variants, rows, name="names"))
    assert [loud for _, loud in found] == [plain.upper() for plain, _ in found]
    assert len({plain for plain, _ in found}) == len(invent.calls) == 2


def test_stages_that_differ_only_in_what_they_reach_are_not_shared(standin, closed_url):
    def looking_up(table):
        return lambda text: table[text]

    result = compare({"a": looking_up({"k": "1"}), "b": looking_up({"k": "2"})}, ["k"])
    assert outputs(result) == [["1", "2"]]

    def reading(value):
        (store := Store()).write("k", value)
        return lambda text: store.read(text)

    assert outputs(compare({"c": reading("1"), "d": reading("2")}, ["k"])) == [["1", "2"]]

    here, there = (LLMEngine("gpt-4o-mini", server=server) for server in ("here", "there"))
    compare({"here": here, "there": there}, ["k"])
    assert standin.stats()["calls"] == 2


def test_a_shared_failure_is_shared_unless_a_timeout_of_one_variant_may_be_to_blame():
    variants, *_ = two_endings(broken := model("broken", StageError("BadRequestError", "no")))
    result = compare(variants, ["a"])
    assert ([each.failed for each in result.variants], len(broken.calls)) == ([1, 1], 1)
    assert result["new"].errors[0].stage == "broken"

    hasty, patient = model("slow", delay=0.1, timeout=0.02), model("slow", delay=0.1)
    assert [each.failed for each in compare({"hasty": hasty, "patient": patient}, ["a"]).variants] == [1, 0]


def test_other_variants_under_the_same_names_have_a_bill_and_a_budget_of_their_own():
    def tried(old, new, **options):
        return compare({"old": model(old), "new": model(new)}, ["a"], score=len, **options)

    first, other, edited = tried("a", "b", max_cost=1), tried("c", "d"), tried("c", "e")
    assert [each.paid_calls for each in (first, other, edited, tried("a", "b"))] == [2, 2, 3, 2]
    assert other.statuses[0].max_cost is None


def test_a_comparison_and_a_batch_never_replace_each_other():
    variants, *_ = two_endings(str.strip)
    variants["old"].batch(ROWS, name="full").wait()
    compare(variants, ROWS, sample=1, name="trial")
    with pytest.raises(UsageError, match="'full' is already the name of a batch"):
        compare(variants, ROWS, sample=1, name="full")
    with pytest.raises(UsageError, match="'trial' is already the name of a comparison"):
        variants["new"].batch(ROWS, name="trial")
    assert open_batch("full").status().done == len(ROWS)


def test_each_variant_reads_a_frame_as_it_would_alone_with_its_files():
    Image.new("RGB", (8, 8)).save("a.png")
    frame = pandas.DataFrame({"prompt": ["p"], "a": ["1"], "b": [date(2026, 1, 2)], "scan": ["a.png"]})
    asked, judge = model("ask"), model("judge", "approved")
    variants = {
        "plain": asked,
        "judged": Agent(Pipeline(step("s", agent=asked, prompt="{b} {a}")), verify=judge),
        "seeing": Pipeline(step("s", agent=asked, prompt="{a} {scan:file}")),
        "last": Pipeline(step("first", agent=asked), step("s", agent=asked, prompt="{first} {a}")),
    }
    [together], calls = outputs(compare(variants, frame, sample=1)), len(asked.calls + judge.calls)
    assert together == [next(each.batch(frame).results()).text() for each in variants.values()]
    assert len(asked.calls + judge.calls) == calls


def test_the_budget_covers_the_scorer_and_a_comparison_cut_short_names_no_winner(caplog):
    variants, *_ = two_endings(model("draft"))
    judge, rows = model("judge", lambda request: "new" in request.prompt), [f"q{number}" for number in range(30)]
    short = compare(variants, rows, score=judge, max_cost=0.08)
    assert short.paid_usd <= 0.081 and 16 - 4 <= short.finished_rows <= 16  # the money went to whole rows
    assert not short.is_complete and short["new"].verdict == "unfinished"
    assert "unfinished" in caplog.text and "max_cost" in str(short) and "unfinished" in short._repr_html_()

    whole = compare(variants, rows, score=judge, max_cost=1)
    assert (whole.paid_calls, whole["new"].verdict, whole["new"].cost_per_row) == (150, "better", cost_of(2))
    assert "The task was:\nq" in judge.calls[0].system


def test_one_deadline_covers_the_variants_and_the_scorer_and_batched_replies_are_not_timed(standin, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_BATCH_LAG", "0.3")
    monkeypatch.setattr("lazybridge_worker.runtime.reconciler.SWEEP_SECONDS", 0.02)
    monkeypatch.setattr("lazybridge_worker.runtime.deadlines.pacing.FIRST_POLL_SECONDS", 0.02)
    draft, old, new, judge = (LLMEngine("gpt-5-mini", system=name) for name in ("draft", "old", "new", "judge"))
    variants = {"old": Agent.chain(draft, old), "new": Agent.chain(draft, new)}
    result = compare(variants, ROWS, score=Agent.chain(judge, len), by="3d")
    bill = standin.stats()
    assert (bill["calls"], bill["batched"], result.paid_usd) == (30, 30, pytest.approx(bill["dollars"]))
    assert (result["new"].cost_per_row, result["new"].seconds_per_row) == (pytest.approx(bill["dollars"] / 15), None)
    result.report("report.html")
    assert "batch API" in Path("report.html").read_text()


def test_a_variant_may_be_named_like_another_with_a_minor_version():
    draft, (five, later) = model("draft"), (model(name, at_random) for name in ("five", "later"))
    variants = {"gpt-5": Agent.chain(draft, five), "gpt-5.4": Agent.chain(draft, later)}
    result = compare(variants, ["a"], score=lambda text: Decimal("0.5"))
    assert [call.stage for call in result.show("gpt-5", 1).calls] == ["draft", "five", "score"]
    assert [[*each.steps] for each in next(result.rows()).variants] == [["draft", "five"], ["draft", "later"]]
    assert [(each.cost_per_row, each.score.value) for each in result.variants] == [(cost_of(2), 0.5)] * 2
    compare(variants, ["a"], redo="gpt-5")
    assert (len(five.calls), len(later.calls)) == (2, 1)


def test_a_stage_is_redone_in_every_variant_and_fresh_pays_again():
    variants, *_ = two_endings(model("draft", at_random))
    first, redone = outputs(compare(variants, ["a"])), outputs(compare(variants, ["a"], redo="draft"))
    assert first != redone and redone[0][1] == redone[0][0].replace("old", "new")
    assert compare(variants, ["a"], fresh=True).paid_calls == 9


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"variants": [str.upper, str.lower]}, "by name"),
        ({"variants": {"a": str.upper}}, "two or more"),
        ({"variants": {"a": Agent.chain(model("b"), str), "a.b": str.lower}}, "a step of 'a'"),
        ({"score": "gold"}, "score= is one function"),
        ({"sample": 0}, "above 0"),
        ({"sample": 1, "limit": 1}, "Both"),
        ({"samples": 1}, "Did you mean sample="),
        ({"score": lambda text, gold: True}, "'gold'"),
        ({"score": Pipeline(step("s", agent=model("judge"), prompt="{prompt}"))}, "never see"),
        ({"score": LLMEngine("mine", provider="openai"), "max_cost": 1}, "needs prices"),
    ],
)
def test_bad_usage_is_refused_before_any_call(options, said):
    variants, old, _ = two_endings(str.strip)
    with pytest.raises(UsageError, match=said):
        compare(**{"variants": variants, "rows": ROWS, **options})
    assert not old.calls
