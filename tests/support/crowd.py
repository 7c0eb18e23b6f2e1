"""A batch whose writes a test makes by hand, one transaction at a time."""

from contextlib import closing, contextmanager
from types import SimpleNamespace

from lazybridge_worker.client.intake import Intake
from lazybridge_worker.client.launch import Launch
from lazybridge_worker.client.limits import Limits
from lazybridge_worker.flow.values import FREE, Outcome, Prompt
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.claimant import Claimant
from lazybridge_worker.runtime.dispatch import Dispatch
from lazybridge_worker.runtime.faults import NO_TRIES
from lazybridge_worker.runtime.group_commit import GroupCommit
from lazybridge_worker.runtime.lookup import Lookup
from lazybridge_worker.runtime.replays import Replays
from lazybridge_worker.runtime.writes import Claim, Commit, Release, Try, Wait
from lazybridge_worker.store import batches, checkpoints, tickets
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.workers import Offer
from lazybridge_worker.testing import MockAgent

ROWS_READ = "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname ~ '^lazybridge'"


class Crowd:
    """A batch with so many waiting rows, as many tickets out, and as many rows yet to start."""

    def __init__(self, database, size):
        self.database, self.flow, self.work = database, MockAgent("fine").flow, {}
        client = SimpleNamespace(database=database, worker=None, courier=SimpleNamespace(send=lambda _: None))
        intake = Intake(self.flow, [f"row {number}" for number in range(3 * size)])
        with closing(intake.spool):
            self.id = Launch(client, self.flow, "").rows(f"of {size}", intake, Limits(size), None, False, None).id
        waiting = self.claimed(size)
        self.write(*(Release(*about, Wait("Ask first."), NO_TRIES, 0) for about in waiting))
        self.calls = self.claimed(size)

    def claimed(self, count):
        while True:
            with self.database.reading() as tx:
                if len(due := tickets.of_batch(tx, self.id)) == count:
                    break
            self.write()
        calls = [(ticket.id, self.id, ticket.run_id) for ticket in due]
        self.write(*(Claim(*about, False, False) for about in calls))
        return calls

    def write(self, *writes, named=None, worker="worker", before=lambda changes: None):
        with self.database.writing() as tx, self.counting(tx, named):
            changes, claimant = Changes(tx, batches.lock(tx, [self.id])), Claimant(worker, Offer(), 0)
            before(changes)
            dispatch = Dispatch(changes, lambda _: self.flow, Replays(), claimant)
            GroupCommit(dispatch, claimant, writes, {}, Lookup(tx, writes)).write([self.id])
            dispatch.close()
            assert not named or batches.with_work(tx, [self.flow.hash])

    @contextmanager
    def counting(self, tx, name):
        """Statements, and SQLite's steps or the rows that PostgreSQL read."""
        cursor, run, statements, steps = tx._cursor, Transaction.run, [], []
        tx.run = lambda *args, **values: statements.append(1) or run(tx, *args, **values)
        if self.database.path:
            cursor.connection.set_progress_handler(lambda: steps.append(1), 10 if name else 0)
            yield
            cursor.connection.set_progress_handler(None, 0)
            self.work[name] = len(statements), len(steps)
        else:
            [(earlier,)] = cursor.execute(ROWS_READ).fetchall()
            yield
            self.work[name] = len(statements), cursor.execute(ROWS_READ).fetchall()[0][0] - earlier

    def answer(self):
        about = ticket, _, run_id = self.calls.pop()
        outcome = Outcome("fine", key=tickets.key_of(ticket))
        checkpoint = checkpoints.new(run_id, "", Prompt(""), outcome, FREE, "attempt", 0, None)
        return Commit(*about, checkpoint, "", FREE, outcome, Try("stage", 2, 0, was_answered=True), None)
