"""Going on in the background, once there is nothing more to refuse."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from lazybridge_worker.cli.terminal import forgiving


class Background:
    """Making one forks, so do it before any thread starts. Only the child returns, in a session of its own.

    The parent stands in for it at the terminal: it exits with 0 at `release`, or else with the child's status.
    """

    def __init__(self) -> None:
        waiting, self._release = os.pipe()
        if child := os.fork():
            os.close(self._release)
            for number in signal.SIGINT, signal.SIGTERM:
                signal.signal(number, lambda *_: os.kill(child, signal.SIGTERM))
            sys.exit(0 if os.read(waiting, 1) else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        os.close(waiting)
        os.setsid()

    def log_to(self, path: Path) -> None:
        """For the processes that it starts from now on. Its own messages reach the terminal until `release`."""
        sys.stderr = forgiving(os.dup(2))
        with open(os.devnull) as nothing, open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)) as log:
            for stream, file in enumerate((nothing, log, log)):
                os.dup2(file.fileno(), stream)

    def release(self) -> None:
        terminal = sys.stderr.fileno()
        sys.stderr.close()
        os.close(terminal)
        sys.stderr = sys.__stderr__
        with suppress(BrokenPipeError):  # the parent went with its terminal
            os.write(self._release, b"\n")
        os.close(self._release)
