"""Prompt caching that pays: one call writes a shared prefix while others wait to read it, on all the workers."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from cachetools import LRUCache

from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.models.base import CacheMark
from lazybridge_worker.models.cache_marks import Outline
from lazybridge_worker.models.cache_terms import WRITE_SHARE
from lazybridge_worker.runtime.attempt import WaitForPermit
from lazybridge_worker.runtime.prefixes import Prefix, Prefixes
from lazybridge_worker.runtime.rate_limiter import RateLimiter, Share
from lazybridge_worker.runtime.stages import CHARACTERS_PER_TOKEN, ModelCall

LINGER_SECONDS = 0.25  # for a second call to come, which would read what the first writes
PATIENCE_SECONDS = 60.0  # for the call that writes
POLL_SECONDS = 0.25
LEASE_SECONDS = 3.0  # on writing a prefix. It is renewed while calls wait, so a worker that dies holds nobody up.
ENOUGH_TO_COME = 4  # calls that are expected, where none is waiting
MOST_STAGES = 64
MOST_SHARED = 64  # prefixes of one model that the workers tell each other of
VENDORS = ("api.anthropic.com", "api.openai.com")  # which are taken at their word that reads are served

_serves_reads: set[str] = set()  # other endpoints, once they have

CallsToCome = Callable[[int], Awaitable[float]]  # given how many the stage has made


class Standing(NamedTuple):
    """Of a prefix, among all the workers."""

    warm_seconds: float = 0
    is_ours: bool = False  # to write
    is_taken: bool = False


class PromptCaches:
    """A process's. It and its calls' uses belong to the shared loop."""

    def __init__(self, share: Share) -> None:
        self._share = share
        self._stages: LRUCache[Hashable, Prefixes] = LRUCache(MOST_STAGES)

    def clear(self) -> None:
        self._stages.clear()

    def use(
        self, stage: ModelCall, prompt: Prompt, among: Hashable, to_come: CallsToCome | None = None
    ) -> "CacheUse | None":
        """For one try at a call, if it is long enough. `among` names the calls that it is compared with."""
        terms = stage.cache_terms
        if not terms or stage.input_tokens(prompt) * CHARACTERS_PER_TOKEN < terms.minimum:  # even in Chinese
            return None
        if not (outline := stage.outline(prompt)):
            return None

        def prefixes() -> Prefixes:
            return self._stages.get(among) or self._stages.setdefault(among, Prefixes(terms))

        turn = len(prompt.data["exchanges"]) if prompt.data else None
        return CacheUse(prefixes, outline, turn, stage.engine.endpoint, self._share, to_come)


class CacheUse:
    """One try at one call. Its stage asks for `marks` as the request is sent, and then says what was `billed`."""

    def __init__(
        self,
        prefixes: Callable[[], Prefixes],
        outline: Outline,
        turn: int | None,
        endpoint: str,
        share: Share,
        to_come: CallsToCome | None,
    ) -> None:
        self._find, self._outline, self._turn, self._to_come = prefixes, outline, turn, to_come
        self._endpoint, self._share = endpoint, partial(share, f"cache {endpoint}")
        self._is_trial, self._stake = False, 0.0
        self._writes: Prefix | None = None
        self._reads: Prefix | None = None
        self._waker: asyncio.Future[None] | None = None
        self._began, self._was_to_read = 0.0, False
        self.billed: tuple[int, int] | None = None  # the tokens read and written, once it is answered

    async def around(
        self, call: Callable[[], Awaitable[Outcome]], limiters: Sequence[RateLimiter], wait: WaitForPermit
    ) -> Outcome:
        self._seen = self._find()
        self._seen.in_flight += 1
        try:
            await self._prepare(limiters, wait)
            outcome = await call()
            if self.billed:
                self._seen.note_bill(*self.billed, self._was_to_read)
                if self.billed[0]:
                    _serves_reads.add(self._endpoint)
        finally:
            if self._is_trial:
                self._seen.end_trial()
            self._seen.in_flight -= 1
            self._seen.at_stake -= self._stake
            if self._writes:
                self._writes.writers -= 1
                self._writes.wake_first()
        if self.billed:
            await self._note_answer()
        return outcome

    async def _prepare(self, limiters: Sequence[RateLimiter], wait: WaitForPermit) -> None:
        """Wait until what it shares is in the cache, or it is the one to put it there, or that would not pay."""
        seen, tokens = self._seen, len(self._outline.text) / CHARACTERS_PER_TOKEN
        self._is_off = seen.is_losing or any(_least_gap(each, tokens) > seen.seconds / 2 for each in limiters)
        if self._is_off or self._turn:  # a later turn shares nothing that its loop's first did not
            return
        shared, tried = seen.shared(self._outline), list[Prefix]()
        while not self._writes and (prefix := seen.to_warm(self._outline, shared, tried)):
            tried.append(prefix)
            prefix.line.append(self)
            if len(prefix.line) == 2:
                prefix.wake_first()
            try:
                await self._warm(prefix, wait)
            finally:
                prefix.line.remove(self)
                prefix.wake_first()
        if not self._writes and seen.warm(self._outline.text):
            await self._wait_for_trials(wait)

    async def _wait_for_trials(self, wait: WaitForPermit) -> None:
        """A gateway may charge for writes and serve no reads, so only a few calls try before all the others do."""
        seen, until = self._seen, monotonic() + PATIENCE_SECONDS
        while not (self._is_trusted or seen.is_losing) and (seconds := until - monotonic()) > 0:
            if seen.begin_trial():
                self._is_trial = True
                return
            seen.after_trials.append(self)
            await self._pause(seconds, wait)

    @property
    def _is_trusted(self) -> bool:
        return self._endpoint.startswith(VENDORS) or self._endpoint in _serves_reads or self._seen.is_harmless

    def marks(self) -> list[CacheMark]:
        seen, outline, turn = self._seen, self._outline, self._turn
        self._began = monotonic()
        if self._is_off or seen.is_losing:
            return []
        self._reads = seen.warm(outline.text)
        cuts = prefix.cuts if (prefix := self._writes or self._reads) else ()
        self._was_to_read = bool(self._reads and not self._writes)
        if turn is not None:
            if last := seen.last_turn(outline, turn) if turn else ():
                cuts, self._was_to_read = last, True
            stake = (outline.end - max(cuts, default=0)) / CHARACTERS_PER_TOKEN * (WRITE_SHARE - 1)
            if writes := seen.is_usually_followed(turn) and outline.end not in cuts and seen.can_afford(stake):
                self._stake = stake
                seen.at_stake += stake
            seen.note_turn(outline, turn, (*(cuts[:-1] if last else cuts), outline.end) if writes else ())
            cuts = (*cuts, outline.end) if writes else cuts
        return outline.marks(cuts)

    async def _note_answer(self) -> None:
        seen, now = self._seen, monotonic()
        if not self._turn:
            seen.note_first_turn(self._outline.text, self._began)
        if prefix := self._writes or self._reads:
            prefix.warm_until = max(prefix.warm_until, self._began + seen.seconds)
            if self._writes or now > prefix.told_at + seen.seconds / 4:
                prefix.told_at = now
                await self._share(partial(_tell, prefix.name, prefix.warm_until - now))

    async def _warm(self, prefix: Prefix, wait: WaitForPermit) -> None:
        """The first in line acts for all."""
        alone_until = monotonic() + (LINGER_SECONDS if self._seen.in_flight > 1 else 0)
        while not prefix.is_warm:
            is_first = prefix.line[0] is self
            if monotonic() > prefix.wanted_at + PATIENCE_SECONDS:
                if prefix.writers == 1:  # its reply has most likely begun by now, and one read makes up for its write
                    self._write(prefix)
                return
            if is_first:
                pays = bool(prefix.writers) or len(prefix.line) > 1 or await self._others_will_come(prefix)
                standing: Standing = await self._share(partial(_claim, prefix.name, prefix.claimant, pays))
                if standing.warm_seconds > 0:
                    prefix.warm_until, prefix.told_at = monotonic() + standing.warm_seconds, monotonic()
                if prefix.is_warm:
                    return
                if standing.is_ours and not prefix.writers:
                    return self._write(prefix)
                if not (pays or standing.is_taken):
                    if len(prefix.line) > 1:
                        continue
                    if monotonic() >= alone_until:
                        return
            await self._pause(POLL_SECONDS if is_first else None, wait)

    async def _others_will_come(self, prefix: Prefix) -> bool:
        seen, to_come = self._seen, self._to_come
        return bool(to_come and seen.is_steady(prefix) and await to_come(seen.answered) >= ENOUGH_TO_COME)

    def _write(self, prefix: Prefix) -> None:
        self._writes = prefix
        prefix.writers += 1

    async def _pause(self, seconds: float | None, wait: WaitForPermit) -> None:
        loop = asyncio.get_running_loop()
        self._waker = loop.create_future()
        timer = loop.call_later(seconds, self.wake) if seconds else None
        try:
            await wait(self._waker)
        finally:
            if timer:
                timer.cancel()

    def wake(self) -> None:
        if self._waker and not self._waker.done():
            self._waker.set_result(None)


def _least_gap(limiter: RateLimiter, tokens: float) -> float:
    """The seconds that a stated limit puts between two such calls."""
    return 60 * max(1 / limiter.rpm if limiter.rpm else 0, tokens / limiter.tpm if limiter.tpm else 0)


def _claim(name: str, claimant: str, pays: bool, stored: Any, now: float) -> tuple[Any, Standing]:
    """What is stored says, for each prefix, until when it is warm, or who is writing it until when."""
    state = (stored or {}).get(name)
    if state and state["until"] > now and state["writer"] != claimant:
        return stored, Standing(is_taken=True) if state["writer"] else Standing(state["until"] - now)
    if not pays:
        return stored, Standing()
    return _with(stored, name, claimant, now + LEASE_SECONDS, now), Standing(is_ours=True)


def _tell(name: str, warm_seconds: float, stored: Any, now: float) -> tuple[Any, None]:
    return _with(stored, name, "", now + warm_seconds, now), None


def _with(stored: Any, name: str, writer: str, until: float, now: float) -> Any:
    others = [(key, state) for key, state in (stored or {}).items() if key != name and state["until"] > now]
    return dict(others[1 - MOST_SHARED :]) | {name: {"writer": writer, "until": until}}
