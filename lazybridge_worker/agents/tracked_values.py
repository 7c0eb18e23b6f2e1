"""A Store's values, with each read and write made known to the stage that is running."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from lazybridge_worker.codec import digest
from lazybridge_worker.runtime.stage_context import KeyValues
from lazybridge_worker.tracking.outside import Holder
from lazybridge_worker.tracking.watch import note_read, note_written, watching

T = TypeVar("T")
LISTING = "*"  # stands for which keys are listed


class TrackedKeyValues(Holder):
    def __init__(self, inner: KeyValues, place: str, listed: str) -> None:
        """`everything` gives the keys that start with `listed`."""
        self._inner, self.place, self._listed = inner, place, listed

    def look(self, key: str) -> str:
        return digest(sorted(self._entries()) if key == LISTING else self._inner.get(key))

    def get(self, key: str) -> Any:
        value = self._inner.get(key)
        note_read(self.name_of(key), partial(digest, value))
        return value

    def everything(self) -> dict[str, Any]:
        entries = self._entries()
        for key, value in (*entries.items(), (LISTING, sorted(entries))) if watching.get() else ():
            note_read(self.name_of(key), partial(digest, value))
        return entries

    def change(self, key: str, edit: Callable[[Any], tuple[Any, T]]) -> T:
        note_written(self.name_of(key), *([self.name_of(LISTING)] if key.startswith(self._listed) else []))
        return self._inner.change(key, edit)

    def _entries(self) -> dict[str, Any]:
        return {key: value for key, value in self._inner.everything().items() if key.startswith(self._listed)}
