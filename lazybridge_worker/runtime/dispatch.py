"""Deciding what is sent next, inside one transaction that holds its batches' locks.

Starting, resuming, joining, a judge's rejection and recovery from a crash are all the same steps: plan the run from
its checkpoints, issue a ticket for each call that is due, and send as many as the batch has room for.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lazybridge_worker.codec import loads
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Call, Inline, Link
from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.runtime import standstill, waiting, window
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.claimant import Claimant, Grant
from lazybridge_worker.runtime.deadlines import waking
from lazybridge_worker.runtime.locked_batch import LockedBatch
from lazybridge_worker.runtime.replays import Replays, RunReplay, Wanted
from lazybridge_worker.store import checkpoints, results, runs, tallies, tickets, waits
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.runs import RunRow
from lazybridge_worker.store.states import BatchState, RunMove, RunState
from lazybridge_worker.store.tickets import Ticket
from lazybridge_worker.store.waits import RunWaits

MOST_STARTS = 1000  # in one transaction, so that a rerun of settled rows does not keep the lock

FlowOf = Callable[[BatchRow], Flow | None]  # a batch's flow, if this process has it


class Sending(NamedTuple):
    """Calls of one run, each the head of a chain."""

    flow: Flow
    batch: BatchRow
    run: RunRow
    calls: list[Call]
    parent: str | None  # the ticket whose commit made them due


@dataclass
class Outgoing:
    """What to tell the broker once the transaction is committed."""

    sent_at: float = 0
    sendings: list[Sending] = field(default_factory=list)
    claimed: dict[str, Grant] = field(default_factory=dict)  # ahead of their messages, which go to their claimant
    news: list[int] = field(default_factory=list)  # batches that someone may be waiting to hear of
    finished: dict[int, float] = field(default_factory=dict)  # batches, and when each was started
    more: list[int] = field(default_factory=list)  # batches with room and rows left over


class Dispatch:
    def __init__(self, changes: Changes, flow_of: FlowOf, replays: Replays, claimant: Claimant | None = None) -> None:
        self.changes, self.tx, self.batches = changes, changes.tx, changes.batches
        self.tallies = tallies.Increments()
        self._flow_of, self.replays, self._claimant = flow_of, replays, claimant
        self._outgoing = Outgoing()
        self._ended: list[RunRow] = []
        self._with_inner_calls: list[Grant] = []

    def plan(self, parents: Mapping[int, str | None]) -> dict[int, RunReplay]:
        """Bring those runs up to date, and act on what they ask for. A parent is the ticket that led to that."""
        replays = self.replay(parents)
        waking.pass_over(self.changes, replays)
        self.changes.read(_ticket_id(call, replay) for replay in replays for call in replay.newly_due)
        with_waits = {each.run.batch_id for each in replays if self.batches[each.run.batch_id].row.waits}
        waited = waits.of_runs(self.tx, list(with_waits), list(parents))
        for replay in replays:
            batch_of_run, parent = self.batches[replay.run.batch_id], parents[replay.run.id]
            batch_of_run.none_pending |= batch_of_run.row.total == 1
            self._act(batch_of_run, replay, waited.get(replay.run.id, {}), parent, may_claim=parent is not None)
            batch_of_run.row.finished += replay.run.is_finished
        self._save_ended()
        return {replay.run.id: replay for replay in replays}

    def replay(self, run_ids: Collection[int]) -> list[RunReplay]:
        """Those that are running here, brought up to date."""
        wanted = []
        for run in self.replays.runs(self.tx, run_ids):
            batch = self.batches[run.batch_id].row
            is_current = run.state == RunState.RUNNING and run.input_version == batch.input_version
            if is_current and (flow := self._flow_of(batch)):
                wanted.append((flow, batch, run))
        return self.replays.current(self.tx, wanted)

    def fill(self, batch_ids: Iterable[int], most_starts: int = MOST_STARTS) -> None:
        """Fill those batches' room with held calls, and then with new rows."""
        asked = (self.batches[batch_id] for batch_id in set(batch_ids) & self.batches.keys())
        served = {batch: flow for batch in asked if (flow := self._flow_of(batch.row))}
        for batch in served:
            self._send_held(batch)
            if batch.row.handed_over and waking.wake(self.changes, batch, window.places(batch.row)):
                self._send_held(batch)
        self._start_runs(served, most_starts)
        for batch in served:
            row = batch.row
            if not (row.tickets_out or row.tickets_held) and row.loaded == row.total and not row.unchecked:
                standstill.settle(self.changes, batch, window_is_full=window.places(row) <= 0)
                self._send_held(batch)

    def end_those_done(self, replays: Iterable[RunReplay]) -> None:
        """Pending runs whose checkpoints give a result, in a batch that starts nothing."""
        for replay in replays:
            if replay.planner.result:
                replay.run.state = RunMove.START.after(replay.run.state)
                self._end(replay, replay.planner.result)
        self._save_ended()

    def claim_ahead(self, ticket: Ticket, link: Link, prompt: Prompt) -> None:
        """If this process has room for the call, claim it now, which saves its delivery a transaction."""
        claimant, batch = self._claimant, self.batches[ticket.batch_id].row
        if claimant and claimant.free_slots > 0 and ticket.queue in claimant.offer.takes(batch.flow, batch.owner):
            claimant.free_slots -= 1
            self.changes.claim(ticket, claimant.worker)
            self._outgoing.claimed[ticket.id] = self.grant(ticket, prompt, isinstance(link.stage, Inline))

    def grant(self, ticket: Ticket, prompt: Prompt | None, has_inner_calls: bool) -> Grant:
        grant = Grant(ticket, self.batches[ticket.batch_id].row, prompt)
        if has_inner_calls:
            self._with_inner_calls.append(grant)
        return grant

    def close(self) -> Outgoing:
        self._read_inner_calls()
        self.tallies.save(self.tx)
        self.changes.save()
        outgoing = self._outgoing
        for batch_id, batch in self.batches.items():
            if batch.has_moved or batch.row.watched:
                outgoing.news.append(batch_id)
            if batch.row.state == BatchState.FINISHED:
                outgoing.finished[batch_id] = batch.row.started_at
        outgoing.sent_at = self.tx.now
        return outgoing

    def _act(
        self, batch: LockedBatch, replay: RunReplay, waited: RunWaits, parent: str | None, may_claim: bool
    ) -> None:
        planner, run = replay.planner, replay.run
        if only_waits := waited and planner.due.keys() <= waited.keys():
            waiting.keep_wanted(self.tx, batch, waited, planner.due)
        if planner.result:
            return self._end(replay, planner.result)
        if only_waits:
            wait = waited[next(iter(planner.due))][0]
            kind = "AwaitingApproval" if wait.for_person else "PlanPaused"
            return self._end(replay, planner.stopped(kind, loads(wait.reason), wait.label))
        sent: list[Call] = []
        must_queue = parent is not None and batch.row.tickets_held > 0
        for call in replay.newly_due:
            if (ticket_id := _ticket_id(call, replay)) in self.changes.tickets or call.key in waited:
                continue
            ticket = self.changes.issue(ticket_id, run.batch_id, run.id, call.link)
            is_item = bool(call.scope.setting.item)
            if is_item:  # held items go in their rows' order, so that few long replays are needed at a time
                ticket.due_at = run.position
            if batch.room and not (is_item and must_queue):
                self.changes.send(ticket)
                if may_claim and not sent:  # the other branches are left to whoever is free
                    self.claim_ahead(ticket, call.link, call.prompt)
                if ticket.worker and not call.link.stage.model:  # beside a model's call, planning again is cheap
                    self.replays.keep(replay)
                sent.append(call)
        if sent:
            self._outgoing.sendings.append(Sending(replay.flow, batch.row, run, sent, parent))

    def _end(self, replay: RunReplay, outcome: Outcome) -> None:
        planner, run = replay.planner, replay.run
        reused = [call.key for call in planner.trail.calls if call.key in replay.older]
        results.attach(run, replay.result(outcome), planner.recorded, reused)
        move = RunMove.SKIP if outcome.skip_reason else RunMove.FAIL if outcome.error else RunMove.SUCCEED
        move = RunMove.WAIT if planner.result is None else move
        run.state = move.after(run.state)
        self._ended.append(run)
        if not run.is_finished:
            self.replays.discard(replay)
        elif not run.tallied:
            run.tallied = True
            for label in planner.trail.rejections:
                self.tallies[run.batch_id, label]["rejections"] += 1
            for key in reused:
                tally = self.tallies[run.batch_id, replay.older[key]]
                tally["reused"] += 1
                tally["calls_used"] += planner.recorded[key].usage.calls

    def _save_ended(self) -> None:
        runs.save_ended(self.tx, self._ended)
        self._ended = []

    def _send_held(self, batch: LockedBatch) -> None:
        if not (batch.row.tickets_held and batch.room):
            return
        self.changes.save_tickets()
        due = self.changes.track(tickets.due(self.tx, batch.row.id, batch.room))
        for ticket in due:
            self.changes.send(ticket)
        replays = self.plan(dict.fromkeys(ticket.run_id for ticket in due))
        for ticket in due:
            replay = replays.get(ticket.run_id)
            if replay and (call := replay.planner.due.get(tickets.key_of(ticket.id))):
                self._outgoing.sendings.append(Sending(replay.flow, batch.row, replay.run, [call], None))
            else:  # a worker that was given up for dead has recorded it after all
                self.changes.close(ticket)

    def _start_runs(self, flows: Mapping[LockedBatch, Flow], most_starts: int) -> None:
        """In rounds, each for all the batches at once, since every submitted task is one."""
        starts_left = {batch: most_starts for batch in flows if not batch.none_pending}
        while starts_left:
            wanted = {}
            for batch, left in starts_left.items():
                if (rows := min(window.rows_wanted(batch, flows[batch]), most_starts)) > 0:
                    if left > 0:
                        wanted[batch] = rows
                    else:
                        self._outgoing.more.append(batch.row.id)
            pending = window.next_rows(self.changes, wanted)
            started = self._start([(flows[batch], batch.row, run) for batch in wanted for run in pending[batch]])
            for batch, rows in wanted.items():
                if (count := started[batch.row.id]) < rows:
                    row = batch.row
                    batch.none_pending = count == len(pending[batch]) and not (row.row_limit or row.tickets_stale)
            filled = [batch for batch, rows in wanted.items() if started[batch.row.id] == rows]
            starts_left = {batch: starts_left[batch] - wanted[batch] for batch in filled}

    def _start(self, pending: list[Wanted]) -> Counter[int]:
        """Returns how many of each batch were started, which is fewer if the first fanned out and took the room."""
        started = []
        for _, _, run in pending:
            run.generation += 1
        again = [run for _, row, run in pending if row.waits and run.generation > 1]
        with_waits = list({run.batch_id for run in again})
        waited = waits.of_runs(self.tx, with_waits, [run.id for run in again]) if again else {}
        for replay in self.replays.current(self.tx, pending, starting=True):
            if (batch := self.batches[replay.run.batch_id]).room:
                replay.run.state = RunMove.START.after(replay.run.state)
                may_claim = bool(self._claimant and self._claimant.wants_new_row(batch.row))
                self._act(batch, replay, waited.get(replay.run.id, {}), None, may_claim)
                started.append(replay.run)
            else:
                self.replays.discard(replay)
        runs.save_started(self.tx, [run for run in started if not run.has_result])
        self._save_ended()
        return Counter(run.batch_id for run in started)

    def _read_inner_calls(self) -> None:
        grants, inner = self._with_inner_calls, defaultdict(list)
        keys = [tickets.key_of(grant.ticket.id) for grant in grants]
        edited_at = {grant.ticket.run_id: grant.batch.reuse_below for grant in grants}
        for row in checkpoints.inside(self.tx, list(edited_at), keys):
            inner[row.parent].append(outcome := checkpoints.outcome_of(row))
            outcome.is_older = row.id < edited_at[row.run_id]
        for grant, key in zip(grants, keys, strict=True):
            grant.inner = inner[key]


def _ticket_id(call: Call, replay: RunReplay) -> str:
    return tickets.ticket_id(call.key, replay.run.generation)
