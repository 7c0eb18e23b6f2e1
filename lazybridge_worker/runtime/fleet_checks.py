"""A fleet judges its own batches' checkpoints, since the files, variables and servers that count are its own."""

import asyncio
import logging
from collections.abc import Iterable
from functools import partial

from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.loop import spawn
from lazybridge_worker.runtime.runner import Runner
from lazybridge_worker.runtime.setting_aside import add_causes, set_stale_aside
from lazybridge_worker.runtime.staleness import Staleness, find_staleness
from lazybridge_worker.settings import redact
from lazybridge_worker.store import batches
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.sql import Transaction

log = logging.getLogger(__name__)


class FleetChecks:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._under_way = runner, set[int]()

    def start(self, batch_ids: Iterable[int]) -> None:
        for batch_id in set(batch_ids) - self._under_way:
            self._under_way.add(batch_id)
            spawn(self._check(batch_id)).add_done_callback(partial(self._forget, batch_id))

    def _forget(self, batch_id: int, _task: object) -> None:
        self._under_way.discard(batch_id)

    async def _check(self, batch_id: int) -> None:
        runner = self._runner
        batch = await runner.writer.transact(lambda tx: batches.get(tx, batch_id))
        if not (batch and batch.unchecked and (flow := runner.flows.get(batch.flow, batch.id))):
            return
        stale: Staleness | Exception
        try:
            stale = await asyncio.to_thread(find_staleness, runner.database, flow, batch_id)
        except Exception as error:
            stale = error
        for cause in await runner.writer.transact(lambda tx: _conclude(tx, batch, stale)):
            log.warning("batch %r: %s", batch.name, cause)
        runner.writer.refill([batch_id])


def _conclude(tx: Transaction, checked: BatchRow, stale: Staleness | Exception) -> list[str]:
    changes = Changes(tx, batches.lock(tx, [checked.id]))
    batch = changes.batches.get(checked.id)
    if not (batch and batch.row.unchecked and batch.row.started_at == checked.started_at):
        return []  # another worker was first, or it has been started again
    if isinstance(stale, Exception):
        batch.pause(redact(f"A worker could not check what its results depend on: {stale}"))
    else:
        set_stale_aside(changes, batch, stale)
        add_causes(batch.row, stale.causes)
        batch.row.unchecked = False
    changes.save()
    return [] if isinstance(stale, Exception) else stale.causes
