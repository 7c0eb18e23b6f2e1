"""Tasks that threads submit at the same time share transactions, and nothing else."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from lazybridge_worker import Agent, Pipeline, UsageError, step
from lazybridge_worker.client import bursts, deployment
from lazybridge_worker.queue.canvas import Courier
from lazybridge_worker.runtime.loop import block_on
from lazybridge_worker.store import batches
from lazybridge_worker.store.sql import Transaction
from tests.support.waiting import wait_until

THREADS = 20


def in_line():
    return sum(len(group.tasks) for group in list(deployment.current().task_line._waiting.values()))


@pytest.fixture
def at_once(store_url, monkeypatch):
    """Submits each (task, key) from a thread. All but one are in line before any is stored."""
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", store_url)
    agent, create, sizes = Agent.chain(str.upper, name="shout"), batches.create_submitted, []
    agent.submit("old", key="taken").result(30)

    def slow_at_first(tx, names, *others):
        if not sizes:
            wait_until(lambda: len(names) + in_line() == THREADS)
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


def test_those_that_come_while_the_store_is_locked_take_the_statements_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", str(tmp_path / "store.db"))
    agent, statements = Agent.chain(str.upper, name="shout"), Counter()
    agent.submit("first").result(30)

    def counted(execute):
        def count(*args, **values):
            statements[threading.current_thread().name.partition("_")[0]] += 1
            return execute(*args, **values)

        return count

    for name in "run", "_run_on_all":
        monkeypatch.setattr(Transaction, name, counted(getattr(Transaction, name)))
    for name, count in ("one", 1), ("many", THREADS):
        with ThreadPoolExecutor(count, name) as pool, deployment.current().database.writing():
            submitted = pool.map(agent.submit, ["task"] * count)
            wait_until(lambda count=count: in_line() == count)
        assert [run.result(30).text() for run in submitted] == ["TASK"] * count
    assert statements["many"] == statements["one"] > 0


@pytest.fixture
def sent(monkeypatch):
    """The keys of the submitted tasks whose first messages have gone out."""
    keys, send = [], Courier.send

    def noting(courier, outgoing):
        keys.extend(each.batch.name.partition("/")[2] for each in outgoing.sendings)
        send(courier, outgoing)

    monkeypatch.setattr(Courier, "send", noting)
    return keys


@pytest.mark.parametrize("stop_submitting", [lambda run: run.result(30), lambda _: deployment.shutdown()])
def test_tasks_from_a_loop_are_held_only_until_the_program_waits_or_ends(sent, monkeypatch, stop_submitting):
    monkeypatch.setattr(bursts, "GAP_SECONDS", 60)
    agent = Agent.chain(str.upper, name="shout")
    *_, last = (agent.submit("task", key=key) for key in "abc")
    block_on(asyncio.sleep(0))
    assert sent == ["a"]
    held_by = deployment.current().bursts
    stop_submitting(last)
    assert (sent[:3], held_by._held) == (["a", "b", "c"], [])


def test_tasks_from_a_loop_are_sent_though_nobody_waits(sent):
    agent = Agent.chain(str.upper, name="shout")
    runs = [agent.submit("task", key=key) for key in "abcdefgh"]
    wait_until(lambda: len(sent) == len(runs))
    assert (sent, deployment.current().bursts._held) == (list("abcdefgh"), [])


def test_a_key_finds_its_task_whatever_the_order_of_its_keywords():
    made = []
    pair = Pipeline(step("join", fn=lambda text: made.append(text) or text, prompt="{x}{y}"), name="pair")
    runs = [pair.submit(x=1, y=2, key="k"), pair.submit(y=2, x=1, key="k")]
    assert [run.result(30).text() for run in runs] == ["12", "12"]
    assert (pair.submit({"y": 2, "x": 1}, key="k").result(30).text(), made) == ("12", ["12"])
    with pytest.raises(UsageError, match="different task"):
        pair.submit(x=2, y=1, key="k")


@pytest.mark.parametrize(("key", "cause"), [(17, r"str\(\)"), ("a\xa0b", "invisible"), ("k" * 501, "up to 500")])
def test_a_key_that_cannot_be_used_is_refused_with_the_cause(key, cause):
    with pytest.raises(UsageError, match=cause):
        Agent(str.upper).submit("task", key=key)
