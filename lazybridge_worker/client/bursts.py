"""The messages of tasks that are submitted one after another go out in bursts.

Sent one by one, each task would cost its worker a wake-up and transactions of its own, which the submitter waits for.
"""

import threading
from collections.abc import Callable
from time import monotonic

from lazybridge_worker.runtime.loop import shared_loop

GAP_SECONDS = 0.02  # between bursts, and so the longest that a message is held


class Bursts:
    def __init__(self) -> None:
        self._lock, self._next_at = threading.Lock(), 0.0
        self._held: list[Callable[[], None]] = []

    def add(self, send: Callable[[], None]) -> None:
        """It is called on the shared loop; at once, unless another has only just been."""
        loop, now = shared_loop(), monotonic()
        with self._lock:
            if self._held:
                self._held.append(send)
                return
            if now < self._next_at:
                self._held.append(send)
                loop.call_soon_threadsafe(loop.call_later, min(self._next_at - now, GAP_SECONDS), self._release)
            else:
                loop.call_soon_threadsafe(send)
            self._next_at = max(now, self._next_at) + GAP_SECONDS

    def hurry(self) -> None:
        """The program has stopped submitting, to wait for a result or to end."""
        self._next_at = 0
        self._release()

    def _release(self) -> None:
        with self._lock:
            for send in self._held:
                shared_loop().call_soon_threadsafe(send)
            self._held = []
