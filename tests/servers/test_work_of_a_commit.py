"""A commit does the same work in a crowded batch as in a small one. The databases count it, so nothing is timed."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import text

from lazybridge_worker.flow.values import FREE, Outcome, Prompt
from lazybridge_worker.runtime.faults import NO_TRIES, Park, Retry, Tries
from lazybridge_worker.runtime.writes import Claim, Release, Wait
from lazybridge_worker.store import batches, checkpoints, pipelining, postgres, runs, tickets
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.sql import CLOCK
from tests.support.crowd import ROWS_READ, Crowd

FEW, MANY, CROWD = 10, 1500, 5000
REFUSED = Tries(count=1, last_ended=1, stage="stage", reason="no", likeness="no")


def measure(crowd):
    def supersede_one(changes):
        changes.read([ticket := crowd.calls.pop()[0]])
        changes.supersede(changes.tickets[ticket])

    crowd.write(crowd.answer())  # PostgreSQL steps over the old versions of rows once, and then marks them
    crowd.write(crowd.answer(), named="an answer")
    crowd.write(Claim(*crowd.calls[0], True, True), named="a claim")
    crowd.write(Release(*crowd.calls.pop(), Wait("Ask first."), NO_TRIES, 0), named="a wait")
    crowd.write(Release(*crowd.calls.pop(), Retry(), NO_TRIES, 0), named="a retry")
    crowd.write(Release(*crowd.calls.pop(), Park("no"), REFUSED, 0), named="a refusal")
    crowd.write(crowd.answer(), named="an answer after a refusal")
    crowd.write(before=supersede_one)
    crowd.write(crowd.answer(), named="an answer after an edit")
    del crowd.work[None]
    return crowd.work


def test_a_commit_does_not_read_the_other_rows_waits_or_tickets(store_url):
    with closing(Database(store_url)) as database:
        # PostgreSQL keeps the plan of a statement that it has run often, though the tables have grown since.
        *_, small, crowded = (measure(Crowd(database, size)) for size in (FEW + 2, FEW + 1, FEW, MANY))
    assert {name: statements for name, (statements, _) in crowded.items()} == {
        name: statements for name, (statements, _) in small.items()
    }
    assert {name: (small[name][1], work) for name, (_, work) in crowded.items() if work > small[name][1] + 50} == {}
    assert all(work for _, work in small.values())


@pytest.mark.parametrize(
    ("analyzed", "plans"), [("before the batch", "force_generic_plan"), ("while it is pending", "force_custom_plan")]
)
def test_rows_are_found_without_reading_those_before_whenever_statistics_were_taken(postgres_server, analyzed, plans):
    def add(name, total):
        batch = batches.lock_or_create(tx, name, False, "pipeline", "sample")
        batch.total = total
        runs.add(tx, [runs.new(batch, number, f"{name} {number}", "{}") for number in range(total)])
        return batch

    def rows_read(find):
        find()  # PostgreSQL steps over the old versions of rows once, and then marks them
        before = tx.value(text(ROWS_READ))
        assert [run.position for run in find()] == [CROWD - 10 + number for number in range(5)]
        return tx.value(text(ROWS_READ)) - before

    with closing(Database(postgres_server.new_database())) as database:
        with database.writing() as tx:
            tx.run(text(f"SET plan_cache_mode = {plans}"))
            add("earlier", 100)
            tx.run(text("UPDATE lazybridge_run SET state = 'done'"))
            tx.run(text("ANALYZE lazybridge_run" if analyzed == "before the batch" else "SELECT"))
            batch = add("crowded", CROWD)
            tx.run(text("ANALYZE lazybridge_run" if analyzed != "before the batch" else "SELECT"))
            tx.run(text(f"UPDATE lazybridge_run SET state = 'done' WHERE position < {CROWD - 10}"))
        with database.writing() as tx:
            assert rows_read(lambda: runs.pending(tx, batch, CROWD, 5)) < 50
            assert rows_read(lambda: runs.page(tx, batch, CROWD - 10, 5)) < 50


def test_a_plan_made_for_a_small_table_is_dropped_once_it_has_wasted_some_time(postgres_server, monkeypatch):
    def rows_read():
        before = tx.value(text(ROWS_READ))
        assert len(checkpoints.since(tx, [1], 0)) == 1
        return tx.value(text(ROWS_READ)) - before

    def add(run_ids):
        made = (checkpoints.new(run, "", Prompt(""), Outcome("", key=str(run)), FREE, "", 0, None) for run in run_ids)
        checkpoints.add(tx, list(made))

    monkeypatch.setattr(pipelining, "REPLAN_SECONDS", float("inf"))
    with closing(Database(postgres_server.new_database())) as database, database.writing() as tx:
        add(range(1, 10))
        tx.run(text("ANALYZE lazybridge_checkpoint"))
        for _ in range(10):
            rows_read()
        add(range(10, CROWD))
        assert rows_read() > CROWD / 2
        monkeypatch.setattr(pipelining, "REPLAN_SECONDS", 0.01)
        assert rows_read() < 50


def test_a_lock_the_time_and_what_is_asked_beside_them_take_one_round_trip_after_the_lock_is_won(
    postgres_server, monkeypatch
):
    def hold():
        with database.writing() as tx:
            batches.lock(tx, [crowd.id])
            is_held.set()
            time.sleep(0.2)
            tickets.delete(tx, [closed])
            return tx.value(CLOCK)

    with closing(Database(postgres_server.new_database())) as database, ThreadPoolExecutor() as pool:
        crowd, is_held, trips = Crowd(database, 2), threading.Event(), []
        (closed, *_), (kept, *_) = crowd.calls
        holder = pool.submit(hold)
        is_held.wait()
        with database.writing() as tx:
            connection, wait = tx._cursor._connection, postgres.Connection.wait
            monkeypatch.setattr(connection, "wait", lambda exchange: trips.append(wait(connection, exchange)))
            locked, found = batches.ask_lock(tx, [crowd.id]), tickets.ask(tx, [closed, kept])
            assert tx.now > holder.result()
            assert [ticket.id for ticket in found()] == [kept]
            tickets.delete(tx, [kept])
            batches.save(tx, locked(), ["state"])
        assert len(trips) == 2  # the other carries the writes and the commit
