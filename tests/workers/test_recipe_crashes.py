"""SIGKILL with every recipe of the manual under way."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.fleet import PATIENCE_SECONDS, Fleet, wait_until_ended
from tests.support.recipes import RECIPES, write_modules
from tests.support.waiting import wait_until

CONCURRENCY = 2


ROWS = {"triage": 24, "review": 12, "examples": 8, "digest": 6, "gsm8k": 5, "invoices": 24}
PROGRAM = f"""
import importlib, json, pathlib

batches = {{}}
for name, (rows, column) in json.loads(pathlib.Path("jobs.json").read_text()).items():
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
    write_modules()
    Path("jobs.json").write_text(
        json.dumps({name: [each.rows(ROWS[name]), each.column] for name, each in RECIPES.items()})
    )
    Path("program.py").write_text(PROGRAM)
    needed, in_flight = {name: ROWS[name] * each.calls for name, each in RECIPES.items()}, CONCURRENCY * len(RECIPES)

    with Fleet(tmp_path) as fleet:
        standin.configure(schemas="obeyed", latency=0.3)
        standin.hang()  # until all have begun, so that none ends early
        killed = fleet.start(sys.executable, "program.py")
        wait_until(lambda: standin.stats()["in_flight"] == in_flight or not killed.is_alive, PATIENCE_SECONDS)
        assert killed.is_alive, killed.log
        standin.recover()
        wait_until(lambda: sum(count > 5 for _, count in fleet.query(RECORDED)) == len(RECIPES), PATIENCE_SECONDS)
        wait_until_ended(killed.kill())
        wait_until(lambda: not standin.stats()["in_flight"])
        recorded, billed = dict(fleet.query(RECORDED)), standin.stats()["calls"]
        assert all(recorded[name] < needed[name] for name in RECIPES)
        assert billed - in_flight <= sum(recorded.values())

        standin.configure(latency=0)
        again = fleet.start(sys.executable, "program.py")
        assert again.wait() == 0, again.log
        assert dict(fleet.query(RECORDED)) == needed

    assert standin.stats()["calls"] - billed == sum(needed.values()) - sum(recorded.values())
    for name, recipe in RECIPES.items():
        results = [json.loads(line) for line in Path(f"{name}.jsonl").read_text().splitlines()]
        assert [(row["status"], row["input_tokens"]) for row in results] == [("done", 100 * recipe.calls)] * ROWS[name]
