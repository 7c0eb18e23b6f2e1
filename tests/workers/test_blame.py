"""Whose fault a refusal is, and what an outage does, against the stand-in's bill."""

import time

import pytest

from lazybridge_worker import Agent, BatchPaused, LLMEngine, PassingFault
from lazybridge_worker.errors import AccountFault
from lazybridge_worker.flow.values import Usage
from lazybridge_worker.testing import MockAgent

FIREWALL = 403, "<html>Request blocked. Ray ID 8f2a</html>"
TOO_LONG = 400, {"object": "error", "message": "max_tokens must be at least 1, got -12.", "type": "BadRequestError"}
TOO_DEAR = 402, {"error": {"message": "This request requires more credits, or fewer max_tokens.", "code": 402}}
ON_HOLD = 400, {"error": {"message": "Your organization is being looked into.", "type": "invalid_request_error"}}
SLOW_DOWN = 429, {"error": {"message": "Too many requests.", "type": "rate_limit_error"}}


def writer(**options):
    return Agent(LLMEngine("gpt-4o-mini", retry_delay=0.01, **options), name="write")


def rows_with(bad, total=200):
    return [f"bad {number}" if number in bad else f"q{number}" for number in range(total)]


def ending(batch):
    status = batch.wait(60)
    return status.state, status.done, status.failed


@pytest.mark.parametrize(
    ("refusal", "bad", "concurrency"),
    [
        (FIREWALL, {0, 1, 2}, 1),
        (FIREWALL, range(5, 200, 20), 500),
        (TOO_LONG, range(5, 200, 20), 10),
        (TOO_DEAR, {199}, 10),
        (TOO_DEAR, range(5, 200, 20), 10),
        (TOO_DEAR, range(5, 200, 20), 500),
    ],
)
def test_rows_that_are_refused_among_answered_ones_fail_alone_on_every_run(standin, refusal, bad, concurrency):
    standin.refuse(*refusal, containing="bad")
    for _ in range(2):
        batch = writer().batch(rows_with(bad), name="b", concurrency=concurrency)
        assert ending(batch) == ("finished", 200 - len(bad), len(bad))
    assert standin.stats()["calls"] == 200 - len(bad)


@pytest.mark.parametrize(("bad", "concurrency"), [(range(35), 5), (range(3, 30), 1)])
def test_a_long_stretch_of_refused_rows_does_not_keep_the_rest_from_running(
    standin, store_url, monkeypatch, bad, concurrency
):
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", store_url)
    standin.refuse(*FIREWALL, containing="bad")
    batch = writer().batch(rows_with(bad, 50), concurrency=concurrency)
    assert ending(batch) == ("finished", 50 - len(bad), len(bad))


def test_a_row_that_is_refused_as_if_for_the_account_says_that_others_were_answered(standin):
    standin.refuse(*TOO_DEAR, containing="bad")
    refused, *_ = writer().batch(rows_with({0}, 10), concurrency=1).results()
    assert "Other rows were answered" in refused.error.message


def test_a_row_that_always_gets_429_fails_alone(standin, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_OUTAGE_SECONDS", "1")
    standin.refuse(*SLOW_DOWN, containing="bad")
    assert ending(writer().batch(rows_with({9}, 60), concurrency=10)) == ("finished", 59, 1)


@pytest.mark.parametrize(("refusal", "total"), [(ON_HOLD, 300), (FIREWALL, 5)], ids=["on hold", "firewall"])
def test_a_server_that_refuses_every_row_pauses_the_batch_and_fails_none(
    standin, store_url, monkeypatch, refusal, total
):
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", store_url)
    standin.refuse(*refusal)
    batch = writer().batch(rows_with((), total), name="b")
    assert ending(batch) == ending(batch.resume()) == ("paused", 0, 0)
    assert ("blocked" if refusal is FIREWALL else "looked into") in batch.status().reason
    standin.recover()
    assert ending(batch.resume()) == ("finished", total, 0)


@pytest.mark.parametrize("answered", [10, 150, 190])
def test_an_account_that_runs_dry_midway_fails_no_row(answered):
    calls = []

    def reply(prompt):
        calls.append(prompt)
        return "fine" if len(calls) <= answered else AccountFault("PaymentRequired", "No credit is left.")

    assert ending(MockAgent(reply).batch(rows_with(()))) == ("paused", answered, 0)


def test_a_setting_that_one_stage_is_refused_for_pauses_though_its_server_answers_another(standin):
    standin.refuse(*ON_HOLD, containing="first(")
    chain = Agent.chain(writer(system="first"), Agent("gpt-4o-mini", name="second"))
    assert ending(chain.batch(rows_with((), 30))) == ("paused", 0, 0)


def test_a_lone_task_goes_by_the_wording(standin):
    standin.refuse(*TOO_LONG)
    assert writer().submit("task").result(30).error.type == "BadRequestError"
    standin.recover()
    standin.configure(account="revoked")
    with pytest.raises(BatchPaused):
        writer().submit("task").result(30)


def test_a_wait_of_hours_pauses_with_the_time_and_does_not_outlive_its_batch(standin):
    standin.refuse(*SLOW_DOWN, headers={"retry-after": "7200"})
    status = writer().batch(rows_with((), 10)).wait(30)
    assert (status.state, status.failed) == ("paused", 0)
    assert "7,200 s" in status.reason
    assert time.strftime("%Y-%m-%d %H:", time.gmtime(time.time() + 7230))[:11] in status.reason
    standin.recover()
    assert ending(writer().batch(rows_with((), 5))) == ("finished", 5, 0)


def test_a_row_that_times_out_is_tried_few_times_and_counts_against_the_budget(standin):
    standin.hang(containing="bad")
    agent = writer(request_timeout=0.3, price=(0, 100))
    assert ending(agent.batch(rows_with({3}, 10))) == ("finished", 9, 1)
    assert standin.stats()["calls"] <= 9 + 4
    standin.reset()
    standin.hang()
    status = agent.batch(rows_with((), 50), max_cost=0.12).wait(30)  # an estimate is 500 tokens, or 5 cents
    assert (status.state, standin.stats()["calls"]) == ("paused", 3)
    assert "budget" in status.reason


@pytest.mark.parametrize("account", ["down", "empty", "revoked"])
def test_a_fallback_answers_in_a_batch_as_it_does_directly(standin, account):
    standin.configure(account=account)
    agent = Agent(LLMEngine("gpt-4o-mini", retry_delay=0.01), fallback=MockAgent("spare", name="backup"))
    direct, batch = agent("task"), agent.batch(rows_with((), 10))
    assert {(result.text(), result.detours) for result in batch.results()} == {(direct.text(), direct.detours)}
    assert (direct.text(), batch.status().detoured, batch.status().detours) == ("spare", 10, {"fallback backup": 10})
    assert {record["detours"] for record in batch.records()} == {"fallback backup"}


def test_a_timeout_covers_every_try_and_the_waits_between_them():
    def tries_of(run):
        agent = MockAgent(PassingFault("InternalServerError", "500", 0.4), timeout=1)
        assert run(agent).error.type == "TimeoutError"
        return len(agent.calls)

    assert tries_of(lambda agent: agent("task")) == tries_of(lambda agent: agent.submit("task").result(30)) == 3


def test_a_failed_reply_that_states_its_cost_is_in_the_bill():
    def script():
        return [PassingFault("Overloaded", "half way", usage=Usage(100, 5, 0.25, 1)), "fine"]

    batch = MockAgent(script()).batch(["task"])
    costs = [
        next(batch.results()).metadata.cost_usd,
        batch.status().cost_usd,
        MockAgent(script())("x").metadata.cost_usd,
    ]
    assert costs == [pytest.approx(0.251)] * 3


@pytest.mark.parametrize(
    "ending_fault", [AccountFault("PaymentRequired", "No credit is left."), PassingFault("Quota", "daily", 86_400)]
)
def test_rows_that_were_being_retried_when_the_account_ran_dry_do_not_fail(ending_fault):
    answered = []

    def reply(prompt):
        if len(answered) == 20:
            return ending_fault
        if "bad" in prompt:
            return PassingFault("InternalServerError", "500", 0.2)
        answered.append(prompt)
        return "fine"

    assert ending(MockAgent(reply).batch(rows_with(range(6), 26), concurrency=10)) == ("paused", 20, 0)


def test_an_empty_account_fails_no_row_that_is_alone_at_its_stage():
    empty = AccountFault("PaymentRequired", "No credit is left.")
    first, second = MockAgent({"bad": "fine", "*": empty}, name="first"), MockAgent(empty, name="second")
    assert ending(Agent.chain(first, second).batch(rows_with({0}, 10))) == ("paused", 0, 0)


def test_a_pause_names_the_step_whose_calls_are_refused(standin):
    standin.refuse(*ON_HOLD)
    status = Agent.chain(str.lower, writer()).batch(rows_with((), 20)).wait(60)
    assert (status.state, status.reason.partition(" are refused")[0]) == ("paused", "The calls of 'write'")
