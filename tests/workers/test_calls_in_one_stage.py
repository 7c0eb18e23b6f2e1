"""A tool loop's calls share one ticket. What one of them meets is not lost to another, nor counted against it."""

import pytest

from lazybridge_worker import Agent, PassingFault, PlanPaused
from lazybridge_worker.errors import Refusal, StoreRefused
from lazybridge_worker.store import checkpoints
from lazybridge_worker.testing import MockAgent, ScriptedModel, call_tool

DOWN = PassingFault("InternalServerError", "500")


def using(*tools, **options):
    def reply(request):
        if request.exchanges:
            return " ".join(result.text for result in request.exchanges[0].results)
        return tuple(call_tool(tool.name, task=request.prompt) for tool in request.tools)

    return Agent(ScriptedModel(reply), tools=[tool.as_tool() for tool in tools], **options)


def test_a_refusal_is_not_forgotten_when_another_call_is_answered():
    agent = using(MockAgent(Refusal("Blocked", "no"), name="a"), MockAgent("slow", delay=0.1, name="b"))
    status = agent.batch(["one", "two"]).wait(20)
    assert (status.state, status.reason, status.done) == ("finished", "", 2)


def test_each_call_has_its_own_tries():
    shaky = MockAgent([DOWN] * 3 + ["a"], name="a")
    steady = [MockAgent(name, name=name, delay=0.02) for name in "xy"]
    late = Agent.chain(*steady, MockAgent([DOWN] * 3 + ["b"]), name="b")
    assert using(shaky, late, fallback=MockAgent("spare")).submit("task").result(20).text() == "a b"
    down, slow = MockAgent(DOWN, name="a"), Agent.chain(*(MockAgent("b", name=name, delay=0.05) for name in "bc"))
    assert using(down, slow, fallback=MockAgent("spare")).submit("task").result(20).text() == "spare"
    assert len(down.calls) == 4


def test_a_call_that_waits_does_not_keep_the_budget_from_another_for_ever():
    agent = using(MockAgent(PlanPaused("Ask first."), name="a", delay=0.02), MockAgent("b", name="b"))
    status = agent.batch(["task"], max_cost=1).wait(10)
    assert (status.state, [wait.reason for wait in status.waits]) == ("paused", ["Ask first."])


@pytest.mark.parametrize("inside", [False, True], ids=["a stage", "a tool"])
def test_a_reply_that_the_store_refuses_fails_its_row_and_is_in_the_bill(monkeypatch, inside):
    add = checkpoints.add

    def refusing(tx, added):
        if any("too large" in checkpoint["outcome"] for checkpoint in added):
            raise StoreRefused("The store refused it.")
        add(tx, added)

    monkeypatch.setattr(checkpoints, "add", refusing)
    dear = MockAgent({"bad": "too large", "*": "fine"}, cost_usd=0.25, name="dear")
    batch = (using(dear) if inside else dear).batch(["bad", "good", "good too"], max_cost=5)
    failed, *others = batch.results()
    assert (failed.error.type, [each.ok for each in others]) == ("StoreRefused", [True, True])
    assert failed.metadata.cost_usd == pytest.approx(0.25, abs=0.002)
    assert batch.status().cost_usd == pytest.approx(0.755 if inside else 0.75)


def test_a_reply_that_another_worker_has_just_recorded_is_billed_once(monkeypatch):
    inside, misses = checkpoints.inside, [True]

    def as_if_read_before_that(tx, run_ids, keys):
        found = inside(tx, run_ids, keys)
        return [] if found and misses and misses.pop() else found

    monkeypatch.setattr(checkpoints, "inside", as_if_read_before_that)
    status = using(MockAgent([DOWN, "a"], name="a")).batch(["task"]).wait(20)
    assert (misses, status.done, status.calls, status.cost_usd) == ([], 1, 3, 0.003)
