"""Rows on their way in. They are all read and checked before the store is touched, in flat memory."""

import json
import sqlite3
import weakref
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import cached_property
from hashlib import sha256
from itertools import chain, islice
from typing import Any

from lazybridge_worker import forking
from lazybridge_worker.errors import UsageError

CREATE = """
    PRAGMA page_size = 16384; PRAGMA cache_size = -500; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
    CREATE TABLE contents (position INTEGER PRIMARY KEY, content);
    CREATE TABLE cells (position INTEGER PRIMARY KEY, cells);
    CREATE TABLE repeats (position INTEGER PRIMARY KEY, repeat)
"""
NUMBER_REPEATS = """
    INSERT INTO repeats
    SELECT position, row_number() OVER (PARTITION BY content ORDER BY position) - 1 FROM contents
    WHERE content IN (SELECT content FROM contents GROUP BY content HAVING count(*) > 1)
"""
READ = """
    SELECT content, coalesce(repeat, 0), cells
    FROM contents JOIN cells USING (position) LEFT JOIN repeats USING (position)
    WHERE position >= ? ORDER BY position
"""
CHUNK_ROWS, CHUNK_BYTES = 10_000, 500_000
FIRST_CHUNK_ROWS = 200  # work begins once these are stored


class Spool:
    """Takes (content, cells) pairs: a hash of what the flow reads from a row, and the whole row as JSON."""

    def __init__(self, rows: Iterable[tuple[str, str]]) -> None:
        with _on_disk():
            self._file = sqlite3.connect("", check_same_thread=False)  # private, on disk, gone with the process
            self._file.executescript(CREATE)
        self.total, whole = 0, sha256()
        try:
            for chunk in _chunked(rows):
                contents, cells = zip(*chunk, strict=True)
                with _on_disk():
                    self._file.executemany("INSERT INTO contents VALUES (?, ?)", enumerate(contents, self.total))
                    self._file.executemany("INSERT INTO cells VALUES (?, ?)", enumerate(cells, self.total))
                whole.update("".join((*contents, *cells)).encode())
                self.total += len(chunk)
        except BaseException:
            self.close()
            raise
        self.digest, self._numbered = whole.hexdigest(), False

    def chunks(self, sample: str, start: int = 0) -> Iterator[list[tuple[str, str]]]:
        """(identity, cells) pairs. An identity is the sample, the content, and which repeat of it the row is."""
        with _on_disk():
            if not self._numbered:
                self._file.execute(NUMBER_REPEATS)
                self._numbered = True
            rows = self._file.execute(READ, [start])
        identified = ((identity(sample, content, repeat), cells) for content, repeat, cells in rows)
        chunks = chain(_chunked(islice(identified, FIRST_CHUNK_ROWS)), _chunked(identified))
        while chunk := _next_chunk(chunks):
            yield chunk

    def close(self) -> None:
        self._file.close()


class DiskDict(MutableMapping[str, Any]):
    """JSON values in a private temporary file, for what is noted of each of a batch's attached files."""

    @cached_property
    def _file(self) -> sqlite3.Connection:
        file = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, file.close)
        file.executescript("PRAGMA journal_mode = OFF; CREATE TABLE entries (key PRIMARY KEY, value)")
        return file

    def _run(self, statement: str, *values: str) -> list[Any]:
        with _on_disk():
            return [value for (value,) in self._file.execute(statement, values)]

    def __getitem__(self, key: str) -> Any:
        for value in self._run("SELECT value FROM entries WHERE key = ?", json.dumps(key)):
            return json.loads(value)
        raise KeyError(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self._run("REPLACE INTO entries VALUES (?, ?)", json.dumps(key), json.dumps(value))

    def __delitem__(self, key: str) -> None:
        self._run("DELETE FROM entries WHERE key = ?", json.dumps(key))

    def __iter__(self) -> Iterator[str]:
        keys = [""]
        while keys := self._run("SELECT key FROM entries WHERE key > ? ORDER BY key LIMIT 500", keys[-1]):
            yield from map(json.loads, keys)

    def __len__(self) -> int:
        return int(*self._run("SELECT count(*) FROM entries"))


@contextmanager
def _on_disk() -> Iterator[None]:
    try:
        with forking.transactions.entered():  # SQLite has locks of its own, which a child must not find taken
            yield
    except sqlite3.OperationalError as error:
        raise UsageError(
            f"Cannot keep the rows in a temporary file while they are checked: {error}. Free some space, or set TMPDIR."
        ) from None


def _next_chunk(chunks: Iterator[list[tuple[str, str]]]) -> list[tuple[str, str]]:
    with _on_disk():
        return next(chunks, [])


def identity(sample: str, content: str, repeat: int = 0) -> str:
    return f"{sample}{content}{repeat}"


def _chunked(rows: Iterable[tuple[str, str]]) -> Iterator[list[tuple[str, str]]]:
    chunk: list[tuple[str, str]] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += len(row[1])
        if size > CHUNK_BYTES or len(chunk) == CHUNK_ROWS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
