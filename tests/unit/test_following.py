"""The planner that a worker keeps between the links of a chain, when the store knows better."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from lazybridge_worker import Pipeline, step
from lazybridge_worker.client.intake import Intake
from lazybridge_worker.client.launch import Launch
from lazybridge_worker.client.limits import Limits
from lazybridge_worker.flow.values import FREE, Outcome, Prompt, Usage
from lazybridge_worker.runtime import replays
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.claimant import Claimant
from lazybridge_worker.runtime.dispatch import Dispatch
from lazybridge_worker.runtime.following import follow_kept
from lazybridge_worker.runtime.group_commit import GroupCommit
from lazybridge_worker.runtime.lookup import Lookup
from lazybridge_worker.runtime.writes import Claim, Commit, Try
from lazybridge_worker.store import batches, checkpoints, results, runs, tickets
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.sql import as_json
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

    def commit_of(self, ticket, text):
        outcome = Outcome(text, key=tickets.key_of(ticket.id))
        checkpoint = checkpoints.new(ticket.run_id, ticket.label, Prompt(""), outcome, FREE, text, 0, None)
        commit = Commit(ticket.id, self.id, ticket.run_id, checkpoint, ticket.label, FREE, outcome, Try("stage"), None)
        commit.expected = [*self.links, None][list(PROMPTS).index(ticket.label) + 1]
        return commit

    def write(self, worker, *writes):
        claimant = Claimant(worker, Offer(None, {self.flow.hash: self.flow.queues}), 10)
        followed = follow_kept(self.replays[worker], writes)
        with self.database.writing() as tx:
            changes = Changes(tx, batches.lock(tx, [self.id]))
            dispatch = Dispatch(changes, lambda _: self.flow, self.replays[worker], claimant)
            GroupCommit(dispatch, claimant, writes, followed, Lookup(tx, writes)).write([])
            dispatch.close()

    def commit(self, worker, ticket, text, claim=False, beside=()):
        commit, claims = self.commit_of(ticket, text), [Claim(ticket.id, self.id, ticket.run_id, False, False)]
        self.write(worker, *beside, *claims[:claim], commit)
        return commit.following


@pytest.fixture
def row(tmp_path):
    with closing(Database(str(tmp_path / "store.db"))) as database:
        yield Row(database)


def test_a_reply_that_came_second_fills_no_later_prompt(row, monkeypatch):
    monkeypatch.setattr(replays, "WORTH_KEEPING", 1)
    row.commit("first", row.due(), "a", claim=True)
    b = row.due()
    row.commit("second", b, "recorded")  # from a worker that was given up for dead
    row.commit("first", b, "too late")
    assert row.commit("first", row.due(), "c", claim=True).prompt.text == "recorded"


def test_nor_does_it_when_the_next_stage_is_committed_beside_it(row):
    row.commit("first", row.due(), "a", claim=True)
    b = row.due()
    row.commit("second", b, "recorded")
    late = row.commit_of(b, "too late")
    assert row.commit("first", row.due(), "c", claim=True, beside=[late]).prompt.text == "recorded"


def test_a_run_that_is_never_read_back_still_counts_a_duplicates_cost(row):
    row.commit("first", a := row.due(), "a", claim=True)
    duplicate = row.commit_of(a, "again")
    duplicate.checkpoint["paid"] = as_json(Usage(1, 1, 0.5, 1)._asdict())
    row.write("second", duplicate)
    for text in "bcd":
        row.commit("first", row.due(), text)
    with row.database.reading() as tx:
        (result,) = results.read(tx, runs.get(tx, [a.run_id]))
    assert (result.outcome.text, result.outcome.usage.cost_usd) == ("d", 0.5)


def test_a_reply_that_lost_to_a_revocation_is_forgotten_though_that_is_repeated_beside_it(row, monkeypatch):
    monkeypatch.setattr(replays, "WORTH_KEEPING", 1)
    row.commit("first", row.due(), "a", claim=True)
    b = row.due()
    row.commit("second", b, "revoked")
    row.write("first", row.commit_of(b, "too late"), row.commit_of(b, "revoked"))
    assert row.commit("first", row.due(), "c", claim=True).prompt.text == "revoked"
