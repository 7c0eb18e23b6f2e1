"""A store on PostgreSQL, reached directly or through a pooler, on connections that cannot stall for long.

Behind PgBouncer the session is shared with other clients, so there nothing is set or prepared for the whole of it.
"""

import select
from collections.abc import Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from time import monotonic
from typing import Any, TypeVar
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from lazybridge_worker.errors import UsageError
from lazybridge_worker.settings import keep_secret
from lazybridge_worker.store.pipelining import Pipeline
from lazybridge_worker.store.tables import metadata
from lazybridge_worker.urls import ServerUrl

T = TypeVar("T")

QUIET_SECONDS = 3  # without a byte from the server, before it is asked whether it is still at work
IDLE_WRITER_SECONDS = 5  # a frozen process must lose its locks before its lease ends
IDLE_READER_SECONDS = 60
STALLED_SECONDS = 8  # for one statement or its reply to cross the network, while others wait for its locks
DEFAULTS = {
    "application_name": "lazybridge-worker",
    "connect_timeout": 5,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
}
# No scans: these tables grow faster than their statistics, and every hot statement has an index.
SETTINGS = """
    SELECT pg_backend_pid(), set_config('idle_in_transaction_session_timeout', %(idle)s, %(local)s),
        set_config('synchronous_commit', 'on', %(local)s), set_config('jit', 'off', %(local)s),
        set_config('enable_seqscan', 'off', %(local)s), set_config('enable_bitmapscan', 'off', %(local)s)
"""
IS_AT_WORK = """
    SELECT 1 FROM pg_stat_activity
    WHERE pid = %(pid)s AND state = 'active' AND wait_event_type IS DISTINCT FROM 'Client'
        AND xact_start < clock_timestamp() - make_interval(secs => %(quiet)s)
"""
# The server's own timeouts do not cover a client that stalls halfway through a statement or its reply.
END_STALLED_BLOCKERS = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE pid = ANY(pg_blocking_pids(%(pid)s))
        AND usename = current_user AND application_name = current_setting('application_name')
        AND wait_event_type = 'Client' AND state_change < clock_timestamp() - make_interval(secs => %(stalled)s)
"""
TOO_LARGE, NOT_ALLOWED = "54", "42501"  # SQLSTATE prefixes

for _table in metadata.tables.values():
    for _index in _table.indexes:
        if "sqlite_where" in _index.dialect_kwargs:
            _index.dialect_kwargs["postgresql_where"] = _index.dialect_kwargs["sqlite_where"]


class Connection(psycopg.Connection[Any]):
    """A statement may take as long as it needs, provided that the server says it is working on it."""

    parameters: Mapping[str, Any]
    backend: int | None = None  # the server's process for the transaction in progress
    _statements: Pipeline | None = None

    @contextmanager
    def pipelined(self, writes: bool) -> Iterator[Pipeline]:
        """A reader needs a transaction only to hold its settings, since each statement has its own snapshot anyway."""
        pipeline = self._statements = self._statements or self._start_pipeline()
        is_pooled = not pipeline.prepares
        if writes or is_pooled:
            pipeline.execute("BEGIN")
        if is_pooled:
            self.configure(pipeline, IDLE_WRITER_SECONDS if writes else IDLE_READER_SECONDS)
        yield pipeline
        if writes or is_pooled:
            pipeline.execute("COMMIT")
        pipeline.send()

    def configure(self, statements: "Pipeline | Connection", idle_seconds: int) -> None:
        """Until the transaction ends."""
        self.backend = None
        self.backend = statements.execute(SETTINGS, {"idle": f"{idle_seconds}s", "local": True}).fetchall()[0][0]

    def _start_pipeline(self) -> Pipeline:
        pipeline = Pipeline(self)
        self.configure(pipeline, IDLE_WRITER_SECONDS)
        if self.backend == self.info.backend_pid:  # a pooler makes up its own number
            pipeline.execute(SETTINGS, {"idle": f"{IDLE_WRITER_SECONDS}s", "local": False})
            pipeline.send()
            pipeline.prepares = True
        return pipeline

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        return super().wait(self._watched(gen), *args, **options)

    def _watched(self, exchange: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        """psycopg sends this what the socket is ready for, or nothing ten times a second."""
        heard_at, is_suspect = monotonic(), False
        try:
            wanted = next(exchange)
            while True:
                if ready := (yield wanted):
                    heard_at, is_suspect = monotonic(), False
                elif is_suspect:  # and no reply came while the server was being asked
                    self.close()
                    raise psycopg.OperationalError("the connection has stalled")
                elif monotonic() - heard_at > QUIET_SECONDS:
                    is_suspect, heard_at = not self._server_is_at_work(), monotonic()
                wanted = exchange.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result

    def _server_is_at_work(self) -> bool:
        if self.backend is None:
            return False
        same_server = {"host": self.info.host, "hostaddr": self.info.hostaddr, "port": self.info.port}
        about = {"pid": self.backend, "quiet": QUIET_SECONDS / 2, "stalled": STALLED_SECONDS}
        with suppress(psycopg.Error), closing(_connect({**self.parameters, **same_server})) as other:
            is_at_work = bool(other.execute(IS_AT_WORK, about).fetchall())
            other.execute(END_STALLED_BLOCKERS, about)
            return is_at_work
        return False


def _connect(parameters: Mapping[str, Any]) -> Connection:
    connection = Connection.connect(autocommit=True, prepare_threshold=None, **parameters)
    connection.parameters = parameters
    return connection


class PostgresServer:
    dialect = "postgresql+psycopg://"

    def __init__(self, address: ServerUrl | str) -> None:
        """`address` is a URL, or libpq's `host=... dbname=...`."""
        try:
            given = conninfo_to_dict(address) if isinstance(address, str) else conninfo_to_dict(**_keywords(address))
        except (psycopg.Error, TypeError):  # its message may quote the password
            raise UsageError(
                "The store's address has an option that PostgreSQL does not know, or is malformed. "
                "Use postgresql://USER:PASSWORD@HOST/NAME, or sqlite:///FILE for a file."
            ) from None
        keep_secret(str(given.get("password", "")))
        self._parameters = {**DEFAULTS, **given, "client_encoding": "UTF8"}
        self.shown = " ".join(f"{name}={given[name]}" for name in ("host", "port", "dbname") if given.get(name))

    def prepare(self) -> None:
        """The server is somebody else's to set up."""

    def connect(self) -> Connection:
        return _connect(self._parameters)

    def has_hung_up(self, connection: Any) -> bool:
        """Nothing but a farewell comes unasked."""
        (waiting := select.poll()).register(connection, select.POLLIN)
        return bool(waiting.poll(0))

    def turn_to_write(self) -> AbstractContextManager[None]:
        return nullcontext()

    def transaction(self, connection: Any, writes: bool) -> AbstractContextManager[Pipeline]:
        return connection.pipelined(writes)  # type: ignore[no-any-return]

    def begin_migration(self, connection: Any, is_new: bool) -> None:
        if is_new and (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            raise UsageError(
                f"The database at {self.shown} has the encoding {encoding}, which cannot hold all text. "
                "Use one made with `createdb --encoding=UTF8 --template=template0`."
            )
        connection.execute("BEGIN")
        connection.configure(connection, IDLE_READER_SECONDS)
        connection.execute("SELECT pg_advisory_xact_lock(hashtext('lazybridge_version'))")

    def will_pass(self, error: Exception) -> bool:
        """An outage, or a right that somebody must grant again; and not what is wrong with the data."""
        state = getattr(error, "sqlstate", None) or ""
        is_outage = isinstance(error, psycopg.OperationalError | psycopg.InterfaceError | psycopg.InternalError)
        return (is_outage and not state.startswith(TOO_LARGE)) or state == NOT_ALLOWED


def _keywords(url: ServerUrl) -> dict[str, Any]:
    """Hosts come before the path, with commas between them, or as `?host=`, once or several times."""
    options = dict(url.options)
    named = [value for name, value in url.options if name == "host"]
    places = [_host_and_port(place) for place in (",".join(named) or url.hosts).split(",")]
    hosts, ports = (",".join(column) for column in zip(*places, strict=True))
    keywords = {"user": url.user, "password": url.password, "dbname": unquote(url.path[1:]), "port": ports}
    if named and not ports.strip(","):
        keywords["port"] = _host_and_port(url.hosts)[1]
    return {name: value for name, value in (keywords | options | {"host": hosts}).items() if value.strip(",")}


def _host_and_port(place: str) -> tuple[str, str]:
    host, colon, port = place.rpartition(":")
    has_port = colon and (host.endswith("]") or ":" not in host)
    return unquote((host if has_port else place).strip("[]")), port if has_port else ""
