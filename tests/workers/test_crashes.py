"""SIGKILL, and then the same again: the results are those of a plain call, and no recorded call is made twice."""

import json
from pathlib import Path

import pytest

from lazybridge_worker.runtime.stages import check_engines
from tests.support import fleet_compositions as compositions
from tests.support.fleet import PATIENCE_SECONDS, Fleet, wait_until_ended
from tests.support.fleet_pipelines import effects
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(240)

PARKED_ROWS = 18  # two for each boundary of the longest composition, and two that finish
RUNS_STILL_GOING = """
    SELECT id FROM lazybridge_run AS run WHERE state != 'done' AND position / 2 != (
        SELECT count(*) FROM lazybridge_checkpoint AS call WHERE run_id = run.id
        AND NOT EXISTS (SELECT 1 FROM lazybridge_checkpoint WHERE run_id = run.id AND parent = call.key))"""
FIRST_ROWS_CALLS = (
    "SELECT key FROM lazybridge_checkpoint JOIN lazybridge_run AS run ON run.id = run_id AND position = 0"
)
PAID_CALLS = """
    SELECT state, count(*) FROM lazybridge_checkpoint JOIN lazybridge_run AS run ON run.id = run_id
    WHERE paid IS NOT NULL GROUP BY state"""


@pytest.fixture
def fleet(tmp_path, standin):
    for composition in compositions.ALL:
        check_engines(composition.flow)  # or they would keep the address of an earlier test's stand-in
    with Fleet(tmp_path) as fleet:
        yield fleet


def route(envelope):
    return envelope.error, envelope.output, {name: step.output for name, step in envelope.steps.items()}


@pytest.mark.parametrize("name", ["verified", "tools"])  # the others are killed at every boundary below
def test_the_same_command_finishes_a_killed_run_and_pays_only_for_what_was_not_recorded(name, fleet, standin):
    composition, concurrency = getattr(compositions, name), 10
    rows = compositions.rows_for(composition, 50)
    rows[0] += " [[slow:1]]"  # so that it is midway at the kill, whatever the others are doing
    expected = [envelope.output for envelope in composition.run_many(rows)]
    whole_bill = standin.stats()["calls"]
    standin.reset()
    Path("rows.txt").write_text("\n".join(rows))
    command = "run", f"{compositions.MODULE}:{name}", "rows.txt", "-o", "out.jsonl", "--concurrency", concurrency

    standin.configure(latency=0.2)
    killed = fleet.command(*command)
    wait_until(lambda: standin.stats()["calls"] > 15 or not killed.is_alive, PATIENCE_SECONDS)
    assert killed.is_alive, killed.log
    wait_until(lambda: fleet.query(FIRST_ROWS_CALLS))
    wait_until_ended(killed.kill())
    wait_until(lambda: not standin.stats()["in_flight"])
    billed, in_flight, recorded = standin.stats()["calls"], fleet.claims(), dict(fleet.query(PAID_CALLS))
    assert recorded["running"], "no row was killed midway"
    assert not Path("out.jsonl").exists()

    standin.configure(latency=0)
    again = fleet.command(*command)
    assert again.wait() == 0, again.log
    assert [json.loads(line)["output"] for line in Path("out.jsonl").read_text().splitlines()] == expected
    assert standin.stats()["calls"] - billed == whole_bill - sum(recorded.values())
    assert standin.stats()["repeated"] <= in_flight <= concurrency


def test_every_composition_resumes_from_every_boundary_down_the_same_route(fleet, standin, store_url, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", store_url)
    monkeypatch.setenv("LAZYBRIDGE_LOCAL_WORKER", "off")
    worker = fleet.worker(*(f"tests.support.fleet_parking:{each.name}" for each in compositions.ALL))
    rows = {each: compositions.rows_for(each, PARKED_ROWS) for each in compositions.ALL}
    expected = {each: list(map(route, each.run_many(rows[each]))) for each in rows}
    assert not any(error for routes in expected.values() for error, *_ in routes)
    whole_bill, every_effect = standin.stats()["calls"], effects()
    standin.reset()
    Path("effects.log").unlink()

    worker.ready()
    batches = {each: each.batch(rows[each], name=each.name, progress=False) for each in rows}
    wait_until(lambda: not fleet.query(RUNS_STILL_GOING), PATIENCE_SECONDS)
    for batch in batches.values():
        states = [record["status"] for record in batch.records()]
        assert (states[:4], states[-2:]) == (["pending"] * 4, ["done"] * 2), batch.name
    worker.kill()

    monkeypatch.setenv("LAZYBRIDGE_LOCAL_WORKER", "on")
    monkeypatch.setenv("LAZYBRIDGE_LEASE_SECONDS", "2")
    for each, batch in [(each, each.resume(each.name)) for each in rows]:
        batch.wait(PATIENCE_SECONDS)
        assert list(map(route, batch.results())) == expected[each], each.name
    assert (standin.stats()["calls"], standin.stats()["repeated"]) == (whole_bill, 0)
    assert effects() == every_effect
