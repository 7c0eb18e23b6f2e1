"""A request is paid for once, also when another batch has it at a provider, as one has after its input was renamed.

The submission and its bill stay with the batch that sent it. The borrower follows it, since that batch may have no
worker, and takes the answers. Its sender later finds those as it finds any other batch's replies.
"""

from collections.abc import Callable
from functools import partial

from lazybridge_worker.runtime.deadlines import pacing
from lazybridge_worker.runtime.deadlines.deadline import BatchDeadline
from lazybridge_worker.runtime.writes import FindLine
from lazybridge_worker.store import handovers, lines, loans, replies, submissions
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.lines import LineHead
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import LineState
from lazybridge_worker.store.submissions import Submission

Awaited = tuple[Submission, bool]  # with whether the borrower's time for it is up


def borrow(tx: Transaction, batch: BatchRow, lenders: list[int], find: FindLine, stage: str) -> LineHead | None:
    """An answered line is moved here, so that no two calls share it. Until then it is watched."""
    request, max_tokens, _ = find.question
    alike = partial(loans.alike, tx, lenders, request, max_tokens, replies.time_of(batch.replies_after))
    place = loans.Place(batch.id, find.run_id, stage, find.key, request)
    deadline, answered = BatchDeadline.of(batch), alike(LineState.ANSWERED)
    can_wait = pacing.has_time(deadline, tx.now, 1)
    if answered and (answered.submission_id in deadline.takes_from or not can_wait):
        handovers.mark_ready(tx, [answered.id])
        return loans.take(tx, answered, place)
    lent = (answered or alike(LineState.SENT)) if can_wait else None
    return loans.watch(tx, lent, place) if lent else None


def follow(
    tx: Transaction, batch_id: int, deadline: BatchDeadline, rounds: int, is_running: Callable[[int], bool]
) -> tuple[list[Awaited], bool]:
    """The submissions that it waits for, and whether stages have been woken. It adds to `deadline.takes_from`."""
    awaited, has_woken = [], False
    for watched in loans.watched(tx, batch_id):
        submission = submissions.get(tx, watched.submission_id) if watched.submission_id else None
        is_overdue = pacing.is_overdue(deadline, tx.now, watched.since, rounds)
        if submission and submission.due_at is not None:
            awaited.append((submission, is_overdue))
            continue
        # A sender that is running takes its answers first. Had they gone from under it, it would ask again.
        if submission and not is_overdue and is_running(submission.batch_id) and loans.is_in_use(tx, submission.id):
            continue
        handovers.mark_ready(tx, ids := loans.watchers(tx, batch_id, watched.submission_id))
        if watched.submission_id:
            lines.delete(tx, ids)
            deadline.takes_from = sorted({*deadline.takes_from, watched.submission_id})
        else:
            lines.move(tx, ids, LineState.LIVE)
        has_woken = True
    return awaited, has_woken
