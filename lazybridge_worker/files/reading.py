"""Opening an input and choosing its reader."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO, TextIO

from lazybridge_worker.errors import UsageError
from lazybridge_worker.files.delimited import find_layout, read_delimited
from lazybridge_worker.files.extras import require_extra
from lazybridge_worker.files.json_rows import read_json, read_jsonl
from lazybridge_worker.files.parquet import read_parquet
from lazybridge_worker.files.rows import Row
from lazybridge_worker.files.tables import HEAD_ROWS
from lazybridge_worker.files.text import as_text, lines, read_text
from lazybridge_worker.files.xlsx import read_xlsx
from lazybridge_worker.flow.columns import NO_HEADER

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".txt", ".xlsx", ".parquet")
_SIGNATURES = {b"PK\x03\x04": ".xlsx", b"PAR1": ".parquet"}
_PREAMBLE = re.compile(r"\A(?:(?:```|//|#)[^\r\n]*\s+)+")
_JSON_ARRAY = re.compile(r'\[\s*(\{|"|\]\s*$)')
_JSON_OBJECT = re.compile(r'\{\s*["}]')
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\["\\/bfnrtu])*+"')

ReadWorkbook = Callable[[BinaryIO, Sequence[str]], Iterator[Row]]


def read_rows(
    source: str | os.PathLike[str],
    wanted: Sequence[str] = (),
    read_workbook: ReadWorkbook = read_xlsx,
    suffix: str = "",
) -> Iterator[Row]:
    """Stream the rows of a file, or of standard input for "-".

    `wanted` names the columns that the caller will look for, which helps to find the header and the separator.
    A fault raises UsageError when it is reached, so read to the end before spending anything.
    """
    path = None if source == "-" else Path(source)
    try:
        with _opened(path) as file:
            rows = _rows(file, suffix or (path.suffix.lower() if path else ""), wanted, read_workbook)
            if (first := next(rows, None)) is None:
                raise UsageError("it has no rows. Add at least one (in a table, under a header).")
            yield first
            yield from rows
        return
    except UsageError as error:
        problem = str(error)
    except UnicodeError:
        problem = "it is not text in one encoding. Save it as UTF-8."
    except OSError as error:
        problem = f"{error.strerror or error}. Check the path."
    raise UsageError(f"Cannot read {repr(str(path)) if path else 'standard input'}: {problem}")


@contextmanager
def _opened(path: Path | None) -> Iterator[BinaryIO]:
    """A file that can be rewound, as looking for its header needs. A pipe is copied to disk."""
    with path.open("rb") if path else nullcontext(sys.stdin.buffer) as file:
        if path and file.seekable():
            yield file
        else:
            with TemporaryFile() as copy:
                shutil.copyfileobj(file, copy)
                copy.seek(0)
                yield copy


def _rows(file: BinaryIO, suffix: str, wanted: Sequence[str], read_workbook: ReadWorkbook) -> Iterator[Row]:
    if suffix and suffix not in _SUFFIXES:
        raise UsageError(f"its format is unknown. Save it as one of {', '.join(_SUFFIXES)}.")
    suffix = _SIGNATURES.get(file.read(4), suffix)
    file.seek(0)
    require_extra(suffix)
    if suffix == ".xlsx":
        yield from read_workbook(file, wanted)
    elif suffix == ".parquet":
        yield from read_parquet(file)
    else:
        with as_text(file) as text:
            yield from _text_rows(text, suffix or _suffix_by_content(text, wanted), wanted)


def _text_rows(text: TextIO, suffix: str, wanted: Sequence[str]) -> Iterator[Row]:
    match suffix:
        case ".csv":
            return read_delimited(text, wanted)
        case ".tsv":
            return read_delimited(text, wanted, "\t")
        case ".json":
            return read_json(text)
        case ".txt":
            return read_text(text)
        case _:
            return read_json(text) if _JSON_ARRAY.match(_start(text)) else read_jsonl(text)


def _start(text: TextIO) -> str:
    text.seek(0)
    return text.read(4096).lstrip()


def _suffix_by_content(text: TextIO, wanted: Sequence[str]) -> str:
    start = _PREAMBLE.sub("", _start(text))  # JSON under a comment is to be refused, not paid for as prompts
    if _JSON_ARRAY.match(start) or _JSON_OBJECT.match(start):
        return ".jsonl"
    if NO_HEADER not in wanted and _has_header(text, wanted):
        return ".csv"
    head = islice(filter(None, map(str.strip, lines(text))), HEAD_ROWS)
    return ".jsonl" if all(_JSON_STRING.fullmatch(line) or _JSON_OBJECT.match(line) for line in head) else ".txt"


def _has_header(text: TextIO, wanted: Sequence[str]) -> bool:
    """Prompts have commas too, so a table must show a wanted name, or one-word names above rows that fit them."""
    layout = find_layout(text, wanted)
    if layout is None:
        return False
    _, head, (header, matches) = layout
    if matches and (header is head[0] or (header.filled > 1 and not header.is_prose)):
        return not header.is_prose or all(len(cell.split()) <= 2 for cell in header.cells)
    return (
        len(head) > 1
        and header.filled > 1
        and all(name.isidentifier() for name in head[0].cells if name)
        and all(len(line.cells) == len(header.cells) for line in head)
    )
