"""How many lines go in one submission, and what a provider's rejections teach about that. It is pure."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from lazybridge_worker.runtime.deadlines.pacing import poll_seconds

MOST_LINES = 10_000  # fewer than the providers take, so that no transaction or list is long
HEADROOM = 0.9  # our counts of tokens and bytes are estimates


class Load(NamedTuple):
    """What some lines take up, or how much there is to take."""

    lines: float = math.inf
    bytes: float = math.inf
    tokens: float = math.inf
    dollars: float = math.inf


@dataclass(frozen=True)
class Room:
    """What has been learned of one model's batch API."""

    lines: int = MOST_LINES  # in one submission
    tokens: int | None = None  # in all our submissions at once
    stated_tokens: int | None = None  # the account's limit, which others share
    refused_since: float | None = None
    closed_until: float = 0
    trouble: str = ""  # why it last turned a submission down

    def limits(self, most_lines: int, most_bytes: int, tokens_out: int) -> Load:
        tokens = math.inf if self.tokens is None else self.tokens - tokens_out
        return Load(min(self.lines, most_lines), most_bytes * HEADROOM, tokens)

    def after_too_large(self, lines: int) -> "Room":
        return replace(self, lines=max(1, min(self.lines, lines // 2)))

    def after_full_queue(self, now: float, tokens: int, others: int, stated: int | None, why: str) -> "Room":
        """`others` are the tokens of our other submissions. If ours fit the limit, someone else's fill the queue."""
        stated = stated or self.stated_tokens
        if stated and tokens + others > stated * HEADROOM:
            return replace(self, tokens=int(stated * HEADROOM), stated_tokens=stated)
        return replace(self.after_refusal(now, why), tokens=others + tokens // 2, stated_tokens=stated)

    def after_refusal(self, now: float, why: str, asked_seconds: float = 0) -> "Room":
        since = self.refused_since or now
        wait = max(asked_seconds, poll_seconds(now - since))
        return replace(self, refused_since=since, closed_until=now + wait, trouble=why)

    def after_success(self, tokens: int) -> "Room":
        """The room grows back, since whoever filled the queue may have left it."""
        most = int(self.stated_tokens * HEADROOM) if self.stated_tokens else math.inf
        grown = None if self.tokens is None else int(min(most, self.tokens + tokens))
        return replace(self, tokens=grown, refused_since=None, trouble="")


def count_fitting(loads: Iterable[Load], limits: Load) -> int:
    """How many of the first fit within every limit."""
    count, left = 0, limits
    for load in loads:
        left = Load(*(have - taken for have, taken in zip(left, load, strict=True)))
        if min(left) < 0:
            break
        count += 1
    return count
