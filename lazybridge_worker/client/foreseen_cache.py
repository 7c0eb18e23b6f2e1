"""What prompt caching would take off a dry run's live price."""

from collections import defaultdict, deque

from lazybridge_worker.flow.values import Prompt
from lazybridge_worker.models.cache_terms import READ_SHARE, WRITE_SHARE
from lazybridge_worker.runtime.prefixes import RECENT, longest_shared
from lazybridge_worker.runtime.stages import ModelCall

GUESS = "?"  # a reply that is not made yet is spelled with these, and is no part of what rows share


class ForeseenCache:
    """Only for the models whose cache is marked, since the others promise no hits."""

    def __init__(self) -> None:
        self._recent: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=RECENT))
        self._written: set[int] = set()

    def billed_tokens(self, stage: ModelCall, prompt: Prompt, label: str, tokens: int) -> int:
        """As many at the full price as would cost the same."""
        terms = stage.cache_terms
        if not (terms and tokens >= terms.minimum and (outline := stage.outline(prompt))):
            return tokens
        text, recent = outline.text.partition(GUESS * 16)[0], self._recent[label]
        shared = tokens * longest_shared(text, recent, 0) / len(outline.text)
        recent.append(text)
        if shared < terms.minimum:
            return tokens
        prefix = hash(text[: outline.characters_for(terms.minimum)])
        share = READ_SHARE if prefix in self._written else WRITE_SHARE
        self._written.add(prefix)
        return round(tokens - shared * (1 - share))
