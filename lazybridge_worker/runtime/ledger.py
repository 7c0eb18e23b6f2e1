"""Claims, commits and releases. All that wait in one worker go into the store together, in one transaction."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lazybridge_worker.flow.node import Link
from lazybridge_worker.flow.values import Outcome, Prompt, Usage
from lazybridge_worker.runtime.dispatch import Dispatch
from lazybridge_worker.store import checkpoints, tickets
from lazybridge_worker.store.sql import Row
from lazybridge_worker.store.tables import BatchState, TicketState


@dataclass(slots=True)
class Entry:
    """Something to write about one ticket. Each is safe to repeat, since a commit's reply can be lost."""

    ticket: str
    batch_id: int
    run_id: int


@dataclass(slots=True)
class Claim(Entry):
    """Answered with a Grant; with DEFERRED if the batch is not active; or with None if there is no call to make."""

    needs_prompt: bool
    has_inner_calls: bool


class Grant(NamedTuple):
    batch: Row
    tries: int
    deaths: int
    prompt: Prompt | None
    inner: Sequence[Outcome]


DEFERRED = object()


@dataclass(slots=True)
class Commit(Entry):
    """Answered with whether to go on: to the next link or, for a call inside a stage, with that stage."""

    checkpoint: dict[str, Any]
    stage: str  # the label that it is billed to
    paid: Usage
    outcome: Outcome
    following: tuple[str, Link] | None  # the next link of its chain, with the ticket that it would have


@dataclass(slots=True)
class Release(Entry):
    seconds: float
    tries: int
    pause: str  # why the batch must pause, if it must


class Alone(Entry):
    """Says that this claim is about to run with no other user code beside it."""


class Ledger:
    def __init__(self, dispatch: Dispatch, worker: str, entries: Sequence[Entry]) -> None:
        self.dispatch, self.tx, self.worker, self.entries = dispatch, dispatch.tx, worker, entries
        self.tickets = tickets.get(self.tx, [entry.ticket for entry in entries])
        keys = [entry.outcome.key if type(entry) is Commit else tickets.key_of(entry.ticket) for entry in entries]
        self.recorded = checkpoints.attempts(self.tx, keys)
        self.answers: dict[int, Any] = {}
        self._checkpoints: list[dict[str, Any]] = []
        self._links: list[dict[str, Any]] = []
        self._closed: list[str] = []
        self._held: list[tuple[str, float, int]] = []
        self._ended: dict[int, str | None] = {}
        self._freed: set[int] = set()

    def write(self, refill: Sequence[int]) -> list[Any]:
        """The answers, in the entries' order."""
        kinds: defaultdict[type, list[Any]] = defaultdict(list)
        for entry in self.entries:
            if entry.batch_id in self.dispatch.accounts:  # or it has been deleted
                kinds[type(entry)].append(entry)
        for commit in kinds[Commit]:
            self.answers[id(commit)] = self._commit(commit)
        for release in kinds[Release]:
            self._release(release)
        won = [claim for claim in kinds[Claim] if self._may_claim(claim)]
        checkpoints.add(self.tx, self._checkpoints)
        tickets.delete(self.tx, self._closed)
        tickets.add(self.tx, self._links)
        tickets.hold(self.tx, self._held)
        tickets.claim(self.tx, [claim.ticket for claim in won], self.worker)
        tickets.mark_alone(self.tx, [entry.ticket for entry in kinds[Alone]], self.worker)
        self.dispatch.advance(self._ended, [*self._freed, *refill])
        self._grant(won)
        return [self.answers.get(id(entry)) for entry in self.entries]

    def _mine(self, entry: Entry) -> Row:
        ticket = self.tickets.get(entry.ticket)
        return ticket if ticket and ticket.worker == self.worker else None

    def _close(self, entry: Entry, plan_next: bool) -> None:
        self._closed.append(entry.ticket)
        self._freed.add(entry.batch_id)
        if plan_next:
            self._ended[entry.run_id] = entry.ticket

    def _commit(self, commit: Commit) -> bool:
        account, checkpoint, ticket = self.dispatch.accounts[commit.batch_id], commit.checkpoint, self._mine(commit)
        inner, current = checkpoint["parent"] is not None, bool(ticket) and ticket.state == TicketState.CLAIMED
        earlier = self.recorded.get(checkpoint["key"])
        first = earlier in (None, checkpoint["attempt"])
        if not first:  # another worker made the same call; this one is kept for its cost
            checkpoint = {**checkpoint, "key": checkpoints.void_key(checkpoint)}
        if earlier is None or not (first or checkpoints.attempts(self.tx, [checkpoint["key"]])):
            self._checkpoints.append(checkpoint)
            self._count(commit, made=first and not inner)
        if inner or not ticket:
            return current and first and account.state == BatchState.ACTIVE
        if current and first and commit.following and account.room == account.batch.concurrency:
            following, link = commit.following
            self._closed.append(commit.ticket)
            self._links.append(
                tickets.new(following, commit.batch_id, commit.run_id, link.label, link.queue, True, self.tx.now)
            )
            return True
        self._close(commit, plan_next=current)
        return False

    def _count(self, commit: Commit, made: bool) -> None:
        label = commit.stage
        tally = self.dispatch.tallies[commit.batch_id, label]
        tally["calls_used"] += commit.outcome.usage.calls if made else 0
        if made and not commit.outcome.error:
            tally["made"] += 1
            tally["seconds"] += commit.outcome.seconds
        if commit.paid.calls:
            self.dispatch.tallies.bill(commit.batch_id, label, commit.paid)
            self.dispatch.accounts[commit.batch_id].pay(commit.paid)

    def _release(self, release: Release) -> None:
        if not (ticket := self._mine(release)):
            return
        if ticket.state == TicketState.STALE:
            return self._close(release, plan_next=False)
        if release.pause:
            self.dispatch.accounts[release.batch_id].pause(release.pause)
        self._held.append((release.ticket, release.seconds, release.tries))
        self._freed.add(release.batch_id)

    def _may_claim(self, claim: Claim) -> bool:
        ticket = self.tickets.get(claim.ticket)
        if not ticket or not (ticket.state == TicketState.QUEUED or self._mine(claim)):
            return False
        if ticket.state == TicketState.STALE or tickets.key_of(claim.ticket) in self.recorded:
            self._close(claim, plan_next=ticket.state != TicketState.STALE)
            return False
        if self.dispatch.accounts[claim.batch_id].state != BatchState.ACTIVE:
            self._held.append((claim.ticket, 0, ticket.tries))
            self.answers[id(claim)] = DEFERRED
            return False
        return True

    def _grant(self, won: list[Claim]) -> None:
        plans = self.dispatch.plan(dict.fromkeys(claim.run_id for claim in won if claim.needs_prompt))
        looping = [claim for claim in won if claim.has_inner_calls]
        inner = defaultdict(list)
        for row in checkpoints.inside(
            self.tx, [c.run_id for c in looping], [tickets.key_of(c.ticket) for c in looping]
        ):
            inner[row.parent].append(checkpoints.outcome_of(row))
        for claim in won:
            key, ticket, prompt = tickets.key_of(claim.ticket), self.tickets[claim.ticket], None
            if claim.needs_prompt:
                call = claim.run_id in plans and plans[claim.run_id].planner.due.get(key)
                if not call:  # its run went on without it
                    tickets.delete(self.tx, [claim.ticket])
                    continue
                prompt = call.prompt
            batch = self.dispatch.accounts[claim.batch_id].batch
            self.answers[id(claim)] = Grant(batch, ticket.tries, ticket.deaths, prompt, inner.get(key, ()))
