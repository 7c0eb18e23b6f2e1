"""Finding a limit that nobody stated, from which calls the server takes and which it refuses with 429.

Only that evidence counts. Headers come in other units, and a server's count of tokens is not ours.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

PROBE_SECONDS = 3.0  # the longest gap between calls
RECENT_SECONDS = 1.0  # of calls that needed no permit, only the latest are reported
SLOWEST, FASTEST = 1 / PROBE_SECONDS, 1e6  # calls a second

ROUND_SECONDS, ROUND_REFUSALS = 0.5, 4  # a round of refusals is at least both of these
NOISE = 0.02  # a smaller share of refusals says nothing
GENTLEST_CUT, DEEPEST_CUT = 0.05, 0.5
STRETCH_CALLS, STRETCH_SECONDS = 60, 2.0  # a stretch without refusals is at least both of these
GROWTH, FASTEST_GROWTH = 0.03, 0.9  # over the first stretch, and over any
CLIMB = 2.0  # calls a second, added for each call taken while the pace is far from the limit
SLOW_LAG_SECONDS = 1.0
STRETCH_LAGS = 4  # where 429s are slow to come, growth must not outrun them
CUT_PER_LAG_SECOND = 0.125  # and there, each round of gentle cuts would cost many refusals

STOPPAGE_SECONDS = 1.0
SHORT_STOPPAGE_SECONDS = 12.0  # a window of ten seconds, and the wait for a probe
LONG_STOPPAGE = 0.15  # as a share of its period
SHORTEST_PERIOD_SECONDS, LONGEST_PERIOD_SECONDS = 8.0, 60.0  # of a quota


class CutRound(NamedTuple):
    """The calls that led to a cut."""

    throughput: float  # taken a second
    refused_share: float


@dataclass
class Pace:
    """Calls a second. It grows ever faster while calls are taken, and is cut ever deeper while they are refused.

    When nothing gets through, that is a stoppage, and only probes go out until one is taken. One long stoppage is a
    spell, so the pace climbs back to what it was. Two in a row are a quota, which is then spread over their period.
    """

    rate: float = FASTEST
    rate_before_cuts: float = FASTEST
    changed_at: float = 0
    stretches: float = 0  # since the last refusal
    deepest_cut: float = DEEPEST_CUT
    climb: float = CLIMB  # each cut makes it gentler, until plain growth takes over
    climb_to: float = FASTEST
    lag: float = 0  # seconds from a permit until its call is known to be taken: a running mean

    round_began: float = 0
    first_sent_at: float = 0
    last_sent_at: float = 0
    taken: int = 0
    refused: int = 0
    excused: int = 0  # refusals that were put down to chance

    refused_since: float = 0
    refused_at: float = 0
    refused_in_a_row: int = 0
    resumed_at: float = 0
    taken_since_resumed: int = 0
    long_stoppage_seconds: float = 0  # of the last stoppage, if it was long
    period: float = 0  # of a quota. Growth is slow then, since only the period's end shows that it was too much.

    @property
    def is_limited(self) -> bool:
        return self.rate < FASTEST

    @property
    def gap_seconds(self) -> float:
        """Between two calls."""
        return max(1 / self.rate if self.is_limited else 0, min(PROBE_SECONDS, self._silent_seconds / 2))

    @property
    def _silent_seconds(self) -> float:
        return self.refused_at - self.refused_since if self.refused_in_a_row >= ROUND_REFUSALS else 0

    def take(self, now: float, sent_at: float, is_holding_back: bool) -> None:
        if self._silent_seconds >= STOPPAGE_SECONDS:
            self._resume(now)
        self.refused_in_a_row = 0
        if sent_at:
            self.lag += (now - sent_at - self.lag) / 8
        self.taken_since_resumed += 1
        if self._is_in_round(now, sent_at):
            self.taken += 1
            if is_holding_back and self.is_limited:
                self._grow()

    def refuse(self, now: float, sent_at: float) -> None:
        self.refused_since, self.refused_at = self.refused_since if self.refused_in_a_row else now, now
        self.refused_in_a_row += 1
        if self._is_in_round(now, sent_at):
            self.refused, self.stretches = self.refused + 1, 0

    def excuse(self, now: float, sent_at: float) -> None:
        self.excused += self._is_in_round(now, sent_at)

    def climb_again(self, now: float) -> None:
        """The cuts did not help, so nothing is known of a limit."""
        self.climb, self.climb_to, self.period = CLIMB / 4, FASTEST, 0
        self._change(now, self.rate)

    def review(self, now: float) -> CutRound | None:
        """Cut the pace, if a round of refusals is complete."""
        seconds, is_guess = now - self.round_began, self.climb == CLIMB and self.rate <= self.climb_to
        if self.refused < ROUND_REFUSALS or (seconds < ROUND_SECONDS and not is_guess):
            return None
        share = self.refused / (self.taken + self.refused)
        if share <= NOISE:
            if self.is_limited or seconds > RECENT_SECONDS:  # or the calls just reported are needed for a first pace
                self.taken = self.refused = self.excused = 0
        elif self.is_limited:
            return self._cut(now, share)
        else:
            self.climb = CLIMB / 4
            self._change(now, max(CLIMB, self.taken / max(RECENT_SECONDS, seconds)))
        return None

    def _cut(self, now: float, share: float) -> CutRound:
        calls, seconds = self.taken + self.refused + self.excused, self.last_sent_at - self.first_sent_at
        sent_rate = min(self.rate, calls / seconds) if seconds >= ROUND_SECONDS else self.rate
        ended = CutRound(max(SLOWEST, sent_rate * self.taken / calls), 1 - self.taken / calls)
        cut = min(share + NOISE, DEEPEST_CUT, max(self.deepest_cut, 2 * self.climb, CUT_PER_LAG_SECOND * self.lag))
        self.deepest_cut = min(DEEPEST_CUT, 2 * self.deepest_cut)
        self.climb, self.climb_to = max(self.climb / 4, cut**2 / 8), 0.9 * self.rate_before_cuts
        # Slow 429s fill the slots, so calls go out well under the pace, and a cut must start from there to bite.
        self._change(now, (sent_rate if self.lag > SLOW_LAG_SECONDS else self.rate) * (1 - cut))
        return ended

    def _is_in_round(self, now: float, sent_at: float) -> bool:
        """A call that was sent at an earlier pace says nothing about this one."""
        if not (self.taken or self.refused or self.excused):
            self.round_began, self.first_sent_at = now, sent_at
        self.last_sent_at = max(self.last_sent_at, sent_at)
        return sent_at >= self.changed_at

    def _grow(self) -> None:
        step = 1 / max(STRETCH_CALLS, self.rate * max(STRETCH_SECONDS, self.period, STRETCH_LAGS * self.lag))
        growth = self.rate * step * min(FASTEST_GROWTH, GROWTH * (1 + self.stretches**2))
        if self.rate < self.climb_to and self.climb > growth:
            is_blind = self.climb_to > FASTEST / 2  # no pace has held yet, so it must wait to hear how each one fares
            self.rate += self.climb / max(1, 2 * self.climb * self.lag) if is_blind else self.climb
            if self.rate >= self.climb_to:
                self.rate, self.climb = self.climb_to, 0
            return
        self.rate, self.stretches, self.climb = self.rate + growth, self.stretches + step, 0
        if step * self.taken > 0.25:  # this pace has held for a while
            self.rate_before_cuts, self.deepest_cut = self.rate, GENTLEST_CUT
        if self.stretches > 2:  # the quota has gone
            self.period = 0

    def _resume(self, now: float) -> None:
        period, rate = now - self.resumed_at, max(self.rate, self.rate_before_cuts)
        if period < SHORTEST_PERIOD_SECONDS:  # the climb was too steep, and the cuts have dealt with that
            return
        stopped_seconds = now - self.refused_since
        is_long = stopped_seconds > LONG_STOPPAGE * min(period, LONGEST_PERIOD_SECONDS)
        is_like_the_last = stopped_seconds < 3 * self.long_stoppage_seconds
        if _may_be_a_quota(period, stopped_seconds) and (is_like_the_last or not is_long):
            rate = max(SLOWEST, min(rate, self.taken_since_resumed / period))
            self.period, is_long = min(period, LONGEST_PERIOD_SECONDS), False
        self.resumed_at, self.taken_since_resumed = now, 0
        self.long_stoppage_seconds = stopped_seconds if is_long else 0
        self.climb, self.climb_to, self.rate_before_cuts, self.deepest_cut = CLIMB, rate, rate, GENTLEST_CUT
        self._change(now, min(CLIMB, 0.99 * rate))

    def _change(self, now: float, rate: float) -> None:
        self.rate, self.changed_at = max(SLOWEST, rate), now
        self.taken = self.refused = self.excused = 0


def _may_be_a_quota(period: float, stopped_seconds: float) -> bool:
    """A quota for a few seconds makes short stoppages. One for a minute makes them end whole minutes apart."""
    is_by_the_clock = abs(math.remainder(period, LONGEST_PERIOD_SECONDS)) < SHORTEST_PERIOD_SECONDS
    return period < 2.2 * LONGEST_PERIOD_SECONDS and (stopped_seconds < SHORT_STOPPAGE_SECONDS or is_by_the_clock)


CAP_REFUSALS, CAP_SAMPLE = 4, 40  # how many refused and taken calls are compared
CAP_GROWTH, CAP_GROWTH_BEYOND = 0.015, 0.25  # for a call taken at the cap, and for one taken above it
CAP_DOUBTS = 3


@dataclass
class Cap:
    """Calls in flight. It is set only if refusals keep coming at one number, and calls below that are taken."""

    most: float = 0  # it creeps up, so that one call more is tried now and then
    known: int = 0
    doubts: float = 0  # refusals below it
    taken_in_a_row: int = 0
    taken_at: list[int] = field(default_factory=list)
    refused_at: list[int] = field(default_factory=list)

    def room(self, in_flight: int) -> float:
        return int(self.most) - in_flight if self.most else math.inf

    def take(self, in_flight: int) -> None:
        self.taken_in_a_row += 1
        self.taken_at = [*self.taken_at[1 - CAP_SAMPLE :], in_flight]
        if self.most and in_flight >= self.known:
            self.most += CAP_GROWTH_BEYOND if in_flight > self.known else CAP_GROWTH
            self.doubts = max(0, self.doubts - CAP_GROWTH)
            if self.most > 1.05 * self.known + 3:
                self._lift()

    def explains(self, in_flight: int) -> bool:
        """Whether a refusal with so many in flight is the cap's doing."""
        taken, self.taken_in_a_row = self.taken_in_a_row, 0
        if self.most and in_flight > self.known:
            self.most = self.known = min(int(self.most), in_flight - 1)
            return True
        if not taken:  # a run of refusals is one piece of evidence, so a spell leaves the cap alone
            return False
        if self.most:
            if self.doubts:
                self.most = self.known = max(1, self.known - 1)
            self.doubts += 1
            if self.doubts > CAP_DOUBTS - 1:
                self._lift()
            return False
        self.refused_at = [*self.refused_at[1 - CAP_REFUSALS :], in_flight]
        fewest = min(self.refused_at)
        are_alike = len(self.refused_at) == CAP_REFUSALS and max(self.refused_at) < 1.05 * fewest + 2
        if are_alike and sum(each < fewest for each in self.taken_at) > 0.8 * CAP_SAMPLE:
            self.most = self.known = fewest - 1
        return False

    def _lift(self) -> None:
        self.most, self.doubts, self.refused_at = 0, 0, []
