"""Pausing a batch when a wait for it is interrupted, since a notebook or a REPL lives on and would go on spending.

It listens for the signal, as no exception tells enough. One in the body of a loop over the results reaches the
generator as a `break` does, and a kernel interrupts an awaiting cell by cancelling it, as a timeout does.
"""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from lazybridge_worker.errors import LazyBridgeError

log = logging.getLogger(__name__)


class _Wait:
    def __init__(self, name: str, pause_if_ours: Callable[[], bool]) -> None:
        self._name, self._pause_if_ours, self._process = name, pause_if_ours, os.getpid()
        self._pausing: list[threading.Thread] = []

    def interrupt(self) -> None:
        """In a thread, because the code that the signal stopped may hold the store's lock."""
        if os.getpid() == self._process:
            thread = threading.Thread(target=self._pause, name="lazybridge-pause")
            thread.start()
            self._pausing.append(thread)

    def end(self, interrupted: bool) -> None:
        if interrupted and not self._pausing:
            self._pause()
        for thread in self._pausing:
            thread.join()

    def _pause(self) -> None:
        try:
            if self._pause_if_ours():
                log.warning(
                    "Interrupted, so %r is paused; its calls in flight will be saved. "
                    "To go on, start it again or call pipeline.resume(%r).",
                    self._name,
                    self._name,
                )
        except LazyBridgeError as error:
            log.warning("Interrupted, but %r could not be paused. %s", self._name, error)


class _Listener:
    """Stands before the program's own handler of Ctrl-C. A kernel sets one for each cell, which ends this too."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler, self.waits = handler, set[_Wait]()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        for wait in list(self.waits):
            wait.interrupt()
        self.handler(number, frame)


@contextmanager
def _listening(wait: _Wait) -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    listener = handler if isinstance(handler, _Listener) else _Listener(handler)
    listener.waits.add(wait)
    signal.signal(signal.SIGINT, listener)
    try:
        yield
    finally:
        listener.waits.remove(wait)
        is_in_place = signal.getsignal(signal.SIGINT) is listener
        if is_in_place and not listener.waits:
            with suppress(ValueError):  # a generator may be closed in another thread, which cannot set handlers
                signal.signal(signal.SIGINT, listener.handler)


@contextmanager
def pausing_if_interrupted(name: str, pause_if_ours: Callable[[], bool]) -> Iterator[None]:
    """`pause_if_ours` says whether it paused the batch."""
    wait, interrupted = _Wait(name, pause_if_ours), False
    try:
        with _listening(wait):
            yield
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        wait.end(interrupted)
