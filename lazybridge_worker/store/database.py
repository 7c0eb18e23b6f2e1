"""Opening a store, and its transactions."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, String, column, create_engine, event, inspect, make_url, select, table
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from lazybridge_worker.errors import StoreUnavailable, UsageError
from lazybridge_worker.settings import redact
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.tables import identities

REVISION = "0001"
VERSION_TABLE = "lazybridge_version"
SQLITE_SETTINGS = ("synchronous = FULL", "cache_size = -3000", "wal_autocheckpoint = 4000")
POSTGRES_SETTINGS = {
    "synchronous_commit": "on",
    "idle_in_transaction_session_timeout": "5s",  # a frozen process must lose its locks before its lease ends
    "enable_seqscan": "off",  # these tables grow faster than their statistics, and every hot statement has an index
    "enable_bitmapscan": "off",
    "jit": "off",
}
POSTGRES_TIMEOUTS = {"connect_timeout": 5, "tcp_user_timeout": 10_000, "keepalives_idle": 5, "keepalives_interval": 2}


class Database:
    def __init__(self, address: str) -> None:
        """`address` is a sqlite:// or postgresql:// URL, or a SQLite file's path. The schema is brought up to date."""
        url = _parse(address)
        self.path = Path(url.database or "").absolute() if url.get_backend_name() == "sqlite" else None
        try:
            if self.path:
                self.folder = self.path.with_name(f"{self.path.name}-state")
                _make_private(self.path.parent, self.folder)
                if not self.path.exists():  # closing a file that is open elsewhere would drop SQLite's locks on it
                    self.path.touch(0o600)
                url, options = url.set(database=str(self.path)), {"timeout": 5, "isolation_level": None}
                self.engine = create_engine(url, paramstyle="named", connect_args=options, max_overflow=-1)
            else:
                self.engine = create_engine(url, connect_args=POSTGRES_TIMEOUTS | dict(url.query), max_overflow=20)
            event.listen(self.engine, "connect", self._configure)
            self.id = self._open()
            if not self.path:
                self.folder = Path(tempfile.gettempdir(), f"lazybridge-{os.getuid()}-{self.id}")
                _make_private(self.folder)
        except ImportError:
            raise UsageError(
                "A PostgreSQL store needs the 'postgres' extra of lazybridge-worker. Install it."
            ) from None
        except (OSError, DBAPIError) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise UsageError(
                redact(f"Cannot open the store at {address}: {cause}. Check LAZYBRIDGE_STORE_URL.")
            ) from None

    def _configure(self, connection: Any, _: object) -> None:
        if self.path:
            if connection.execute("PRAGMA journal_mode").fetchone()[0] != "wal":
                with self._turn():  # two that change it at once are refused, whatever their timeout
                    connection.execute("PRAGMA journal_mode = WAL")
            for setting in SQLITE_SETTINGS:
                connection.execute(f"PRAGMA {setting}")
        else:
            connection.execute("; ".join(f"SET {name} = '{value}'" for name, value in POSTGRES_SETTINGS.items()))
            connection.commit()

    def _open(self) -> str:
        with self.engine.connect() as connection:
            if _revision(connection) != REVISION:  # the usual case takes no lock, so it waits for no busy worker
                connection.rollback()
                with self._turn(), connection.begin():
                    self._migrate(connection)
            return str(connection.scalar(select(identities.c.id)))

    def _migrate(self, connection: Connection) -> None:
        from lazybridge_worker.store.migrations import upgrade  # Alembic is slow to import

        if self.path:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '1min'")
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock(hashtext('{VERSION_TABLE}'))")
        if _revision(connection) != REVISION:
            upgrade(connection, VERSION_TABLE)

    def _turn(self) -> AbstractContextManager[None]:
        """SQLite's writers poll for its lock and can starve. On a file lock they queue, and wake at once."""
        return _locked(self.folder / "writer.lock") if self.path else nullcontext()

    @contextmanager
    def writing(self) -> Iterator[Transaction]:
        with self._transaction("BEGIN IMMEDIATE", self._turn()) as transaction:
            yield transaction

    def reading(self) -> AbstractContextManager[Transaction]:
        return self._transaction("BEGIN", nullcontext())

    @contextmanager
    def _transaction(self, begin: str, turn: AbstractContextManager[None]) -> Iterator[Transaction]:
        driver, connection = self.engine.dialect.loaded_dbapi, None
        try:
            connection = self.engine.raw_connection()
            with turn:
                cursor = connection.cursor()
                if self.path:
                    cursor.execute(begin)
                yield Transaction(cursor, self.engine.dialect)
                connection.commit()
        except (
            driver.OperationalError,
            driver.InterfaceError,
            driver.InternalError,
            SQLAlchemyError,
            OSError,
        ) as error:
            if connection:
                connection.invalidate()
            self.engine.dispose()  # its other connections are likely dead too
            raise StoreUnavailable(redact(f"The store is unavailable: {error}").partition("\n")[0]) from None
        finally:
            if connection:
                connection.close()

    @cached_property
    def instance(self) -> str:
        """Unlike `id`, it differs in a copy of a SQLite file, whose work must not mix with the original's."""
        return f"{self.id}-{self.path.stat().st_ino:x}" if self.path else self.id

    def close(self) -> None:
        self.engine.dispose()


def _revision(connection: Connection) -> str:
    version = select(column("version_num", String)).select_from(table(VERSION_TABLE))
    found = (inspect(connection).has_table(VERSION_TABLE) and connection.scalar(version)) or ""
    if found > REVISION:
        raise UsageError(
            f"This store has format {found}, from a newer release; this one knows up to {REVISION}. "
            "Upgrade lazybridge-worker."
        )
    return found


def _parse(address: str) -> URL:
    try:
        url = make_url(address) if "://" in address else URL.create("sqlite", database=address)
    except (ArgumentError, ValueError):
        url = URL.create("unknown")
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return url
    raise UsageError(redact(f"{address!r} is not a store. Use sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME."))


def _make_private(*folders: Path) -> None:
    for folder in folders:
        folder.mkdir(0o700, parents=True, exist_ok=True)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile would keep it past the close
        os.close(descriptor)
