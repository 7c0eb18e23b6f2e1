"""Agents whose rows share 5,000 tokens, and the least that the stand-in could charge for them."""

from lazybridge_worker import Agent, LLMEngine
from lazybridge_worker.testing.standin_bill import PRICES
from lazybridge_worker.testing.standin_dialects import OUTPUT_TOKENS

MODULE = __name__
CLAUDE, GPT = "claude-sonnet-5", "gpt-5.6-terra"
SHARED_TOKENS = 5000


def handbook(word="Rule", tokens=SHARED_TOKENS):
    return "".join(f"{word} {number}: be exact.".ljust(39) + "\n" for number in range(tokens // 10))


def questions(count):
    return [f"Question {number}?" for number in range(count)]


def bills(model, rows):
    """The least possible, with one write and then only reads, and the bill with no caching."""
    price = PRICES[model.rpartition("/")[2]]
    own = sum(-(-len(row) // 4) * price.input + OUTPUT_TOKENS * price.output for row in rows)
    shares = min(len(rows), 1.25 + 0.1 * (len(rows) - 1)), len(rows)
    return [(own + share * SHARED_TOKENS * price.input) / 1e6 for share in shares]


reader = Agent(LLMEngine(CLAUDE, system=handbook()), name="reader")
