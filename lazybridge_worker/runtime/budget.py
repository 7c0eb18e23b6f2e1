"""Keeping a batch under its budget: each call's likely cost is reserved before the call is made."""

from collections.abc import Collection
from math import inf
from typing import NamedTuple

from lazybridge_worker.runtime.evidence import Evidence
from lazybridge_worker.runtime.faults import Park, Retry
from lazybridge_worker.store.batches import BatchRow

ASSUMED_OUTPUT_TOKENS = 500
MARGIN = 2  # calls in flight may cost this many times what is likely before the budget is passed
DOUBT = 100  # added to the margin, and fading with the square of the calls seen
FIRST_CALLS = 4


class Quote(NamedTuple):
    """A model call's price, as far as it can be told beforehand."""

    of_input: float
    with_usual_reply: float


def likely_cost(quote: Quote | None, evidence: Evidence) -> float:
    """A function has no quote, though it may report a cost."""
    if quote is None:
        return evidence.dearest
    return max(evidence.dearest, quote.of_input) if evidence.calls else quote.with_usual_reply


def is_free(quote: Quote | None, evidence: Evidence) -> bool:
    return bool(evidence.calls) and not likely_cost(quote, evidence)


def reserve(batch: BatchRow, quote: Quote | None, evidence: Evidence, held: float = 0) -> float | Retry | Park:
    """How much to set aside for the call, or what to do with it instead.

    A stage's first call takes the whole budget, since nothing says yet what its replies cost.
    What is `held` by the functions round the call keeps other rows out, but not the call itself.
    """
    if batch.max_cost is None or is_free(quote, evidence):
        return 0.0
    likely = likely_cost(quote, evidence)
    if likely and is_spent(batch):
        return Park()
    if _is_all_reserved(batch, held):
        return Retry()
    return with_margin(quote, evidence) if evidence.calls else batch.max_cost


def with_margin(quote: Quote | None, evidence: Evidence) -> float:
    return likely_cost(quote, evidence) * (MARGIN + DOUBT / (evidence.calls + 1) ** 2)


def usual_tokens(max_tokens: int | None) -> int:
    return min(ASSUMED_OUTPUT_TOKENS, max_tokens or ASSUMED_OUTPUT_TOKENS)


def why_paused(batch: BatchRow) -> str:
    return f"It has reached its budget of ${batch.max_cost or 0:g}. Raise --max-cost (max_cost= in Python) to continue."


def is_spent(batch: BatchRow) -> bool:
    return batch.max_cost is not None and batch.spent >= batch.max_cost


def _is_all_reserved(batch: BatchRow, held: float = 0) -> bool:
    reserved = round(batch.reserved + batch.promised - held, 10)
    return batch.max_cost is not None and reserved > 0 and batch.spent + reserved >= batch.max_cost


def room(batch: BatchRow, stages: Collection[Evidence], were_out: int) -> int:
    """How many calls are worth sending. It only spares workers those that `reserve` would turn back."""
    assert batch.max_cost is not None
    if _is_all_reserved(batch):
        return 0
    return max(1, int(min(FIRST_CALLS + 2 * were_out, _calls_left(batch, stages) / MARGIN, batch.concurrency)))


def rows_to_start(batch: BatchRow, stages: Collection[Evidence], calls_a_row: int) -> int:
    """Only as many as the budget is likely to finish, with those under way."""
    under_way = batch.tickets_out + batch.tickets_held
    affordable = _calls_left(batch, stages) / calls_a_row
    if affordable == inf and not is_spent(batch):  # no cost is known yet
        affordable = FIRST_CALLS + batch.finished
    return int(min(batch.concurrency, max(FIRST_CALLS, affordable) - under_way))


def _calls_left(batch: BatchRow, stages: Collection[Evidence]) -> float:
    """At the mean cost so far. Once the budget is spent only free calls are made, and those have no limit."""
    assert batch.max_cost is not None
    cost = sum(stage.calls * stage.dearest for stage in stages)
    if is_spent(batch) or not cost:
        return inf
    return (batch.max_cost - batch.spent) / (cost / sum(stage.calls for stage in stages))
