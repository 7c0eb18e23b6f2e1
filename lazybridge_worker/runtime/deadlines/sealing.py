"""One look at a batch, under its lock: what goes live, what is sealed, what is cancelled, and what is due."""

from collections.abc import Callable, Container, Sequence
from functools import cached_property

from lazybridge_worker.codec import from_fields, loads
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.models.batch_api import new_token
from lazybridge_worker.runtime import budget
from lazybridge_worker.runtime.deadlines import borrowing, pacing, spending
from lazybridge_worker.runtime.deadlines.deadline import BatchDeadline
from lazybridge_worker.runtime.deadlines.pacing import Rate, Work
from lazybridge_worker.runtime.deadlines.rounds import model_calls_of, rounds_of
from lazybridge_worker.runtime.deadlines.senders import Sender, Senders
from lazybridge_worker.runtime.deadlines.splitting import MOST_LINES, Load, Room, count_fitting
from lazybridge_worker.runtime.locked_batch import LockedBatch
from lazybridge_worker.runtime.stages import lowest_limits
from lazybridge_worker.store import handovers, lines, runs, submissions
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.lines import GatheredLine
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import BatchState, LineState, RunState, SubmissionState
from lazybridge_worker.store.submissions import RouteRow, Submission


def rate_of(flow: Flow, batch: BatchRow, call_seconds: float | None) -> Rate:
    limited = [batch, *(stage.engine for stage in model_calls_of(flow))]
    return Rate(batch.concurrency, call_seconds, *lowest_limits(limited))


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
        self._tx, self._batch, self._row, self._deadline = tx, batch, batch.row, BatchDeadline.of(batch.row)
        self._open = submissions.still_open(tx, batch.row.id)
        self.routes = submissions.routes_of(tx, batch.row.id)
        self.has_woken, self.awaited = False, list[borrowing.Awaited]()

    def set_pace(self, flow: Flow, call_seconds: float | None) -> None:
        deadline = self._deadline
        deadline.call_seconds = deadline.call_seconds if call_seconds is None else round(call_seconds, 2)
        work, rate = work_left(self._tx, flow, self._row), rate_of(flow, self._row, deadline.call_seconds)
        deadline.live_from = round(pacing.live_from(deadline, work, rate), 1)
        self._row.deadline = deadline.pack()

    def follow_lenders(self, flow: Flow, is_running: Callable[[int], bool]) -> None:
        rounds = max(1, rounds_of(flow).whole.rounds)
        self.awaited, self.has_woken = borrowing.follow(self._tx, self._row.id, self._deadline, rounds, is_running)
        if self.has_woken:
            self._row.deadline = self._deadline.pack()

    def stop_what_is_no_use(self, overdue: Container[int]) -> None:
        """`overdue` are those that another batch can wait for no longer."""
        running = [each for each in self._open if not (each.has_ended or each.stopped_at)]
        for each in (stopped := [each for each in running if each.id in overdue or self._is_no_use(each)]):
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

    def seal(self, flow: Flow, senders: Senders, worker: str, most: int) -> list[Submission]:
        sealed: list[Submission] = []
        for route in self.routes.values():
            while (
                self._batch.is_active and len(sealed) < most and (new := self._seal_one(flow, route, senders, worker))
            ):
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

    def _seal_one(self, flow: Flow, route: RouteRow, senders: Senders, worker: str) -> Submission | None:
        tx, batch_id, room = self._tx, self._row.id, from_fields(Room, loads(route.room))
        if not (first := lines.gathered(tx, batch_id, route.name, 1)):
            return None
        if not pacing.has_time(self._deadline, tx.now, first[0].rounds):
            lines.move(tx, self._wake(lines.gathered(tx, batch_id, route.name, MOST_LINES)), LineState.LIVE)
            return None
        tokens_out = sum(each.tokens for each in self._open if each.route == route.name and not each.has_ended)
        if not (self._is_ripe(route, room, first[0]) and self._has_room(room, tokens_out)):
            return None
        known = senders.by_recipe()
        shortfall = self._shortfall(flow, known.get(first[0].recipe))
        if shortfall and (self._row.promised or not self._is_quiet):
            return None
        # If not every row can be finished, those that are furthest on go first.
        most_calls = lines.fewest_calls(tx, batch_id) if shortfall else None
        gathered = lines.gathered(tx, batch_id, route.name, room.lines, most_calls)
        # Only the function that built an engine can show it to this worker. Its calls will be handed over again.
        lines.delete(tx, self._wake([line for line in gathered if line.recipe not in known]))
        if not (gathered := [line for line in gathered if line.recipe in known]):
            return None
        sender = known[gathered[0].recipe]
        limits = room.limits(*sender.limits, tokens_out)
        # With nothing else out, one line goes whatever its size, as one live call would.
        count = count_fitting((Load(1, line.size, line.tokens) for line in gathered), limits) or int(not tokens_out)
        if not (chosen := self._affordable(sender, gathered[:count], shortfall)):
            return None
        return self._add(route, chosen, sum(self._reserves(sender, chosen)), worker)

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
        return self._row.promised <= spending.dollars_left(self._row) and (
            room.tokens is None or 2 * tokens_out <= room.tokens
        )

    def _shortfall(self, flow: Flow, sender: Sender | None) -> float:
        """How much more than its budget the batch is likely to need."""
        row = self._row
        if row.max_cost is None or not sender:
            return 0
        needed = self._mean_call(sender) * work_left(self._tx, flow, row).calls
        return max(0, row.spent + needed - row.max_cost)

    def _affordable(self, sender: Sender, gathered: list[GatheredLine], shortfall: float) -> list[GatheredLine]:
        row, left, costs = self._row, spending.dollars_left(self._row), self._reserves(sender, gathered)
        if row.max_cost is None:
            return gathered
        if shortfall:  # only as many rows as can be finished
            a_call = self._mean_call(sender)
            costs = [max(cost, a_call * line.calls) for line, cost in zip(gathered, costs, strict=True)]
        count = count_fitting((Load(0, 0, 0, cost) for cost in costs), Load(dollars=left))
        if count == len(gathered):
            return gathered
        if shortfall and (not count or left <= spending.REMNANT * row.max_cost):
            self._batch.pause(spending.why_paused(row, shortfall))
            return []
        # Live calls may be about to show that more will fit. With nothing out, one goes whatever it may cost.
        return gathered[: max(count, not row.promised)] if self._is_quiet else []

    def _mean_call(self, sender: Sender) -> float:
        return spending.mean_call(self._batch.stages.values(), sender.discount)

    def _reserves(self, sender: Sender, chosen: Sequence[GatheredLine]) -> list[float]:
        if self._row.max_cost is None:
            return []
        discount = sender.discount
        return [spending.reserve(line, self._batch.evidence(line.evidence), discount) for line in chosen]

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
