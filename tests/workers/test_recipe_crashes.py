"""SIGKILL with every recipe of the manual under way."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from PIL import Image

from tests.support.fleet import PATIENCE_SECONDS, Fleet, wait_until_ended
from tests.support.waiting import wait_until
from tests.test_docs import PAGES, blocks_in

CONCURRENCY = 2


class Job(NamedTuple):
    rows: list
    calls: int  # for each row
    column: str | None = None


JOBS = {
    "triage": Job([{"subject": f"Ticket {n}", "body": "Help."} for n in range(24)], 1),
    "review": Job([{"contract": f"Contract {n}", "question": "When?"} for n in range(12)], 2),
    "examples": Job([f"Topic {n}" for n in range(8)], 3),
    "digest": Job([f"Start {n}\n\nMiddle {n}\n\nEnd {n}" for n in range(6)], 4),
    "gsm8k": Job([{"question": f"Sum {n}", "answer": "#### 1"} for n in range(5)], 5, "question"),
    "invoices": Job([{"scan": f"{n}.png"} for n in range(24)], 1),
}
PROGRAM = f"""
import importlib, json

batches = {{}}
for name, (rows, _, column) in json.loads({json.dumps(JOBS)!r}).items():
    pipeline = getattr(importlib.import_module(name), name)
    batches[name] = pipeline.batch(rows, name=name, column=column, concurrency={CONCURRENCY})
for name, batch in batches.items():
    batch.wait()
    batch.export(name + ".jsonl")
"""
RECORDED = """
SELECT name, count(*) FROM lazybridge_checkpoint JOIN lazybridge_batch ON lazybridge_batch.id = batch_id GROUP BY name
"""


@pytest.mark.timeout(240)
def test_a_kill_repays_only_the_calls_in_flight_of_each_recipe(tmp_path, standin):
    for name, block in zip(JOBS, blocks_in(PAGES["recipes"]), strict=True):
        up_to_its_batch = block["code"].partition(".batch(")[0].rpartition("\n")[0]
        Path(f"{name}.py").write_text(up_to_its_batch)
    for number, row in enumerate(JOBS["invoices"].rows):
        Image.new("L", (8, 8), number).save(row["scan"])
    Path("program.py").write_text(PROGRAM)
    needed, in_flight = {name: len(job.rows) * job.calls for name, job in JOBS.items()}, CONCURRENCY * len(JOBS)

    with Fleet(tmp_path) as fleet:
        standin.configure(schemas="obeyed", latency=0.3)
        standin.hang()  # until all have begun, so that none ends early
        killed = fleet.start(sys.executable, "program.py")
        wait_until(lambda: standin.stats()["in_flight"] == in_flight or not killed.is_alive, PATIENCE_SECONDS)
        assert killed.is_alive, killed.log
        standin.recover()
        wait_until(lambda: sum(count > 5 for _, count in fleet.query(RECORDED)) == len(JOBS), PATIENCE_SECONDS)
        wait_until_ended(killed.kill())
        wait_until(lambda: not standin.stats()["in_flight"])
        recorded, billed = dict(fleet.query(RECORDED)), standin.stats()["calls"]
        assert all(recorded[name] < needed[name] for name in JOBS)
        assert billed - in_flight <= sum(recorded.values())

        standin.configure(latency=0)
        again = fleet.start(sys.executable, "program.py")
        assert again.wait() == 0, again.log
        assert dict(fleet.query(RECORDED)) == needed

    assert standin.stats()["calls"] - billed == sum(needed.values()) - sum(recorded.values())
    for name, job in JOBS.items():
        results = [json.loads(line) for line in Path(f"{name}.jsonl").read_text().splitlines()]
        assert [(each["status"], each["input_tokens"]) for each in results] == [("done", 100 * job.calls)] * len(
            job.rows
        )
