"""What a batch's checkpoints depended on. Each names a basis: a stage, with the values that it reached.

What all of a stage's calls share is kept once, so a start that finds nothing changed reads no checkpoint.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, select

from lazybridge_worker.codec import digest, loads
from lazybridge_worker.store.checkpoints import VOID
from lazybridge_worker.store.sql import Among, Query, Transaction, as_json
from lazybridge_worker.store.tables import BY_POSITION, batches, checkpoints, dependencies, runs
from lazybridge_worker.tracking.outside import WRITTEN, Dependency

PAGE = 1000
STAGES = "stages"  # in place of a basis: each row introduces one, under its own id
OUTLINE = "outline"  # in place of a basis: the flow's parts as they were at the last start


@dataclass(slots=True)
class DependencyRow:
    basis: str
    id: str
    run_id: int
    name: str
    seen: str
    stamp: str

    @property
    def dependency(self) -> Dependency:
        return Dependency(loads(self.name), self.seen, self.stamp)


@dataclass(slots=True)
class Placed:
    """A checkpoint, without its text."""

    run_id: int
    key: str
    parent: str | None
    label: str
    basis: str | None


_c, _BATCH = dependencies.c, bindparam("batch", type_=dependencies.c.batch_id.type)
_OF_BATCH, _OF_BASIS = _c.batch_id == _BATCH, _c.basis == bindparam("of_basis")
_PAGE = select(dependencies).where(_OF_BATCH, _OF_BASIS, _c.id > bindparam("after")).order_by(_c.id).limit(PAGE)
_READ = Query(DependencyRow, _PAGE)
_BY_IDS = Query(DependencyRow, select(dependencies).where(_OF_BATCH, Among(_c.basis, "bases"), Among(_c.id, "ids")))
_DELETE_BASES = dependencies.delete().where(_OF_BATCH, Among(_c.basis, "bases"))
_DELETE_IDS = dependencies.delete().where(_OF_BATCH, _OF_BASIS, Among(_c.id, "ids"))
_DELETE_RUN = dependencies.delete().where(_OF_BATCH, _OF_BASIS, _c.id > bindparam("after"), _c.id < bindparam("before"))
_PLACED = Query(
    Placed, select(checkpoints).where(Among(checkpoints.c.run_id, "runs"), ~checkpoints.c.key.contains(VOID))
)
_IN_VERSION = (runs.c.batch_id == _BATCH) & (runs.c.input_version == bindparam("version"))
_RUNS_BETWEEN = select(runs.c.id).where(
    _IN_VERSION, BY_POSITION, runs.c.position.between(bindparam("first"), bindparam("last"))
)
_DETOURED = select(runs.c.id).where(_IN_VERSION, runs.c.position < bindparam("end"), runs.c.detours.is_not(None))
_EVERY_RUN = select(runs.c.id).where(runs.c.batch_id == _BATCH)
_UNCHECKED = select(batches.c.id, batches.c.owner).where(
    batches.c.state == "active", batches.c.unchecked, Among(batches.c.flow, "flows")
)


def new(batch_id: int, basis: str, run_id: int, dependency: Dependency, id_: str = "") -> dict[str, Any]:
    """`run_id` is 0 for what all the stage's calls share."""
    name, seen, stamp = dependency
    id_ = id_ or _id(run_id, name, seen)
    return {"batch_id": batch_id, "basis": basis, "id": id_, "run_id": run_id, "name": as_json(name)} | {
        "seen": seen,
        "stamp": stamp,
    }


def _id(run_id: int, name: str, seen: str) -> str:
    return f"{run_id:012x}{digest(name, seen)}"


def add(tx: Transaction, added: Sequence[Mapping[str, Any]]) -> None:
    tx.insert(dependencies, added, on="batch_id basis id")


def page(tx: Transaction, batch_id: int, basis: str, after: str = "") -> list[DependencyRow]:
    return tx.rows(_READ, batch=batch_id, of_basis=basis, after=after)


def is_introduced(tx: Transaction, batch_id: int, basis: str) -> bool:
    return bool(tx.rows(_BY_IDS, batch=batch_id, bases=[STAGES], ids=[basis]))


def writers(tx: Transaction, batch_id: int, bases: Iterable[str], names: Iterable[str]) -> dict[str, set[str]]:
    """For each of these things that the batch has written, which of those bases did."""
    ids, found = [_id(0, name, WRITTEN) for name in names], dict[str, set[str]]()
    for row in tx.rows(_BY_IDS, batch=batch_id, bases=list(bases), ids=ids) if ids else ():
        found.setdefault(row.dependency.name, set()).add(row.basis)
    return found


def forget(tx: Transaction, batch_id: int, bases: list[str]) -> None:
    tx.run(_DELETE_BASES, batch=batch_id, bases=bases)
    tx.run(_DELETE_IDS, batch=batch_id, of_basis=STAGES, ids=bases)


def forget_of_run(tx: Transaction, batch_id: int, basis: str, run_id: int) -> None:
    tx.run(_DELETE_RUN, batch=batch_id, of_basis=basis, after=f"{run_id:012x}", before=f"{run_id + 1:012x}")


def live_checkpoints(tx: Transaction, run_ids: Sequence[int]) -> list[Placed]:
    return tx.rows(_PLACED, runs=list(run_ids))


def every_run(tx: Transaction, batch_id: int) -> list[int]:
    """Those of earlier inputs too, whose rows may come back."""
    return tx.column(_EVERY_RUN, batch=batch_id)


def runs_at(tx: Transaction, batch_id: int, version: int, positions: range) -> list[int]:
    return tx.column(_RUNS_BETWEEN, batch=batch_id, version=version, first=positions.start, last=positions.stop - 1)


def detoured_runs(tx: Transaction, batch_id: int, version: int, end: int) -> list[int]:
    return tx.column(_DETOURED, batch=batch_id, version=version, end=end)


def unchecked_batches(tx: Transaction, flows: Iterable[str]) -> dict[int, str]:
    """With their owners."""
    return tx.mapping(_UNCHECKED, flows=list(flows))
