"""What a batch has learned of one stage: what its calls cost, and whether its server answers them."""

from collections.abc import Collection
from dataclasses import dataclass

from lazybridge_worker.flow.node import Link
from lazybridge_worker.flow.scope import label_under

MOST_INNER_STAGES = 16
FORGET_SECONDS = 900  # a try that begins this long after the last fault is a new start, not part of that silence


def stage_name(link: Link) -> str:
    """Two stages on one server can differ in a setting that it refuses, and in cost."""
    return f"{link.label} {link.stage.signature[:8]}"


def inner_stage_name(link: Link, function: str, known: Collection[str]) -> str:
    """A function may build a new agent for each row. Past the first few, those on one model share their evidence."""
    own, prefix = stage_name(link), label_under(function, "")
    has_room = own in known or sum(name.startswith(prefix) for name in known) < MOST_INNER_STAGES
    return own if has_room else f"{function} {link.stage.model}"


@dataclass
class Evidence:
    """Times are the store's, and 0 for never."""

    calls: int = 0  # whose cost is known
    dearest: float = 0
    mean: float = 0  # this and the dearest are at live prices
    answered_at: float = 0  # the latest start of a call that was answered
    silent_since: float = 0  # the first fault since any answer
    faulted_at: float = 0  # the latest
    failing: int = 0  # calls that have met a fault in this silence
    parked_at: float = 0  # the earliest refusal whose call is still parked

    def pack(self) -> dict[str, float]:
        """Each commit stores all its batch's evidence, so the zeros are left out."""
        return {name: value for name, value in vars(self).items() if value}

    def note_cost(self, cost: float) -> None:
        self.calls, mean = self.calls + 1, self.mean or self.dearest
        self.mean = round(mean + (cost - mean) / self.calls, 12)
        self.dearest = max(self.dearest, cost)

    def note_answer(self, began: float) -> None:
        self.answered_at = max(self.answered_at, began)
        self.silent_since = self.failing = 0

    def note_fault(self, began: float, now: float, its_last_fault: float) -> None:
        if not self.silent_since or began > self.faulted_at + FORGET_SECONDS:
            self.silent_since, self.failing = now, 0
        self.failing += its_last_fault < self.silent_since
        self.faulted_at = now

    def silent_seconds(self, now: float) -> float:
        return now - self.silent_since if self.silent_since else 0
