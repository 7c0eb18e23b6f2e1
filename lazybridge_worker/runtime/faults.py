"""The one fault policy, for direct and durable calls: try again, fail the row, park the call, or pause the batch.

It is pure. What it needs to know of other rows is the stage's Evidence, which is kept with the batch.
"""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import gmtime, strftime
from typing import Any, NamedTuple

from lazybridge_worker.codec import from_fields
from lazybridge_worker.errors import AccountFault, PassingFault, RateLimited, Refusal, StageError
from lazybridge_worker.runtime.evidence import Evidence
from lazybridge_worker.settings import number

RETRIES = 20  # while the server answers other rows
HURRIED_RETRIES = 3  # someone is waiting for the answer, or a fallback could give it
BILLED_RETRIES = 2
LONGEST_BACKOFF_SECONDS = 30
FEW_ROWS = 3


class Retry(NamedTuple):
    seconds: float = 0
    uses_timeout: bool = False  # waiting for one's turn does not


class Fail(NamedTuple):
    timed_out: bool = False
    despite_wording: bool = False  # it points to the account, whose other calls were answered


class Park(NamedTuple):
    """Leave the call aside until other rows show whose fault it is, or the budget is raised."""

    reason: str = ""  # for a pause, should it come to that; empty for the budget
    likeness: str = ""
    looks_general: bool = False  # by its wording, no row's own


class Pause(NamedTuple):
    reason: str


Decision = Retry | Fail | Park | Pause


@dataclass(frozen=True)
class Tries:
    """A call's failed tries in a row. Times are the store's."""

    count: int = 0
    faults: int = 0  # not counting 429s
    billed: int = 0  # that may have been paid for
    strikes: int = 0  # made after the server had answered another row since the try before
    first_began: float = 0  # or, if the last was refused, when that one began
    last_ended: float = 0
    stage: str = ""  # this and the next three are set while it is parked for a refusal
    reason: str = ""
    likeness: str = ""
    looks_general: bool = False
    blamed: bool = False  # others' luck has shown that a refusal is its own
    inner: Mapping[str, Any] = field(default_factory=dict)  # on a ticket: those of each call inside its stage, by key

    def after(self, fault: StageError, began: float, now: float, answered_at: float) -> "Tries":
        is_refused = not isinstance(fault, PassingFault) or (fault.retry_after_seconds or 0) > outage_seconds()
        return replace(
            self,
            count=self.count + 1,
            faults=self.faults + (not isinstance(fault, RateLimited)),
            billed=self.billed + (isinstance(fault, PassingFault) and (fault.may_be_billed or _was_billed(fault))),
            strikes=self.strikes + (0 < self.last_ended < answered_at),
            first_began=began if is_refused else self.first_began or began,
            last_ended=now,
        )

    def by_call(self, stage_key: str) -> dict[str, "Tries"]:
        """From a ticket's. Its blame falls on the calls that were parked for the same stage's refusal."""
        calls = {key: from_fields(Tries, fields) for key, fields in self.inner.items()} or {stage_key: self}
        return {
            key: replace(each, reason="", blamed=self.blamed and each.stage == self.stage) if each.reason else each
            for key, each in calls.items()
        }

    @staticmethod
    def of_ticket(calls: Mapping[str, "Tries"], stage_key: str) -> "Tries":
        """If one of its calls is parked, that one speaks for it."""
        worst = max(calls.values(), key=lambda each: (bool(each.reason), each.count), default=NO_TRIES)
        has_inner = calls.keys() - {stage_key}
        return replace(worst, inner={key: vars(each) for key, each in calls.items()}) if has_inner else worst


NO_TRIES = Tries()


class Circumstances(NamedTuple):
    can_wait: bool  # the run is durable, and no fallback stands above the call
    seconds_left: float | None = None
    max_retries: int | None = None
    retry_delay: float = 1.0
    server: str = "The stage"
    now: float = 0
    evidence: Evidence | None = None  # a direct call has none
    rows: int = 1
    failed_so_before: bool = False  # this row, when its batch was last run


def _was_billed(fault: StageError) -> bool:
    """The model wrote, and its reply then failed."""
    return bool(fault.usage and fault.usage.output_tokens)


def outage_seconds() -> float:
    """Too short, and a hiccup pauses the batch; too long, and a dead server goes unnoticed."""
    return number("LAZYBRIDGE_OUTAGE_SECONDS", 120)


def decide(fault: StageError, tries: Tries, around: Circumstances) -> Decision:
    """`tries` includes the one that met this fault."""
    if isinstance(fault, AccountFault) and fault.certain:
        return Pause(str(fault)) if around.can_wait else Fail()
    if isinstance(fault, Refusal):
        return _refused(Park(str(fault), fault.likeness, isinstance(fault, AccountFault)), tries, around)
    assert isinstance(fault, PassingFault)
    if (asked := fault.retry_after_seconds or 0) > outage_seconds():
        return _refused(Park(_asked_to_wait(around, asked, fault), fault.kind, True), tries, around)
    return _passing(fault, tries, around)


def _refused(park: Park, tries: Tries, around: Circumstances) -> Decision:
    if not around.can_wait or tries.blamed or around.failed_so_before:
        was_answered = bool(around.evidence and around.evidence.answered_at)
        return Fail(despite_wording=park.looks_general and around.can_wait and was_answered)
    if around.rows == 1:  # no other row will tell
        return Pause(park.reason) if park.looks_general else Fail()
    return park


def _passing(fault: PassingFault, tries: Tries, around: Circumstances) -> Decision:
    evidence, outage = around.evidence or Evidence(), outage_seconds()
    is_answering = evidence.answered_at > 0 and evidence.answered_at > around.now - outage
    is_queueing = isinstance(fault, RateLimited) and (around.can_wait or is_answering)
    counted = tries.faults if around.can_wait or is_answering else tries.count
    if tries.strikes >= RETRIES or (not is_queueing and counted > _retries(around)):
        return Fail()
    if around.can_wait and evidence.silent_seconds(around.now) > outage:
        reason = f"{around.server} has answered nothing for {outage:g} s ({fault}). Try again later."
        if evidence.failing > max(FEW_ROWS, around.rows // 100):
            return Pause(reason)
        return _refused(Park(reason, fault.kind, True), tries, around)
    if tries.billed > BILLED_RETRIES and around.max_retries is None:
        reason = f"{around.server} leaves calls unanswered that it may bill ({fault}). Try again later."
        return Fail() if tries.strikes else _refused(Park(reason, fault.kind, True), tries, around)
    seconds = _backoff_seconds(fault, tries, around.retry_delay)
    if not is_queueing and around.seconds_left is not None and seconds >= around.seconds_left:
        return Fail(timed_out=True)
    return Retry(seconds, uses_timeout=not is_queueing)


def _retries(around: Circumstances) -> float:
    if around.max_retries is not None:
        return around.max_retries
    return math.inf if around.can_wait else HURRIED_RETRIES


def _backoff_seconds(fault: PassingFault, tries: Tries, first_delay: float) -> float:
    """It is spread out, so that calls do not come back together."""
    earlier = min(max(tries.faults - 1, tries.strikes), 30)
    delay = min(LONGEST_BACKOFF_SECONDS, first_delay * 1.5**earlier)
    return max(delay * random.uniform(0.5, 1), (fault.retry_after_seconds or 0) * random.uniform(1, 1.2))


def _asked_to_wait(around: Circumstances, seconds: float, fault: PassingFault) -> str:
    until = strftime("%Y-%m-%d %H:%M UTC", gmtime(around.now + min(seconds, 1e9) + 59))
    return f"{around.server} asks for a wait of {seconds:,.0f} s ({fault}). Start again after {until}."


def are_scattered(refused: int, overtaken: int, calls: int) -> bool:
    """An account that runs dry refuses the last calls to be made. Bad rows are overtaken by good ones."""
    return 2 * overtaken > refused and 2 * refused < calls


def rows_are_to_blame(refused: Sequence[Tries], answered_at: float, rows: int, at_any_stage: int) -> bool:
    """For calls that one stage had refused alike, once their batch has nothing else to try.

    `at_any_stage` counts the rows that were refused so.
    """
    overtaken = sum(tries.first_began < answered_at for tries in refused)
    return are_scattered(len(refused), overtaken, rows) or at_any_stage <= (1 if refused[0].looks_general else FEW_ROWS)
