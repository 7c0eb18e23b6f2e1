"""Recording what people decided. Each draft takes one decision, the first to reach the store."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple, TypeVar

from lazybridge_worker.client.corrections import check_correction
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.data import Decided
from lazybridge_worker.flow.values import Outcome
from lazybridge_worker.runtime import waiting
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.drafts import Draft
from lazybridge_worker.runtime.waiting import PAGE, Resolution, draft_of
from lazybridge_worker.store import batches, checkpoints, waits
from lazybridge_worker.store.database import Database

T = TypeVar("T")


class Decision(NamedTuple):
    key: str  # of the draft that was shown
    approves: bool
    note: str = ""
    correction: str | None = None
    place: str = ""  # where it was written, for messages


class Fate(Enum):
    RECORDED = auto()
    REPEATED = auto()  # the same decision had been recorded
    OVERRULED = auto()  # another one had
    TIMED_OUT = auto()
    STALE = auto()  # nothing asks about that draft now


WHY_NOT = {
    Fate.OVERRULED: "it has already been decided otherwise, and the first decision stands",
    Fate.TIMED_OUT: "its time ran out; running the batch again asks anew",
    Fate.STALE: "its draft no longer waits; it has changed, or its row was removed or cancelled",
}


def record(
    database: Database, batch_id: int, decisions: Iterable[Decision], tell: Callable[[Decision, Fate], None]
) -> None:
    """In one transaction, so that a decision which is refused, or a crash, leaves none recorded."""
    attempt = f"person.{secrets.token_hex(6)}"
    with database.writing() as tx:
        if not (locked := batches.lock(tx, [batch_id])):
            raise UsageError("The batch has been deleted.")
        changes = Changes(tx, locked)
        waiting.expire_in(changes)
        for page in pages_of(decisions):
            keys = [decision.key for decision in page]
            open_waits, made = waits.with_drafts(tx, batch_id, keys), checkpoints.outcomes(tx, keys)
            ours = {key for key, by in checkpoints.attempts(tx, list(made)).items() if by == attempt}
            ended = []
            for decision in page:
                if wait := open_waits.pop(decision.key, None):
                    check_correction(draft := draft_of(wait), decision.correction)
                    made[decision.key] = _outcome_of(decision, draft, tx.now)
                    ours.add(decision.key)
                    ended.append(Resolution(wait, made[decision.key]))
                fate = Fate.RECORDED if wait else fate_of(decision, made.get(decision.key))
                if fate is Fate.OVERRULED and decision.key in ours:
                    raise UsageError(f"{decision.place} is decided twice, in different ways. Keep one of its lines.")
                tell(decision, fate)
            waiting.resolve(changes, changes.batches[batch_id], ended, attempt)
        changes.save()


def pages_of(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, PAGE)), [])


def _outcome_of(decision: Decision, draft: Draft, now: float) -> Outcome:
    if not decision.approves:
        return Outcome(data=Decided(decision="rejected", note=decision.note, at=now))
    text = draft.text if decision.correction is None else decision.correction
    return Outcome(
        text, data=Decided(decision="approved" if text == draft.text else "corrected", note=decision.note, at=now)
    )


def fate_of(decision: Decision, made: Outcome | None) -> Fate:
    """Of a decision on a draft that does not wait."""
    if made is None or made.error:
        return Fate.TIMED_OUT if made else Fate.STALE
    earlier: Decided = made.data
    if decision.approves and earlier["decision"] != "rejected":
        is_same = earlier["decision"] == "approved" if decision.correction is None else made.text == decision.correction
    else:
        is_same = not decision.approves and (earlier["decision"], earlier["note"]) == ("rejected", decision.note)
    return Fate.REPEATED if is_same else Fate.OVERRULED
