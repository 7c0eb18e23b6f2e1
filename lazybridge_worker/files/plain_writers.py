"""Results as JSONL, a JSON array, CSV and TSV."""

import codecs
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from lazybridge_worker.codec import dumps
from lazybridge_worker.files.cells import cell_text
from lazybridge_worker.files.rows import Row

_NOT_IN_CSV = re.compile("[\x00\ud800-\udfff]")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NEGATIVE_NUMBER = re.compile(r"-(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")


def _objects(columns: Sequence[str], records: Iterable[Row]) -> Iterator[bytes]:
    for record in records:
        yield dumps({column: record[column] for column in columns if column in record})


def write_jsonl(file: BinaryIO, columns: Sequence[str], records: Iterable[Row]) -> None:
    for line in _objects(columns, records):
        file.write(line + b"\n")


def write_json(file: BinaryIO, columns: Sequence[str], records: Iterable[Row]) -> None:
    file.write(b"[")
    for index, item in enumerate(_objects(columns, records)):
        file.write((b",\n" if index else b"\n") + item)
    file.write(b"\n]\n")


def write_delimited(file: BinaryIO, columns: Sequence[str], records: Iterable[Row], separator: str) -> None:
    # Without the byte-order mark, Excel garbles every accent.
    writer = csv.writer(codecs.getwriter("utf-8-sig")(file), delimiter=separator)
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(record.get(column)) for column in columns] for record in records)


def _inert(value: Any) -> str:
    """A cell that a spreadsheet will show and not evaluate."""
    text = "" if value is None else cell_text(value, _NOT_IN_CSV)
    return "'" + text if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text
