"""A long list costs work in proportion, stays in its window, and survives a crash."""

import asyncio
import json
import signal
from collections import Counter
from dataclasses import astuple
from pathlib import Path

import pytest

from lazybridge_worker import Agent
from lazybridge_worker.flow import mapping
from lazybridge_worker.flow.planner import Planner
from lazybridge_worker.runtime import replays
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.store import runs
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.testing import MockAgent
from tests.support.cli import calls, column, open_gate, write_prompts

pytest_plugins = ["tests.support.cli"]

WINDOW, CONCURRENCY = 40, 8


async def shout(text):
    return text.upper()


async def split(text: str) -> list[str]:
    await asyncio.sleep(0.01 * int(text.split()[1]))  # so that each row has a slot of its own when its items come due
    return text.split(",")


@pytest.fixture
def work(monkeypatch):
    """Counts what workers do. Whoever waits for the batch polls by the clock, so that is left out."""
    counts = Counter()

    def note(owner, name, count):
        def counted(*arguments, **keywords):
            count(answer := original(*arguments, **keywords), *arguments)
            return answer

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, counted)

    def count_bytes(rows, _, query):
        if query.row_type.__name__ in ("RunRow", "CheckpointRow", "Ticket", "StoredReply"):
            counts["bytes read"] += sum(len(str(astuple(row))) for row in rows)

    def count_tickets(_, changes):
        for batch in changes.batches.values():
            counts["most out"] = max(counts["most out"], batch.row.tickets_out)
            counts["most held"] = max(counts["most held"], batch.row.tickets_held)

    note(Planner, "_advance", lambda *_: counts.update(["planner steps"]))
    note(Changes, "issue", lambda *_: counts.update(["tickets"]))
    note(Changes, "save", count_tickets)
    note(Transaction, "rows", count_bytes)
    note(runs, "save_ended", lambda _, __, ended: counts.update(stored=sum(len(run.result) for run in ended)))
    monkeypatch.setattr(mapping, "WINDOW", WINDOW)
    monkeypatch.setattr(replays, "KEPT_BYTES", 200_000)  # so that two of these rows fill the cache
    return counts


@pytest.mark.parametrize("rows", [1, 8])
def test_four_times_the_items_is_four_times_the_work_within_the_window(rows, work):
    def measure(size):
        work.clear()
        lists = [",".join(f"{size:04} {row} {item:04}" for item in range(size // rows)) for row in range(rows)]
        pipeline = Agent.chain(split, Agent.map(MockAgent(str.upper)))
        status = pipeline.batch(lists, name=f"of {size}", concurrency=CONCURRENCY).wait(100)
        assert (status.done, work["tickets"], work["most out"]) == (rows, rows + size, CONCURRENCY)
        assert work["most held"] <= rows * WINDOW
        return dict(work)

    small, large = measure(200), measure(800)
    for name in ("planner steps", "bytes read", "stored"):
        assert large[name] < 5.5 * small[name], name


def test_more_samples_after_an_edit_read_the_earlier_ones_in_proportion(work, monkeypatch):
    monkeypatch.setattr(replays, "KEPT_BYTES", 10**8)

    def measure(size):
        model = MockAgent("a")
        for name, copies in ("first", size), ("first", 2 * size), ("renamed", 2 * size):
            if copies > size and name == "first":
                work.clear()
            batch = Agent.chain(Agent.sample(model, copies, name=name)).batch(
                [f"{size:04}"], name=f"of {size}", concurrency=CONCURRENCY
            )
            assert batch.wait(100).done == 1
        assert len(model.calls) == 2 * size
        return work["bytes read"]

    assert measure(200) < 5.5 * measure(50)


def test_lists_inside_lists_share_the_window():
    planner = Agent.map(Agent.map(shout)).flow.planner(json.dumps([list(range(2000))] * 20))
    assert len(planner.feed()) == mapping.WINDOW


def test_a_killed_command_keeps_its_items_and_resumes_to_the_same_exploded_file(cli):
    with Path("pipeline.py").open("a") as pipeline:
        pipeline.write(
            "from lazybridge_worker import keep\n"
            "each = Agent.chain(keep(str.islower), str.split, Agent.map(gate, concurrency_limit=1))\n"
        )
    write_prompts("a b wait c", "NOT THIS")
    command = cli.start("run pipeline.py:each in.txt -o out.jsonl --name b --explode")
    command.until(lambda: "wait" in calls())
    command.signal_group(signal.SIGKILL)
    command.ends(-signal.SIGKILL)
    open_gate()
    assert "1 of 2 rows done, 1 skipped." in cli("resume b").stderr
    assert (column("item"), column("output")) == ([1, 2, 3, 4], ["A", "B", "WAIT", "C"])
    assert sorted(calls()) == ["a", "b", "c", "wait", "wait"]
    cli("export b -o dropped.jsonl --explode --status skipped")
    assert column("skip_reason", "dropped.jsonl") == ["islower did not keep it."]
