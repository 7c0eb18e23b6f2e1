"""Prompt caching in a worker, which hears through the store what the others have cached and how many rows are left."""

from functools import partial
from typing import Any

from lazybridge_worker.flow.values import Prompt
from lazybridge_worker.runtime.caching import CacheUse, PromptCaches
from lazybridge_worker.runtime.rate_limiter import Edit
from lazybridge_worker.runtime.stages import ModelCall
from lazybridge_worker.runtime.writer import Writer
from lazybridge_worker.store import entries, runs
from lazybridge_worker.store.batches import BatchRow

ROWS_COUNTED = 100


class WorkerCaches:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._caches = writer, PromptCaches(self._share)

    def use(self, stage: ModelCall, prompt: Prompt, name: str, batch: BatchRow) -> CacheUse | None:
        if batch.submitted:
            return self._caches.use(stage, prompt, stage.signature) if stage.cache is True else None
        return self._caches.use(stage, prompt, (batch.id, batch.started_at, name), partial(self._to_come, batch))

    async def _to_come(self, batch: BatchRow, made: int) -> float:
        """As many calls for each row that is left as the stage has made for each so far, up to one."""
        rows = await self._writer.transact(lambda tx: runs.pending(tx, batch, batch.selected, ROWS_COUNTED))
        return (len(rows) + batch.tickets_held) * min(1, made / (batch.finished + 1))

    async def _share(self, name: str, edit: Edit) -> Any:
        return await self._writer.transact(lambda tx: entries.change(tx, name, lambda old: edit(old, tx.now)))
