"""A worker's lease. It is renewed from a thread of its own, so a stage may block the loop or run for hours."""

import logging
import os
import re
import secrets
import socket
import threading
from contextlib import suppress
from time import monotonic

from lazybridge_worker.errors import StoreRefused, StoreUnavailable
from lazybridge_worker.store import workers
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.sql import Transaction

BEATS_A_LEASE = 10
NEVER = float("-inf")

log = logging.getLogger(__name__)


class Heartbeat:
    def __init__(self, database: Database) -> None:
        host = re.sub(r"[^\w.]", "_", socket.gethostname())[:40]
        self.worker = f"{os.getpid()}.{secrets.token_hex(3)}@{host}"
        self.offer = workers.Offer()
        self._database, self._lease = database, workers.lease_seconds()
        self._lock = workers.hold_lock(database, self.worker)
        self._last_beat = self._in_touch_since = monotonic()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, name="lazybridge-heartbeat", daemon=True)
        self._thread.start()

    @property
    def trusts_leases(self) -> bool:
        """Others' silence means nothing until the store has been in reach for a whole lease."""
        return not self.is_late and monotonic() - self._in_touch_since > self._lease

    @property
    def is_late(self) -> bool:
        """Then it is cut off from the store, and should leave messages to workers that can claim them."""
        return monotonic() - self._last_beat > self._lease / 2

    def announce(self, tx: Transaction) -> None:
        workers.beat(tx, self.worker, self.offer)

    def _beat(self) -> None:
        with self._database.writing() as tx:
            self.announce(tx)
        if self.is_late:
            self._in_touch_since = monotonic()
        self._last_beat = monotonic()

    def beat_if_late(self, tx: Transaction) -> None:
        """One that wakes from a stall must not claim under a lease that has run out."""
        if self.is_late:
            self.announce(tx)

    def _keep_beating(self) -> None:
        while not self._stopping.wait(self._lease / BEATS_A_LEASE):
            try:
                self._beat()
            except Exception as error:  # whatever it is, the next beat may work
                if self._last_beat > NEVER:
                    log.warning("This worker takes no more work until it can renew its lease. %s", error)
                self._last_beat = NEVER

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        os.close(self._lock)
        with suppress(StoreUnavailable, StoreRefused), self._database.writing() as tx:
            workers.forget(self._database, tx, [self.worker])
