"""Hand-overs: stages that wait for a provider's batch API. Each keeps its ticket here, outside the window."""

from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import bindparam, func, literal_column, select

from lazybridge_worker.codec import from_fields, loads
from lazybridge_worker.store.sql import Among, Query, Transaction, as_json
from lazybridge_worker.store.tables import handovers, lines
from lazybridge_worker.store.tickets import Ticket, key_of


@dataclass(slots=True)
class _Kept:
    key: str
    ticket: str


_c = handovers.c
_OF_BATCH, _KEYED = _c.batch_id == bindparam("batch"), Among(_c.key, "keys")
_IS_READY = _c.ready == literal_column("1")  # spelled out, or its partial index would not be used
_AMONG = select(_c.key).where(_KEYED)
_READY = Query(_Kept, select(handovers).where(_OF_BATCH, _IS_READY).order_by(_c.run_id).limit(bindparam("limit")))
_BY_STAGE = select(_c.label, func.count()).where(_OF_BATCH).group_by(_c.label)
_OF_RUN = select(_c.label).where(_OF_BATCH, _c.run_id == bindparam("run")).distinct().order_by(_c.label)
_WAKE = handovers.update().where(_c.key.in_(select(lines.c.stage).where(Among(lines.c.id, "lines")))).values(ready=1)
_DELETE, _LIFT = handovers.delete().where(_KEYED), handovers.delete().where(_OF_BATCH)


def add(tx: Transaction, added: Iterable[tuple[Ticket, bool]]) -> None:
    """Each ticket comes with whether it is ready already."""
    rows = [
        {"key": key_of(each.id), "batch_id": each.batch_id, "run_id": each.run_id, "label": each.label}
        | {"ticket": as_json(vars(each)), "ready": int(is_ready)}
        for each, is_ready in added
    ]
    tx.insert(handovers, rows, on="key")


def among(tx: Transaction, keys: list[str]) -> set[str]:
    return set(tx.column(_AMONG, keys=keys)) if keys else set()


def mark_ready(tx: Transaction, line_ids: list[int]) -> None:
    """The stages that want these lines."""
    if line_ids:
        tx.run(_WAKE, lines=line_ids)


def any_ready(tx: Transaction, batch_id: int) -> bool:
    return bool(tx.rows(_READY, batch=batch_id, limit=1))


def take_ready(tx: Transaction, batch_id: int, limit: int) -> list[Ticket]:
    """In their rows' order, so that few long replays are needed at a time."""
    if ready := tx.rows(_READY, batch=batch_id, limit=limit):
        tx.run(_DELETE, keys=[each.key for each in ready])
    return [from_fields(Ticket, loads(each.ticket)) for each in ready]


def count_by_stage(tx: Transaction, batch_id: int) -> dict[str, int]:
    return tx.mapping(_BY_STAGE, batch=batch_id)


def stages_of_run(tx: Transaction, batch_id: int, run_id: int) -> list[str]:
    return tx.column(_OF_RUN, batch=batch_id, run=run_id)


def lift_all(tx: Transaction, batch_id: int) -> None:
    tx.run(_LIFT, batch=batch_id)
