"""Running totals by batch and stage."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, select

from lazybridge_worker.flow.values import Usage
from lazybridge_worker.store.sql import Query, Transaction
from lazybridge_worker.store.tables import tallies

SINCE_EDIT = ("made", "reused", "borrowed", "calls_used", "rejections", "seconds")
COUNTERS = (*SINCE_EDIT, "calls", "unpriced", "input_tokens", "output_tokens", "cost_usd")


@dataclass(slots=True)
class TallyRow:
    label: str
    made: int
    reused: int
    borrowed: int
    calls_used: int
    rejections: int
    seconds: float
    calls: int
    unpriced: int
    input_tokens: int
    output_tokens: int
    cost_usd: float


_OF_BATCH = tallies.c.batch_id == bindparam("batch")
_GET = Query(TallyRow, select(tallies).where(_OF_BATCH))
_RESTART = tallies.update().where(_OF_BATCH).values(dict.fromkeys(SINCE_EDIT, 0))


def _added(new: Any) -> Mapping[str, Any]:
    return {name: tallies.c[name] + new[name] for name in COUNTERS}


class Increments(defaultdict[tuple[int, str], dict[str, Any]]):
    """What one transaction adds, by (batch, label)."""

    def __init__(self) -> None:
        super().__init__(lambda: dict.fromkeys(COUNTERS, 0))

    def bill(self, batch_id: int, label: str, usage: Usage) -> None:
        tally = self[batch_id, label]
        tally["calls"] += usage.calls
        tally["unpriced"] += usage.cost_usd is None
        tally["input_tokens"] += usage.input_tokens
        tally["output_tokens"] += usage.output_tokens
        tally["cost_usd"] += usage.cost_usd or 0

    def save(self, tx: Transaction) -> None:
        rows = [{"batch_id": batch_id, "label": label, **tally} for (batch_id, label), tally in self.items()]
        tx.insert(tallies, rows, "batch_id label", _added)


def get(tx: Transaction, batch_id: int) -> list[TallyRow]:
    return tx.rows(_GET, batch=batch_id)


def restart(tx: Transaction, batch_id: int) -> None:
    tx.run(_RESTART, batch=batch_id)
