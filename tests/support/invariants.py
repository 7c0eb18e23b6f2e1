"""What must hold of a store with one batch after every transaction, read by SQL of its own."""

import json
import sqlite3
from collections import Counter
from types import SimpleNamespace

from pytest import approx

from lazybridge_worker.runtime import window

# What one transaction may do, which can be several moves in a row. Written out, so that it does not rest on states.py.
RUN_STEPS = {
    "pending": {"running", "done", "failed"},
    "running": {"waiting", "done", "failed"},
    "waiting": set(),
    "done": set(),
    "failed": set(),
}
TICKET_STEPS = {
    "held": {"queued"},
    "parked": {"held", "queued"},
    "queued": {"claimed", "held"},
    "claimed": {"held", "queued", "parked", "stale"},
    "stale": set(),
}
BATCH_STEPS = {"active": {"paused", "finished"}, "paused": {"finished"}, "cancelled": set(), "finished": set()}


class Tables:
    def __init__(self, path):
        self.connection = sqlite3.connect(path)
        self.batch, self.runs, self.tickets, self.recorded, self.bill = None, {}, {}, frozenset(), []
        self._version = None

    def rows(self, table, columns="*"):
        cursor = self.connection.execute(f"SELECT {columns} FROM lazybridge_{table}")
        names = [column[0] for column in cursor.description]
        return [SimpleNamespace(**dict(zip(names, row, strict=True))) for row in cursor]

    def check(self, by_client):
        version, self._version = self._version, self.connection.execute("PRAGMA data_version").fetchone()
        if version == self._version:
            return
        before = SimpleNamespace(**vars(self))
        (self.batch,), checkpoints = self.rows("batch"), self.rows("checkpoint", "key, paid")
        self.runs = {run.id: run for run in self.rows("run", "id, state, generation, input_version, cause")}
        self.tickets, self.waits = {ticket.id: ticket for ticket in self.rows("ticket")}, self.rows("wait")
        self.recorded = frozenset(checkpoint.key for checkpoint in checkpoints)
        self.bill = [json.loads(checkpoint.paid) for checkpoint in checkpoints if checkpoint.paid]
        self._check_counters()
        self._check_runs()
        self._check_claims(before)
        if not by_client:
            self._check_moves(before)

    def _check_counters(self):
        batch, tickets, tallies = self.batch, self.tickets.values(), self.rows("tally")
        count = Counter(ticket.state for ticket in tickets)
        counted = count["queued"] + count["claimed"] + count["stale"], count["held"], count["parked"], count["stale"]
        kept = batch.tickets_out, batch.tickets_held, batch.tickets_parked, batch.tickets_stale
        assert (*kept, batch.waits) == (*counted, len(self.waits)), "a counter has drifted"
        assert abs(batch.reserved - sum(ticket.reserved for ticket in tickets)) < 1e-9, "a reservation has drifted"
        for ticket in tickets:
            assert bool(ticket.worker) == (ticket.state in ("claimed", "stale")), "a claim has no worker"
            assert ticket.worker or not ticket.reserved, "a reservation has no call"
        cost = sum(usage["cost_usd"] for usage in self.bill)
        assert sum(tally.cost_usd for tally in tallies) == approx(cost), "the bill has drifted"
        assert batch.spent > cost - 1e-9, "the bill has drifted"  # it also has estimates for unanswered calls

    def _check_runs(self):
        live = [ticket for ticket in self.tickets.values() if ticket.state != "stale"]
        ticketed, waiting = {ticket.run_id for ticket in live}, {wait.run_id for wait in self.waits}
        for ticket in live:
            run = self.runs[ticket.run_id]
            assert (run.state, str(run.generation)) == ("running", ticket.id.partition("-")[2]), "a ticket is left over"
        for run in self.runs.values():
            assert (run.state == "running") == (run.id in ticketed), "a row is stuck"
            assert run.state == "running" or (run.state == "waiting") == (run.id in waiting), "a wait is left over"
            if self.batch.state == "finished" and run.input_version == self.batch.input_version:
                assert run.state in ("done", "failed"), "a row is lost"

    def _check_claims(self, before):
        for ticket in self.tickets.values():
            earlier = before.tickets.get(ticket.id)
            if ticket.worker and not (earlier and earlier.worker):
                assert ticket.id.partition("-")[0] not in self.recorded, "a recorded call was granted again"
                assert "active" in (before.batch.state, self.batch.state), "a stopped batch granted a call"

    def _check_moves(self, before):
        batch = self.batch
        for steps, old, new in (
            (BATCH_STEPS, {0: before.batch}, {0: batch}),
            (RUN_STEPS, before.runs, self.runs),
            (TICKET_STEPS, before.tickets, self.tickets),
        ):
            for key in old.keys() & new.keys():
                assert new[key].state in {old[key].state, *steps[old[key].state]}, "a move is illegal"
        was, now = (sum(run.state == "running" for run in each.runs.values()) for each in (before, self))
        assert now <= max(was, 2 * batch.concurrency + window.SPARE_ROWS), "the window is too wide"
        assert batch.tickets_out <= max(before.batch.tickets_out, batch.concurrency), "too many calls are out"
