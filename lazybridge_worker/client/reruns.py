"""What a start sets aside, and what it says of that before anything is spent."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from lazybridge_worker.client.redo import RedoRequest
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.runtime import setting_aside
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.locked_batch import LockedBatch
from lazybridge_worker.runtime.setting_aside import Redo
from lazybridge_worker.runtime.staleness import Staleness, find_staleness
from lazybridge_worker.store import batches, dependencies
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.spool import Spool

log = logging.getLogger("lazybridge_worker.reruns")


class Rerun(NamedTuple):
    stale: Staleness
    redo: Redo | None
    causes: list[str]
    is_left_to_fleet: bool  # its workers have yet to say what is stale

    @property
    def sets_aside(self) -> bool:
        return bool(self.stale or self.redo)

    def apply(self, changes: Changes, batch: LockedBatch) -> None:
        """Just before the batch is started."""
        if self.redo:  # first, so that it takes the replies that would otherwise be reused
            setting_aside.redo(changes, batch, self.redo)
        setting_aside.set_stale_aside(changes, batch, self.stale)
        batch.row.unchecked = self.is_left_to_fleet


def plan_rerun(
    database: Database,
    flow: Flow,
    name: str,
    on_fleet: bool,
    asked: RedoRequest | None,
    spool: Spool | None = None,
    limit: int | None = None,
) -> Rerun:
    with database.reading() as tx:
        batch = batches.named(tx, name)
        redo = asked.resolve(tx, flow, batch, spool, limit) if asked else None
        is_tracked = bool(batch and dependencies.page(tx, batch.id, dependencies.STAGES))
    stale = Staleness()
    if not on_fleet:
        stale = find_staleness(database, flow, batch.id if batch else None)
    elif not is_tracked:
        with suppress(UsageError):  # this machine may lack a setting that the fleet has
            stale = find_staleness(database, flow, None)
    causes = [*(asked.causes(redo) if asked and redo else ()), *stale.causes]
    return Rerun(stale, redo, causes, on_fleet and is_tracked)


def tell(causes: Iterable[str]) -> None:
    """As warnings, which Python prints when no logging is set up."""
    for cause in causes:
        log.warning("%s", "".join(each if each.isprintable() else ascii(each)[1:-1] for each in cause))
