"""The states of batches, runs, tickets and submissions, and every legal move between them."""

from enum import StrEnum
from typing import Generic, NamedTuple, TypeVar

State = TypeVar("State", bound=StrEnum)


class IllegalMove(AssertionError):
    """A fault in this package. The transaction that met it keeps nothing."""


class Move(NamedTuple, Generic[State]):
    origins: tuple[State, ...]
    target: State

    def after(self, state: State) -> State:
        if state not in self.origins:
            raise IllegalMove(f"from {state} to {self.target}")
        return self.target


class BatchState(StrEnum):
    ACTIVE = "active"
    PAUSED = "paused"
    CANCELLED = "cancelled"
    FINISHED = "finished"


class BatchMove:
    START = Move(tuple(BatchState), BatchState.ACTIVE)
    PAUSE = Move((BatchState.ACTIVE,), BatchState.PAUSED)
    CANCEL = Move((BatchState.ACTIVE, BatchState.PAUSED), BatchState.CANCELLED)
    FINISH = Move((BatchState.ACTIVE, BatchState.PAUSED), BatchState.FINISHED)  # paused: its last calls were in flight


class RunState(StrEnum):
    PENDING = "pending"  # not started
    RUNNING = "running"  # it has tickets
    WAITING = "waiting"  # it has waits, and no ticket
    DONE = "done"
    FAILED = "failed"
    SKIPPED = "skipped"  # dropped on purpose, so not retried


class RunMove:
    START = Move((RunState.PENDING,), RunState.RUNNING)
    WAIT = Move((RunState.RUNNING,), RunState.WAITING)
    SUCCEED = Move((RunState.RUNNING,), RunState.DONE)
    FAIL = Move((RunState.RUNNING,), RunState.FAILED)
    SKIP = Move((RunState.RUNNING,), RunState.SKIPPED)
    RETRY = Move((RunState.FAILED,), RunState.PENDING)
    INTERRUPT = Move((RunState.RUNNING, RunState.WAITING), RunState.PENDING)
    RESET = Move(tuple(RunState), RunState.PENDING)  # after an edit, or for new samples


class TicketState(StrEnum):
    HELD = "held"  # in the store only, until it is due and there is room
    PARKED = "parked"  # in the store only, until more is known of its refusal or the budget is raised
    QUEUED = "queued"  # a message was sent
    CLAIMED = "claimed"  # a worker may make its call
    STALE = "stale"  # its call is still out, for a run that has been interrupted


class TicketMove:
    """A ticket is issued as held, and may be closed, which deletes it, in any state."""

    SEND = Move((TicketState.HELD,), TicketState.QUEUED)
    RECALL = Move((TicketState.QUEUED,), TicketState.HELD)  # its message is lost, or came at the wrong time
    CLAIM = Move((TicketState.QUEUED, TicketState.CLAIMED), TicketState.CLAIMED)  # claimed: by this same worker
    RELEASE = Move((TicketState.CLAIMED,), TicketState.HELD)
    PARK = Move((TicketState.CLAIMED,), TicketState.PARKED)
    WAKE = Move((TicketState.HELD, TicketState.PARKED), TicketState.HELD)
    SUPERSEDE = Move((TicketState.CLAIMED, TicketState.STALE), TicketState.STALE)


class SubmissionState(StrEnum):
    SEALED = "sealed"  # its lines are chosen, and their cost is reserved
    SUBMITTING = "submitting"  # the provider may have it
    SUBMITTED = "submitted"
    COLLECTED = "collected"
    RETURNED = "returned"  # the provider never had it


class SubmissionMove:
    """Each is synced before the request that follows it."""

    BEGIN = Move((SubmissionState.SEALED,), SubmissionState.SUBMITTING)
    CONFIRM = Move((SubmissionState.SUBMITTING,), SubmissionState.SUBMITTED)
    COLLECT = Move((SubmissionState.SUBMITTED,), SubmissionState.COLLECTED)
    RETURN = Move((SubmissionState.SEALED, SubmissionState.SUBMITTING), SubmissionState.RETURNED)


class LineState(StrEnum):
    """A line is deleted with its call's commit."""

    GATHERED = "gathered"
    SENT = "sent"  # in a submission
    ANSWERED = "answered"  # and billed
    LIVE = "live"  # its call is to be made live after all
    REFUSED = "refused"  # likewise; and since the lines round it were answered, another refusal fails its row
