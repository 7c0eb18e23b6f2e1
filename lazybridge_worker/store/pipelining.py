"""Statements for PostgreSQL are held until someone wants an answer, and then all go in one round trip.

This uses psycopg's libpq layer. Its own pipeline sends each statement at once, which leaves the server in the middle of
a request, where a frozen client's locks do not time out.
"""

from collections.abc import Generator, Mapping
from functools import cache
from re import findall
from time import monotonic
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult
from psycopg.waiting import Wait

MOST_CHARACTERS = 250_000_000  # in a parameter. The server hangs up at a gigabyte, which would look like an outage.
MOST_HELD_BYTES = 4_000_000
# Of waiting for the server, after which it plans again. A plan made for a small table may read all of a large one.
REPLAN_SECONDS = 0.25


class Reply:
    """The answer to one statement. To read it is to send all that is held."""

    def __init__(self, pipeline: "Pipeline") -> None:
        self._pipeline = pipeline
        self.result: PGresult | None = None

    def fetchall(self) -> list[Any]:
        return self._pipeline.rows_of(self._awaited())

    @property
    def rowcount(self) -> int:
        return self._awaited().command_tuples or 0

    def _awaited(self) -> PGresult:
        if self.result is None:
            self._pipeline.send()
        assert self.result is not None
        return self.result


class Pipeline:
    """It has the connection to itself. After any exception, that must be closed."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self.prepares = False
        self._connection, self._libpq, self._adapter = connection, connection.pgconn, Transformer(connection)
        self._names: dict[tuple[bytes, Any], bytes] = {}  # of prepared statements, by their text and types
        self._held: list[tuple[Reply, bytes, Any, Any, Any]] = []
        self._held_bytes, self._waited = 0, 0.0
        self._libpq.enter_pipeline_mode()

    def execute(self, text: str, values: Mapping[str, Any] = {}) -> Reply:
        command, names = _numbered(text)
        given, adapter, reply = [values[name] for name in names], self._adapter, Reply(self)
        for value in given:
            if type(value) is str and len(value) > MOST_CHARACTERS:
                raise psycopg.DataError(f"a value of {len(value):,} characters is too large")
        dumped = adapter.dump_sequence(given, [PyFormat.AUTO] * len(given))
        self._held.append((reply, command, dumped, adapter.types, adapter.formats))
        self._held_bytes += sum(map(len, filter(None, dumped)))
        if self._held_bytes > MOST_HELD_BYTES:
            self.send()
        return reply

    def send(self) -> None:
        """Raises the first error. The server skips what comes after one, even a COMMIT."""
        if not self._held:
            return
        if self.prepares and self._waited > REPLAN_SECONDS:
            self._held.insert(0, (Reply(self), b"DISCARD PLANS", None, None, None))
            self._waited = 0
        began = monotonic()
        self._connection.wait(self._exchange(self._hand_to_libpq()))
        self._waited += monotonic() - began

    def rows_of(self, result: PGresult) -> list[Any]:
        self._adapter.set_pgresult(result)
        rows = self._adapter.load_rows(0, result.ntuples, tuple)
        self._adapter.set_pgresult(None)
        return rows

    def _hand_to_libpq(self) -> list[Reply]:
        """Returns a reply for each result that is to come."""
        libpq, replies = self._libpq, []
        held, self._held, self._held_bytes = self._held, [], 0
        for reply, command, dumped, types, formats in held:
            if not self.prepares:
                libpq.send_query_params(command, dumped, types, formats)
            else:
                if not (name := self._names.get((command, types))):
                    name = self._names[command, types] = b"s%d" % len(self._names)
                    libpq.send_prepare(name, command, types)
                    replies.append(Reply(self))
                libpq.send_query_prepared(name, dumped, formats)
            replies.append(reply)
        libpq.pipeline_sync()
        return [*replies, Reply(self)]

    def _exchange(self, replies: list[Reply]) -> Generator[Wait, Any, None]:
        libpq = self._libpq
        while libpq.flush():
            yield Wait.RW
            libpq.consume_input()  # or both sides could wait for the other to read
        for reply in replies:
            while reply.result is None:  # libpq puts a None between one statement's results and the next's
                while libpq.is_busy():
                    yield Wait.R
                    libpq.consume_input()
                reply.result = libpq.get_result()
            if reply.result.status == ExecStatus.FATAL_ERROR:
                raise error_from_result(reply.result)


@cache
def _numbered(text: str) -> tuple[bytes, tuple[str, ...]]:
    """With $1 for each %(name)s, and the names in that order."""
    names = tuple(dict.fromkeys(findall(r"%\((\w+)\)s", text)))
    return (text % {name: f"${number}" for number, name in enumerate(names, 1)}).encode(), names
