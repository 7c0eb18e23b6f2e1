"""What a worker does about a fault that another try might get past: wait, pause the batch, or give the row up."""

import math
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from lazybridge_worker.errors import PassingFault, RateLimited, StageError
from lazybridge_worker.models.base import Engine
from lazybridge_worker.runtime.attempt import LONGEST_BACKOFF_SECONDS, backoff_seconds
from lazybridge_worker.settings import number, redact
from lazybridge_worker.store.sql import Row

RETRIES = 20
LATELY_SECONDS = 2 * LONGEST_BACKOFF_SECONDS


@dataclass
class Postponed(Exception):
    """The stage gives up its claim and its slot. The store says when it is due again."""

    seconds: float = 0
    counts: bool = False  # as one of its retries
    pause: str = ""


class Try(NamedTuple):
    run_id: int
    earlier: int  # tries that came before it
    began: float
    batch: Row


@dataclass
class _Silence:
    """A stretch of faults from one model, with no answer among them."""

    since: float
    expected_by: float  # a try that begins later is a new start, not a retry
    runs: set[int] = field(default_factory=set)


class Faults:
    def __init__(self) -> None:
        self._outage_seconds = number("LAZYBRIDGE_OUTAGE_SECONDS", 120)
        self._answered_at: dict[str, float] = {}
        self._silences: dict[str, _Silence] = {}

    def answered(self, engine: Engine) -> None:
        endpoint = engine.endpoint
        self._answered_at[endpoint] = monotonic()
        self._silences.pop(endpoint, None)

    def postpone(self, fault: StageError, engine: Engine | None, failed: Try) -> None:
        """Raises Postponed, unless it is time for the row to fail."""
        if not isinstance(fault, PassingFault):
            raise Postponed(pause=redact(str(fault)))
        seconds, counts = backoff_seconds(fault, engine, failed.earlier), not isinstance(fault, RateLimited)
        if counts and failed.earlier >= self._retries(engine):
            return
        if engine:
            silence = self._silence(engine, failed, seconds)
            if monotonic() - silence.since > self._outage_seconds:
                if counts and _are_stragglers(len(silence.runs), failed.batch):
                    return
                del self._silences[engine.endpoint]
                reason = (
                    f"{engine.model} has answered nothing for {self._outage_seconds:g} s ({fault}). Try again later."
                )
                raise Postponed(pause=redact(reason))
        raise Postponed(seconds, counts)

    def _retries(self, engine: Engine | None) -> float:
        """By default a model's faults fail a row only while it is answering others."""
        if engine and engine.max_retries is not None:
            return engine.max_retries
        if engine and monotonic() - self._answered_at.get(engine.endpoint, -math.inf) > LATELY_SECONDS:
            return math.inf
        return RETRIES

    def _silence(self, engine: Engine, failed: Try, backoff: float) -> _Silence:
        silence, now = self._silences.get(engine.endpoint), monotonic()
        if silence is None or failed.began > silence.expected_by:
            silence = self._silences[engine.endpoint] = _Silence(now, now)
        silence.expected_by = max(silence.expected_by, now + backoff + LATELY_SECONDS)
        silence.runs.add(failed.run_id)
        return silence


def _are_stragglers(rows: int, batch: Row) -> bool:
    """So few that the batch has no others left to start. They are to blame, and pausing would never let it end."""
    return bool(rows < batch.total and rows <= min(max(3, batch.total // 100), (batch.concurrency + 1) // 2))
