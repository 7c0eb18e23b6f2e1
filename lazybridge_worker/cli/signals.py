"""What Ctrl-C, SIGTERM and SIGHUP mean to a command."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

WRITING_FIRST = b"Writing the results first. A third Ctrl-C stops without them.\n"


def interrupt_on_signals(handler: Callable[[int, FrameType | None], object] = signal.default_int_handler) -> None:
    """Ctrl-C counts even where a shell started this with it ignored. An ignored SIGHUP, as under nohup, stays so."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, handler)


class Stopping:
    """The first signal ends the work, the second gives up the calls in flight, and only the third the results."""

    def __init__(self) -> None:
        self._signals = 0
        self.give_up_calls: Callable[[], None] = lambda: None
        self.is_working = True  # once it is not, there is nothing for the first signal to interrupt
        interrupt_on_signals(self._hear)

    def _hear(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGHUP and self._signals:
            return  # one hang-up comes from both the shell and the kernel, and is nobody's impatience
        self._signals += 1
        if self._signals > 1:
            self.give_up_calls()
        if self._signals > 2 or (self._signals == 1 and self.is_working):
            raise KeyboardInterrupt
        with suppress(OSError):
            os.write(2, WRITING_FIRST)  # `print` may be what was interrupted, and cannot be entered twice
