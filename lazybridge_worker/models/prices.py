"""What a call costs, by the list that comes with genai-prices. Nothing is fetched."""

import time
from functools import lru_cache
from typing import NamedTuple

from lazybridge_worker.models.dialect import Bill, Json, Tokens, without_none

BELOW_ANY_TIER = 30_000  # long prompts have higher rates, but not one this short


class Rates(NamedTuple):
    """US dollars for a million tokens, and for a call."""

    input: float
    output: float
    call: float = 0.0

    def cost(self, tokens: Tokens) -> float:
        return round(self.call + (tokens.input_tokens * self.input + tokens.output_tokens * self.output) / 1e6, 12)


class Listed(NamedTuple):
    """A model on the list, under a provider's name or its API's address."""

    model: str
    provider: str | None = None
    url: str | None = None
    tier: str | None = None
    speed: str | None = None

    def cost(self, tokens: Tokens) -> float | None:
        rates = _rates(self, minute=time.time() // 60)
        if rates is None:
            return None
        plain = not (tokens.cache_read_tokens or tokens.cache_write_tokens or tokens.web_searches)
        return rates.cost(tokens) if plain and tokens.input_tokens <= BELOW_ANY_TIER else self.look_up(tokens)

    def look_up(self, tokens: Tokens) -> float | None:
        from genai_prices import Usage, calc_price

        usage = Usage(**{name: count for name, count in tokens._asdict().items() if count})
        context = without_none({"service_tier": self.tier, "speed": self.speed})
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
