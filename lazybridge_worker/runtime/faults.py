"""What a worker does about a fault that another try might get past: wait, pause the batch, or give the row up."""

from dataclasses import dataclass
from time import monotonic

from lazybridge_worker.errors import PassingFault, RateLimited, StageError
from lazybridge_worker.models.base import Engine
from lazybridge_worker.runtime.attempt import LONGEST_BACKOFF_SECONDS, backoff_seconds
from lazybridge_worker.settings import number, redact

RETRIES = 20


@dataclass
class Postponed(Exception):
    """The stage gives up its claim and its slot. The store says when it is due again."""

    seconds: float = 0
    counts: bool = False  # as one of its retries
    pause: str = ""


@dataclass
class _Health:
    answered_at: float = float("-inf")
    failing_since: float | None = None
    expected_by: float = 0  # if no other fault has come by then, nobody is trying any more


class Faults:
    def __init__(self) -> None:
        self._outage_seconds = number("LAZYBRIDGE_OUTAGE_SECONDS", 120)
        self._endpoints: dict[str, _Health] = {}

    def answered(self, engine: Engine) -> None:
        self._endpoints[engine.endpoint] = _Health(monotonic())

    def postpone(self, fault: StageError, engine: Engine | None, tries: int) -> None:
        """Raises Postponed, unless it is time for the row to fail."""
        if not isinstance(fault, PassingFault):
            raise Postponed(pause=redact(str(fault)))
        seconds, counts = backoff_seconds(fault, engine, tries), not isinstance(fault, RateLimited)
        if engine is None or engine.max_retries is not None:
            if counts and tries >= (engine.max_retries or 0 if engine else RETRIES):
                return
            if engine is None:
                raise Postponed(seconds, counts)
        health, now = self._endpoints.setdefault(engine.endpoint, _Health()), monotonic()
        if health.failing_since is None or now > health.expected_by:
            health.failing_since = now
        health.expected_by = max(health.expected_by, now + seconds + 2 * LONGEST_BACKOFF_SECONDS)
        if now - health.failing_since > self._outage_seconds:
            health.failing_since = None
            reason = f"{engine.model} has answered nothing for {self._outage_seconds:g} s ({fault}). Try again later."
            raise Postponed(pause=redact(reason))
        others_succeed = now - health.answered_at < 2 * LONGEST_BACKOFF_SECONDS
        if not (counts and others_succeed and engine.max_retries is None and tries >= RETRIES):
            raise Postponed(min(seconds, max(self._outage_seconds, fault.retry_after_seconds or 0)), counts)
