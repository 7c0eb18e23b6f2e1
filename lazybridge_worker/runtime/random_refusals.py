"""Telling a limit from 429s that come at any pace, as a gateway's do when its upstreams are busy."""

from dataclasses import dataclass

MOST = 0.6  # a larger share of refusals is never put down to chance
LOSS = 0.85  # of the best throughput: cuts that end below this have cost something
DOUBTS = 2  # such cuts in a row lead to a trial
TRIAL_PACE = 0.85  # of the last throughput
TRIAL_REFUSALS, TRIAL_CALLS_EACH = 8, 100  # a trial ends at so many refusals, or if they are rarer than this
TRIAL_SECONDS = 10.0  # at least, or another client's burst on the same limit would pass for chance
TRIAL_RUN = 6  # refusals in a row, which are a stoppage and spoil the trial
MARGIN, SAVED_EXCUSES = 1.5, 6.0  # chance is uneven, and a trial's measure of it is rough
TRUSTED_SECONDS = 600.0


@dataclass
class RandomRefusals:
    """Under a limit, a lower pace ends the refusals and costs little throughput (calls taken a second).

    If cuts cost throughput and refusals go on, a trial sends fewer calls than the server has just been taking.
    No limit explains the share that is refused even then, so from there on that share is excused.
    """

    share: float = 0
    found_at: float = 0
    excuses: float = 0

    best_throughput: float = 0
    doubts: int = 0

    trial_rate: float = 0  # 0 if there is no trial
    trial_began: float = 0
    was_costly: bool = False  # or else the trial is a second look, which can only lower the share
    calls: int = 0
    refused: int = 0
    refused_in_a_row: int = 0

    @property
    def gap_seconds(self) -> float:
        return 1 / self.trial_rate if self.trial_rate else 0

    def note_cut(self, now: float, throughput: float, share: float) -> None:
        is_costly = throughput < LOSS * self.best_throughput
        self.doubts = self.doubts + 1 if share < MOST and (is_costly or self.share) else 0
        self.best_throughput = max(self.best_throughput, throughput)
        if self.doubts >= DOUBTS:
            self.trial_rate, self.trial_began, self.was_costly = TRIAL_PACE * throughput, now, is_costly
            self.doubts = self.calls = self.refused = self.refused_in_a_row = 0

    def note_call(self, now: float, sent_at: float, is_refused: bool) -> None:
        if now - self.found_at > TRUSTED_SECONDS:
            self.share = 0
        self.excuses = min(SAVED_EXCUSES, self.excuses + min(MOST, MARGIN * self.share)) if self.share else 0
        if self.trial_rate and sent_at >= self.trial_began:
            self.calls, self.refused = self.calls + 1, self.refused + is_refused
            self.refused_in_a_row = self.refused_in_a_row + 1 if is_refused else 0
            if self.refused_in_a_row >= TRIAL_RUN:
                self.trial_rate = 0

    def explains(self) -> bool:
        """Whether a refusal is put down to chance."""
        if self.excuses < 1:
            return False
        self.excuses -= 1
        return True

    def finish_trial(self, now: float) -> bool:
        """Whether a trial has just shown that the cuts were for nothing."""
        are_rare = self.calls > TRIAL_CALLS_EACH * (self.refused + 1)
        are_enough = self.refused >= TRIAL_REFUSALS and now - self.trial_began > TRIAL_SECONDS
        if not (self.trial_rate and (are_rare or are_enough)):
            return False
        share, before = self.refused / self.calls, self.share
        if are_rare or share > MOST:
            share = 0
        self.share, self.found_at = share if self.was_costly else min(share, before), now
        self.trial_rate, self.best_throughput, self.excuses = 0, 0, SAVED_EXCUSES
        return bool(self.share) and not before
