"""What a batch may use: calls in flight, money, rates and time."""

from dataclasses import dataclass
from time import time
from typing import Annotated, Any, TypedDict

from pydantic import Field

from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.options import Must, Positive, check_values
from lazybridge_worker.runtime.control import Start
from lazybridge_worker.runtime.deadlines.deadline import By, moment_of
from lazybridge_worker.runtime.stages import check_prices
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.sql import Transaction

MOST_CONCURRENCY = 100_000
Concurrency = Annotated[int, Field(gt=0, le=MOST_CONCURRENCY), Must(f"a whole number from 1 to {MOST_CONCURRENCY:,}")]


class LimitOptions(TypedDict, total=False):
    """Changes to a batch's Limits."""

    concurrency: int
    max_cost: float | None
    rpm: float | None
    tpm: float | None
    by: By | None


@dataclass(frozen=True)
class Limits:
    concurrency: Concurrency = 100  # calls in flight, over all workers
    max_cost: Positive | None = None  # US dollars, for all that the batch has ever spent
    rpm: Positive | None = None
    tpm: Positive | None = None
    by: Any = None  # a deadline, as it was given; `...` keeps the batch's own

    def __post_init__(self) -> None:
        check_values("The batch", vars(self), Limits)
        if self.by is not None and self.by is not ...:
            moment_of(self.by, time())

    @classmethod
    def of(cls, batch: BatchRow) -> "Limits":
        return cls(batch.concurrency, batch.max_cost, batch.rpm, batch.tpm, ... if batch.deadline else None)

    def check(self, flow: Flow) -> None:
        if self.max_cost:
            check_prices(flow)

    def apply(self, tx: Transaction, batch: BatchRow, asked: Start) -> None:
        batch.concurrency, batch.max_cost, batch.rpm, batch.tpm = self.concurrency, self.max_cost, self.rpm, self.tpm
        if self.by is not None or batch.deadline:
            from lazybridge_worker.client import deadlines

            deadlines.start(tx, batch, self.by, asked)


OF_A_TASK = Limits(MOST_CONCURRENCY)
