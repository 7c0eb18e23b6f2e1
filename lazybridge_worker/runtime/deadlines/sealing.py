"""One look at a batch, under its lock: what goes live, what is sealed, what is cancelled, and what is due."""

import math
from collections.abc import Container, Sequence
from functools import cached_property

from lazybridge_worker.codec import from_fields, loads
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.models.batch_api import new_token
from lazybridge_worker.runtime import budget
from lazybridge_worker.runtime.deadlines import pacing
from lazybridge_worker.runtime.deadlines.deadline import Deadline
from lazybridge_worker.runtime.deadlines.pacing import Rate, Work
from lazybridge_worker.runtime.deadlines.rounds import model_calls_of, rounds_of
from lazybridge_worker.runtime.deadlines.senders import Senders
from lazybridge_worker.runtime.deadlines.splitting import MOST_LINES, Load, Room, count_fitting
from lazybridge_worker.runtime.locked_batch import LockedBatch
from lazybridge_worker.store import handovers, lines, runs, submissions
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.lines import GatheredLine
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import BatchState, LineState, RunState, SubmissionState
from lazybridge_worker.store.submissions import RouteRow, Submission


def rate_of(flow: Flow, batch: BatchRow, call_seconds: float | None) -> Rate:
    limited = [batch, *(stage.engine for stage in model_calls_of(flow))]
    rpm, tpm = (min(filter(None, (getattr(each, name) for each in limited)), default=None) for name in ("rpm", "tpm"))
    return Rate(batch.concurrency, call_seconds, rpm, tpm)


def work_left(tx: Transaction, flow: Flow, row: BatchRow) -> Work:
    """A row that is not at the provider is taken to have all its calls before it."""
    away, whole = lines.outstanding(tx, row.id), rounds_of(flow).whole
    unstarted = runs.count(tx, row, row.selected, RunState.PENDING) + max(0, row.selected - row.loaded)
    in_window = whole.calls * (row.tickets_out + row.tickets_held)  # these often have lines too
    calls = max(away.calls or 0, in_window) + whole.calls * unstarted
    input_tokens = away.tokens / away.calls if away.tokens and away.calls else 0
    rounds = max(away.rounds or 0, whole.rounds if unstarted else 1)
    return Work(rounds, calls, calls * (input_tokens + budget.ASSUMED_OUTPUT_TOKENS))


class Review:
    def __init__(self, tx: Transaction, batch: LockedBatch) -> None:
        self._tx, self._batch, self._row, self._deadline = tx, batch, batch.row, Deadline.of(batch.row)
        self._open = submissions.still_open(tx, batch.row.id)
        self.routes = submissions.routes_of(tx, batch.row.id)
        self.has_woken = False

    def set_pace(self, flow: Flow, call_seconds: float | None) -> None:
        deadline = self._deadline
        deadline.call_seconds = deadline.call_seconds if call_seconds is None else round(call_seconds, 2)
        work, rate = work_left(self._tx, flow, self._row), rate_of(flow, self._row, deadline.call_seconds)
        deadline.live_from = round(pacing.live_from(deadline, work, rate), 1)
        self._row.deadline = deadline.pack()

    def stop_what_is_no_use(self) -> None:
        running = [each for each in self._open if not (each.has_ended or each.stopped_at)]
        for each in (stopped := list(filter(self._is_no_use, running))):
            each.stopped_at = each.due_at = self._tx.now
        submissions.save(self._tx, stopped)

    def claim_due(self, worker: str, living: Container[str], in_hand: Container[int], most: int) -> list[Submission]:
        """`living` are the other workers. Whoever claims one that is submitting knows that its sender has stopped."""
        now = self._tx.now
        free = (each for each in self._open if each.id not in in_hand and each.worker not in living)
        due = sorted((each for each in free if (each.due_at or 0) <= now), key=lambda each: each.due_at or 0)[:most]
        for each in due:
            each.worker = worker
            if each.state == SubmissionState.SUBMITTING:
                each.troubled_at = each.troubled_at or now
        submissions.save(self._tx, due)
        return due

    def seal(self, senders: Senders, worker: str, most: int) -> list[Submission]:
        sealed: list[Submission] = []
        for route in self.routes.values():
            while self._batch.is_active and len(sealed) < most and (new := self._seal_one(route, senders, worker)):
                sealed.append(new)
        return sealed

    @cached_property
    def _is_quiet(self) -> bool:
        """No more calls are about to be handed over."""
        row = self._row
        is_busy = row.tickets_out or row.loaded < row.total or row.unchecked
        return not (is_busy or handovers.any_ready(self._tx, row.id))

    def _is_no_use(self, submission: Submission) -> bool:
        tx, row = self._tx, self._row
        if not self._batch.is_active:
            return row.state == BatchState.CANCELLED
        if pacing.is_overdue(self._deadline, tx.now, submission.sealed_at, submission.rounds):
            return True
        if not self._is_quiet or row.tickets_held or lines.one_wanted(tx, submission.id):
            return False
        return not runs.pending(tx, row, row.total, 1)  # after an edit, each row has had its chance to ask again

    def _seal_one(self, route: RouteRow, senders: Senders, worker: str) -> Submission | None:
        tx, batch_id, room = self._tx, self._row.id, from_fields(Room, loads(route.room))
        if not (first := lines.gathered(tx, batch_id, route.name, 1)):
            return None
        if not pacing.has_time(self._deadline, tx.now, first[0].rounds):
            lines.move(tx, self._wake(lines.gathered(tx, batch_id, route.name, MOST_LINES)), LineState.LIVE)
            return None
        tokens_out = sum(each.tokens for each in self._open if each.route == route.name and not each.has_ended)
        if not (self._is_ripe(route, room, first[0]) and self._has_room(room, tokens_out)):
            return None
        gathered, known = lines.gathered(tx, batch_id, route.name, room.lines), senders.by_recipe()
        # Only the function that built an engine can show it to this worker. Its calls will be handed over again.
        lines.delete(tx, self._wake([line for line in gathered if line.recipe not in known]))
        if not (gathered := [line for line in gathered if line.recipe in known]):
            return None
        limits = room.limits(*known[gathered[0].recipe].limits, tokens_out)._replace(dollars=self._dollars_left)
        loads_ = [Load(1, line.size, line.tokens, self._reserve_for(line)) for line in gathered]
        # With nothing else out, one line goes whatever it needs, as one live call would.
        if not (count := count_fitting(loads_, limits) or int(not (tokens_out or self._is_committed))):
            return None
        return self._add(route, gathered[:count], sum(load.dollars for load in loads_[:count]), worker)

    def _is_ripe(self, route: RouteRow, room: Room, oldest: GatheredLine) -> bool:
        tx = self._tx
        return tx.now >= room.closed_until and (
            self._is_quiet
            or pacing.has_gathered_enough(self._deadline, tx.now, oldest.added_at, oldest.rounds)
            or lines.more_gathered_than(tx, self._row.id, route.name, room.lines - 1)
        )

    def _has_room(self, room: Room, tokens_out: int) -> bool:
        """Until half is free, waiting for more is better than sending lines in a trickle."""
        if budget.is_spent(self._row):
            if self._is_quiet and not self._open:
                self._batch.pause(budget.why_paused(self._row))
            return False
        return self._row.promised <= self._dollars_left and (room.tokens is None or 2 * tokens_out <= room.tokens)

    @property
    def _is_committed(self) -> bool:
        return bool(self._row.promised or self._row.reserved)

    @property
    def _dollars_left(self) -> float:
        row = self._row
        return math.inf if row.max_cost is None else row.max_cost - row.spent - row.reserved - row.promised

    def _reserve_for(self, line: GatheredLine) -> float:
        if self._row.max_cost is None:
            return 0
        likely = budget.with_margin(budget.Quote(line.input_cost, line.usual_cost), self._batch.evidence(line.evidence))
        return likely if line.most_cost is None else min(likely, line.most_cost)

    def _wake(self, gathered: Sequence[GatheredLine]) -> list[int]:
        handovers.mark_ready(self._tx, ids := [line.id for line in gathered])
        self.has_woken |= bool(ids)
        return ids

    def _add(self, route: RouteRow, chosen: Sequence[GatheredLine], promised: float, worker: str) -> Submission:
        row, now = self._row, self._tx.now
        tokens, rounds = sum(line.tokens for line in chosen), max(line.rounds for line in chosen)
        new = Submission(0, row.id, route.name, new_token(), len(chosen), tokens, rounds, promised, now, now, now)
        new.worker, row.promised = worker, round(row.promised + promised, 12)
        submissions.add(self._tx, new)
        lines.seal(self._tx, [line.id for line in chosen], new.id)
        self._open.append(new)
        return new
