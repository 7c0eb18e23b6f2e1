"""What a call costs, by the list that comes with genai-prices. Nothing is fetched."""

import time
from functools import lru_cache
from typing import NamedTuple

from lazybridge_worker.models.cache_terms import surcharge
from lazybridge_worker.models.dialect import Bill, Json, Tokens, without_none

BELOW_ANY_TIER = 30_000  # long prompts have higher rates, but not one this short
BATCH_SHARE = 0.5  # of the live price of a token, at both vendors


class Rates(NamedTuple):
    """US dollars for a million tokens, and for a call."""

    input: float
    output: float
    call: float = 0.0
    has_cache_rates: bool = False  # the usual shares of the input's price

    def cost(self, tokens: Tokens) -> float:
        at_full_price = tokens.input_tokens + (surcharge(tokens) if self.has_cache_rates else 0)
        return round(self.call + (at_full_price * self.input + tokens.output_tokens * self.output) / 1e6, 12)

    def in_batch(self) -> "Rates":
        return self._replace(input=self.input * BATCH_SHARE, output=self.output * BATCH_SHARE)


class Listed(NamedTuple):
    """A model on the list, under a provider's name or its API's address."""

    model: str
    provider: str | None = None
    url: str | None = None
    tier: str | None = None
    speed: str | None = None
    batch: bool = False

    def in_batch(self) -> "Listed":
        return self._replace(batch=True)

    def cost(self, tokens: Tokens) -> float | None:
        rates = _rates(self, minute=time.time() // 60)
        if rates is None:
            return None
        plain = not (tokens.cache_read_tokens or tokens.cache_write_tokens or tokens.web_searches)
        return rates.cost(tokens) if plain and tokens.input_tokens <= BELOW_ANY_TIER else self.look_up(tokens)

    def look_up(self, tokens: Tokens) -> float | None:
        if not self.batch:
            return self._total(tokens, without_none({"service_tier": self.tier, "speed": self.speed}))
        listed, full = self._total(tokens, {"processing": "batch"}), self._total(tokens, {})
        if listed is None or listed != full:
            return listed
        # For a model with no batch rates, the list silently gives the live ones. Searches are never cheaper in a
        # batch, and nor are the cached tokens of OpenAI's older models.
        halved = tokens._replace(web_searches=0)
        if "claude" not in self.model:
            halved = halved._replace(input_tokens=tokens.input_tokens - tokens.cache_read_tokens, cache_read_tokens=0)
        return listed - (self._total(halved, {}) or 0) * (1 - BATCH_SHARE)

    def _total(self, tokens: Tokens, context: Json) -> float | None:
        from genai_prices import Usage, calc_price

        usage = Usage(**{name: count for name, count in tokens._asdict().items() if count})
        seller: Json = {"provider_api_url": self.url} if self.url else {"provider_id": self.provider}
        try:
            return float(calc_price(usage, self.model, price_context=context, **seller).total_price)
        except (LookupError, ValueError):  # not listed, or counts that contradict each other
            return None


def cost_of(bill: Bill, price: Rates | Listed) -> float | None:
    """A stated cost is the cost. But a proxy states 0 for a model that it does not know, so given rates beat that."""
    if bill.cost_usd or (bill.cost_usd == 0 and isinstance(price, Listed)):
        return bill.cost_usd
    if isinstance(price, Listed) and (bill.tier or bill.speed):
        price = price._replace(tier=bill.tier or price.tier, speed=bill.speed)
    return price.cost(bill.tokens) if bill.tokens else None


@lru_cache(maxsize=256)
def _rates(listed: Listed, minute: float) -> Rates | None:
    """A look-up is slow, so plain calls use rates read off three of them. Some prices change with the time of day."""
    size = BELOW_ANY_TIER
    empty, reading, writing = (listed.look_up(Tokens(*counts)) for counts in ((0, 0), (size, 0), (0, size)))
    if empty is None or reading is None or writing is None:
        return None
    return Rates((reading - empty) / size * 1e6, (writing - empty) / size * 1e6, empty)
