"""Tasks that several threads submit at once are stored together, with one sync for them all."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.locked_batch import LockedBatch
from lazybridge_worker.store.batches import BatchRow


@dataclass
class NewTask:
    name: str
    kind: Hashable  # only those of one kind go together
    begin: Callable[[Changes, LockedBatch], None]
    was_tried: bool = False
    stored: BatchRow | None = None


class TaskLine:
    def __init__(self) -> None:
        self._changed, self._is_busy = threading.Condition(), False
        self._waiting: dict[Hashable, list[NewTask]] = {}

    def join(self, task: NewTask, store: Callable[[Sequence[NewTask]], None]) -> None:
        """Returns once some thread has tried to store it. The first to find nobody storing takes all that wait."""
        with self._changed:
            self._waiting.setdefault(task.kind, []).append(task)
            self._changed.wait_for(lambda: task.was_tried or not self._is_busy)
            if task.was_tried:
                return
            together, self._is_busy = self._waiting.pop(task.kind), True
        try:
            store(together)
        finally:
            with self._changed:
                for each in together:
                    each.was_tried = True
                self._is_busy = False
                self._changed.notify_all()
