"""How the time before a deadline is spent. It is pure.

    set_at                                  live_from                          at
    |-- round 1 --|-- round 2 --|-- round 3 --|-- cancelling --|-- live calls --|

A round that ends early leaves its time to the later ones, and the reserve shrinks as the work does.
"""

from typing import NamedTuple

from lazybridge_worker.runtime.deadlines.deadline import BatchDeadline

ASSUMED_CALL_SECONDS = 5.0  # until the batch has made a live call
MARGIN = 1.5
CANCEL_SECONDS = 900  # the ten minutes that it may take, and time to notice its end and collect
LEAST_SHARE_SECONDS = 1.0
LONGEST_GATHERING_SECONDS = 60
FIRST_POLL_SECONDS = 1.0
LONGEST_POLL_SECONDS = 60


class Work(NamedTuple):
    """Model calls that are still to be made."""

    rounds: int = 0  # one after another
    calls: float = 0
    tokens: float = 0


class Rate(NamedTuple):
    """What limits live calls."""

    concurrency: int
    call_seconds: float | None = None
    rpm: float | None = None
    tpm: float | None = None


def live_seconds(work: Work, rate: Rate) -> float:
    call_seconds = ASSUMED_CALL_SECONDS if rate.call_seconds is None else rate.call_seconds
    return max(
        call_seconds * max(work.rounds, work.calls / rate.concurrency),
        60 * work.calls / rate.rpm if rate.rpm else 0,
        60 * work.tokens / rate.tpm if rate.tpm else 0,
    )


def live_from(deadline: BatchDeadline, work: Work, rate: Rate) -> float:
    """A short deadline cannot allow the whole time that cancelling may take, or nothing would ever be handed over."""
    cancelling = min(CANCEL_SECONDS, (deadline.at - deadline.set_at) / 4)
    return deadline.at and deadline.at - cancelling - MARGIN * live_seconds(work, rate)


def share(deadline: BatchDeadline, began: float, rounds: int) -> float:
    """The seconds that a round may take, if it is the first of so many."""
    return (deadline.live_from - began) / rounds


def has_time(deadline: BatchDeadline, now: float, rounds: int) -> bool:
    return not deadline.is_set_aside and share(deadline, now, rounds) >= LEAST_SHARE_SECONDS


def is_overdue(deadline: BatchDeadline, now: float, sealed_at: float, rounds: int) -> bool:
    return now >= min(sealed_at + share(deadline, sealed_at, rounds), deadline.live_from)


def has_gathered_enough(deadline: BatchDeadline, now: float, oldest: float, rounds: int) -> bool:
    """While more calls keep coming, the oldest waits for them only so long."""
    return now - oldest >= min(LONGEST_GATHERING_SECONDS, share(deadline, oldest, rounds) / 10)


def poll_seconds(waited: float) -> float:
    """So an ending is seen at most a quarter of the wait late."""
    return min(LONGEST_POLL_SECONDS, max(FIRST_POLL_SECONDS, waited / 4))
