"""The stored replies that a batch would take if it were started, for a dry run."""

import sys
from collections.abc import Container, Iterable
from dataclasses import replace

from lazybridge_worker.flow.node import Call
from lazybridge_worker.flow.values import Outcome
from lazybridge_worker.runtime.replies import ReplyFinder, RowUse, question_of
from lazybridge_worker.runtime.rows import run_id_in
from lazybridge_worker.runtime.stages import ModelCall
from lazybridge_worker.store import runs
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.spool import Spool


class ForeseenReplies:
    def __init__(self, database: Database, batch: BatchRow | None, spool: Spool, fresh: bool) -> None:
        self._database, kept = database, set[int]()
        as_started = replace(batch, reuse_below=sys.maxsize) if batch else BatchRow(0, "", False, "", "", 0, 0)
        if batch and batch.digest != spool.digest and not fresh:
            as_started.input_version += 1
            kept = {run_id for chunk in spool.chunks(batch.sample) for run_id in self._run_ids(chunk)}
        self._finder = None if fresh else ReplyFinder(as_started, kept)
        self._passed: dict[tuple[int, str, int], int] = {}

    def to(self, call: Call, keys_in_use: Container[str | None]) -> Outcome | None:
        if not (self._finder and isinstance(stage := call.link.stage, ModelCall)):
            return None
        question, run_id = question_of(stage, call.prompt), run_id_in(call.scope.setting.seed)
        with self._database.reading() as tx:
            found = self._finder.find(tx, question, run_id, lambda: RowUse(keys_in_use, self._passed))
        return found.outcome(call.key) if found else None

    def _run_ids(self, rows: Iterable[tuple[str, str]]) -> list[int]:
        with self._database.reading() as tx:
            return [run.id for run in runs.identified(tx, (identity for identity, _ in rows))]
