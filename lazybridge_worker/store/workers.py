"""Who is alive. A worker has a lease in the store and, for those on its machine, a file lock that ends with it."""

import fcntl
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sqlalchemy import exists, select

from lazybridge_worker.codec import from_fields, loads
from lazybridge_worker.settings import number
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.sql import Among, Query, Transaction, as_json
from lazybridge_worker.store.tables import tickets, workers


@dataclass(frozen=True)
class Offer:
    """What a worker does. One with an owner was started by a command or a program, and does only that one's work."""

    owner: str | None = None
    queues: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by flow

    def takes(self, flow: str, owner: str) -> Sequence[str]:
        """The queues that it takes of such a batch."""
        return self.queues.get(flow, ()) if self.owner in (None, owner) else ()


@dataclass(slots=True)
class WorkerRow:
    id: str
    serves: str
    seen_at: float

    @property
    def offer(self) -> Offer:
        return from_fields(Offer, loads(self.serves))


_ALL = Query(WorkerRow, select(workers))
_LEAVE = workers.delete().where(Among(workers.c.id, "ids"), ~exists().where(tickets.c.worker == workers.c.id))


def lease_seconds() -> float:
    """Too short, and a stalled worker's calls are paid for again; too long, and a dead one's work waits."""
    return number("LAZYBRIDGE_LEASE_SECONDS", 10)


def _renewed(new: Any) -> Mapping[str, Any]:
    return {"serves": new.serves, "seen_at": new.seen_at}


def beat(tx: Transaction, worker: str, offer: Offer) -> None:
    tx.insert(workers, [{"id": worker, "serves": as_json(vars(offer)), "seen_at": tx.now}], "id", _renewed)


def _lock_path(database: Database, worker: str) -> Path:
    return database.folder / f"worker-{worker}.lock"


def hold_lock(database: Database, worker: str) -> int:
    descriptor = os.open(_lock_path(database, worker), os.O_RDWR | os.O_CREAT, 0o600)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    os.register_at_fork(after_in_child=lambda: _let_go(descriptor, database, worker))
    return descriptor


def _let_go(descriptor: int, database: Database, worker: str) -> None:
    """A process that a stage forks must not keep a dead worker looking alive."""
    try:
        if os.path.samestat(os.fstat(descriptor), _lock_path(database, worker).stat()):
            os.close(descriptor)
    except OSError:  # the worker has stopped since
        pass


def _holds_lock(database: Database, worker: str) -> bool | None:
    """None if it is on another machine."""
    try:
        with _lock_path(database, worker).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def roll_call(database: Database, tx: Transaction, trust_leases: bool = True) -> tuple[list[WorkerRow], list[str]]:
    """The living, and the ids of the dead."""
    living, dead, oldest = [], [], tx.now - lease_seconds()
    for worker in tx.rows(_ALL):
        holds_lock = _holds_lock(database, worker.id)
        expired = trust_leases and worker.seen_at < oldest
        # On SQLite a stalled worker may only be waiting for the write lock, so its file lock has the last word.
        if holds_lock is False or (expired and not (holds_lock and database.path)):
            dead.append(worker.id)
        else:
            living.append(worker)
    return living, dead


def served(database: Database, tx: Transaction, flow: str, owner: str = "") -> set[str]:
    """The flow's queues that live workers take for that owner's batches."""
    return {queue for worker in roll_call(database, tx)[0] for queue in worker.offer.takes(flow, owner)}


def forget(database: Database, tx: Transaction, ids: list[str]) -> None:
    """Strike off those that hold no claim. One that was only stalled comes back with its next beat."""
    if ids:
        tx.run(_LEAVE, ids=ids)
        known = {worker.id for worker in tx.rows(_ALL)}
        for worker in set(ids) - known:
            if not _holds_lock(database, worker):
                _lock_path(database, worker).unlink(missing_ok=True)
