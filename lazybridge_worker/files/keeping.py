"""Keeping an output file whose replacement has fewer rows done.

Only each row's status is read, and only from a file laid out as the writers here lay it out. Any other is kept.
"""

import csv
import filecmp
import logging
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from lazybridge_worker.codec import loads

STATUS, DONE = "status", "done"
_LONGEST_CELL = 2**31 - 1
_CHUNK_BYTES = 1 << 20
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, RuntimeError, EOFError, csv.Error, BadZipFile, zlib.error)

log = logging.getLogger(__name__)


def keep_if_fuller(path: Path, extension: str, draft: Path, done: int, selected: Collection[str] = ()) -> None:
    """Move the file at `path` aside, unless `draft`, with `done` rows done, can replace it at no loss."""
    if not path.exists() or not path.stat().st_size:
        return
    try:
        statuses = _COUNTERS[extension](path)
    except _UNREADABLE:
        if not _same(path, draft):
            log.warning("%r could not be read as results, so it is kept as %r.", path.name, str(_keep(path)))
        return
    if (had := statuses[DONE]) > done:
        kept = str(_keep(path))
        log.warning("%r had more rows done (%d, against %d now), so it is kept as %r.", path.name, had, done, kept)
    elif selected and not statuses.keys() <= set(selected):
        log.warning("%r had rows that this selection leaves out, so it is kept as %r.", path.name, str(_keep(path)))


def _keep(path: Path) -> Path:
    for number in count(1):
        kept = path.with_name(f"{path.stem}.kept-{number}{path.suffix}")
        try:
            kept.touch(exist_ok=False)  # claims the name, since a rename would overwrite
        except FileExistsError:
            if kept.is_symlink() or not _same(path, kept):
                continue
        else:
            path.replace(kept)
        break
    return kept


def _same(one: Path, other: Path) -> bool:
    try:
        if one.suffix.lower() == ".xlsx":
            return _workbook_parts(one) == _workbook_parts(other)
        filecmp.clear_cache()
        return filecmp.cmp(one, other, shallow=False)
    except _UNREADABLE:
        return False


def _workbook_parts(path: Path) -> dict[str, tuple[int, int]]:
    """All but the time of saving, which makes the bytes of equal workbooks differ."""
    with ZipFile(path) as book:
        parts = [part for part in book.infolist() if part.filename != "docProps/core.xml"]
    return {part.filename: (part.file_size, part.CRC) for part in parts}


def _statuses_in_json(path: Path) -> Counter[str]:
    """An array, too, is written a row to a line."""
    with path.open("rb") as file:
        lines = (line.rstrip(b",\r\n") for line in file)
        return Counter(loads(line)[STATUS] for line in lines if line not in (b"", b"[", b"]"))


def _statuses_in_delimited(path: Path, separator: str) -> Counter[str]:
    limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.reader(file, delimiter=separator, strict=True)
            position = next(rows, []).index(STATUS)
            return Counter(row[position] for row in rows if row)
    finally:
        csv.field_size_limit(limit)


def _statuses_in_parquet(path: Path) -> Counter[str]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as table:
        return Counter(status for batch in table.iter_batches(columns=[STATUS]) for status in batch[STATUS].to_pylist())


def _statuses_in_xlsx(path: Path) -> Counter[str]:
    """Searches the sheets' XML, because loading their cells takes about as long as writing them."""
    statuses = Counter[str]()
    with ZipFile(path) as book:
        for sheet in filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, book.namelist()):
            column = None
            for rows in _whole_rows(book, sheet):
                column = column or _cells(b"[A-Z]+", b"1", STATUS.encode(), rows)[0][0]
                statuses.update(text.decode() for _, text in _cells(column, b'(?!1")[0-9]+', b"[a-z]+", rows))
    return statuses


def _cells(column: bytes, row: bytes, text: bytes, xml: bytes) -> list[tuple[bytes, bytes]]:
    """The column and the text of each cell that fits those patterns."""
    return re.findall(b'<c r="(%b)%b" t="inlineStr"><is><t>(%b)</t>' % (column, row, text), xml)


def _whole_rows(book: ZipFile, sheet: str) -> Iterator[bytes]:
    with book.open(sheet) as xml:
        rest = b""
        while chunk := xml.read(max(_CHUNK_BYTES, len(rest))):
            rows, _, rest = (rest + chunk).rpartition(b"</row>")
            if rows:
                yield rows
        yield rest


_COUNTERS: dict[str, Callable[[Path], Counter[str]]] = {
    ".jsonl": _statuses_in_json,
    ".ndjson": _statuses_in_json,
    ".json": _statuses_in_json,
    ".csv": partial(_statuses_in_delimited, separator=","),
    ".tsv": partial(_statuses_in_delimited, separator="\t"),
    ".xlsx": _statuses_in_xlsx,
    ".parquet": _statuses_in_parquet,
}
