"""Which new rows a worker keeps for itself."""

import pytest

from lazybridge_worker.runtime.claimant import Claimant, Peers
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.workers import Offer

SERVING = {"flow": ["default"]}


@pytest.mark.parametrize(
    ("claims", "finished", "concurrency", "others", "kept"),
    [
        (100, 100, 100, [], 100),
        (30, 10, 100, [], 10),  # only in place of those that it finished
        (0, 0, 100, [], 0),
        (100, 100, 100, [Offer(None, SERVING)], 50),
        (100, 100, 100, [Offer("me", SERVING)] * 3, 25),
        (100, 100, 100, [Offer("another", SERVING), Offer(None, {"other flow": ["default"]})], 100),
        (1000, 1000, 5000, [], 500),  # half its slots are left for other batches
    ],
)
def test_a_worker_keeps_no_more_than_its_share(claims, finished, concurrency, others, kept):
    batch = BatchRow(1, "b", False, "p", "", 0, 0, flow="flow", owner="me", concurrency=concurrency)
    claimant = Claimant("worker", Offer(), 1000 - claims, claims, Peers(others))
    claimant.free_slots += finished
    before = claimant.free_slots
    while claimant.wants_new_row(batch):
        claimant.free_slots -= 1
    assert before - claimant.free_slots == kept
