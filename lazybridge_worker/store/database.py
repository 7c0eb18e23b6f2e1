"""Opening a store, and its transactions. What differs between the two kinds is in sqlite.py and postgres.py."""

import os
import re
import secrets
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Protocol

from sqlalchemy import Column, Connection, MetaData, NullPool, String, Table, create_engine, inspect, make_url, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import CreateTable

from lazybridge_worker import forking
from lazybridge_worker.errors import StoreRefused, StoreUnavailable, UsageError
from lazybridge_worker.settings import redact
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.sqlite import SqliteFile
from lazybridge_worker.store.tables import identities, metadata
from lazybridge_worker.urls import split_url

REVISION = "0004"
VERSION_TABLE = "lazybridge_version"
MOST_CONNECTIONS, MOST_IDLE = 25, 5
KEYWORDS = re.compile(r"""["'\s]*\w+\s*=""")  # as in libpq's `host=db password=...`
NOT_A_PATH = re.compile(r"(?i)://|^postgres(ql)?:|^[^/]*:.*@|password\s*=")

_versions = Table(VERSION_TABLE, MetaData(), Column("version_num", String(32), primary_key=True))  # as Alembic has it
_databases: weakref.WeakSet["Database"] = weakref.WeakSet()
_open_at_fork: set[Path] = set()


class Backend(Protocol):
    dialect: str  # SQLAlchemy's URL for it
    shown: str  # its address, with no password

    def prepare(self) -> None: ...

    def connect(self) -> Any: ...

    def has_hung_up(self, connection: Any) -> bool:
        """On an idle connection, as a server does when it restarts."""

    def turn_to_write(self) -> AbstractContextManager[None]: ...

    def transaction(self, connection: Any, writes: bool) -> AbstractContextManager[Any]:
        """Gives a cursor, and commits unless there is an exception."""

    def begin_migration(self, connection: Any, is_new: bool) -> None: ...

    def will_pass(self, error: Exception) -> bool: ...


class Database:
    def __init__(self, address: str) -> None:
        """`address` is a URL, a libpq string or a SQLite file's path. The schema is brought up to date."""
        self._backend = backend = _backend_at(address)
        self.path = backend.path if isinstance(backend, SqliteFile) else None
        style = "named" if self.path else "pyformat"
        self.engine = create_engine(backend.dialect, creator=backend.connect, poolclass=NullPool, paramstyle=style)
        self._driver_error = self.engine.dialect.loaded_dbapi.Error
        self._idle: list[Any] = []
        self._busy: list[Any] = []
        self._vacancies = threading.Semaphore(MOST_CONNECTIONS)
        self._refuse_if_open_at_fork()
        try:
            with forking.transactions.entered():
                backend.prepare()
                self.id = self._open()
        except (OSError, DBAPIError, self._driver_error) as error:
            raise UsageError(
                f"Cannot open the store at {backend.shown}: {_cause(error)}. Check LAZYBRIDGE_STORE_URL."
            ) from None
        self.folder = backend.folder if isinstance(backend, SqliteFile) else _temporary_folder(self.id)
        # Unlike `id`, this differs in a copy of a SQLite file, whose work must not mix with the original's.
        self.instance = f"{self.id}-{self.path.stat().st_ino:x}" if self.path else self.id
        weakref.finalize(self, _close_all, self._idle)
        _databases.add(self)
        if self.path:  # SQLite in a child would believe that it held the parent's locks, and lose what it wrote
            forking.close_before_each_fork(self)

    def _open(self) -> str:
        with self.engine.connect() as connection:
            if (found := _revision(connection)) != REVISION:  # the usual case waits for no busy worker
                connection.rollback()
                with self._backend.turn_to_write(), connection.begin():
                    self._backend.begin_migration(connection.connection.driver_connection, is_new=not found)
                    _bring_up_to_date(connection)
            return str(connection.scalar(select(identities.c.id)))

    def writing(self) -> AbstractContextManager[Transaction]:
        """Raises StoreUnavailable for what may work later, and StoreRefused for what never will."""
        return self._transaction(writes=True)

    def reading(self) -> AbstractContextManager[Transaction]:
        return self._transaction(writes=False)

    @contextmanager
    def _transaction(self, writes: bool) -> Iterator[Transaction]:
        turn = self._backend.turn_to_write() if writes else nullcontext()
        try:
            with (
                forking.transactions.entered(),
                turn,
                self._vacancies,
                self._connection() as connection,
                self._backend.transaction(connection, writes) as cursor,
            ):
                yield (tx := Transaction(cursor, self.engine.dialect))
        except (self._driver_error, OSError) as error:
            if not isinstance(error, OSError) and not self._backend.will_pass(error):
                raise StoreRefused(f"The store refused it: {_cause(error)}") from None
            self.close()  # its other connections are likely dead too
            raise StoreUnavailable(f"The store is unavailable: {_cause(error)}") from None
        for callback in tx.after_commit:
            callback()

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        """One that saw an exception is closed, which rolls it back without waiting for the server."""
        connection = self._idle_or_new()
        self._busy.append(connection)
        is_kept = False
        try:
            yield connection
            is_kept = len(self._idle) < MOST_IDLE
        finally:
            self._busy.remove(connection)
            if is_kept:
                self._idle.append(connection)
            else:
                connection.close()

    def _idle_or_new(self) -> Any:
        with suppress(IndexError):
            while self._backend.has_hung_up(connection := self._idle.pop()):
                connection.close()
            return connection
        self._refuse_if_open_at_fork()
        return self._backend.connect()

    def close(self) -> None:
        """A later transaction connects again."""
        with forking.transactions.entered():
            _close_all(self._idle)

    def _refuse_if_open_at_fork(self) -> None:
        if self.path in _open_at_fork:
            raise UsageError(
                f"This process was forked in the middle of a transaction on {self.path}, so what it wrote there "
                "could be lost. Start it with multiprocessing's 'spawn'."
            )

    def _leave_connections_to_parent(self) -> None:
        if self.path and self._busy:
            _open_at_fork.add(self.path)
        forking.never_finalize(*self._idle, *self._busy)
        self._idle.clear()
        self._vacancies = threading.Semaphore(MOST_CONNECTIONS)


def _backend_at(address: str) -> Backend:
    is_keywords, url = KEYWORDS.match(address), split_url(address)
    if is_keywords or (url and url.scheme.partition("+")[0] in ("postgres", "postgresql")):
        try:
            from lazybridge_worker.store.postgres import PostgresServer
        except ImportError:
            raise UsageError(
                "A PostgreSQL store needs the 'postgres' extra of lazybridge-worker. Install it."
            ) from None
        return PostgresServer(url or address)
    if re.match(r"sqlite(\+\w+)?:///", address):
        path = make_url(address).database
    else:
        path = None if NOT_A_PATH.search(address) else address
    if not path or path == ":memory:":  # the address is not shown, since it may hold a password anywhere
        raise UsageError("That is not a store's address. Use sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME.")
    return SqliteFile(Path(path).expanduser().absolute())


def _bring_up_to_date(connection: Connection) -> None:
    """A new store is made as it is declared, since Alembic is slow to import and its history is slow to repeat."""
    if not (found := _revision(connection)):
        for table in _versions, *metadata.sorted_tables:
            connection.execute(CreateTable(table))
            # Of two indexes that look as good, both databases use the later. That must be the partial one.
            for index in sorted(table.indexes, key=lambda index: (bool(index.dialect_kwargs), index.name)):
                index.create(connection)
        connection.execute(_versions.insert().values(version_num=REVISION))
        connection.execute(identities.insert().values(id=secrets.token_hex(6)))
    elif found != REVISION:
        from lazybridge_worker.store.migrations import upgrade

        upgrade(connection, VERSION_TABLE)


def _revision(connection: Connection) -> str:
    found = (inspect(connection).has_table(VERSION_TABLE) and connection.scalar(select(_versions))) or ""
    if found > REVISION:
        raise UsageError(
            f"This store has format {found}, from a newer release; this one knows up to {REVISION}. "
            "Upgrade lazybridge-worker."
        )
    return found


def _cause(error: BaseException) -> str:
    """The first line alone: the others quote rows."""
    return redact(str(getattr(error, "orig", error))).partition("\n")[0].rstrip(".")


def _temporary_folder(store_id: str) -> Path:
    try:
        folder = Path(tempfile.gettempdir(), f"lazybridge-{os.getuid()}-{store_id}")
        folder.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot make a temporary folder: {error.strerror}. Free some space, or set TMPDIR.") from None
    return folder


def _close_all(connections: list[Any]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()


def _after_fork() -> None:
    for database in _databases:
        database._leave_connections_to_parent()


os.register_at_fork(after_in_child=_after_fork)
