"""A submission's moves. Each is made in one transaction, under its batch's lock, and is safe to repeat.

A worker that was given up for dead may still be at it, so each first checks the state that it expects.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lazybridge_worker.codec import from_fields, loads
from lazybridge_worker.errors import AccountFault, PassingFault, RateLimited, StageError
from lazybridge_worker.models.batch_api import Charge, NotFound, QueueFull, TooLarge, lag_seconds
from lazybridge_worker.runtime.deadlines import pacing
from lazybridge_worker.runtime.deadlines.deadline import BatchDeadline
from lazybridge_worker.runtime.deadlines.senders import NO_KEY
from lazybridge_worker.runtime.deadlines.splitting import Room
from lazybridge_worker.runtime.faults import FEW_ROWS, are_scattered
from lazybridge_worker.runtime.locked_batch import LockedBatch
from lazybridge_worker.settings import redact
from lazybridge_worker.store import handovers, lines, loans, submissions, tallies
from lazybridge_worker.store.lines import SentLine
from lazybridge_worker.store.sql import Transaction, as_json
from lazybridge_worker.store.states import BatchState, LineState, Move, SubmissionMove, SubmissionState
from lazybridge_worker.store.submissions import Submission

MOST_TRIES = 3  # submissions that end without a line's answer, before its call goes live
RESULTS_KEPT_SECONDS = 30 * 86400
CLEANING_SECONDS = 30  # of failing to delete files, after which they are left to expire
TO_GIVE_UP = "If it is gone for good, `cancel` or `--by none` gives it up, and its calls are made again."

log = logging.getLogger(__name__)


class Billed(NamedTuple):
    charge: Charge
    result: str | None  # None for a fault that was paid for


@dataclass
class Findings:
    """Of a whole download, by lines' ids. Those that it does not name are to be sent again."""

    last_answered: int = 0
    refused: set[int] = field(default_factory=set)
    schema_refused: set[int] = field(default_factory=set)  # to ask for it in the prompt alone, as a live call would
    unpaid_for: set[int] = field(default_factory=set)  # by their wording, the account's fault
    account_fault: AccountFault | None = None

    def are_rows_to_blame(self, lines: int) -> bool:
        overtaken = sum(line < self.last_answered for line in self.refused)
        return are_scattered(len(self.refused), overtaken, lines)


class Moves:
    def __init__(self, tx: Transaction, batch: LockedBatch, submission: Submission) -> None:
        self._tx, self._batch, self._row, self.submission = tx, batch, batch.row, submission

    def begin(self, left_out: Collection[int]) -> bool:
        """Whether to go ahead and create the provider's batch. Lines that it would not take go live."""
        submission = self.submission
        if submission.state != SubmissionState.SEALED:
            return False
        self._send_live(list(left_out))
        sent = lines.of_submission(self._tx, submission.id)
        if not (sent and self._batch.is_active and not submission.stopped_at and all(line.stage for line in sent)):
            self.give_back()
            return False
        submission.lines = len(sent)
        return self._move(SubmissionMove.BEGIN)

    def confirm(self, provider_id: str) -> bool:
        """False if it has been taken for one that was never created."""
        if self._move(SubmissionMove.CONFIRM):
            self.submission.provider_id, self.submission.troubled_at = provider_id, None
        return self.submission.provider_id == provider_id

    def give_back(self, rejection: StageError | None = None) -> None:
        """The provider surely never had it."""
        if self._move(SubmissionMove.RETURN):
            self._end(rejection, Findings(), was_tried=False)

    def book(self, billed: Mapping[int, Billed]) -> None:
        """A line is billed by whoever first records its result."""
        tx, submission, increments, results = self._tx, self.submission, tallies.Increments(), {}
        if submission.state != SubmissionState.SUBMITTED:
            return
        unbilled = [line for line in lines.get(tx, list(billed)) if line.state == LineState.SENT]
        for line in unbilled:
            (usage, live_cost), result = billed[line.id]
            increments.bill(self._row.id, line.label, usage)
            self._batch.pay(usage.cost_usd)
            self._batch.evidence(line.evidence).note_cost(live_cost or usage.cost_usd or 0)
            submission.answered += 1
            submission.saved += live_cost - usage.cost_usd if live_cost and usage.cost_usd is not None else 0
            if result:
                results[line.id] = result
        increments.save(tx)
        lines.answer(tx, results)
        self._send_live([line.id for line in unbilled if line.id not in results])

    def finish_collecting(self, rejection: StageError | None, findings: Findings) -> None:
        if self._move(SubmissionMove.COLLECT):
            self._end(rejection, findings, was_tried=not (rejection or self.submission.stopped_at))

    def wake_a_stage(self) -> None:
        """So that a worker is shown the engine that its function builds."""
        if line := lines.one_wanted(self._tx, self.submission.id):
            handovers.mark_ready(self._tx, [line.id])

    def close(self) -> None:
        self.submission.due_at = None

    def leave(self, fault: StageError | None) -> None:
        """Until its next step is due. The time between steps grows with the wait."""
        submission, now = self.submission, self._tx.now
        submission.worker = None
        if fault:
            submission.troubled_at = submission.troubled_at or now
            self._meet(fault, now - submission.troubled_at)
        elif submission.state != SubmissionState.SUBMITTING:
            submission.troubled_at = None
        if submission.due_at is not None:
            submission.due_at = now + pacing.poll_seconds(now - max(submission.moved_at, submission.stopped_at or 0))

    def _meet(self, fault: StageError, seconds: float) -> None:
        submission = self.submission
        is_lasting = isinstance(fault, AccountFault) or (isinstance(fault, NotFound) and seconds > lag_seconds())
        if submission.has_ended:
            if is_lasting or seconds > CLEANING_SECONDS:
                log.warning("batch %r: its files at the provider could not be deleted. %s", self._row.name, fault)
                self.close()
        elif is_lasting and self._is_lost(fault):
            log.warning(
                "batch %r: the provider's batch %s is given up. %s", self._row.name, submission.provider_id, fault
            )
            self.give_back()
            self.finish_collecting(None, Findings())
            self.close()
        elif is_lasting:
            loans.turn_away(self._tx, submission.id)
            self._batch.pause(f"{fault} {TO_GIVE_UP}" if isinstance(fault, NotFound) else str(fault))
        if submission.state == SubmissionState.SUBMITTED and not isinstance(fault, NotFound):
            submission.troubled_at = None  # only a run of 404s tells that it is gone

    def _is_lost(self, fault: StageError) -> bool:
        """Its results are gone by now; or no call wants them; or it is not found, and a person has said to stop it."""
        submission = self.submission
        if isinstance(fault, NotFound):
            is_cancelled = self._row.state == BatchState.CANCELLED and fault.kind != NO_KEY
            if is_cancelled or (self._batch.is_active and not BatchDeadline.of(self._row).at):
                return True
        is_unwanted = self._batch.is_active and submission.stopped_at and not lines.one_wanted(self._tx, submission.id)
        return bool(is_unwanted) or self._tx.now - submission.sealed_at > RESULTS_KEPT_SECONDS

    def _move(self, move: Move[SubmissionState]) -> bool:
        submission = self.submission
        if is_legal := submission.state in move.origins:
            submission.state, submission.moved_at = move.target, self._tx.now
        return is_legal

    def _end(self, rejection: StageError | None, findings: Findings, was_tried: bool) -> None:
        """Account for every line."""
        tx, submission = self._tx, self.submission
        others = [each for each in submissions.still_open(tx, self._row.id) if not each.has_ended]
        others = [each for each in others if each.id != submission.id]
        self._row.promised, submission.troubled_at = round(sum(each.promised for each in others), 12), None
        sent = lines.of_submission(tx, submission.id)
        handovers.mark_ready(tx, [line.id for line in sent if line.state == LineState.ANSWERED])
        lines.delete(tx, [line.id for line in sent if line.state == LineState.SENT and not line.stage])
        rest = [line for line in sent if line.state == LineState.SENT and line.stage]
        may_retry = self._learn(rejection, sum(each.tokens for each in others if each.route == submission.route))
        if self._batch.is_active and pacing.is_overdue(
            BatchDeadline.of(self._row), tx.now, submission.sealed_at, submission.rounds
        ):
            may_retry = False
        self._place(rest, findings, may_retry, was_tried)

    def _place(self, rest: Sequence[SentLine], findings: Findings, may_retry: bool, was_tried: bool) -> None:
        """A refused line is tried live, which costs nothing if it is refused again, and there its fault is judged."""
        refused, live, again, kept = list[int](), list[int](), list[int](), list[int]()
        is_account = len(findings.unpaid_for) > FEW_ROWS or not findings.last_answered
        if findings.account_fault and (is_account := is_account or findings.account_fault.certain):
            self._batch.pause(str(findings.account_fault))
        for line in rest:
            if line.id in findings.refused:
                refused.append(line.id)
            elif line.id in findings.unpaid_for:
                (kept if is_account else live).append(line.id)
            else:
                (again if may_retry and line.tries + was_tried < MOST_TRIES else live).append(line.id)
        for line_id in findings.schema_refused.intersection(again):
            content = loads(lines.contents(self._tx, [line_id])[line_id])
            lines.set_content(self._tx, line_id, as_json(content | {"plain": True}))
        lines.move(self._tx, kept, LineState.GATHERED)
        lines.move(self._tx, again, LineState.GATHERED, was_tried)
        self._send_live(live)
        is_blamed = findings.are_rows_to_blame(self.submission.lines)
        self._send_live(refused, LineState.REFUSED if is_blamed else LineState.LIVE)

    def _learn(self, rejection: StageError | None, other_tokens: int) -> bool:
        """Whether its lines may be sent again."""
        submission, now = self.submission, self._tx.now
        route = submissions.routes_of(self._tx, self._row.id)[submission.route]
        room, why, may_retry = from_fields(Room, loads(route.room)), redact(str(rejection)), True
        match rejection:
            case None:
                room = room.after_success(submission.tokens) if submission.answered else room
            case TooLarge():
                may_retry = submission.lines > 1
                room = room.after_too_large(submission.lines) if may_retry else room
            case QueueFull(token_limit=limit):
                room = room.after_full_queue(now, submission.tokens, other_tokens, limit, why)
                may_retry = submission.lines > 1 or bool(other_tokens) or room.closed_until > now
            case RateLimited(retry_after_seconds=asked):  # which is how Anthropic says that its queue is full
                room = room.after_full_queue(now, submission.tokens, other_tokens, None, why).after_refusal(
                    now, why, asked or 0
                )
            case AccountFault():
                self._batch.pause(why)
            case PassingFault(retry_after_seconds=asked):
                room = room.after_refusal(now, why, asked or 0)
            case _:
                log.warning("batch %r: %d calls go live, at the full price. %s", self._row.name, submission.lines, why)
                room, may_retry = room.after_refusal(now, why), False
        route.room = as_json(vars(room))
        submissions.set_room(self._tx, route)
        return may_retry

    def _send_live(self, ids: list[int], state: LineState = LineState.LIVE) -> None:
        lines.move(self._tx, ids, state)
        handovers.mark_ready(self._tx, ids)
