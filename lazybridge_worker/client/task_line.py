"""Threads that submit at once wait in line, and one of them stores all their tasks, with one sync for them all."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass
class _Group:
    tasks: list[Any] = field(default_factory=list)
    was_tried: bool = False


class TaskLine:
    def __init__(self) -> None:
        self._changed, self._is_busy = threading.Condition(threading.Lock()), False
        self._waiting: dict[Hashable, _Group] = {}

    def join(self, kind: Hashable, task: T, store: Callable[[Callable[[], list[T]]], None]) -> None:
        """Returns once some thread has tried to store it. The first to find nobody storing takes all of its kind.

        `store` is given a function that takes them. More can join until it calls that, as it waits for the store.
        """

        def take() -> list[T]:
            with self._changed:
                if self._waiting.get(kind) is group:
                    del self._waiting[kind]
            return group.tasks

        with self._changed:
            group = self._waiting.setdefault(kind, _Group())
            group.tasks.append(task)
            while self._is_busy and not group.was_tried:
                self._changed.wait()
            if group.was_tried:
                return
            self._is_busy = True
        try:
            store(take)
        finally:
            take()
            with self._changed:
                group.was_tried, self._is_busy = True, False
                self._changed.notify_all()
