"""Making calls wait their turn under a rate limit. With no limit stated or met, it costs next to nothing."""

import asyncio
import os
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from lazybridge_worker.flow.values import FREE, Usage
from lazybridge_worker.runtime.learned_limits import RECENT_SECONDS
from lazybridge_worker.runtime.loop import shared_loop, spawn
from lazybridge_worker.runtime.rate_state import FORGET_SECONDS, CallFate, Permits, RateState, Report

TICK_SECONDS = 0.04
LONGEST_TICK_SECONDS = 0.5
SHORTEST_PATIENCE_SECONDS = 0.2  # before a call counts as taken
MOST_AT_ONCE = 1000
FLOOD = 6  # refusals

Edit = Callable[[Any, float], tuple[Any, Any]]  # (stored value, the time) → (new value, answer)
Share = Callable[[str, Edit], Awaitable[Any]]  # applies an edit to the named value, for one process at a time


@dataclass(slots=True, eq=False)
class PlaceInLine:
    """One call's passage through one limiter."""

    key: str
    tokens: int = 0  # estimated
    granted_at: float = 0  # by the shared clock; 0 without a permit
    in_flight: int = 0
    sent_at: float = 0  # by this process's clock
    was_refused: bool = False
    is_judged: bool = False


class RateLimiter:
    """This process's queue for one limit. Waiting happens on the shared loop; the rest may come from any thread.

    An answer can take minutes, but a 429 comes at once. So a call that is not soon refused is reported as taken.
    """

    def __init__(
        self, name: str, rpm: float | None, tpm: float | None, share: Share, clock: Callable[[], float] = monotonic
    ) -> None:
        self.name, self.rpm, self.tpm = f"{name} {float(rpm or 0)} {float(tpm or 0)}", rpm, tpm
        self.output_tokens = 256.0  # a running mean, for estimates
        self.waiting: list[tuple[PlaceInLine, asyncio.Future[None]]] = []
        self._share, self._clock, self._process = share, clock, os.urandom(4).hex()
        self._in_flight: set[PlaceInLine] = set()
        self._unjudged: deque[PlaceInLine] = deque(maxlen=4 * MOST_AT_ONCE)
        self._corrections: deque[tuple[int, int]] = deque()
        self._refusal_seconds = 0.0  # how long a 429 takes to come: a running mean
        self._flood, self._flood_began = 0, 0.0  # refusals in quick succession, less the answers among them
        self._learning_until = self._watching_until = self._held_until = 0.0
        self._asker: asyncio.Task[None] | None = None

    def is_open(self) -> bool:
        """Whether a call may go with no permit."""
        return not (self.rpm or self.tpm or self._clock() < max(self._learning_until, self._held_until))

    def join(self, turn: PlaceInLine, permit: asyncio.Future[None]) -> None:
        self.waiting.append((turn, permit))
        self._keep_asking()

    def send(self, turn: PlaceInLine) -> None:
        turn.sent_at = self._clock()
        self._in_flight.add(turn)
        self._unjudged.append(turn)

    def refuse(self, turn: PlaceInLine) -> None:
        now = self._clock()
        self._refusal_seconds += (now - turn.sent_at - self._refusal_seconds) / (8 if self._refusal_seconds else 1)
        self._watching_until, turn.was_refused = now + RECENT_SECONDS + self._patience_seconds, True
        if now > self._flood_began + SHORTEST_PATIENCE_SECONDS:
            self._flood_began, self._flood = now, 0
        self._flood += 1
        if self._flood >= max(FLOOD, len(self._in_flight) / 10):  # stop until the shared state has heard of it
            self._held_until = now + self._patience_seconds
        if turn.is_judged:  # too soon
            self._unjudged.appendleft(turn)
        self._wake()

    def end(self, turn: PlaceInLine, usage: Usage | None) -> None:
        """Every turn is ended, sent or not. If its usage is not known, the estimate stands."""
        self._in_flight.discard(turn)
        if self._flood and not turn.was_refused:
            self._flood -= 1
        if usage and usage.output_tokens:
            self.output_tokens += (usage.output_tokens - self.output_tokens) / 8
        if usage and self.tpm and turn.granted_at:
            self._corrections.append((turn.tokens, usage.input_tokens + usage.output_tokens))
            self._wake()

    def has_news(self) -> bool:
        now = self._clock()
        is_watched = now < self._learning_until and (self._in_flight or self._unjudged)
        return bool(self.waiting or self._corrections or is_watched or now < self._watching_until)

    def ask(self) -> Edit:
        """The change to make to the shared state. Its answer is for `hand_out`."""
        self.waiting = [waiter for waiter in self.waiting if not waiter[1].done()]
        wanted = [] if self._clock() < self._held_until else [turn.tokens for turn, _ in self.waiting[:MOST_AT_ONCE]]
        corrections = [self._corrections.popleft() for _ in range(len(self._corrections))]
        return partial(self._edit, Report(self._process, wanted, len(self._in_flight), self._verdicts(), corrections))

    def hand_out(self, permits: Permits) -> float:
        """Returns the seconds until it should ask again."""
        self._learning_until = self._clock() + FORGET_SECONDS if permits.is_learning else 0
        if not self._unjudged:
            self._held_until = 0
        for in_flight, index in enumerate(permits.granted, permits.in_flight + 1):
            turn, permit = self.waiting[index]
            turn.granted_at, turn.in_flight = permits.at, in_flight
            if permit.done():  # it gave up while the store was being asked
                self.end(turn, FREE)
            else:
                permit.set_result(None)
        for index in reversed(permits.granted):
            del self.waiting[index]
        longest = SHORTEST_PATIENCE_SECONDS if permits.granted or self._unjudged else LONGEST_TICK_SECONDS
        return min(max(permits.wait_seconds, TICK_SECONDS), longest)

    @property
    def _patience_seconds(self) -> float:
        return max(SHORTEST_PATIENCE_SECONDS, 2 * self._refusal_seconds)

    def _verdicts(self) -> list[CallFate]:
        verdicts, due = [], self._clock() - self._patience_seconds
        while self._unjudged and (self._unjudged[0].sent_at <= due or self._unjudged[0] not in self._in_flight):
            turn = self._unjudged.popleft()
            turn.is_judged = True
            if turn.granted_at or turn.was_refused or turn.sent_at > due - RECENT_SECONDS:
                verdicts.append(CallFate(turn.granted_at, turn.in_flight, turn.key if turn.was_refused else None))
        return verdicts

    def _edit(self, report: Report, stored: Any, now: float) -> tuple[Any, Permits]:
        state = RateState.load(stored)
        permits = state.grant(now, report, self.rpm, self.tpm)
        return state.dump(), permits

    def _wake(self) -> None:
        shared_loop().call_soon_threadsafe(self._keep_asking)

    def _keep_asking(self) -> None:
        if self._asker is None or self._asker.done():
            self._asker = spawn(self._ask_while_needed())

    async def _ask_while_needed(self) -> None:
        while self.has_news():
            await asyncio.sleep(self.hand_out(await self._share(self.name, self.ask())))


class RateLimiters(dict[tuple[str, float | None, float | None], RateLimiter]):
    def __init__(self, share: Share) -> None:
        self._share = share

    def named(self, name: str, rpm: float | None, tpm: float | None) -> RateLimiter:
        key = name, rpm, tpm
        return self.get(key) or self.setdefault(key, RateLimiter(name, rpm, tpm, self._share))

    @property
    def waiting(self) -> int:
        return sum(len(limiter.waiting) for limiter in self.values())
