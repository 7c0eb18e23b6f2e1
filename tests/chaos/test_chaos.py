"""The short form of `make chaos`: its quick scenarios with a shorter lease, and no limit on the time to recover."""

import pytest

from tests.chaos.rig import open_rig
from tests.chaos.scenarios import SCENARIOS
from tests.chaos.soak import Soak
from tests.support.servers import RedisServer

LEASE_SECONDS = 3
SEED = 1

pytestmark = [
    pytest.mark.skipif(not RedisServer.program, reason="redis-server is not installed"),
    pytest.mark.timeout(240),
]


@pytest.mark.parametrize("scenario", [each for each in SCENARIOS if each.is_quick], ids=lambda scenario: scenario.fault)
def test_each_row_ends_right_and_once_after(scenario, tmp_path, request):
    if not scenario.can_run:
        pytest.skip("a program that it needs is not installed")
    postgres = request.getfixturevalue("postgres_server") if scenario.on_postgres else None
    with open_rig(tmp_path, postgres, SEED, LEASE_SECONDS) as rig:
        scenario.play(rig)


def test_each_row_ends_right_and_once_under_overlapping_faults(tmp_path, postgres_server):
    with open_rig(tmp_path, postgres_server, SEED, LEASE_SECONDS) as rig:
        soak = Soak(rig, rows=400, faults=8)
        soak.run()
    assert len(soak.injected) > 3
