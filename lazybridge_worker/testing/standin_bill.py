"""The stand-in provider's bill. It has its own prices and arithmetic, so that it can check the package's."""

from collections import Counter
from typing import NamedTuple

from lazybridge_worker.testing.standin_cache import surcharge
from lazybridge_worker.testing.standin_dialects import Enquiry, Json

BATCH_SHARE = 0.5
REPEATS_NAMED = 20


class Price(NamedTuple):
    """US dollars for a million tokens."""

    input: float
    output: float


PRICES = {
    "claude-haiku-4-5": Price(1, 5),
    "claude-haiku-5-5": Price(0.1, 0.5),
    "claude-opus-4-1": Price(15, 75),
    "claude-opus-4-6": Price(5, 25),
    "claude-opus-5": Price(5, 25),
    "claude-opus-5-6": Price(4, 20),
    "claude-sonnet-4-5": Price(3, 15),
    "claude-sonnet-4-6": Price(3, 15),
    "claude-sonnet-5": Price(2, 10),
    "gpt-4o": Price(2.5, 10),
    "gpt-4o-mini": Price(0.15, 0.6),
    "gpt-5": Price(1.25, 10),
    "gpt-5-mini": Price(0.25, 2),
    "gpt-5.4": Price(2.5, 15),
    "gpt-5.4-mini": Price(0.75, 4.5),
    "gpt-5.5": Price(5, 30),
    "gpt-5.6-luna": Price(0.2, 1.2),
    "gpt-5.6-terra": Price(2, 12),
}
ANY_OTHER = Price(1, 2)


def dollars(model: str, usage: Json) -> float:
    """The live price of a reply with this usage, in any of the three APIs."""
    price = PRICES.get(model.rpartition("/")[2], ANY_OTHER)
    read: int = usage.get("prompt_tokens") or usage["input_tokens"]
    written: int = usage.get("completion_tokens") or usage["output_tokens"]
    return ((read + surcharge(model, usage)) * price.input + written * price.output) / 1e6


class Ledger:
    def __init__(self) -> None:
        self.calls = self.batched = 0
        self.live_dollars = self.batch_dollars = 0.0
        self.questions: set[int] = set()
        self.repeats: Counter[str] = Counter()

    def charge(self, model: str, question: Enquiry, usage: Json, batched: bool) -> None:
        self.calls += 1
        self.batched += batched
        if batched:
            self.batch_dollars += dollars(model, usage) * BATCH_SHARE
        else:
            self.live_dollars += usage.get("cost", dollars(model, usage))
        name = hash((question.system, question.prompt, question.files, question.turn))
        if name in self.questions and len(self.repeats) < REPEATS_NAMED:
            self.repeats[f"{question.system[:100]}({question.prompt[:100]})"] += 1
        self.questions.add(name)

    def stats(self) -> Json:
        return {
            "calls": self.calls,
            "batched": self.batched,
            "repeated": self.calls - len(self.questions),
            "repeats": list(self.repeats),
            "dollars": round(self.live_dollars + self.batch_dollars, 9),
            "live_dollars": round(self.live_dollars, 9),
            "batch_dollars": round(self.batch_dollars, 9),
        }
