"""What makes a fork safe. The child gets a copy of every lock and connection, and none of the threads that use them.

So a fork first waits until our threads are between jobs (runtime/loop.py), and then until no transaction is open. The
child closes its copies of lock files, and touches nothing else of its parent's.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Protocol
from weakref import WeakSet

PATIENCE_SECONDS = 30  # a fork goes ahead after this long, whatever it is waiting for


class Section:
    """Work that no fork may cut in two. Any number of threads may be in it at once."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._inside: list[int] = []
        self._forking: set[int] = set()

    @contextmanager
    def entered(self) -> Iterator[None]:
        me, changed, inside = threading.get_ident(), self._changed, self._inside
        with changed:
            while self._forking and me not in inside and me not in self._forking:
                changed.wait()
            inside.append(me)
        try:
            yield
        finally:
            with changed:
                inside.remove(me)
                changed.notify_all()

    def shut(self) -> None:
        """Keep other threads out until `reopen`, and wait for those inside to leave."""
        me = threading.get_ident()
        with self._changed:
            self._forking.add(me)
            self._changed.wait_for(lambda: self._forking.issuperset(self._inside), PATIENCE_SECONDS)

    def reopen(self) -> None:
        with self._changed:
            self._forking.discard(threading.get_ident())
            self._changed.notify_all()


class Closable(Protocol):
    def close(self) -> None: ...


starting = Section()  # of a broker or a worker, and uses of kombu or DNS: a child would wait for ever on their locks
transactions = Section()
_to_close: WeakSet[Closable] = WeakSet()
_lock_files: WeakSet[FileIO] = WeakSet()
_listing = threading.RLock()


def close_before_each_fork(it: Closable) -> None:
    with _listing:
        _to_close.add(it)


def open_lock_file(path: Path) -> FileIO:
    """A child's copy is closed at once, or its lock would outlast a parent that was killed."""
    with _listing:
        file = FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+")
        _lock_files.add(file)
    return file


def never_finalize(*objects: object) -> None:
    """Not even at exit. In a child, a finalizer would hang up on the parent's peers or change its event loop."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def _before() -> None:
    transactions.shut()
    _listing.acquire()
    for it in _to_close:
        it.close()


def _in_parent() -> None:
    _listing.release()
    transactions.reopen()


def _in_child() -> None:
    global _listing
    _listing = threading.RLock()
    for file in _lock_files:
        file.close()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
