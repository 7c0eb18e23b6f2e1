"""Tasks that threads submit at the same time share transactions, and nothing else."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from lazybridge_worker import Agent, UsageError
from lazybridge_worker.client import deployment
from lazybridge_worker.store import batches
from tests.support.waiting import wait_until

THREADS = 20


@pytest.fixture
def at_once(store_url, monkeypatch):
    """Submits each (task, key) from a thread. All but one are in line before any is stored."""
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", store_url)
    agent, create, sizes = Agent.chain(str.upper, name="shout"), batches.create_submitted, []
    agent.submit("old", key="taken").result(30)
    line = deployment.current().task_line

    def slow_at_first(tx, names, *others):
        if not sizes:
            wait_until(lambda: len(names) + sum(len(each.tasks) for each in list(line._waiting.values())) == THREADS)
        sizes.append(len(names))
        return create(tx, names, *others)

    def submit(tasks):
        monkeypatch.setattr(batches, "create_submitted", slow_at_first)
        with ThreadPoolExecutor(THREADS) as pool:
            futures = [pool.submit(agent.submit, task, key=key) for task, key in tasks]
        return [each.exception() or each.result().result(30).text() for each in futures], sizes

    return submit


def test_many_submits_take_two_transactions(at_once):
    results, sizes = at_once([(f"task {number}", None) for number in range(THREADS)])
    assert results == [f"TASK {number}" for number in range(THREADS)]
    assert (sum(sizes), len(sizes) <= 2) == (THREADS, True)


def test_a_key_means_the_same_among_other_submits(at_once):
    others = [(f"task {number}", None) for number in range(THREADS - 4)]
    results, _ = at_once([*others, ("old", "taken"), ("twin", "shared"), ("twin", "shared"), ("new", "taken")])
    assert results[:-1] == [*(task.upper() for task, _ in others), "OLD", "TWIN", "TWIN"]
    assert isinstance(results[-1], UsageError)
    assert "belongs to a different task" in str(results[-1])
