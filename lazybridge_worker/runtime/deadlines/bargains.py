"""Calls that share a long prefix can cost less live, read from the provider's cache, than at a batch API's half price.

Whether they do depends on the length of their replies, and on the server. A few are made live, and their bills decide.
"""

import logging
import math
from collections import deque
from collections.abc import MutableMapping
from time import monotonic

from cachetools import LRUCache

from lazybridge_worker.flow.values import Prompt, Usage
from lazybridge_worker.models.base import Request
from lazybridge_worker.models.batch_api import batch_cost
from lazybridge_worker.models.cache_marks import BYTES_PER_TOKEN
from lazybridge_worker.models.engine import LLMEngine
from lazybridge_worker.runtime.stages import CHARACTERS_PER_TOKEN, ModelCall

LEAST_UNMARKED_TOKENS = 1024  # that a model which caches by itself caches
TRIALS = 4
MOST_COLD_TRIALS = 4  # more, since calls that come one at a time are slower to find what they share
TRIAL_SECONDS = 60  # for their answers, after which more are made
RECENT_BILLS = 32
KEPT_PREFIXES = 4096

log = logging.getLogger(__name__)


def least_cached_tokens(stage: ModelCall) -> float:
    if stage.cache_terms:
        return stage.cache_terms.minimum
    caches_by_itself = isinstance(stage.engine, LLMEngine) and not stage.engine._requests.cache_terms
    return LEAST_UNMARKED_TOKENS if caches_by_itself else math.inf


def _plainly(request: Request) -> str:
    return f"{request.tools}{request.system}{request.history}{request.messages or request.prompt}{request.exchanges}"


class Bargain:
    """What one worker has seen of one stage's calls."""

    def __init__(self) -> None:
        self._first_with: MutableMapping[int, str] = LRUCache(KEPT_PREFIXES)  # a call's key, or "" once there are two
        self._savings: deque[float] = deque(maxlen=RECENT_BILLS)
        self._trials: dict[str, float] = {}
        self._cold_trials = 0

    def note_prompt(self, stage: ModelCall, prompt: Prompt, key: str) -> int | None:
        """Names a prefix that it must share for the cache to pay, or None if it is too short to be cached."""
        least = least_cached_tokens(stage)
        if self._is_lost or stage.input_tokens(prompt) * CHARACTERS_PER_TOKEN < least * BYTES_PER_TOKEN:
            return None
        text = outline.text if (outline := stage.outline(prompt)) else _plainly(stage.request(prompt))
        # Prefixes of doubling lengths, so that calls of different lengths have some in common.
        length, needed = int(least) * BYTES_PER_TOKEN, None
        while length <= len(text):
            prefix = hash(text[:length])
            self._first_with[prefix] = key if self._first_with.get(prefix, key) == key else ""
            needed = prefix if needed is None or 2 * length <= len(text) else needed
            length *= 2
        return needed

    def is_shared(self, prefix: int) -> bool:
        return self._first_with.get(prefix) == "" and not self._is_lost

    def may_go_live(self, key: str) -> bool:
        """False while the trials are out: it is to ask again."""
        if len(self._savings) >= TRIALS:
            return True
        self._trials = {each: began for each, began in self._trials.items() if monotonic() - began < TRIAL_SECONDS}
        if len(self._trials) < TRIALS:
            self._trials[key] = monotonic()
        return key in self._trials

    def note_bill(self, stage: ModelCall, key: str, usage: Usage, was_cold: bool) -> None:
        """A call that read nothing, before the cache has had its chance, leaves its trial to another."""
        if was_cold and len(self._savings) == 2 and self._cold_trials < MOST_COLD_TRIALS:
            self._cold_trials += 1
            self._trials.pop(key, None)
            return
        in_batch = batch_cost(stage.engine, usage.input_tokens, usage.output_tokens)
        self._savings.append(-1 if in_batch is None or usage.cost_usd is None else in_batch - usage.cost_usd)
        if len(self._savings) == TRIALS and not self._is_lost:
            log.warning("Calls to %s that share a long prefix stay live: its cache makes that cheaper.", stage.model)

    @property
    def _is_lost(self) -> bool:
        """The two dearest calls are left out: one showed what the rows share, and one wrote it to the cache."""
        return len(self._savings) >= TRIALS and sum(sorted(self._savings)[2:]) <= 0
