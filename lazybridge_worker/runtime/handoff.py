"""What a message says, and where it goes."""

from typing import NamedTuple

from lazybridge_worker.flow.values import Prompt


class Route(NamedTuple):
    """A queue in the broker. A worker takes only the flows that it has, and one with an owner only that owner's."""

    flow: str
    queue: str
    owner: str
    urgent: bool  # submitted tasks go ahead of batches' rows


class Handoff(NamedTuple):
    """Which ticket is due, and its prompt unless that is too large to send."""

    ticket: str
    batch_id: int
    run_id: int
    batch: str
    row: int
    flow: str
    owner: str
    urgent: bool
    sent_at: float
    seconds_left: float | None
    has_fallback: bool
    claimant: str | None  # the worker that has claimed it already, and so is the one to get it
    prompt: Prompt | None = None
