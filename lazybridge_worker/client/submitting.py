"""Storing submitted tasks, each as a batch of one."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress

from lazybridge_worker.client.held_files import HeldFiles
from lazybridge_worker.client.launch import Launch, hold_files
from lazybridge_worker.client.limits import OF_A_TASK
from lazybridge_worker.client.names import name_under_key, submitted_name
from lazybridge_worker.codec import digest
from lazybridge_worker.errors import LazyBridgeError, UsageError
from lazybridge_worker.flow.attachments import Enclosed, digests_in
from lazybridge_worker.runtime import control
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.locked_batch import LockedBatch
from lazybridge_worker.runtime.rows import ENCLOSED, BatchSpec, Reading
from lazybridge_worker.store import batches, runs, spool
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import BatchState, RunState


class NewTask:
    """All that can be worked out before the store is locked."""

    def __init__(
        self, text: str, inputs: Mapping[str, str], anew_if_done: bool, enclosed: Enclosed, files: HeldFiles | None
    ) -> None:
        cells = {**{f"input.{name}": value for name, value in inputs.items()}, "task": text}
        self.spec: BatchSpec = {"columns": list(cells), "column": None}
        self.reading = Reading("task", {name: f"input.{name}" for name in inputs})
        self._text, self._inputs, self._enclosed = text, inputs, enclosed
        self.content = self._content_with(text)
        self.cells = json.dumps({**cells, ENCLOSED: enclosed} if enclosed else cells)
        self.anew_if_done, self.files = anew_if_done, files
        self.stored: BatchRow | None = None

    def is_stored_as(self, content: str) -> bool:
        """A task of keywords alone has the last for its text, and their order must not make it another."""
        texts = self._inputs.values() if self._text in self._inputs.values() else ()
        return content == self.content or content in map(self._content_with, texts)

    def _content_with(self, text: str) -> str:
        return digest(text, sorted(self._inputs.items()), *digests_in(self._enclosed))


class TaskLaunch(Launch):
    def task(self, key: str, task: NewTask) -> BatchRow:
        """Returns once it is synced."""
        usual = submitted_name(self._flow, key)
        self._deployment.task_line.join((self._flow, self._owner), (usual, task), self._store_together)
        return task.stored or self._store_alone(key, usual, task)

    def _store_alone(self, key: str, usual: str, task: NewTask) -> BatchRow:
        def lock(tx: Transaction) -> BatchRow:
            taken = self._lock(tx, usual, True)
            name = name_under_key(tx, self._flow, key, taken) if taken.input_version else usual
            return taken if name == usual else self._lock(tx, name, True)

        return self._transact(lock, lambda changes, batch: self._begin(changes, {batch: task}))

    def _store_together(self, take: Callable[[], list[tuple[str, NewTask]]]) -> None:
        """Those whose keys are new. The others are left to their own threads, as all are if any is refused."""
        by_name: dict[str, NewTask] = {}

        def create(tx: Transaction) -> list[BatchRow]:
            by_name.update(take())
            return batches.create_submitted(tx, sorted(by_name), self._flow.name, control.new_sample)

        def begin(changes: Changes) -> None:
            self._begin(changes, {batch: by_name[batch.row.name] for batch in changes.batches.values()})

        with suppress(LazyBridgeError):
            for row in self._transact_all(create, begin):
                by_name[row.name].stored = row

    def _begin(self, changes: Changes, tasks: Mapping[LockedBatch, NewTask]) -> None:
        added = []
        for batch, task in tasks.items():
            row = batch.row
            done = row.state == BatchState.FINISHED and not runs.count(changes.tx, row, 1, RunState.FAILED)
            is_same = bool(row.input_version) and task.is_stored_as(row.digest)
            if done and is_same and not task.anew_if_done:
                continue
            if row.input_version and not is_same and not (done and task.anew_if_done):
                raise UsageError(f"The key of '{row.name}' belongs to a different task. Use another key for this one.")
            asked = self._asked(row.digest if is_same and not done else task.content, 1, None, done)
            self._start(changes, batch, task.spec, task.reading, OF_A_TASK, asked)
            if row.loaded == 0:
                if task.files:
                    hold_files(changes.tx, row, task.files, task.files.files)
                added.append(runs.new(row, 0, spool.identity(row.sample, task.content), task.cells))
                row.loaded = 1
        runs.add(changes.tx, added)

    def _send_soon(self, send: Callable[[], None]) -> None:
        self._deployment.bursts.add(send)
