"""A private Redis for the processes that share a state folder, which lasts exactly as long as one of them does.

It is all done with file locks, because the kernel releases those however a process ends:

    broker.users    shared by every user; the keeper ends when it can have this alone
    broker.keeper   held by the keeper for as long as it lives
    broker.door     held while joining, starting or leaving, so that those happen one at a time
    broker.url      the address, with its password; emptied when the keeper ends
"""

import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN, flock
from io import FileIO
from pathlib import Path

from lazybridge_worker.errors import LazyBridgeError
from lazybridge_worker.forking import never_finalize, open_lock_file

KEEPER = Path(__file__).resolve().with_name("keeper.py")

_keepers: list[subprocess.Popen[bytes]] = []  # those that this process started, until it has seen them end
never_finalize(_keepers)  # a keeper is meant to outlive it


class EmbeddedBroker:
    """Joins the folder's broker, starting it if need be."""

    url: str

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.chmod(0o700)
        self._threads = threading.Lock()
        self._started: subprocess.Popen[bytes] | None = None
        # Opened now, so that leaving works even if the folder is deleted meanwhile.
        self._files = [self._open(name) for name in ("users", "users", "keeper", "door")]
        self._membership, self._users, self._keeper, self._door = self._files
        try:
            with _holding(self._door):
                self._join()
        except BaseException:
            self._close_files()
            raise

    def revive(self) -> None:
        """If the keeper was killed, start it again at the same address, empty. Cheap when it is alive."""
        with self._threads:
            if not self._membership.closed and not self._keeper_lives():
                with _holding(self._door):
                    if not self._keeper_lives():
                        self._start_keeper()

    def close(self) -> None:
        """Leave. For the last user, this returns once the keeper and its server are gone."""
        with self._threads:
            if self._membership.closed:
                return
            with _holding(self._door):
                self._membership.close()
                # Either nobody holds the lock, or the keeper has already taken it for itself.
                if _is_free(self._users, LOCK_EX) or not _is_free(self._users, LOCK_SH):
                    with _holding(self._keeper), _holding(self._users):
                        if self._started:
                            self._started.wait()
            self._close_files()

    def _join(self) -> None:
        alone = _is_free(self._users, LOCK_EX)
        flock(self._membership, LOCK_SH)  # waits for a keeper that is ending, and stops any other from doing so
        running = self._keeper_lives()
        with self._open("url") as file:
            self.url = file.read().decode()
        if not running:
            if alone or not self.url:  # nobody relies on the old port, which may be another program's by now
                self.url = f"redis://:{secrets.token_hex(24)}@127.0.0.1:{_free_port()}/0"
            self._start_keeper()

    def _keeper_lives(self) -> bool:
        return not _is_free(self._keeper, LOCK_SH)

    def _start_keeper(self) -> None:
        with self._open("url") as file:
            file.truncate()
            file.write(self.url.encode())
        with self._open("keeper") as life, self._open("log") as log:
            log.truncate()
            flock(life, LOCK_EX)  # taken here and inherited, so that a starting keeper never looks dead
            keeper = subprocess.Popen(
                [sys.executable, "-P", KEEPER, str(life.fileno())],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                pass_fds=[life.fileno()],
                start_new_session=True,  # Ctrl-C is for the users, who still need the broker while they stop
            )
        self._started = keeper
        _keepers[:] = [keeper, *(earlier for earlier in _keepers if earlier.poll() is None)]
        assert keeper.stdout
        with keeper.stdout:
            ready = keeper.stdout.readline()
        if not ready:
            keeper.wait()
            raise LazyBridgeError(
                f"The embedded broker did not start; {self._folder / 'broker.log'} says why. "
                "To use a Redis of your own, set LAZYBRIDGE_BROKER_URL."
            )

    def _open(self, name: str) -> FileIO:
        return open_lock_file(self._folder / f"broker.{name}")

    def _close_files(self) -> None:
        for file in self._files:
            file.close()


@contextmanager
def _holding(file: FileIO, how: int = LOCK_EX) -> Iterator[None]:
    flock(file, how)
    try:
        yield
    finally:
        flock(file, LOCK_UN)


def _is_free(file: FileIO, how: int) -> bool:
    try:
        with _holding(file, how | LOCK_NB):
            return True
    except BlockingIOError:
        return False


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
