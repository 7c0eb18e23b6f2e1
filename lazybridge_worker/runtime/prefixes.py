"""What one stage's calls have been seen to share, and which of that the provider has in its cache."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from secrets import token_hex
from time import monotonic
from typing import Protocol

from cachetools import TTLCache

from lazybridge_worker.codec import digest
from lazybridge_worker.models.cache_marks import Outline
from lazybridge_worker.models.cache_terms import CacheTerms, surcharge
from lazybridge_worker.models.dialect import Tokens

SAFE_SHARE = 0.9  # of an entry's lifetime that is counted on
RECENT = 8  # calls that a new one is compared with
MOST_PREFIXES = 32
MOST_CUTS = 2  # a request may have four, and a tool loop needs two
LEAST_GAIN = 256  # tokens by which a prefix must outgrow a cached one
STEADY_CALLS = 3  # that all shared a prefix, before later ones are expected to
STEADY_TURNS = 10  # of one number in a tool loop, before it is known how often another follows
GOING_ON = 2 / 3  # that must be followed. Writing them pays from 0.28.
MOST_MISSES = 3


class Waiter(Protocol):
    def wake(self) -> None: ...


@dataclass(eq=False)
class Prefix:
    text: str
    cuts: tuple[int, ...]  # its own end comes last. A provider knows it only with its parts split in the same way.
    warm_until: float = 0
    told_at: float = 0  # when the other workers last heard that
    writers: int = 0  # calls that are out to write it
    line: deque[Waiter] = field(default_factory=deque)  # calls that wait for that
    wanted_at: float = field(default_factory=monotonic)
    claimant: str = field(default_factory=lambda: token_hex(8))  # tells this worker's claim on it from another's

    @cached_property
    def name(self) -> str:
        return digest(self.text, self.cuts)

    @property
    def is_warm(self) -> bool:
        return monotonic() < self.warm_until

    @property
    def is_wanted(self) -> bool:
        return bool(self.writers or self.line)

    def wake_first(self) -> None:
        if self.line:
            self.line[0].wake()


class Prefixes:
    def __init__(self, terms: CacheTerms) -> None:
        self.minimum, self.seconds = terms.minimum, terms.seconds * SAFE_SHARE
        self.in_flight = self.answered = 0
        self._known: list[Prefix] = []  # the longest first
        self._recent: deque[str] = deque(maxlen=RECENT)
        self._common: str | None = None  # to all the calls that were answered
        self._starts: deque[float] = deque(maxlen=STEADY_CALLS)
        self._turns: TTLCache[int, tuple[int, ...]] = TTLCache(10_000, self.seconds)  # the cuts of those written
        self._asked, self._followed = Counter[int](), Counter[int]()
        self._saved, self._misses, self._trials = 0.0, 0, 0
        self.at_stake = 0.0  # what the turns that are being written will add, in tokens at the full price
        self.is_harmless = False  # a mark was not charged for, as when its prefix is too short
        self.after_trials: list[Waiter] = []

    @property
    def is_losing(self) -> bool:
        """Whether the server charges for writes that it does not serve, as a gateway to several accounts would."""
        return self._misses >= MOST_MISSES and self._saved < 0

    def begin_trial(self) -> bool:
        """Whether another call may try to read, from a server that has served no read yet."""
        may = self._trials + self._misses < MOST_MISSES
        self._trials += may
        return may

    def end_trial(self) -> None:
        self._trials -= 1
        for waiter in self.after_trials:
            waiter.wake()
        self.after_trials.clear()

    def can_afford(self, stake: float) -> bool:
        """A turn may go unread, so beyond the first few, only what the cache has saved is spent on writing one."""
        return self.at_stake + stake <= self._saved + MOST_MISSES * stake

    def warm(self, text: str) -> Prefix | None:
        return next((each for each in self._known if each.is_warm and text.startswith(each.text)), None)

    def shared(self, outline: Outline) -> int:
        """The longest cut that it shares with a recent call, or 0 if that adds too little to what is cached."""
        text, least = outline.text, self._least(outline, self.warm(outline.text))
        start = text[:least]
        alike = [each for each in self._recent if each.startswith(start)] if least <= outline.end else []
        self._recent.append(text)
        return outline.cut_by(longest_shared(text, alike, least)) if alike else 0

    def to_warm(self, outline: Outline, shared: int, tried: list[Prefix]) -> Prefix | None:
        """One that other calls are warming, or else a new one that ends at `shared`."""
        text, warm = outline.text, self.warm(outline.text)
        least = self._least(outline, warm)
        for each in self._known:
            if each.is_wanted and len(each.text) >= least and each not in tried and text.startswith(each.text):
                return each
        cuts = (*warm.cuts, shared) if warm else (shared,)
        if shared < least or len(cuts) > MOST_CUTS or any(len(each.text) == shared for each in tried):
            return None
        kept = [each for each in self._known if each.is_warm or each.is_wanted]
        if len(kept) >= MOST_PREFIXES:
            kept.remove(min(kept, key=lambda each: (each.is_wanted, each.warm_until)))
        new = Prefix(text[:shared], cuts)
        self._known = sorted([*kept, new], key=lambda each: -len(each.text))
        return new

    def is_steady(self, prefix: Prefix) -> bool:
        """Whether every call so far had it, and they come often enough to keep it alive."""
        if self.answered < STEADY_CALLS or monotonic() - self._starts[0] > self.seconds:
            return False
        return (self._common or "").startswith(prefix.text)

    def note_first_turn(self, text: str, began: float) -> None:
        self.answered += 1
        self._starts.append(began)
        if self._common is None:
            self._common = text
        elif not text.startswith(self._common):
            self._common = text[: longest_shared(text, [self._common], 0)]

    def note_bill(self, read: int, written: int, was_to_read: bool) -> None:
        self._saved -= surcharge(Tokens(0, 0, read, written))
        self._misses += was_to_read and written > 0 and not read
        self.is_harmless |= was_to_read and not (read or written)

    def last_turn(self, outline: Outline, turn: int) -> tuple[int, ...]:
        """The cuts of the turn before this one of a tool loop, if that was written."""
        before = outline.text[: max(outline.turn_ends, default=0)]
        if (cuts := self._turns.pop(hash(before), None)) is None:
            return ()
        self._followed[turn - 1] += 1
        return cuts

    def is_usually_followed(self, turn: int) -> bool:
        return self._asked[turn] >= STEADY_TURNS and self._followed[turn] >= GOING_ON * self._asked[turn]

    def note_turn(self, outline: Outline, turn: int, written: tuple[int, ...]) -> None:
        self._asked[turn] += 1
        self._turns[hash(outline.text[: outline.end])] = written

    def _least(self, outline: Outline, warm: Prefix | None) -> int:
        return len(warm.text) + outline.characters_for(LEAST_GAIN) if warm else outline.characters_for(self.minimum)


def longest_shared(text: str, others: Iterable[str], at_least: int) -> int:
    """By halving, so that the characters are compared in C."""
    low = at_least
    for other in others:
        high = min(len(text), len(other)) if other.startswith(text[: low + 1]) else low
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if other.startswith(text[low:middle], low) else (low, middle - 1)
    return low
