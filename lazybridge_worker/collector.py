"""Putting off garbage collection for a moment. The collector is the program's, and is left as it was found."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def paused() -> Iterator[None]:
    """Of pauses that overlap, only the first counts, so that they cannot keep it off for good."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    _is_paused = False
    gc.enable()


def _after_fork() -> None:
    if _is_paused:  # by a thread that the child does not have
        _resume()


os.register_at_fork(after_in_child=_after_fork)
