import asyncio
import random
from collections import Counter

import pytest

from lazybridge_worker.queue.broker import Broker
from lazybridge_worker.runtime import reconciler
from tests.support.random_flows import FaultyModel, RandomFlow

FLOWS = 40


@pytest.fixture
def unreliable_broker(monkeypatch):
    """Loses, repeats and delays messages on their way into a real Redis."""
    chance, push, mishaps = random.Random(1), Broker.push, {"lost": 0, "repeated": 0}

    def unreliable_push(broker, queue, message):
        copies = chance.choices([0, 1, 2, 3], [1, 10, 4, 2])[0] if message else 1
        mishaps["lost"] += copies == 0
        mishaps["repeated"] += copies > 1
        for _ in range(copies):
            asyncio.get_running_loop().call_later(chance.choice([0, 0, 0.005, 0.05]), push, broker, queue, message)

    monkeypatch.setattr(Broker, "push", unreliable_push)
    monkeypatch.setattr(reconciler, "SWEEP_SECONDS", 0.03)
    monkeypatch.setattr(reconciler, "IN_TRANSIT_SECONDS", 0.03)
    return mishaps


def summary(result):
    error = result.error and (result.error.type, result.error.message, result.error.stage)
    steps = {name: step.text() for name, step in result.steps.items()}
    return result.text(), error, steps, result.metadata.input_tokens, round(result.metadata.cost_usd, 9)


def test_any_flow_gives_the_result_and_calls_of_a_direct_run(store_url, monkeypatch, unreliable_broker):
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", store_url)
    direct, durable = ([RandomFlow(seed, wrapped=seed % 2) for seed in range(FLOWS)] for _ in range(2))
    expected = [summary(flow.agent("a task")) for flow in direct]
    runs = [flow.agent.submit("a task") for flow in durable]
    assert [summary(run.result(100)) for run in runs] == expected
    assert [flow.calls for flow in durable] == [flow.calls for flow in direct]
    assert min(unreliable_broker.values()) > 10
    assert 0 < sum(bool(error) for _, error, *_ in expected) < FLOWS / 2


def test_any_flow_with_lists_gives_the_items_and_calls_of_a_direct_run(store_url, monkeypatch, unreliable_broker):
    def whole(result):
        items = [(item.task, whole(item)) for step in result.steps.values() for item in step.items]
        return summary(result), result.skip_reason, items

    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", store_url)
    direct, durable = ([RandomFlow(seed, lists=True, wrapped=seed % 2) for seed in range(FLOWS // 2)] for _ in range(2))
    expected = [whole(flow.agent("a task")) for flow in direct]
    runs = [flow.agent.submit("a task") for flow in durable]
    assert [whole(run.result(100)) for run in runs] == expected
    assert [flow.calls for flow in durable] == [flow.calls for flow in direct]
    assert any(skipped for _, skipped, _ in expected)
    assert any(items for *_, items in expected)


def test_any_flow_meets_its_providers_faults_as_a_direct_run_does(store_url, monkeypatch, unreliable_broker):
    async def call_all():
        return await asyncio.gather(*(flow.agent.run("a task") for flow in direct))

    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", store_url)
    direct, durable = ([RandomFlow(seed, FaultyModel) for seed in range(FLOWS)] for _ in range(2))
    expected = asyncio.run(call_all())
    runs = [flow.agent.submit("a task") for flow in durable]
    results = [run.result(100) for run in runs]
    assert [(summary(each), each.detours) for each in results] == [(summary(each), each.detours) for each in expected]
    assert [flow.calls for flow in durable] == [flow.calls for flow in direct]
    met = sum((flow.faults_met for flow in durable), Counter())
    assert met.keys() == {"clears", "is billed", "refusal", "lasts", "may be billed", "quota", "account", "key"}
    for words in ("No result in the 0.05 s", "Its timeout left no time"):
        assert any(words in call for flow in durable for call in flow.calls)
