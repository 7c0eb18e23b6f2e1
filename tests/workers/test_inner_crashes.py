"""SIGKILL in the middle of a function's loop of calls."""

import json
from pathlib import Path

import pytest

from tests.support.fleet import PATIENCE_SECONDS, Fleet, wait_until_ended
from tests.support.fleet_inner_calls import LOOPS, MODULE, ROUNDS
from tests.support.waiting import wait_until

ROWS = ["p", "q"]


@pytest.mark.timeout(240)
def test_a_kill_repays_only_the_calls_in_flight(tmp_path, standin):
    Path("rows.txt").write_text("\n".join(ROWS))
    command, in_flight = ("run", f"{MODULE}:looping", "rows.txt", "-o", "out.jsonl"), len(ROWS) * LOOPS
    with Fleet(tmp_path) as fleet:
        standin.configure(latency=0.15)
        killed = fleet.command(*command)
        wait_until(lambda: standin.stats()["calls"] > 3 * in_flight or not killed.is_alive, PATIENCE_SECONDS)
        assert killed.is_alive, killed.log
        wait_until_ended(killed.kill())
        wait_until(lambda: not standin.stats()["in_flight"])
        billed = standin.stats()["calls"]
        ((recorded, inside),) = fleet.query("SELECT count(*), count(parent) FROM lazybridge_checkpoint")
        assert billed - in_flight <= recorded == inside

        standin.configure(latency=0)
        again = fleet.command(*command)
        assert again.wait() == 0, again.log

    assert standin.stats()["calls"] - billed == in_flight * ROUNDS - recorded
    results = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [result["output"] for result in results] == [
        " ".join(f"{'i(' * ROUNDS}{row}.{number}{')' * ROUNDS}" for number in range(LOOPS)) for row in ROWS
    ]
