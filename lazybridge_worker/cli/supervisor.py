"""Child processes, replaced when they die. `child.py` is the other side.

Each has a socket to its parent. It prepares at once, serves when it is sent its orders, answers with an empty line
when it is ready or with why it cannot be, and stops when the socket closes, as it does however the parent ends.
"""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from select import select
from typing import Any, Self

from lazybridge_worker.errors import LazyBridgeError
from lazybridge_worker.settings import PROGRAM_SETTING, THIS_PROGRAM

MOST_FAILED_STARTS = 5

log = logging.getLogger(__name__)


class Child:
    def __init__(self, arguments: Sequence[str]) -> None:
        self.line, theirs = socket.socketpair()
        self.is_ready = False
        # The mask is inherited, and so covers the moments before the child can ignore Ctrl-C for itself.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            with theirs:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "lazybridge_worker.cli.child", str(theirs.fileno()), *arguments],
                    stdin=subprocess.DEVNULL,
                    env={**os.environ, PROGRAM_SETTING: THIS_PROGRAM},
                    pass_fds=[theirs.fileno()],
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def send(self, orders: Mapping[str, Any]) -> None:
        with suppress(OSError):  # it has died, which `tend` will see
            self.line.sendall(json.dumps(orders).encode() + b"\n")

    def hear(self) -> None:
        with suppress(OSError), self.line.makefile() as lines:
            if answer := lines.readline():
                if refusal := answer.strip():
                    raise LazyBridgeError(json.loads(refusal))
                self.is_ready = True


class Supervisor:
    """Leaving the `with` block kills whatever `drain` has not ended."""

    def __init__(self, role: str, arguments: Sequence[str] = (), lets_go: bool = False) -> None:
        """With `lets_go`, a child that is told to shut down through Celery is not replaced."""
        self.children: list[Child] = []
        self._role, self._arguments, self._lets_go = role, [role, *arguments], lets_go
        self._orders: Mapping[str, Any] | None = None
        self._failed_starts = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._reap()

    def spawn(self, count: int) -> None:
        """Have this many. They make their imports, and do no more until `go`."""
        while len(self.children) < count:
            self.children.append(Child(self._arguments))

    def go(self, **orders: Any) -> None:
        if self._orders is None:
            self._orders = orders
            for child in self.children:
                child.send(orders)

    def tend(self, seconds: float = 0.1) -> bool:
        """Replace the dead, and wait that long for any that are starting. True if all are ready."""
        if starting := {child.line: child for child in self.children if not child.is_ready}:
            for line in select(list(starting), [], [], seconds)[0]:
                starting[line].hear()
        for child in [child for child in self.children if child.process.poll() is not None]:
            self._replace(child)
        return all(child.is_ready for child in self.children)

    def ask_to_stop(self) -> None:
        for child in self.children:
            child.process.terminate()

    def kill(self) -> None:
        for child in self.children:
            child.process.kill()

    def drain(self) -> None:
        """Returns when each has saved its calls in flight and ended."""
        self.ask_to_stop()
        self._reap()

    def _reap(self) -> None:
        while self.children:
            self.children[-1].process.wait()
            self.children.pop().line.close()

    def _replace(self, child: Child) -> None:
        if not child.is_ready and select([child.line], [], [], 0)[0]:
            child.hear()
        self.children.remove(child)
        child.line.close()
        status = child.process.returncode
        if status == 0 and child.is_ready and self._lets_go:
            return
        ended = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        self._failed_starts = 0 if child.is_ready else self._failed_starts + 1
        if self._failed_starts >= MOST_FAILED_STARTS:
            raise LazyBridgeError(
                f"{MOST_FAILED_STARTS} {self._role} processes in a row died while starting. The last {ended}."
            )
        log.warning("The %s process %d %s. Starting another.", self._role, child.process.pid, ended)
        self.children.append(successor := Child(self._arguments))
        assert self._orders is not None
        successor.send(self._orders)
