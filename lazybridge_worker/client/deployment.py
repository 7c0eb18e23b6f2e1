"""A store with its broker and, if nobody else does the work, a worker inside this process.

Celery and Redis are imported when first needed: reading a batch's status takes neither, and they are slow to import.
"""

from __future__ import annotations

import asyncio
import atexit
import math
import multiprocessing.util
import os
import secrets
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakSet

from lazybridge_worker import forking
from lazybridge_worker.client.bursts import Bursts
from lazybridge_worker.client.task_line import TaskLine
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.queue.embedded import EmbeddedBroker
from lazybridge_worker.runtime.loop import block_on, start
from lazybridge_worker.runtime.stages import check_engines, check_shareable
from lazybridge_worker.settings import setting, switch
from lazybridge_worker.store import workers
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.sql import Transaction

if TYPE_CHECKING:
    from lazybridge_worker.queue.canvas import Courier
    from lazybridge_worker.queue.worker import Worker

SLOTS = 1000  # stages that one worker runs at once
DEFAULT_FOLDER = ".lazybridge"
ROLL_CALL_SECONDS = 1.0


class Deployment:
    def __init__(self, store_url: str, broker_url: str | None) -> None:
        self.database, self._broker_url = Database(store_url), broker_url
        self._start_afresh()
        _all.add(self)

    def _start_afresh(self) -> None:
        self.owner = secrets.token_hex(6)  # marks the batches that this process's own workers are to do
        self.worker: Worker | None = None
        self._embedded: EmbeddedBroker | None = None
        self._courier: Courier | None = None
        self._lock, self.task_line, self.bursts = threading.RLock(), TaskLine(), Bursts()
        self._fleet_seen_at: dict[str, float] = {}

    @property
    def is_embedded(self) -> bool:
        return self._broker_url is None

    @property
    def is_open(self) -> bool:
        return self in _open.values()

    @property
    def courier(self) -> Courier:
        """The first use starts the embedded broker, or raises UsageError if the given one is out of reach."""
        if self._courier:
            return self._courier
        with forking.starting.entered(), self._lock:
            if self._courier is None:
                from lazybridge_worker.queue.broker import Broker
                from lazybridge_worker.queue.canvas import Courier

                if self.is_embedded:
                    self._embedded = self._embedded or EmbeddedBroker(self.database.folder)
                broker = Broker(
                    self._embedded.url if self._embedded else self._broker_url or "", self.database.instance
                )
                block_on(broker.check(self._clock))
                self._courier = Courier(broker)
                if multiprocessing.parent_process():  # its children end without calling `atexit`
                    multiprocessing.util.Finalize(None, shutdown, exitpriority=0)
            return self._courier

    async def _clock(self) -> float:
        with self.database.reading() as tx:
            return tx.now

    def start_worker(
        self,
        *flows: Flow,
        slots: int = SLOTS,
        queues: Collection[str] = (),
        owner: str | None = None,
        lent: bool = False,
    ) -> Worker:
        """Serve these flows from this process, adding to what it serves already. Lent ones are dropped when unused."""
        with forking.starting.entered(), self._lock:
            if self.worker is None:
                from lazybridge_worker.queue.worker import Worker

                self.worker = Worker(self.database, self.courier, slots, queues, owner)
            worker = self.worker
            worker.slots = max(worker.slots, slots)
            if sum(worker.runner.flows.add(flow, lent) for flow in flows):
                block_on(worker.announce())
            return worker

    def provide_worker(self, flow: Flow, slots: int = SLOTS) -> str:
        """Start one here, unless a fleet serves the flow or the settings forbid it. Returns the work's owner."""
        if not self.leaves_to_fleet(flow):
            if not flow.checked:
                check_engines(flow)
            return self.start_worker(flow, slots=max(slots, SLOTS), owner=self.owner, lent=True).owner or ""
        check_shareable(flow)
        return ""

    def leaves_to_fleet(self, flow: Flow) -> bool:
        if self.worker and flow.hash in self.worker.runner.flows.by_hash:
            return False
        return not switch("LAZYBRIDGE_LOCAL_WORKER", True) or (not self.is_embedded and self._has_fleet(flow))

    def _has_fleet(self, flow: Flow) -> bool:
        if monotonic() - self._fleet_seen_at.get(flow.hash, -math.inf) > ROLL_CALL_SECONDS:
            with self.database.reading() as tx:
                if not workers.served(self.database, tx, flow.hash):
                    return False
            self._fleet_seen_at[flow.hash] = monotonic()
        return True

    def has_workers(self, tx: Transaction, batch: BatchRow) -> bool:
        return bool(workers.served(self.database, tx, batch.flow, batch.owner))

    def keep_broker_alive(self) -> None:
        if self._embedded:
            with forking.starting.entered():
                self._embedded.revive()

    def check_for_strangers(self, batch: BatchRow) -> None:
        """Raises UsageError if the only workers for this flow use another store, since they will never see its runs."""
        with self.database.reading() as tx:
            if self.has_workers(tx, batch):
                return
        if block_on(self.courier.broker.stores_serving(batch.flow)) - {self.database.instance}:
            raise UsageError(
                "The workers for this pipeline use a different store from this process, so they cannot see its work. "
                "Give both the same LAZYBRIDGE_STORE_URL."
            )

    def close(self) -> None:
        """Saves the calls in flight first."""
        self.bursts.hurry()
        if self.worker:
            start(self.worker.drain()).result()
            self.worker.close()
        if self._courier:
            start(asyncio.wait_for(self._courier.broker.close(), 15)).result()
        if self._embedded:
            self._embedded.close()
        self.database.close()

    def _leave_to_parent(self) -> None:
        """A forked child keeps its handles, and starts a broker's client and a worker of its own when it needs them."""
        forking.never_finalize(self.worker, self._courier, self._embedded)
        self._start_afresh()


class Host(NamedTuple):
    """A Celery app of the user's, with which pipelines are registered."""

    broker_url: Callable[[], str | None]
    while_waiting: Callable[[Deployment, int], None]  # for the batch with that id


hosts: list[Host] = []
_open: dict[tuple[str, str | None], Deployment] = {}
_all: WeakSet[Deployment] = WeakSet()
_opening = threading.Lock()


def current() -> Deployment:
    """The deployment that the settings name; by default, one under .lazybridge/ in the working directory."""
    store_url, broker_url = setting("LAZYBRIDGE_STORE_URL"), setting("LAZYBRIDGE_BROKER_URL")
    if hosts and not broker_url:
        broker_url = hosts[0].broker_url()
    key = store_url or os.path.join(os.getcwd(), DEFAULT_FOLDER, "store.db"), broker_url
    if found := _open.get(key):
        return found
    with forking.starting.entered(), _opening:
        if key not in _open:
            _open[key] = Deployment(*key)
            if not store_url:
                Path(DEFAULT_FOLDER, ".gitignore").write_text("*\n")
        return _open[key]


@atexit.register
def shutdown() -> None:
    """Stop all that this process started. The next use starts it again."""
    while _open:
        _open.popitem()[1].close()


def _after_fork() -> None:
    global _opening
    _opening = threading.Lock()
    for deployment in _all:
        deployment._leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)
