"""Deciding what is sent next, inside one transaction that holds its batches' locks.

Starting, resuming, joining, a judge's rejection and recovery from a crash are all the same steps: plan the run from
its checkpoints, write a ticket for each call that is due, and send as many as the batch has room for.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Call
from lazybridge_worker.flow.values import Usage
from lazybridge_worker.runtime.plans import Plan, Plans
from lazybridge_worker.store import batches, results, runs, tallies, tickets, workers
from lazybridge_worker.store.sql import Row, Transaction, as_json
from lazybridge_worker.store.tables import BatchState, RunState, TicketState

MOST_STARTS = 1000  # in one transaction, so that a rerun of settled rows does not keep the lock
FIRST_CALLS = 4  # allowed under a budget before anything is known of their cost

FlowOf = Callable[[Row], Flow | None]  # a batch's flow, if this process has it


class Sending(NamedTuple):
    """Calls of one run, each the head of a chain."""

    flow: Flow
    batch: Row
    run: Row
    calls: list[Call]
    parent: str | None  # the ticket whose commit made them due


@dataclass
class Outgoing:
    """What to tell the broker once the transaction is committed."""

    sent_at: float = 0
    sendings: list[Sending] = field(default_factory=list)
    news: list[int] = field(default_factory=list)  # batches that someone may be waiting to hear of
    finished: list[int] = field(default_factory=list)
    more: list[int] = field(default_factory=list)  # batches with room and rows left over


class Account:
    """A locked batch, as this transaction changes it."""

    def __init__(self, batch: Row) -> None:
        self.batch = batch
        self.state, self.reason, self.finished = batch.state, batch.reason, batch.finished
        self.spent, self.dearest, self.paid_calls = batch.spent, batch.dearest, batch.paid_calls
        self.out = self.held = self.stale = 0  # tickets
        self.has_started = False  # one of its runs was seen running

    def pay(self, usage: Usage) -> None:
        self.spent += usage.cost_usd or 0
        self.dearest = max(self.dearest, usage.cost_usd or 0)
        self.paid_calls += 1
        if usage.cost_usd is None and self.batch.max_cost is not None:
            self.pause("A call's cost was not reported, so its budget cannot be kept. Continue without one.")
        self.mind_budget()

    def mind_budget(self) -> None:
        cap = self.batch.max_cost
        if cap is not None and self.spent >= cap:
            self.pause(f"It has reached its budget of ${cap:g}. Raise --max-cost (max_cost= in Python) to continue.")

    def pause(self, reason: str) -> None:
        if self.state == BatchState.ACTIVE:
            self.state, self.reason = BatchState.PAUSED, as_json(reason)

    @property
    def room(self) -> int:
        """How many calls may be out at once. Near a budget, no more than it can pay for."""
        if self.state != BatchState.ACTIVE:
            return 0
        if self.batch.max_cost is None:
            return int(self.batch.concurrency)
        affordable = (self.batch.max_cost - self.spent) / self.dearest if self.dearest else self.batch.concurrency
        return max(1, int(min(self.batch.concurrency, affordable, FIRST_CALLS + self.paid_calls + self.finished)))

    def changes(self) -> dict[str, Any] | None:
        names = ("state", "reason", "finished", "spent", "dearest", "paid_calls")
        if all(getattr(self, name) == getattr(self.batch, name) for name in names):
            return None
        return {"id": self.batch.id, **{name: getattr(self, name) for name in names}}


class Dispatch:
    def __init__(
        self, tx: Transaction, locked: Iterable[Row], flow_of: FlowOf, plans: Plans, only: Container[str] | None = None
    ) -> None:
        self.tx, self.flow_of, self.plans, self.only = tx, flow_of, plans, only
        self.accounts = {batch.id: Account(batch) for batch in locked}
        self.tallies = tallies.Increments()
        self._outgoing = Outgoing()
        self._new_tickets: list[dict[str, Any]] = []
        self._finished: list[dict[str, Any]] = []

    def advance(self, ended: Mapping[int, str | None], batch_ids: Iterable[int]) -> None:
        """Plan the runs whose stretches have ended, then fill those batches' room with held calls and new rows."""
        accounts = [self.accounts[batch_id] for batch_id in set(batch_ids) if batch_id in self.accounts]
        if not accounts:
            return
        for batch_id, state, count in tickets.count(self.tx, (account.batch.id for account in accounts)):
            account = self.accounts[batch_id]
            account.held += count * (state == TicketState.HELD)
            account.stale += count * (state == TicketState.STALE)
            account.out += count * (state != TicketState.HELD)
        self.plan(ended)
        for account in accounts:
            if workers.tends(self.only, account.batch) and (flow := self.flow_of(account.batch)):
                self._send_held(flow, account)
                self._start_runs(flow, account)

    def plan(self, parents: Mapping[int, str | None]) -> dict[int, Plan]:
        """Bring those runs up to date, and act on what they ask for."""
        wanted = []
        for run in runs.get(self.tx, parents) if parents else ():
            batch = self.accounts[run.batch_id].batch
            if run.state == RunState.RUNNING and run.load == batch.load and (flow := self.flow_of(batch)):
                wanted.append((flow, batch, run))
        plans = self.plans.current(self.tx, wanted)
        due = [tickets.ticket_id(call.key, plan.run.generation) for plan in plans for call in plan.newly_due]
        known = tickets.get(self.tx, due)
        for plan, (flow, batch, run) in zip(plans, wanted, strict=True):
            account = self.accounts[batch.id]
            account.has_started = True
            account.finished += plan.planner.result is not None
            self._act(flow, account, plan, parents[run.id], known)
        self._write()
        return {plan.run.id: plan for plan in plans}

    def _act(self, flow: Flow, account: Account, plan: Plan, parent: str | None, known: Mapping[str, Row]) -> None:
        run, batch, sent = plan.run, account.batch, []
        if result := plan.result():
            reused = [call.key for call in plan.planner.trail.calls if call.key in plan.older]
            self._finished.append({**results.finished(run.id, result, plan.planner.recorded, reused), "tallied": True})
            if not run.tallied:
                for label in plan.planner.trail.rejections:
                    self.tallies[batch.id, label]["rejections"] += 1
                for key in reused:
                    tally = self.tallies[batch.id, plan.older[key]]
                    tally["reused"] += 1
                    tally["calls_used"] += plan.planner.recorded[key].usage.calls
        for call in plan.newly_due:
            ticket = tickets.ticket_id(call.key, run.generation)
            if ticket not in known:
                if send := account.out < account.room:
                    sent.append(call)
                account.out += send
                account.held += not send
                link = call.link
                self._new_tickets.append(
                    tickets.new(ticket, batch.id, run.id, link.label, link.queue, send, self.tx.now)
                )
        if sent:
            self._outgoing.sendings.append(Sending(flow, batch, run, sent, parent))

    def _send_held(self, flow: Flow, account: Account) -> None:
        if not account.held or account.out >= account.room:
            return
        due = tickets.due(self.tx, account.batch.id, account.room - account.out)
        account.held -= len(due)
        account.out += len(due)
        plans, sent, moot = self.plan(dict.fromkeys(ticket.run_id for ticket in due)), [], []
        for ticket in due:
            plan = plans.get(ticket.run_id)
            if plan and (call := plan.planner.due.get(tickets.key_of(ticket.id))):
                self._outgoing.sendings.append(Sending(flow, account.batch, plan.run, [call], None))
                sent.append(ticket.id)
            else:  # a worker that was given up for dead has recorded it after all
                moot.append(ticket.id)
        account.out -= len(moot)
        tickets.mark_sent(self.tx, sent)
        tickets.delete(self.tx, moot)

    def _start_runs(self, flow: Flow, account: Account) -> None:
        batch, starts = account.batch, 0
        none_waiting = account.has_started and batch.total == 1
        while not none_waiting:
            # Calls that are backing off leave their room to others, but only so many: the window stays bounded.
            wanted = min(account.room - account.out, 2 * batch.concurrency - account.out - account.held, MOST_STARTS)
            if wanted <= 0 and (account.out or account.held):
                break
            waiting = runs.waiting(self.tx, batch, max(wanted, 1), bool(account.stale))
            if wanted <= 0 and waiting:
                break
            none_waiting = len(waiting) < max(wanted, 1)
            starting = [(flow, batch, run._replace(generation=run.generation + 1)) for run in waiting]
            started = []
            for plan in self.plans.current(self.tx, starting, starting=True):
                if account.out >= account.room:  # earlier rows fanned out
                    self.plans.discard(plan)
                    none_waiting = False
                    continue
                started.append({"id": plan.run.id, "generation": plan.run.generation, "state": RunState.RUNNING.value})
                self._act(flow, account, plan, None, {})
            runs.change(self.tx, started)
            self._write()
            if (starts := starts + len(waiting)) >= MOST_STARTS and not none_waiting:
                self._outgoing.more.append(batch.id)
                break
        nothing_left = none_waiting and not (account.out or account.held) and batch.loaded == batch.total
        if nothing_left and account.state != BatchState.CANCELLED:
            account.state = BatchState.FINISHED
            self._outgoing.finished.append(batch.id)

    def _write(self) -> None:
        tickets.add(self.tx, self._new_tickets)
        runs.change(self.tx, self._finished)
        self._new_tickets, self._finished = [], []

    def close(self) -> Outgoing:
        self.tallies.save(self.tx)
        batches.change(self.tx, *filter(None, (account.changes() for account in self.accounts.values())))
        outgoing = self._outgoing
        outgoing.news = [
            id_ for id_, each in self.accounts.items() if each.state != each.batch.state or each.batch.watched
        ]
        outgoing.sent_at = self.tx.now
        return outgoing
