"""A store in a SQLite file."""

import fcntl
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from lazybridge_worker.forking import open_lock_file

SETTINGS = ("synchronous = FULL", "cache_size = -1000", "wal_autocheckpoint = 4000")
BUSY_SECONDS = 5


class SqliteFile:
    dialect = "sqlite://"

    def __init__(self, path: Path) -> None:
        self.path, self.shown = path, str(path)
        self.folder = path.with_name(f"{path.name}-state")

    def prepare(self) -> None:
        for folder in self.path.parent, self.folder:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if not self.path.exists():  # closing a file that is open elsewhere would drop SQLite's locks on it
            self.path.touch(0o600)
        with closing(self.connect()) as connection:
            if connection.execute("PRAGMA journal_mode").fetchone()[0] != "wal":
                with self.turn_to_write():  # two that change it at once are refused, whatever their timeout
                    connection.execute("PRAGMA journal_mode = WAL")

    def connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            for setting in SETTINGS:
                connection.execute(f"PRAGMA {setting}")
        except BaseException:
            connection.close()
            raise
        return connection

    def has_hung_up(self, connection: Any) -> bool:
        return False

    @contextmanager
    def turn_to_write(self) -> Iterator[None]:
        """SQLite's writers poll for its lock and can starve. On a file lock they queue, and wake at once."""
        with open_lock_file(self.folder / "writer.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # a subprocess that is starting has a copy of the file

    @contextmanager
    def transaction(self, connection: Any, writes: bool) -> Iterator[sqlite3.Cursor]:
        with closing(connection.cursor()) as cursor:  # SQLite stays open for as long as a cursor does
            yield cursor.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        connection.commit()

    def begin_migration(self, connection: Any, is_new: bool) -> None:
        connection.execute("BEGIN IMMEDIATE")

    def will_pass(self, error: Exception) -> bool:
        """A lock, a full disk or a failing one; and not what is wrong with the statement or its data."""
        code = getattr(error, "sqlite_errorcode", None)
        return isinstance(error, sqlite3.OperationalError) and code != sqlite3.SQLITE_ERROR
