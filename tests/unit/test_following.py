"""The planner that a worker keeps between the links of a chain, when the store knows better."""

from contextlib import closing
from types import SimpleNamespace

from lazybridge_worker import Pipeline, step
from lazybridge_worker.client.intake import Intake
from lazybridge_worker.client.launch import Launch
from lazybridge_worker.client.limits import Limits
from lazybridge_worker.flow.values import FREE, Outcome, Prompt
from lazybridge_worker.runtime import replays
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.claimant import Claimant
from lazybridge_worker.runtime.dispatch import Dispatch
from lazybridge_worker.runtime.group_commit import GroupCommit
from lazybridge_worker.runtime.writes import Claim, Commit, Try
from lazybridge_worker.store import batches, checkpoints, tickets
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.workers import Offer

PROMPTS = {"a": "{topic}", "b": "One.", "c": "Two.", "d": "{b}"}


class Row:
    """One row, whose commits are made by hand. The keys of `b` and `c` do not tell what came before them."""

    def __init__(self, database):
        self.database, self.replays = database, {"first": replays.Replays(), "second": replays.Replays()}
        self.flow = Pipeline(*(step(name, fn=str.upper, prompt=prompt) for name, prompt in PROMPTS.items())).flow
        (call,) = self.flow.planner("task", inputs={"topic": "task"}).feed()
        self.links = self.flow.lengthened([call.link])
        client = SimpleNamespace(database=database, worker=None, courier=SimpleNamespace(send=lambda _: None))
        with closing((intake := Intake(self.flow, ["task"])).spool):
            self.id = Launch(client, self.flow, "").rows("one", intake, Limits(1), None, False, None).id

    def due(self):
        with self.database.reading() as tx:
            return next(ticket for ticket in tickets.of_batch(tx, self.id) if ticket.state != "stale")

    def commit(self, worker, ticket, text, claim=False):
        about, outcome = (ticket.id, self.id, ticket.run_id), Outcome(text, key=tickets.key_of(ticket.id))
        checkpoint = checkpoints.new(ticket.run_id, ticket.label, Prompt(""), outcome, FREE, text, 0, None)
        commit = Commit(*about, checkpoint, ticket.label, FREE, outcome, Try("stage"), None)
        commit.expected = self.links[list(PROMPTS).index(ticket.label) + 1]
        claimant = Claimant(worker, Offer(None, {self.flow.hash: self.flow.queues}), 10)
        with self.database.writing() as tx:
            changes = Changes(tx, batches.lock(tx, [self.id]))
            dispatch = Dispatch(changes, lambda _: self.flow, self.replays[worker], claimant)
            GroupCommit(dispatch, claimant, [Claim(*about, False, False), commit] if claim else [commit]).write([])
            dispatch.close()
        return commit.following


def test_a_reply_that_came_second_fills_no_later_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr(replays, "WORTH_KEEPING", 1)
    with closing(Database(str(tmp_path / "store.db"))) as database:
        row = Row(database)
        row.commit("first", row.due(), "a", claim=True)
        b = row.due()
        row.commit("second", b, "recorded")  # from a worker that was given up for dead
        row.commit("first", b, "too late")
        assert row.commit("first", row.due(), "c", claim=True).prompt.text == "recorded"
