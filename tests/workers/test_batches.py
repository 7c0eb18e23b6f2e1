"""Batches from Python, on both databases, against the stand-in's bill."""

import asyncio
import json
import threading

import pytest

from lazybridge_worker import (
    Agent,
    BatchPaused,
    LLMEngine,
    PassingFault,
    Pipeline,
    UsageError,
    delete_older_than,
    list_batches,
    open_batch,
    step,
)
from lazybridge_worker.client.deployment import shutdown
from lazybridge_worker.testing import MockAgent
from lazybridge_worker.testing.standin import StandIn
from tests.support.waiting import wait_until

N = 20
ROWS = [f"q{number}" for number in range(N)]
ROW_COST = 2 * 0.00035 + 0.000045  # 100 tokens in and 50 out: twice on Haiku, once on 4o mini


@pytest.fixture(autouse=True)
def store(isolation, store_url, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", store_url)


def brief(last="edit", **options):
    return Agent.chain(
        Agent(LLMEngine("claude-haiku-4-5", system="find", retry_delay=0.01), name="research"),
        Agent(LLMEngine("gpt-4o-mini", system="write", retry_delay=0.01), name="write"),
        Agent(LLMEngine("claude-haiku-4-5", system=last, retry_delay=0.01), name="edit"),
        name="brief",
        **options,
    )


def billed(standin, agent, rows, last="edit", **options):
    """How many calls it takes to run these rows, all of which must come out right."""
    before = standin.stats()["calls"]
    outputs = [result.text() for result in agent.batch(rows, name="b", **options).results()]
    assert outputs == [f"{last}(write(find({row})))" for row in rows[: options.get("limit")]]
    return standin.stats()["calls"] - before


def test_only_what_changed_is_paid_for(standin):
    assert billed(standin, brief(), ROWS, limit=5) == 15
    assert billed(standin, brief(), ROWS) == 3 * N - 15
    assert billed(standin, brief(), ROWS) == 0
    assert billed(standin, brief("trim"), ROWS, "trim") == N
    stages = open_batch("b").status().stages
    assert [(stage.done, stage.reused, stage.calls) for stage in stages] == [(N, N, N), (N, N, N), (N, 0, 2 * N)]
    assert billed(standin, brief(), ROWS) == 0
    assert billed(standin, brief(), [*ROWS[:3], "edited", *ROWS[4:]]) == 3
    assert billed(standin, brief(), ["new", *ROWS]) == 3
    assert billed(standin, brief(), ROWS[::-1], concurrency=3) == 0
    assert billed(standin, brief(), [*ROWS, "q0"]) == 3
    assert billed(standin, brief(), ROWS, fresh=True) == 3 * N
    assert billed(standin, brief(), ROWS) == 0


def test_an_edit_that_reads_another_column_pays_only_for_its_stage():
    first, second = MockAgent(str.upper), MockAgent(str.title)

    def letter(prompt):
        return Pipeline(step("draft", agent=first, prompt="{topic}"), step("style", agent=second, prompt=prompt))

    letter("{draft}").batch([{"topic": row} for row in ROWS], name="b").wait()
    edited, rows = letter("{draft} in {tone}"), [{"topic": row, "tone": "haste"} for row in ROWS]
    assert edited.dry_run(rows, name="b").calls == N
    edited.batch(rows, name="b", limit=3).wait()
    assert [result.text() for result in edited.batch(rows, name="b").results()] == [f"Q{n} In Haste" for n in range(N)]
    letter("{draft}").batch(rows, name="b").wait()
    assert (len(first.calls), len(second.calls)) == (N, 2 * N)


def test_a_column_with_a_space_is_named_with_an_underscore():
    rows = [{"Due date": "May", "2024": "x"}]
    assert next(Pipeline(step("a", fn=str, prompt="by {due_date}")).batch(rows).results()).text() == "by May"
    for prompt, advice in (("by {due date}", "Write {due_date}"), ("{due_date} {2024}", "with a letter")):
        with pytest.raises(UsageError, match=advice):
            Pipeline(step("a", fn=str, prompt=prompt)).batch(rows)


def test_calls_inside_a_tool_loop_count_as_used_after_an_edit(standin):
    looping = Agent("gpt-4o-mini", tools=[lambda text: text])
    for last in (str.upper, str.lower):
        status = Agent.chain(looping, last).batch(["go [[tools:2]]"], name="b").wait()
        assert (status.calls, status.calls_used) == (3, 3)


def test_a_pipeline_that_is_built_again_takes_over_its_running_batch():
    def build():
        return Agent.chain(*(MockAgent(lambda text: f"{text}.", delay=0.02, timeout=60) for _ in range(12)))

    batch = build().batch(ROWS, name="b")
    wait_until(lambda: batch.status().stages[7].done)
    assert [result.text() for result in build().batch(ROWS, name="b").results()] == [row + "." * 12 for row in ROWS]


def test_a_row_that_always_meets_a_fault_fails_once_the_rest_are_done(monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_OUTAGE_SECONDS", "0.3")
    status = MockAgent({"q7": PassingFault("InternalServerError", "500"), "*": "fine"}).batch(ROWS).wait(30)
    assert (status.state, status.done, status.errors[0].type) == ("finished", N - 1, "InternalServerError")


def test_a_fault_in_handling_a_fault_fails_its_row():
    assert MockAgent(PassingFault("Busy", "later", "2")).submit("task").result(30).error.type == "TypeError"


def test_a_retry_has_the_whole_timeout_again():
    slow = MockAgent("x", delay=0.7, name="slow")
    agent = Agent.chain(slow, MockAgent("y", delay=0.5), timeout=1.15)
    assert agent.submit("task", key="k").result(30).error.type == "TimeoutError"
    assert agent.submit("task", key="k").result(30).text() == "y"
    assert len(slow.calls) == 1


def test_costs_add_up_and_other_columns_are_kept_exactly(standin):
    rows = [{"Question ": row, "id": 10**30 + place, "status": "mine"} for place, row in enumerate(ROWS)]
    batch = brief().batch(rows, name="b", column="question")
    status = batch.wait()
    batch.export("out.jsonl")
    with open("out.jsonl") as file:
        records = list(map(json.loads, file))
    assert records[1] == {
        "Question ": "q1",
        "id": 10**30 + 1,
        "input.status": "mine",
        "status": "done",
        "output": "edit(write(find(q1)))",
        "error": None,
        "cost_usd": pytest.approx(ROW_COST),
        "input_tokens": 300,
        "output_tokens": 150,
        "research.output": "find(q1)",
        "write.output": "write(find(q1))",
        "edit.output": "edit(write(find(q1)))",
        "model": "claude-haiku-4-5",
        "research.model": "claude-haiku-4-5",
        "write.model": "gpt-4o-mini",
        "edit.model": "claude-haiku-4-5",
    }
    assert status.cost_usd == pytest.approx(N * ROW_COST) == sum(record["cost_usd"] for record in records)
    brief().batch([{**row, "id": 0} for row in rows], name="b", column="question").wait()
    assert {record["id"] for record in open_batch("b").records()} == {0}
    assert standin.stats()["calls"] == 3 * N


def test_a_failed_row_is_retried_from_its_failed_stage(standin):
    broken = threading.Event()
    broken.set()

    def fragile(text):
        if broken.is_set() and "q3" in text:
            raise ValueError(f"cannot read {text!r}")
        return text

    agent = Agent.chain(brief(), fragile)
    status = agent.batch(ROWS, name="b").wait()
    assert (status.done, status.failed) == (N - 1, 1)
    assert [(error.stage, error.type, error.rows, error.first_row) for error in status.errors] == [
        ("fragile", "ValueError", 1, 4)
    ]
    assert status.errors[0].where.startswith("test_batches.py, line ")
    broken.clear()
    assert agent.resume("b").wait().done == N
    assert standin.stats()["calls"] == 3 * N


def test_bad_rows_fail_alone_and_each_paid_try_is_in_their_cost(standin):
    rows = ["fine", " ", "[[400]]", "[[cut]]", "[[nul]]"]
    for tries in (1, 2):
        batch = brief().batch(rows, name="b")
        results = list(batch.results())
        errors = [result.error and result.error.type for result in results]
        assert errors == [None, "EmptyPrompt", "BadRequestError", "TruncatedReply", None]
        assert standin.stats()["refused"][400] == tries
        assert standin.stats()["calls"] == 6 + tries
        assert sum(result.metadata.cost_usd for result in results) == pytest.approx(batch.status().cost_usd)
    assert "\x00\ud83d" in results[4].steps["research"].output
    assert [call.current for call in batch.show(4).calls] == [False, True]


def test_an_exhausted_judge_fails_the_row_and_a_rerun_tries_anew():
    writer = MockAgent(["a", "b", "good"], name="writer")
    agent = Agent.chain(writer, verify=lambda text: text == "good" or "Try again.", max_verify=2)
    batch = agent.batch(["task"], name="b")
    (result,) = batch.results()
    assert (result.error.type, result.text()) == ("VerificationFailed", "b")
    assert sum(stage.rejections for stage in batch.status().stages) == 2
    assert batch.show(1).calls[2].context == "Feedback from judge: Try again."
    (result,) = batch.resume().results()
    assert (result.text(), result.metadata.cost_usd) == ("good", pytest.approx(0.003))


def test_a_dry_run_says_what_the_real_run_then_does(standin):
    first = brief().dry_run(ROWS, name="b")
    assert (first.reused, first.calls, standin.stats()["calls"]) == (0, 3 * N, 0)
    assert "500 tokens" in first.basis
    billed(standin, brief(), ROWS)
    second = brief("trim").dry_run([*ROWS, "new"], name="b")
    assert (second.reused, second.calls) == (2 * N, N + 3)
    assert "earlier ones" in second.basis
    assert 0.5 < second.cost_usd / (N * 0.00035 + ROW_COST) < 1.5
    assert billed(standin, brief("trim"), [*ROWS, "new"], "trim") == N + 3


def test_a_budget_pauses_with_little_overshoot_and_raising_it_continues(standin):
    standin.configure(latency=0.02)
    rows, cap = [f"q{number}" for number in range(200)], 0.05
    batch = brief().batch(rows, name="b", max_cost=cap, concurrency=200)
    status = batch.wait()
    assert status.state == "paused"
    assert "budget" in status.reason
    assert cap <= status.cost_usd <= cap + 2 * 0.00035
    assert sum(record["cost_usd"] for record in batch.records()) == pytest.approx(status.cost_usd)
    with pytest.raises(BatchPaused, match="budget"):
        list(batch.results())
    assert batch.resume().wait().calls == status.calls
    assert batch.resume(max_cost=1).wait().done == 200
    assert standin.stats()["calls"] == 600


def test_a_budget_covers_what_a_function_stage_reports():
    inner = MockAgent("x", cost_usd=0.01)
    status = Agent(lambda text: inner(text)).batch(ROWS, max_cost=0.05).wait()
    assert (status.state, status.cost_usd) == ("paused", pytest.approx(0.05, abs=0.011))


def test_equal_pipelines_on_different_ports_each_reach_their_own(standin):
    with StandIn() as other:
        agents = [Agent(LLMEngine("local", base_url=f"{each.url}/v1"), name="same") for each in (standin, other)]
        for batch in [agents[0].batch(ROWS), agents[1].batch(ROWS[:5])]:
            batch.wait()
        assert (standin.stats()["calls"], other.stats()["calls"]) == (N, 5)


def test_equal_pipelines_that_differ_in_what_is_not_hashed_each_use_their_own():
    mine, theirs = MockAgent("x"), MockAgent("x")
    assert mine.flow.hash == theirs.flow.hash
    for batch in [mine.batch(ROWS), theirs.batch(list("abcde"))]:
        batch.wait()
    assert (len(mine.calls), len(theirs.calls)) == (N, 5)


def test_a_stated_rate_limit_keeps_under_the_providers(standin):
    standin.configure(rps=50)
    rows = [f"q{number}" for number in range(70)]
    assert Agent("gpt-4o-mini").batch(rows, rpm=2700).wait().done == 70
    shared = Agent.chain(Agent("gpt-4o-mini"), Agent(LLMEngine("gpt-4o-mini", rpm=2700)))
    assert shared.batch(rows[:60]).wait().done == 60
    assert standin.stats()["refused"][429] == 0


def test_a_rate_limit_that_is_not_stated_fails_no_row(standin):
    standin.configure(rps=100)
    agent = Agent(LLMEngine("gpt-4o-mini", max_retries=0))
    assert agent.batch([f"q{number}" for number in range(400)], concurrency=400).wait().done == 400
    assert 0 < standin.stats()["refused"][429] < 400


def test_a_pause_reaches_calls_that_wait_for_a_permit(standin):
    batch = Agent("gpt-4o-mini").batch(ROWS, rpm=1)
    wait_until(lambda: batch.status().done)
    batch.pause()
    assert (batch.wait(30).calls_in_flight, standin.stats()["calls"]) == (0, 1)


def test_a_budget_with_an_unknown_price_is_refused():
    with pytest.raises(UsageError, match="price"):
        MockAgent("x", cost_usd=None).batch(ROWS, max_cost=1)


@pytest.mark.parametrize("account", ["revoked", "empty", "down"])
def test_an_account_fault_or_an_outage_pauses_and_fails_no_row(standin, monkeypatch, account):
    monkeypatch.setenv("LAZYBRIDGE_OUTAGE_SECONDS", "0.5")
    standin.configure(account=account)
    status = brief().batch(ROWS, name="b").wait(30)
    assert (status.state, status.failed) == ("paused", 0)
    standin.configure(account="good")
    assert billed(standin, brief(), ROWS) == 3 * N


def test_an_unknown_model_pauses(standin):
    status = Agent("gpt-unknown").batch(ROWS).wait(30)
    assert (status.state, status.failed) == ("paused", 0)
    assert "gpt-unknown" in status.reason


def test_passing_faults_fail_no_row(standin):
    standin.configure(error_rate=0.2)
    assert billed(standin, brief(), ROWS) == 3 * N
    assert standin.stats()["refused"][500] > 0


def test_concurrency_bounds_the_calls_of_fanned_out_rows(standin):
    standin.configure(latency=0.03)
    fan = Agent.parallel(*(Agent(LLMEngine("gpt-4o-mini", system=name), name=name) for name in "abc"))
    assert fan.batch(ROWS, concurrency=7).wait().done == N
    assert 3 < standin.stats()["peak_in_flight"] <= 7


def test_a_thousand_calls_are_in_flight_in_one_process(standin):
    standin.configure(latency=60)
    batch = Agent("gpt-4o-mini").batch([f"q{number}" for number in range(1200)], concurrency=1000)
    wait_until(lambda: standin.stats()["in_flight"] == 1000)
    assert batch.status().calls_in_flight == 1000
    batch.cancel()
    standin.__exit__(None, None, None)


def test_pause_cancel_and_delete(standin):
    standin.configure(latency=0.05)
    batch = brief().batch(ROWS, name="b", concurrency=2)
    wait_until(lambda: batch.status().done)
    open_batch("b").pause()
    paused = batch.wait()
    assert (paused.state, paused.calls) == ("paused", standin.stats()["calls"])
    assert {record["status"] for record in batch.records()} == {"done", "pending"}
    batch.resume().cancel()
    assert {result.error and result.error.type for result in batch.results()} == {None, "Cancelled"}
    assert {record["status"] for record in batch.records()} == {"done", "cancelled"}
    standin.configure(latency=0)
    assert batch.resume(concurrency=50).wait().done == N
    assert standin.stats()["calls"] == 3 * N
    assert delete_older_than(3600) == 0
    assert delete_older_than(0) == 1
    assert list_batches() == []
    assert billed(standin, brief(), ROWS) == 3 * N


def test_an_edit_while_calls_are_in_flight_waits_for_them_and_pays_once(standin):
    standin.configure(latency=0.5)
    brief().batch(ROWS, name="b")
    wait_until(lambda: standin.stats()["in_flight"] == N)
    standin.configure(latency=0)
    billed(standin, brief("trim"), [*ROWS, "new"], "trim")
    assert standin.stats()["repeated"] == 0


def test_a_batch_left_unfinished_is_not_resumed_by_another(standin):
    standin.configure(latency=0.1)
    brief().batch([f"old{number}" for number in range(500)], name="old", concurrency=2)
    shutdown()
    spent = open_batch("old").status().calls
    assert brief().batch(ROWS[:8], name="new", concurrency=2).wait().done == 8
    assert open_batch("old").status().calls == spent
    assert open_batch("old").status().unserved == ["default"]


def test_a_large_hand_off_travels_by_reference():
    agent = Agent.chain(lambda text: text * 500_000, str.upper, lambda text: f"{text[:4]} {len(text)}")
    batch = agent.batch(["é1", "é2"])
    assert [result.text() for result in batch.results()] == ["É1É1 1000000", "É2É2 1000000"]
    assert len(batch.show(1).calls[1].input) == 1_000_000


def test_a_key_finds_its_run(standin):
    first = brief().submit("task", key="order-17").result(30)
    again = brief("trim").submit("task", key="order-17").result(30)
    assert first.text() == again.text() == brief().find("order-17").result(30).text() == "edit(write(find(task)))"
    assert standin.stats()["calls"] == 3
    with pytest.raises(UsageError, match="different task"):
        brief().submit("other", key="order-17")
    brief().submit("task").result(30)
    assert standin.stats()["calls"] == 6


def test_a_failed_submission_resumes_under_its_key():
    first, second = MockAgent("draft", name="first"), MockAgent([ValueError("no"), "final"], name="second")
    agent = Agent.chain(first, second)
    assert agent.submit("task", key="k").result(30).error.message == "no"
    assert agent.submit("task", key="k").result(30).text() == "final"
    assert len(first.calls) == 1


def test_a_stage_may_not_wait_for_a_submission():
    inner = MockAgent("x")
    result = Agent(lambda text: inner.submit(text).result()).submit("task").result(30)
    assert "must not wait" in result.error.message


def test_the_async_forms():
    agent = Agent.chain(str.upper)

    async def use():
        run, batch = await agent.asubmit("a"), await agent.abatch(["b", "c"])
        texts = [(await run.aresult(30)).text(), *[result.text() async for result in batch.aresults()]]
        events = [event.type async for event in run.astream()]
        return texts, events[-1], (await batch.finished(30)).done

    assert asyncio.run(use()) == (["A", "B", "C"], "run_completed", 2)


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([], {}, "no rows"),
        (["a", 3], {}, "Row 2"),
        ([{"a": "x", "b": "y"}], {}, "column"),
        ("missing.csv", {}, "missing.csv"),
        (["x" * 17_000_000], {}, "16 MB"),
        (["a"], {"concurrency": 0}, "concurrency"),
        (["a"], {"rpm": -1}, "rpm"),
        (["a"], {"name": "a\0"}, "name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
def test_bad_input_is_refused_before_any_call(rows, options, cause):
    agent = MockAgent("x")
    with pytest.raises(UsageError, match=cause):
        agent.batch(rows, **options)
    assert agent.calls == []
