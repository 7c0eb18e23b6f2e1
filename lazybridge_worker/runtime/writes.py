"""What a delivery asks its worker's writer to record. Each is safe to repeat, since a commit's reply can be lost."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, TypeVar

from lazybridge_worker.errors import StageError
from lazybridge_worker.flow.node import Link
from lazybridge_worker.flow.values import Failure, Outcome, Prompt, Usage
from lazybridge_worker.runtime.budget import Quote
from lazybridge_worker.runtime.claimant import Grant
from lazybridge_worker.runtime.drafts import AwaitsDecision
from lazybridge_worker.runtime.faults import Circumstances, Decision, Park, Retry, Tries
from lazybridge_worker.runtime.replies import Question
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.checkpoints import NewCheckpoint
from lazybridge_worker.store.lines import LineHead, NewLine
from lazybridge_worker.tracking.tracker import CallReport

Answer = TypeVar("Answer")


@dataclass(slots=True)
class TicketWrite(Generic[Answer]):
    """Any may be answered with None: there is nothing more to do for this ticket."""

    ticket: str
    batch_id: int
    run_id: int


@dataclass(slots=True)
class Claim(TicketWrite[Grant | Retry]):
    """Answered with Retry if the batch is not active."""

    needs_prompt: bool
    has_inner_calls: bool


@dataclass(slots=True)
class Reserve(TicketWrite[float | Retry | Park]):
    stage: str
    quote: Quote | None
    held: float = 0  # by the functions that this call is inside


class ReadInner(TicketWrite[Grant]):
    """Asks for the calls already made inside its stage. It waits for a function's first, since most make none."""


@dataclass(slots=True)
class Find(TicketWrite[Outcome | Literal[False]]):
    """If the store has a reply to the question, it is recorded in that blank checkpoint, and no commit is needed."""

    question: Question
    blank: NewCheckpoint
    label: str  # that it is counted under
    report: CallReport


@dataclass(slots=True)
class FoundLine:
    line: LineHead | None
    stage_has_answers: bool  # some line of the call's stage has come back
    result: str = ""  # the provider's, if its line is answered


@dataclass(slots=True)
class FindLine(TicketWrite[FoundLine]):
    """Looks for the call's line in a provider's batch, or takes a spare one that asks the same."""

    key: str
    question: Question


@dataclass(slots=True)
class Try:
    """One try at one call."""

    stage: str  # as its evidence is named
    earlier_tries: int = 0
    began: float = 0
    reserved: float = 0
    was_answered: bool = False
    shows_cost: bool = False  # what it cost is a guide to the stage's other calls
    report: CallReport | None = None  # what it depended on, in a batch
    request: str = ""  # what its reply is to be found by
    found_as: str = ""  # the attempt that recorded it, if the store had the reply
    line: int = 0  # that it had in a provider's batch, which its commit deletes
    is_billed: bool = False  # already, when that line was collected
    unbilled: Quote | None = None  # set if it may be billed, at a cost that nobody stated


class Following(NamedTuple):
    """The next link of a chain."""

    ticket: str
    link: Link
    prompt: Prompt
    seconds_left: float | None
    has_fallback: bool


@dataclass(slots=True)
class Commit(TicketWrite[BatchRow]):
    """Answered with the batch if the delivery is to go on: to the next link or, for an inner call, with its stage."""

    checkpoint: NewCheckpoint
    label: str  # that it is billed to
    paid: Usage
    outcome: Outcome
    made: Try | None  # None for a stage that is made of inner calls
    following: Following | None
    expected: Link | None = None  # the next link, if it is for the planner to give its `following`


@dataclass(slots=True)
class BillOnly(TicketWrite[None]):
    """Keeps the cost of a call whose reply the store has refused."""

    commit: Commit


@dataclass(slots=True)
class Fault(TicketWrite[tuple[Decision, Tries]]):
    """The ticket stays claimed, since other calls inside its stage may still be out."""

    fault: StageError
    failure: Failure
    made: Try
    earlier: Tries
    around: Circumstances
    bill: Commit | None  # for a failed reply that stated its cost


class Wait(NamedTuple):
    reason: str | None  # a function's, if one raised PlanPaused
    asked: Sequence[AwaitsDecision] = ()


@dataclass(slots=True)
class HandOver:
    """All the calls of one stage that are to wait for a provider's batch API."""

    new: list[NewLine] = field(default_factory=list)
    routes: dict[str, str] = field(default_factory=dict)  # their destinations, by name
    awaited: list[int] = field(default_factory=list)  # lines that the store has already


@dataclass(slots=True)
class Release(TicketWrite[None]):
    then: Retry | Park | Wait | HandOver
    tries: Tries
    seconds: float  # of its timeout, used up by now


class Alone(TicketWrite[None]):
    """Says that this claim is about to run with no other user code beside it."""
