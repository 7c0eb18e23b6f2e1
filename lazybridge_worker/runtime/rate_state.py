"""The arithmetic of a rate limit. All the processes under one limit take turns to change one RateState."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lazybridge_worker.codec import digest, from_fields
from lazybridge_worker.runtime.learned_limits import Cap, Pace
from lazybridge_worker.runtime.random_refusals import RandomRefusals

CREDIT_SECONDS = 0.1  # unused time that may be made up for, since permits are handed out in ticks
REFUND_SECONDS = 1.0  # of tokens that were not needed, so many may be used at once
FORGET_SECONDS = 120.0
ABSENT_SECONDS = 5.0  # a process that has not reported for so long has no calls in flight
STUCK_SECONDS = 10.0  # calls that hang must not fill a cap for ever
SUSPECTS = 64  # calls whose refusals are counted
OVERTAKING = 4  # a call may go ahead of a debt of tokens that is this many times its size


class CallFate(NamedTuple):
    """What the server did with a call."""

    sent_at: float  # 0 if it needed no permit
    in_flight: int  # then, over all processes and with itself
    refused_key: str | None  # None if it was taken


class Report(NamedTuple):
    """What one process has seen since it last asked for permits."""

    process: str
    wanted: Sequence[int] = ()  # the estimated tokens of each waiting call, in order
    in_flight: int = 0
    verdicts: Sequence[CallFate] = ()
    corrections: Sequence[tuple[int, int]] = ()  # tokens: estimated, and used


class Permits(NamedTuple):
    granted: list[int]  # indexes into `wanted`
    at: float
    in_flight: int  # before these
    wait_seconds: float  # until it is worth asking again
    is_learning: bool  # a limit has been met, so every call needs a permit


@dataclass
class Stated:
    """When the next call is due under `rpm` and `tpm`.

    A huge call leaves a debt of tokens. Much smaller ones overtake it at half the rate, and the other half pays it off.
    """

    request_due: float = 0
    tokens_due: float = 0
    overtaking_due: float = 0

    def due(self, now: float, token_seconds: float) -> float:
        return max(self.request_due, self.overtaking_due if self._may_overtake(now, token_seconds) else self.tokens_due)

    def admit(self, now: float, request_seconds: float, token_seconds: float) -> bool:
        if self.tokens_due > now:
            if self.overtaking_due > now or not self._may_overtake(now, token_seconds):
                return False
            self.overtaking_due = _later(self.overtaking_due, now, 2 * token_seconds)
        self.request_due = _later(self.request_due, now, request_seconds)
        self.tokens_due = _later(self.tokens_due, now, token_seconds, REFUND_SECONDS)
        return True

    def correct(self, now: float, estimated_seconds: float, used_seconds: float) -> None:
        extra = used_seconds - estimated_seconds
        if self._may_overtake(now, estimated_seconds):
            self.overtaking_due = _later(self.overtaking_due, now, 2 * extra)
        self.tokens_due = self.tokens_due + extra

    def _may_overtake(self, now: float, token_seconds: float) -> bool:
        return self.tokens_due - now > max(1, OVERTAKING * token_seconds)


@dataclass
class RateState:
    stated: Stated = field(default_factory=Stated)
    pace: Pace = field(default_factory=Pace)
    cap: Cap = field(default_factory=Cap)
    chance: RandomRefusals = field(default_factory=RandomRefusals)
    paced_at: float = 0  # the last call's place in the pace's schedule
    held_back_at: float = 0  # when the pace last kept a call waiting
    needed_at: float = 0  # when a call was last refused, or kept waiting by what was learned
    refusals: dict[str, int] = field(default_factory=dict)  # of the calls last refused, by a hash of the key
    in_flight: dict[str, tuple[int, float]] = field(default_factory=dict)  # by process: how many, and when

    @classmethod
    def load(cls, stored: dict[str, Any] | None) -> "RateState":
        fields = stored or {}
        parts = {name: from_fields(kind, fields.get(name, {})) for name, kind in _PARTS.items()}
        return from_fields(cls, fields | parts)

    def dump(self) -> dict[str, Any]:
        return vars(self) | {name: vars(getattr(self, name)) for name in _PARTS}

    def grant(self, now: float, report: Report, rpm: float | None, tpm: float | None) -> Permits:
        """Which of the waiting calls may go now."""
        if now - self.needed_at > FORGET_SECONDS:
            self.pace, self.cap, self.chance, self.refusals = Pace(), Cap(), RandomRefusals(), {}
        self._learn(now, report.verdicts)
        self.stated.tokens_due = max(self.stated.tokens_due, now - CREDIT_SECONDS)
        per_request, per_token = 60 / rpm if rpm else 0, 60 / tpm if tpm else 0
        for estimated, used in report.corrections:
            self.stated.correct(now, estimated * per_token, used * per_token)

        others = {
            process: (count, at)
            for process, (count, at) in self.in_flight.items()
            if process != report.process and now - at < ABSENT_SECONDS and count
        }
        in_flight = report.in_flight + sum(count for count, _ in others.values())
        room = max(self.cap.room(in_flight), now - self.paced_at > STUCK_SECONDS)
        gap, granted = max(self.pace.gap_seconds, self.chance.gap_seconds), list[int]()
        for index, tokens in enumerate(report.wanted):
            if self.stated.request_due > now:
                break
            if len(granted) >= room:
                self.needed_at = now
                break
            if self.paced_at + gap > now:
                self.needed_at = self.held_back_at = now
                break
            if self.stated.admit(now, per_request, tokens * per_token):
                self.paced_at = max(self.paced_at + gap, now - CREDIT_SECONDS)
                granted.append(index)
        self.in_flight = others | {report.process: (report.in_flight + len(granted), now)}

        due = max(self.paced_at + gap, self.stated.due(now, min(report.wanted, default=0) * per_token))
        return Permits(granted, now, in_flight, due - now, self.pace.is_limited)

    def _learn(self, now: float, verdicts: Sequence[CallFate]) -> None:
        is_holding_back = now - self.held_back_at < max(1, 2 / self.pace.rate) and not self.chance.trial_rate
        for sent_at, in_flight, refused_key in verdicts:
            if refused_key is None:
                self.chance.note_call(now, sent_at, is_refused=False)
                self.pace.take(now, sent_at, is_holding_back)
                self.cap.take(in_flight)
                continue
            self.needed_at = now
            if not self._may_be_its_own_fault(refused_key):
                self._blame(now, sent_at, in_flight)
        if self.chance.finish_trial(now):
            self.pace.climb_again(now)
        if cut := self.pace.review(now):
            self.chance.note_cut(now, *cut)

    def _blame(self, now: float, sent_at: float, in_flight: int) -> None:
        """Put a refusal down to chance, the cap or the pace. During a trial the pace is not judged."""
        is_chance = self.chance.explains()
        if not is_chance and self.cap.explains(in_flight):
            return
        self.chance.note_call(now, sent_at, is_refused=True)
        if is_chance or self.chance.trial_rate:
            self.pace.excuse(now, sent_at)
        else:
            self.pace.refuse(now, sent_at)

    def _may_be_its_own_fault(self, key: str) -> bool:
        """Counts a refusal. A call that is refused again and again says nothing about the others."""
        name = digest(key)[:6]
        self.refusals[name] = count = self.refusals.pop(name, 0) + 1
        if len(self.refusals) > SUSPECTS:
            del self.refusals[next(iter(self.refusals))]
        return count > (3 if self.pace.is_limited else 1)


_PARTS: dict[str, type[Any]] = {"stated": Stated, "pace": Pace, "cap": Cap, "chance": RandomRefusals}


def _later(due: float, now: float, seconds: float, credit: float = CREDIT_SECONDS) -> float:
    return max(due, now - credit) + seconds
