"""A request is paid for once, also when another batch has it at a provider, as one has after its input was renamed.

The submission and its bill stay with the batch that sent it. The borrower follows it, since that batch may have no
worker, and takes the answers. Its sender later finds those as it finds any other batch's replies.
"""

from functools import partial

from lazybridge_worker.runtime.deadlines import pacing
from lazybridge_worker.runtime.deadlines.deadline import Deadline
from lazybridge_worker.runtime.writes import FindLine
from lazybridge_worker.store import handovers, lines, loans, replies, submissions
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.lines import LineHead
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import LineState
from lazybridge_worker.store.submissions import Submission

Awaited = tuple[Submission, bool]  # with whether the borrower's time for it is up


def borrow(tx: Transaction, batch: BatchRow, lenders: list[int], find: FindLine, stage: str) -> LineHead | None:
    """An answered line is moved here, so that no two calls share it. One that is still away is watched."""
    request, max_tokens, _ = find.question
    alike = partial(loans.alike, tx, lenders, request, max_tokens, replies.time_of(batch.replies_after))
    place = loans.Place(batch.id, find.run_id, stage, find.key, request)
    if lent := alike(LineState.ANSWERED):
        handovers.mark_ready(tx, [lent.id])
        return loans.take(tx, lent, place)
    if pacing.has_time(Deadline.of(batch), tx.now, 1) and (lent := alike(LineState.SENT)):
        return loans.watch(tx, lent, place)
    return None


def follow(tx: Transaction, batch: BatchRow, rounds: int) -> tuple[list[Awaited], bool]:
    """The submissions that it waits for, and whether stages have been woken."""
    awaited, has_woken = [], False
    for watched in loans.watched(tx, batch.id):
        submission = submissions.get(tx, watched.submission_id) if watched.submission_id else None
        if submission and submission.due_at is not None:
            awaited.append((submission, pacing.is_overdue(Deadline.of(batch), tx.now, watched.since, rounds)))
            continue
        handovers.mark_ready(tx, ids := loans.watchers(tx, batch.id, watched.submission_id))
        if watched.submission_id:
            lines.delete(tx, ids)
        else:
            lines.move(tx, ids, LineState.LIVE)
        has_woken = True
    return awaited, has_woken
