"""Commits that arrive from a worker that was given up for dead, or a second time."""

from contextlib import closing
from dataclasses import replace

import pytest

from lazybridge_worker.flow.values import Usage
from lazybridge_worker.runtime.faults import NO_TRIES, Park, Tries
from lazybridge_worker.runtime.writes import Release, Wait
from lazybridge_worker.store import batches, checkpoints, runs, tickets
from lazybridge_worker.store.database import Database
from tests.support.crowd import Crowd


@pytest.fixture
def crowd(tmp_path):
    with closing(Database(str(tmp_path / "store.db"))) as database:
        yield Crowd(database, 2)


@pytest.mark.parametrize("is_parked", [True, False], ids=["parked", "claimed"])
def test_a_late_reply_ends_its_row_whatever_has_become_of_its_ticket(crowd, is_parked):
    about, late = crowd.calls[-1], crowd.answer()
    if is_parked:
        crowd.write(Release(*about, Park("no"), Tries(count=1, stage="another", reason="no"), 0))
    crowd.write(late, worker="zombie")
    crowd.write(Release(*about, Wait("Ask first."), NO_TRIES, 0))
    with crowd.database.reading() as tx:
        assert (runs.get(tx, [late.run_id])[0].state, tickets.get(tx, [late.ticket])) == ("done", [])
        assert batches.get(tx, crowd.id).waits == 2


def test_a_commit_that_is_repeated_after_a_retry_set_it_aside_is_not_recorded_again(crowd):
    commit = replace(crowd.answer(), paid=Usage(100, 50, 0.25, 1))
    crowd.write(commit)
    with crowd.database.writing() as tx:
        checkpoints.void(tx, [commit.run_id], [commit.checkpoint["key"]])
    crowd.write(commit)
    with crowd.database.reading() as tx:
        assert (batches.get(tx, crowd.id).spent, len(checkpoints.history(tx, commit.run_id))) == (0.25, 1)
