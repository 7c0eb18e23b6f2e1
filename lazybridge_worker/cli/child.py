"""A supervised process. Its arguments are its socket's number, its role and, for a worker, its targets."""

import gc
import json
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any

from lazybridge_worker.cli import set_up_process
from lazybridge_worker.cli.target import Target
from lazybridge_worker.cli.terminal import forgiving, start_logging
from lazybridge_worker.errors import LazyBridgeError
from lazybridge_worker.runtime.stages import import_sdks
from lazybridge_worker.settings import PROGRAM_SETTING

REPLACE_ME = 75


class Parent:
    def __init__(self, descriptor: int) -> None:
        self._line = socket.socket(fileno=descriptor)
        self._line.set_inheritable(False)
        self._is_closing = False
        self._watcher = threading.Thread(target=self._stop_when_gone, name="lazybridge-parent", daemon=True)

    def orders(self) -> Any:
        with self._line.makefile() as lines:
            orders = json.loads(lines.readline() or sys.exit())
        self._watcher.start()
        return orders

    def answer(self, refusal: str = "") -> None:
        with suppress(OSError):
            self._line.sendall(f"{refusal and json.dumps(refusal)}\n".encode())

    def _stop_when_gone(self) -> None:
        with suppress(OSError):
            self._line.recv(1)
        if not self._is_closing:
            os.kill(os.getpid(), signal.SIGTERM)

    def close(self) -> None:
        self._is_closing = True
        with self._line, suppress(OSError):
            self._line.shutdown(socket.SHUT_RD)
            if self._watcher.is_alive():
                self._watcher.join()


def work(parent: Parent, targets: list[Target]) -> int:
    flows = [target.load() for target in targets]
    for flow in flows:
        import_sdks(flow)
    import lazybridge_worker.queue.worker  # noqa: F401 (all are imported while the parent reads the input)
    from lazybridge_worker.cli.in_process import serve

    orders = parent.orders()
    for target, flow, expected in zip(targets, flows, orders.pop("hashes"), strict=True):
        if flow.hash != expected:
            raise LazyBridgeError(
                f"{target} has changed since this command loaded it, or comes out differently each time it is "
                "imported, so a new worker process cannot serve it. Run the command again to use it as it is now."
            )
    start_logging(orders.pop("log_level"))
    return 0 if serve(flows, on_ready=parent.answer, **orders).was_shut_down else REPLACE_ME


def monitor(parent: Parent) -> int:
    from lazybridge_worker.cli.in_process import serve_flower

    start_logging("ERROR")
    serve_flower(**parent.orders(), on_ready=parent.answer)
    return 0


def main(descriptor: str, role: str, *targets: str) -> int:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # and a hang-up, after which a stage must still be able to print
    sys.stdout, sys.stderr = forgiving(1), forgiving(2)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    set_up_process()
    os.environ.pop(PROGRAM_SETTING, None)  # a program that a stage starts is another program
    parent = Parent(int(descriptor))
    try:
        return work(parent, [Target.parse(target) for target in targets]) if role == "worker" else monitor(parent)
    except LazyBridgeError as error:
        parent.answer(str(error))
        return 1
    finally:
        parent.close()
        gc.freeze()  # as in the command itself


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
