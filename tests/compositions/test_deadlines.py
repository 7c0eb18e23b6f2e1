"""Batches with `by=`, on a real worker, against the stand-in's batch APIs."""

import asyncio
import logging
import secrets
import time
from datetime import timedelta

import pytest
from pydantic import BaseModel
from pytest import approx

from lazybridge_worker import Agent, LLMEngine, UsageError, approval, open_batch
from lazybridge_worker.client import deployment
from lazybridge_worker.store import submissions
from lazybridge_worker.testing.scripted import ScriptedModel
from tests.support import media
from tests.support.waiting import wait_until

GPT, CLAUDE = "gpt-5-mini", "claude-haiku-4-5"
ROWS = [f"row {number}" for number in range(12)]
LONG_PROMPT = "Follow each of these rules.\n" * 700
both_vendors = pytest.mark.parametrize("model", [GPT, CLAUDE])


@pytest.fixture(autouse=True)
def standin(shared_deployment, shared_standin, monkeypatch):
    """With time sped up."""
    monkeypatch.setenv("LAZYBRIDGE_BATCH_LAG", "0.3")
    monkeypatch.setattr("lazybridge_worker.runtime.reconciler.SWEEP_SECONDS", 0.02)
    monkeypatch.setattr("lazybridge_worker.runtime.deadlines.pacing.FIRST_POLL_SECONDS", 0.02)
    monkeypatch.setattr("lazybridge_worker.runtime.deadlines.door.TRIAL_POLL_SECONDS", 0.05)
    return shared_standin


def agent(name, model=GPT, tools=(), **options):
    return Agent(LLMEngine(model, system=name, **options), name=name, tools=list(tools))


def start(pipeline, rows=ROWS, by="3d", **options):
    return pipeline.batch(rows, name="nightly", by=by, progress=False, **options)


def outputs(batch):
    assert batch.wait(30).state == "finished", batch.status().reason
    return [result.output if result.ok else result.error.type for result in batch.results()]


def wrapped(*names, rows=ROWS):
    return ["".join(f"{name}(" for name in reversed(names)) + row + ")" * len(names) for row in rows]


def check_bill(batch, standin, batched, live=0):
    bill, status = standin.stats(), batch.status()
    assert (bill["batched"], bill["calls"] - bill["batched"], bill["repeated"]) == (batched, live, 0)
    assert (status.batched_calls, status.calls, status.cost_usd) == (batched, batched + live, approx(bill["dollars"]))
    assert (bill["files"], status.at_provider) == (0, [])


def at_provider(batch, calls=12):
    wait_until(lambda: sum(each.calls for each in batch.status().at_provider if each.state == "running") == calls)
    return batch


def half_done(pipeline, standin, **options):
    """At a provider that answers half the lines, and never ends."""
    standin.configure_batches(finishes=0.5)
    batch = at_provider(start(pipeline, **options))
    wait_until(lambda: standin.stats()["batched"] == len(ROWS) // 2)
    return batch


def test_a_judged_chain_over_both_vendors_costs_half(standin):
    def judge(draft):
        return "rejected: more" if "row 3" in draft and "Feedback" not in draft else "approved"

    batch = start(Agent.chain(agent("a"), Agent(agent("b", CLAUDE).engine, name="b", verify=judge), agent("c")))
    assert outputs(batch)[:3] == wrapped("a", "b", "c")[:3]
    check_bill(batch, standin, batched=3 * len(ROWS) + 1)
    status = batch.status()
    assert status.saved_usd == approx(status.cost_usd)
    assert sum(result.metadata.cost_usd for result in batch.results()) == approx(status.cost_usd)
    assert [each["lines"] for each in standin.batches()][:2] == [len(ROWS)] * 2


def test_without_a_deadline_nothing_goes_to_a_batch_api(standin):
    assert outputs(start(agent("a"), by=None)) == wrapped("a")
    assert standin.batches() == []


def test_maps_tool_loops_and_typed_answers_are_gathered_into_few_batches(standin):
    def split(text) -> list[str]:
        return [f"{text}.{part}" for part in range(3)]

    def look_up() -> str:
        """Looks it up."""
        return secrets.token_hex(4)

    rows = [f"{row} [[tools:2]]" for row in ROWS[:4]]
    batch = start(Agent.chain(split, Agent.map(agent("item", CLAUDE, tools=[look_up]))), rows)
    assert all(output.count("item(") == 3 for output in outputs(batch))
    assert [each["lines"] for each in standin.batches()] == [12, 12, 12]


def test_a_typed_answer_with_an_image_is_asked_for_as_it_is_live(standin):
    class Label(BaseModel):
        kind: str

    standin.configure(schemas="obeyed")
    labeller, rows = Agent(LLMEngine(GPT), output=Label), [{"prompt": "what is it", "image": media.image()}]
    live = outputs(start(labeller, rows, by=None, attach="image"))
    assert outputs(start(labeller, rows, attach="image", fresh=True)) == live
    assert standin.stats()["batched"] == 1
    assert standin.requests()[0] == standin.requests()[-1]


def test_lines_whose_schema_is_refused_are_sent_again_without_it(standin):
    class Label(BaseModel):
        kind: str

    standin.configure(schemas="refused")
    start(Agent(LLMEngine(GPT), output=Label), ROWS[:3]).wait(30)
    assert standin.stats()["calls"] == standin.stats()["batched"] >= 3


def test_agents_inside_functions_are_batched_side_by_side(standin):
    first = agent("a")

    async def ask(text):
        answers = await asyncio.gather(first.arun(f"{text}.1"), first.arun(f"{text}.2"))
        return (await agent(f"for {text}", CLAUDE).arun(answers[1].output)).output

    batch = start(Agent.chain(ask))
    assert outputs(batch) == [f"for {row}(a({row}.2))" for row in ROWS]
    check_bill(batch, standin, batched=3 * len(ROWS))
    assert [each["lines"] for each in standin.batches()] == [2 * len(ROWS), len(ROWS)]


def test_a_function_is_run_again_to_show_a_new_worker_the_key_of_its_engine(standin):
    def ask(text):
        return agent("a", api_key="key-in-a-function")(text).output

    batch = half_done(Agent.chain(ask), standin)
    deployment.current().worker.runner.outlook.senders._by_recipe.clear()
    standin.configure_batches(finishes=1)
    assert outputs(batch) == wrapped("a")
    check_bill(batch, standin, batched=len(ROWS))


def test_a_function_that_asks_something_new_each_time_goes_live_and_does_not_pay_for_ever(standin):
    def ask(text):
        return agent("a")(secrets.token_hex(8)).output[:2]

    batch = start(Agent.chain(ask), ROWS[:2])
    assert outputs(batch) == ["a(", "a("]
    check_bill(batch, standin, batched=2, live=2)


def test_the_plan_says_what_goes_live(standin, caplog):
    with caplog.at_level(logging.WARNING):
        batch = start(Agent.chain(agent("a"), Agent(ScriptedModel(lambda request: "own"), name="b")))
    assert f"Calls to {GPT} go through the batch API" in caplog.text
    assert "go live: ScriptedModel makes its calls itself" in caplog.text
    assert outputs(batch) == ["own"] * len(ROWS)


@both_vendors
def test_a_slow_batch_is_cancelled_in_time_and_only_the_rest_goes_live(standin, model, monkeypatch):
    monkeypatch.setattr("lazybridge_worker.runtime.deadlines.pacing.ASSUMED_CALL_SECONDS", 0.5)
    monkeypatch.setattr("lazybridge_worker.runtime.deadlines.pacing.LEAST_SHARE_SECONDS", 0)
    batch = half_done(agent("a", model), standin)
    batch.finish_by(timedelta(seconds=1.5))
    assert outputs(batch) == wrapped("a")
    check_bill(batch, standin, batched=6, live=6)
    assert standin.batches()[0]["state"] == "cancelled"


def test_rows_at_the_provider_are_running_and_the_same_start_keeps_the_deadline(standin):
    batch = half_done(agent("a"), standin)
    before = batch.status()
    assert (before.running, before.waiting, before.waits, before.only_waits_left) == (len(ROWS), 0, [], False)
    assert [stage.running for stage in before.stages] == [len(ROWS)]
    assert before.deadline == approx(time.time() + 3 * 86400, abs=60)
    assert before.at_provider[0].since == approx(time.time(), abs=60)
    assert start(agent("a")).status().deadline == batch.resume().status().deadline == before.deadline
    assert batch.resume(by="4d").status().deadline == approx(before.deadline + 86400, abs=60)
    assert len(standin.batches()) == 1
    lifted = start(agent("a"), by=None)
    assert (outputs(lifted), lifted.status().deadline) == (wrapped("a"), None)
    check_bill(lifted, standin, batched=6, live=6)


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        (GPT, {"max_lines": 5}),
        (GPT, {"enqueued_tokens": 500}),
        (GPT, {"errored": 3, "missing": 2, "not_found": 2, "cut_downloads": 1, "cut": "between lines"}),
        (GPT, {"lost_creates": 1, "listing_lag": 0.1}),
        (GPT, {"finishes": 0.9, "expires_after": 0.1}),
        (CLAUDE, {"max_bytes": 1200}),
        (CLAUDE, {"errored": 3, "missing": 2, "not_found": 2, "cut_downloads": 2}),
        (CLAUDE, {"queue": 7}),
        (CLAUDE, {"lost_creates": 1}),
        (CLAUDE, {"failed_creates": 1}),
    ],
    ids=str,
)
def test_every_line_ends_right_and_is_paid_for_once_despite(standin, model, fault):
    standin.configure_batches(**fault)
    batch = start(agent("a", model))
    assert outputs(batch) == wrapped("a")
    live = int("expires_after" in fault)  # the last line never has its turn
    check_bill(batch, standin, batched=len(ROWS) - live, live=live)


@pytest.mark.parametrize("fault", [{"offered": False}, {"rejected_files": 1}], ids=str)
def test_calls_that_a_batch_api_will_not_take_go_live_and_the_status_says_why(standin, fault):
    standin.configure_batches(**fault)
    batch = start(agent("a"))
    assert outputs(batch) == wrapped("a")
    check_bill(batch, standin, batched=0, live=len(ROWS))
    assert batch.status().provider_notes


def test_refused_lines_fail_their_own_rows(standin):
    rows = [f"{row} [[400]]" if number % 3 == 0 else row for number, row in enumerate(ROWS)]
    batch = start(agent("a"), rows)
    assert [output.startswith("a(") for output in outputs(batch)] == [False, True, True] * 4
    check_bill(batch, standin, batched=8)


@both_vendors
def test_an_empty_account_pauses_and_fails_no_row(standin, model):
    standin.configure_batches(credit=5)
    batch = start(agent("a", model))
    status = batch.wait(30)
    assert (status.state, status.failed, status.batched_calls) == ("paused", 0, 5)
    standin.configure_batches(credit=None)
    assert outputs(batch.resume()) == wrapped("a")
    check_bill(batch, standin, batched=len(ROWS))


@both_vendors
def test_cancelling_cancels_at_the_provider_and_keeps_what_was_finished(standin, model):
    batch = half_done(agent("a", model), standin)
    batch.cancel()
    assert standin.batches()[0]["state"] == "cancelled"
    check_bill(batch, standin, batched=6)
    assert sum(record["status"] == "done" for record in batch.records()) == 6
    standin.configure_batches(finishes=1)
    assert outputs(start(agent("a", model))) == wrapped("a")
    check_bill(batch, standin, batched=len(ROWS))


def priced_chain():
    """A row costs $0.0002 through the batch API."""
    return Agent.chain(*(agent(name, "priced", provider="openai", price=(1, 2)) for name in "ab"))


def test_a_budget_with_room_to_spare_takes_no_more_rounds(standin):
    rows = [f"row {number}" for number in range(24)]
    batch = start(priced_chain(), rows, max_cost=1.7 * len(rows) * 0.0002)
    assert outputs(batch) == wrapped("a", "b", rows=rows)
    check_bill(batch, standin, batched=40, live=8)
    assert [each["lines"] for each in standin.batches()] == [20, 20]


def test_a_budget_that_is_too_small_holds_and_is_spent_on_whole_rows_in_few_rounds(standin):
    rows, cap = [f"row {number}" for number in range(50)], 30 * 0.0002
    batch = start(priced_chain(), rows, max_cost=cap)
    status = batch.wait(30)
    assert (status.state, "budget" in status.reason) == ("paused", True)
    assert 0.89 * cap <= standin.stats()["dollars"] <= cap
    assert status.done >= 22 and len(standin.batches()) <= 4
    assert outputs(batch.resume(max_cost=None)) == wrapped("a", "b", rows=rows)
    check_bill(batch, standin, batched=92, live=8)


def test_a_stored_reply_is_reused_before_anything_is_sent(standin):
    assert outputs(agent("a").batch(ROWS[:8], name="earlier", progress=False)) == wrapped("a")[:8]
    assert outputs(start(agent("a"))) == wrapped("a")
    assert [each["lines"] for each in standin.batches()] == [4]


def test_an_edit_takes_over_the_lines_that_ask_the_same(standin):
    half_done(agent("a"), standin)
    renamed, rows = Agent(agent("a").engine, name="renamed"), ["new", *reversed(ROWS)]
    batch = at_provider(start(Agent.chain(renamed, agent("b")), rows), len(rows))
    standin.configure_batches(finishes=1)
    assert outputs(batch) == wrapped("a", "b", rows=rows)
    check_bill(batch, standin, batched=2 * len(rows))


def test_lines_that_an_edit_makes_useless_are_cancelled_and_kept_for_its_undoing(standin):
    half_done(agent("a", api_key="stand-in-key"), standin)
    batch = start(agent("b", CLAUDE))
    wait_until(lambda: standin.batches()[0]["state"] == "cancelled")
    standin.configure_batches(finishes=1)
    assert outputs(batch) == wrapped("b")
    undone = start(agent("a", api_key="stand-in-key"))
    assert outputs(undone) == wrapped("a")
    check_bill(undone, standin, batched=2 * len(ROWS))


def test_equal_rows_get_a_line_each_also_after_an_edit(standin):
    half_done(agent("a"), standin, rows=["invent"] * 12)
    batch = at_provider(start(agent("a"), ["invent"] * 14), 14)
    standin.configure_batches(finishes=1)
    assert len(outputs(batch)) == standin.stats()["batched"] == 14


def test_a_stage_whose_cached_calls_cost_less_stays_live(standin, caplog):
    standin.configure(caching=True)
    reader = Agent(LLMEngine("claude-sonnet-5", system=LONG_PROMPT, max_tokens=50), name="reader")
    foreseen = reader.dry_run(ROWS)
    batch = start(reader)
    assert len(outputs(batch)) == len(ROWS)
    check_bill(batch, standin, batched=0, live=len(ROWS))
    assert foreseen.batch_cost_usd == foreseen.cost_usd == approx(standin.stats()["dollars"], rel=0.1)
    assert "go live while its cache makes that cheaper" in caplog.text


def test_a_stage_whose_cache_saves_too_little_is_batched_after_a_few_trials(standin):
    standin.configure(caching=True)
    rows = [f"{LONG_PROMPT}\n{row}" for row in ROWS]
    assert len(outputs(start(agent("a", "gpt-4o"), rows))) == len(ROWS)
    assert standin.stats()["batched"] == len(ROWS) - 4


def test_a_dry_run_gives_both_prices():
    found = Agent.chain(agent("a"), agent("b", CLAUDE)).dry_run(ROWS)
    assert found.batch_cost_usd == approx(found.cost_usd / 2)


def test_a_dry_run_and_a_rows_trace_know_what_is_at_the_provider(standin):
    pipeline = Agent.chain(agent("a"), agent("b"))
    batch = half_done(pipeline, standin)
    found = pipeline.dry_run([*ROWS, ROWS[0]], name="nightly", by="3d")
    assert (found.at_provider, found.calls, found.deadline) == (len(ROWS), len(ROWS) + 2, batch.status().deadline)
    assert batch.show(1).at_provider == ["a"]


@pytest.mark.parametrize("by", ["soon", "1M", 12, "0s", "2020-01-01 08:00"])
def test_a_deadline_that_cannot_be_kept_to_is_refused_before_anything_is_stored(by):
    with pytest.raises(UsageError, match="12h"):
        start(agent("a"), by=by)
    with pytest.raises(UsageError, match="12h"):
        agent("a").dry_run(ROWS, by=by)
    with pytest.raises(UsageError, match="no batch"):
        open_batch("nightly")


def test_a_draft_is_decided_while_its_rows_other_branch_is_at_the_provider(standin):
    standin.configure_batches(finishes=0)
    pipeline = Agent.parallel(agent("a"), Agent.chain(approval(), str.upper, name="asked"))
    batch = at_provider(start(pipeline, ROWS[:2]), calls=2)
    wait_until(lambda: len(list(batch.waiting())) == 2)
    assert not batch.status().only_waits_left
    next(batch.waiting()).approve()
    wait_until(lambda: any(call.output == "ROW 0" for call in batch.show(1).calls))
    batch = start(pipeline, ROWS[:2], by="1s")
    assert batch.wait(30).only_waits_left
    next(batch.waiting()).approve()
    assert outputs(batch) == [f"[a]\na(row {n})\n\n[asked]\nROW {n}" for n in range(2)]
    check_bill(batch, standin, batched=0, live=2)


def test_resuming_after_a_cancel_or_a_failure_keeps_the_deadline(standin, tmp_path):
    def check(text):
        return text + (tmp_path / "suffix").read_text()

    batch = half_done(Agent.chain(agent("a"), check, agent("b")), standin)
    deadline = batch.status().deadline
    batch.cancel()
    standin.configure_batches(finishes=1)
    assert outputs(batch.resume()) == ["FileNotFoundError"] * len(ROWS)
    (tmp_path / "suffix").touch()
    assert outputs(batch.resume()) == wrapped("a", "b")
    assert batch.status().deadline == deadline
    check_bill(batch, standin, batched=2 * len(ROWS))


def test_a_look_at_the_first_rows_leaves_the_others_at_the_provider(standin):
    rows = ["new", *ROWS]
    deadline = half_done(agent("a"), standin).status().deadline
    assert outputs(start(agent("a"), rows, by=None, limit=1)) == ["a(new)"]
    batch = at_provider(start(agent("a"), rows))
    assert batch.status().deadline == deadline
    standin.configure_batches(finishes=1)
    assert outputs(batch) == wrapped("a", rows=rows)
    check_bill(batch, standin, batched=len(ROWS), live=1)


def test_a_nightly_job_with_a_draft_still_waiting_gets_a_new_deadline(standin):
    pipeline = Agent.chain(agent("a"), approval())
    batch = start(pipeline, ROWS[:1])
    assert batch.wait(30).only_waits_left
    batch.finish_by(timedelta(microseconds=1))
    assert start(pipeline, ROWS[:3]).wait(30).batched_calls == 3


def test_a_batch_is_not_deleted_until_the_provider_has_stopped(standin, monkeypatch):
    monkeypatch.setattr("lazybridge_worker.client.deadlines.STOPPING_SECONDS", 0.2)
    standin.configure_batches(cancel_seconds=600)
    batch = half_done(agent("a"), standin)
    with pytest.raises(UsageError, match="not deleted"):
        batch.delete()
    standin.configure_batches(cancel_seconds=0)
    monkeypatch.setattr("lazybridge_worker.client.deadlines.STOPPING_SECONDS", 15)
    batch.delete()
    assert (standin.batches()[0]["state"], standin.stats()["files"]) == ("cancelled", 0)


@pytest.mark.parametrize("step", ["cancel", "--by none"])
def test_a_providers_batch_that_is_gone_for_good_is_given_up_on_request(standin, step):
    batch = half_done(agent("a"), standin)
    standin.reset()
    assert f"`{step}`" in batch.wait(30).reason
    if step == "cancel":
        batch.cancel()
    assert outputs(batch.resume() if step == "cancel" else batch.resume(by=None)) == wrapped("a")


def test_cached_calls_that_come_one_at_a_time_stay_live_too(standin):
    standin.configure(caching=True)
    reader = Agent(LLMEngine("claude-sonnet-5", system=LONG_PROMPT, max_tokens=50), name="reader")
    assert len(outputs(start(reader, concurrency=1))) == len(ROWS)
    assert standin.stats()["batched"] <= 1


def left_at_the_provider(standin):
    """With nothing to send or cancel for it, as when its command has ended."""
    (batch := half_done(agent("a"), standin)).pause()
    return batch


def test_a_renamed_input_waits_for_the_lines_that_its_old_batch_has_at_the_provider(standin, monkeypatch):
    old, rows = left_at_the_provider(standin), ["new", *ROWS, ROWS[0]]
    to_tend = submissions.batches_to_tend
    with monkeypatch.context() as unattended:
        unattended.setattr(
            submissions, "batches_to_tend", lambda *args: {k: v for k, v in to_tend(*args).items() if k != old._id}
        )
        renamed = at_provider(agent("a").batch(rows, name="renamed", by="3d", progress=False), 13)
        standin.configure_batches(finishes=1)
        assert outputs(renamed) == wrapped("a", rows=rows)
    assert outputs(old.resume()) == wrapped("a")
    assert [each["lines"] for each in standin.batches()] == [len(ROWS), 1, 1]  # equal rows share no reply
    assert (standin.stats()["calls"], standin.stats()["files"]) == (len(rows), 0)
    assert old.status().cost_usd + renamed.status().cost_usd == approx(standin.stats()["dollars"])


def test_another_batchs_slow_lines_are_cancelled_in_time_and_not_paid_for_twice(standin):
    left_at_the_provider(standin)
    renamed = at_provider(agent("a").batch(["new", *ROWS], name="renamed", by="3d", progress=False), 13)
    renamed.finish_by("1s")
    assert outputs(renamed) == wrapped("a", rows=["new", *ROWS])
    assert (standin.stats()["calls"], standin.stats()["repeated"]) == (len(ROWS) + 1, 0)
