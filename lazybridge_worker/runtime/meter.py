"""The arithmetic of a rate limit, stated or learned from refusals. All who share a limit share one Meter."""

from collections.abc import Sequence
from dataclasses import dataclass, field

CREDIT_SECONDS = 0.1  # unused time that may be made up for, since permits are handed out in ticks
WINDOW_SECONDS = 1.0
FORGET_SECONDS = 300.0
TOLERATED = 0.02  # a smaller share of refusals is noise
SLOWEST = 1 / 60  # requests a second


@dataclass
class Report:
    """What one process has seen since it last asked for permits."""

    sent: int = 0  # without a permit, before it knew of a limit
    refused: int = 0
    extra_tokens: float = 0  # used beyond the estimates; negative if they were too high
    retry_after_seconds: float = 0
    rpm: float | None = None  # from the provider's headers
    tpm: float | None = None
    wanted: Sequence[int] = field(default_factory=list)  # estimated tokens of each waiting call, in order


@dataclass
class Meter:
    free_at: float = 0
    learned: float | None = None  # requests a second
    told_rpm: float | None = None
    told_tpm: float | None = None
    retry_at: float = 0  # as the latest refusal asked
    window_start: float = 0
    sent: int = 0
    refused: int = 0
    clean_windows: int = 0

    def grant(self, now: float, report: Report, rpm: float | None, tpm: float | None) -> int:
        """How many of the waiting calls may go now."""
        if now - self.window_start > FORGET_SECONDS:
            vars(self).update(vars(Meter(self.free_at, window_start=now)))
        self._learn(now, report)
        if self.refused and self.learned is None:
            return 0  # until this window shows how many got through
        per_second = _least(rpm and rpm / 60, self.told_rpm and self.told_rpm / 60, self.learned)
        tokens_per_second = _least(tpm, self.told_tpm) / 60
        self.free_at = max(self.free_at + report.extra_tokens / tokens_per_second, now - CREDIT_SECONDS)
        granted = 0
        while granted < len(report.wanted) and self.free_at <= now:
            self.free_at += max(1 / per_second, report.wanted[granted] / tokens_per_second)
            granted += 1
        self.sent += granted
        return granted

    def _learn(self, now: float, report: Report) -> None:
        if not (self.sent or self.refused):
            self.window_start = now
        self.told_rpm, self.told_tpm = report.rpm or self.told_rpm, report.tpm or self.told_tpm
        self.sent += report.sent
        self.refused += report.refused
        if report.refused:
            self.retry_at = now + report.retry_after_seconds
        elapsed = now - self.window_start
        if elapsed < WINDOW_SECONDS:
            return
        accepted = (self.sent - self.refused) / elapsed
        if self.refused > TOLERATED * self.sent:
            if accepted <= 0:
                self.learned, self.free_at = max(SLOWEST, (self.learned or 2) / 2), max(self.free_at, self.retry_at)
            else:
                self.learned = max(SLOWEST, 0.97 * _least(accepted, self.learned))
            self.clean_windows = 0
        elif self.learned and not self.refused and accepted > self.learned / 2:
            self.clean_windows += 1  # probe gently near a known limit, and ever faster if it has moved
            self.learned *= 1 + min(0.5, 0.003 * self.clean_windows * elapsed)
        self.window_start, self.sent, self.refused = now, 0, 0


def _least(*limits: float | None) -> float:
    return min(filter(None, limits), default=float("inf"))
