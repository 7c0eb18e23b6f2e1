"""All the writes that wait in one worker go into the store together, in one transaction."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from lazybridge_worker.runtime import budget, faults, standstill, waiting
from lazybridge_worker.runtime.changes import tries_of
from lazybridge_worker.runtime.claimant import Claimant, Grant
from lazybridge_worker.runtime.deadlines import handing
from lazybridge_worker.runtime.dispatch import Dispatch
from lazybridge_worker.runtime.faults import Decision, Park, Pause, Retry, Tries
from lazybridge_worker.runtime.following import Followed, follow_others, settle
from lazybridge_worker.runtime.lookup import Lookup
from lazybridge_worker.runtime.setting_aside import CallReports, is_outrun
from lazybridge_worker.runtime.taking import take_replies
from lazybridge_worker.runtime.writes import (
    Alone,
    BillOnly,
    Claim,
    Commit,
    Fault,
    Find,
    FindLine,
    HandOver,
    ReadInner,
    Release,
    Reserve,
    TicketWrite,
    Try,
    Wait,
)
from lazybridge_worker.store import checkpoints, results, runs, tickets
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.checkpoints import NewCheckpoint
from lazybridge_worker.store.states import TicketState
from lazybridge_worker.store.tickets import Ticket
from lazybridge_worker.store.waits import WaitWithDraft


class Recording(Enum):
    FIRST = auto()
    REPLAYED = auto()  # this very write was committed, and the store's reply was lost
    DUPLICATE = auto()  # another worker made the same call first, or this one may be stale; it one is kept for its cost


class GroupCommit:
    def __init__(
        self,
        dispatch: Dispatch,
        claimant: Claimant,
        writes: Sequence[TicketWrite[Any]],
        followed: Followed,
        asked: Lookup,
    ) -> None:
        self._dispatch, self._changes, self._tx = dispatch, dispatch.changes, dispatch.tx
        self._claimant, self._writes, self._followed = claimant, writes, followed
        others = follow_others(dispatch, [write for write in writes if type(write) is Commit], followed)
        self._recorded: dict[str, str] = {}
        for each in asked, Lookup(self._tx, others):
            self._changes.track(each.tickets())
            self._recorded.update(each.attempts())
        self._checkpoints: list[NewCheckpoint] = []
        self._waits: list[WaitWithDraft] = []
        self._handed: list[handing.Handed] = []
        self._reports = CallReports()
        self._without_prompts: list[tuple[int, Grant]] = []
        self._to_plan: dict[int, str | None] = {}
        self._to_fill: set[int] = set()

    def write(self, refill: Iterable[int]) -> list[Any]:
        """The answers, in the writes' order."""
        answers: list[Any] = [None] * len(self._writes)
        for index, write in enumerate(self._writes):
            if write.batch_id in self._changes.batches:  # or it has been deleted
                answers[index] = self._answer(write)
                if type(answers[index]) is Grant and type(write) is Claim and write.needs_prompt:
                    self._without_prompts.append((index, answers[index]))
        settle(self._dispatch, self._followed, self._recorded, self._to_plan)
        finds = {index: write for index, write in enumerate(self._writes) if type(write) is Find and self._holds(write)}
        checkpoints.add(self._tx, self._checkpoints)
        if self._waits:
            waiting.begin(self._changes, self._waits)
        if any(batch.row.deadline for batch in self._changes.batches.values()):
            self._write_lines(answers)
        found = take_replies(self._dispatch, finds)
        for index, find in finds.items():
            answers[index] = found.get(index, False)
            if index in found:
                self._reports.add(find.batch_id, find.run_id, find.report)
            if index in found and find.blank["parent"] is None:
                self._claimant.free_slots += 1
                self._close(self._changes.tickets[find.ticket], plan_next=True)
        self._reports.save(self._tx)
        replays = self._dispatch.plan({grant.ticket.run_id: None for _, grant in self._without_prompts} | self._to_plan)
        for index, grant in self._without_prompts:
            replay = replays.get(grant.ticket.run_id)
            if replay and (call := replay.planner.due.get(tickets.key_of(grant.ticket.id))):
                grant.prompt = call.prompt
                self._dispatch.replays.keep(replay)
            else:  # its run went on without it
                answers[index] = None
                self._close(grant.ticket, plan_next=False)
        self._dispatch.fill([*self._to_fill, *refill])
        return answers

    def _answer(self, write: TicketWrite[Any]) -> Any:
        ticket = self._changes.tickets.get(write.ticket)
        mine = ticket if ticket and ticket.worker == self._claimant.worker else None
        match write:
            case Commit():
                return self._commit(write, mine)
            case Claim() if ticket and (mine or ticket.state == TicketState.QUEUED):
                return self._claim(write, ticket)
            case Fault():
                return self._fault(write, mine)
            case BillOnly(commit=commit):
                self._keep_for_its_cost(commit)
                if commit.made:
                    self._learn(commit, commit.made)
            case Reserve() if mine:
                return self._reserve(write, mine)
            case ReadInner() if mine:
                return self._dispatch.grant(mine, None, has_inner_calls=True)
            case Release() if mine:
                self._release(write, mine)
            case Alone() if mine:
                self._changes.mark_alone(mine)
        return None

    def _write_lines(self, answers: list[Any]) -> None:
        finds = {at: write for at, write in enumerate(self._writes) if type(write) is FindLine and self._holds(write)}
        for index, found in handing.write(self._changes, self._writes, finds, self._handed).items():
            answers[index] = found

    def _holds(self, write: TicketWrite[Any]) -> bool:
        ticket = self._changes.tickets.get(write.ticket)
        return ticket is not None and ticket.worker == self._claimant.worker and ticket.state == TicketState.CLAIMED

    def _close(self, ticket: Ticket, plan_next: bool) -> None:
        self._changes.close(ticket)
        self._to_fill.add(ticket.batch_id)
        if plan_next:
            self._to_plan[ticket.run_id] = ticket.id
        else:
            self._dispatch.replays.let_go(ticket.run_id)

    def _claim(self, claim: Claim, ticket: Ticket) -> Grant | Retry | None:
        batch, is_stale = self._changes.batches[claim.batch_id], ticket.state == TicketState.STALE
        if is_stale or tickets.key_of(ticket.id) in self._recorded:
            self._close(ticket, plan_next=not is_stale)
            return None
        if not ticket.worker and self._claimant.offer.owner not in (None, batch.row.owner):
            return None  # the batch was handed over since this message was sent
        self._changes.claim(ticket, self._claimant.worker)
        if not batch.is_active:
            self._changes.release(ticket, 0, tries_of(ticket))
            return Retry()
        if batch.row.total > 1:  # whoever started it sent only the first rows
            self._to_fill.add(claim.batch_id)
        return self._dispatch.grant(ticket, None, claim.has_inner_calls)

    def _reserve(self, reserve: Reserve, ticket: Ticket) -> float | Retry | Park:
        batch = self._changes.batches[reserve.batch_id]
        if not batch.is_active or ticket.state == TicketState.STALE:
            return Retry()
        answer = budget.reserve(batch.row, reserve.quote, batch.evidence(reserve.stage), reserve.held)
        if isinstance(answer, float):
            self._changes.reserve(ticket, answer)
            self._to_fill.add(reserve.batch_id)  # the room under a budget grows with the calls that are out
        return answer

    def _commit(self, commit: Commit, ticket: Ticket | None) -> BatchRow | None:
        if ticket is None:
            self._commit_late(commit)
            return None
        batch, recording = self._changes.batches[commit.batch_id], self._record(commit)
        is_superseded = ticket.state == TicketState.STALE
        goes_on = recording is not Recording.DUPLICATE and not is_superseded and batch.is_active
        if commit.checkpoint["parent"] is not None:
            if commit.made and commit.made.reserved and recording is not Recording.REPLAYED:
                self._changes.reserve(ticket, -commit.made.reserved)
                self._to_fill.add(commit.batch_id)
            return batch.row if goes_on else None
        self._claimant.free_slots += 1
        following = commit.following
        if not (goes_on and following) or tickets.key_of(following.ticket) in self._recorded:
            self._close(ticket, plan_next=not is_superseded)
            return None
        if ticket.reserved:
            self._to_fill.add(commit.batch_id)
        self._changes.close(ticket)
        issued = self._changes.issue(following.ticket, commit.batch_id, commit.run_id, following.link)
        self._changes.send(issued)
        self._dispatch.claim_ahead(issued, following.link, following.prompt)
        return batch.row

    def _commit_late(self, commit: Commit) -> None:
        """The call was taken over, or this write is a repeat. A new reply counts, and frees whoever has its ticket."""
        if checkpoints.attempts(self._tx, [checkpoints.voided(commit.checkpoint)["key"]]):
            return  # it was recorded, and has been set aside since
        is_news = self._record(commit) is Recording.FIRST and commit.checkpoint["parent"] is None
        if is_news and (ticket := self._changes.tickets.get(commit.ticket)):
            self._changes.supersede(ticket)
            self._to_fill.add(commit.batch_id)
            self._to_plan.setdefault(commit.run_id, None)

    def _record(self, commit: Commit) -> Recording:
        checkpoint, recording = commit.checkpoint, Recording.FIRST
        earlier = self._recorded.get(checkpoint["key"])
        if earlier == checkpoint["attempt"]:
            return Recording.REPLAYED
        report = commit.made.report if commit.made else None
        if earlier is None and not (report and is_outrun(self._tx, self._changes.batches[commit.batch_id].row, report)):
            if report:
                self._reports.add(commit.batch_id, commit.run_id, report)
            self._checkpoints.append(checkpoint)
            self._recorded[checkpoint["key"]] = checkpoint["attempt"]
            self._bill(commit)
            if checkpoint["parent"] is None:
                self._count_as_made(commit)
        else:
            recording = Recording.DUPLICATE
            self._keep_for_its_cost(commit)
        if commit.made:
            self._learn(commit, commit.made)
        return recording

    def _keep_for_its_cost(self, commit: Commit) -> None:
        voided = checkpoints.voided(commit.checkpoint)
        if not checkpoints.attempts(self._tx, [voided["key"]]):
            self._checkpoints.append(voided)
            self._bill(commit)

    def _bill(self, commit: Commit) -> None:
        if commit.paid.calls:
            self._dispatch.tallies.bill(commit.batch_id, commit.label, commit.paid)
            self._changes.batches[commit.batch_id].pay(commit.paid.cost_usd)

    def _count_as_made(self, commit: Commit) -> None:
        tally = self._dispatch.tallies[commit.batch_id, commit.label]
        tally["calls_used"] += commit.outcome.usage.calls
        if not commit.outcome.failure:
            tally["made"] += 1
            tally["seconds"] += commit.outcome.seconds

    def _learn(self, commit: Commit, made: Try) -> None:
        batch = self._changes.batches[commit.batch_id]
        evidence = batch.evidence(made.stage)
        if made.unbilled:
            batch.pay(budget.likely_cost(made.unbilled, evidence))
        if made.shows_cost:
            evidence.note_cost(commit.paid.cost_usd or 0)
        if made.was_answered:
            evidence.note_answer(made.began)
            if 0 < evidence.parked_at < made.began:
                evidence.parked_at = self._blame_those_refused_before(commit.batch_id, made)

    def _blame_those_refused_before(self, batch_id: int, answered: Try) -> float:
        """Returns when the earliest of the others was refused."""
        self._changes.save_tickets()
        self._to_fill.add(batch_id)
        later = []
        for ticket in self._changes.track(tickets.parked(self._tx, batch_id)):
            tries = tries_of(ticket)
            if tries.reason and tries.stage == answered.stage:
                if tries.last_ended < answered.began:
                    standstill.blame(self._changes, ticket)
                else:
                    later.append(tries.last_ended)
        return min(later, default=0)

    def _fault(self, write: Fault, ticket: Ticket | None) -> tuple[Decision, Tries] | None:
        batch, made, now = self._changes.batches[write.batch_id], write.made, self._tx.now
        evidence = batch.evidence(made.stage)
        if write.bill:
            self._keep_for_its_cost(write.bill)
        elif made.unbilled:
            batch.pay(budget.likely_cost(made.unbilled, evidence))
        if ticket is None or ticket.state == TicketState.STALE:
            return None
        tries = write.earlier.after(write.fault, made.began, now, evidence.answered_at)
        evidence.note_fault(made.began, now, write.earlier.last_ended)
        failed_so_before = runs.last_cause(self._tx, write.run_id) == results.cause_of(write.failure)
        around = write.around._replace(
            now=now, evidence=evidence, rows=batch.row.selected, failed_so_before=failed_so_before
        )
        decision = faults.decide(write.fault, tries, around)
        if isinstance(decision, Pause):
            batch.pause(decision.reason)
        if isinstance(decision, Park):
            tries = replace(tries, stage=made.stage, **decision._asdict())
        return decision, tries

    def _release(self, release: Release, ticket: Ticket) -> None:
        batch, then, tries = self._changes.batches[release.batch_id], release.then, release.tries
        self._to_fill.add(release.batch_id)
        self._dispatch.replays.let_go(release.run_id)
        ticket.seconds = release.seconds
        if ticket.state == TicketState.STALE:
            self._close(ticket, plan_next=False)
        elif isinstance(then, Wait):
            self._waits += (begun := waiting.waits_for(self._tx, ticket, *then))
            self._close(ticket, plan_next=True) if begun else self._changes.release(ticket, 0, tries)
        elif isinstance(then, HandOver):
            self._handed.append((handing.put_away(ticket, tries), then))
            self._close(ticket, plan_next=False)
        elif isinstance(then, Retry):
            self._changes.release(ticket, then.seconds, tries)
        elif then.reason:
            evidence = batch.evidence(tries.stage)
            evidence.parked_at = min(evidence.parked_at or tries.last_ended, tries.last_ended)
            self._changes.park(ticket, tries)
        elif budget.is_spent(batch.row):
            self._changes.park(ticket, replace(tries, reason=""))
        else:  # the budget has been raised since
            self._changes.release(ticket, 0, tries)
