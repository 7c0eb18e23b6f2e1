"""Checking where results go, and putting them there whole or not at all."""

import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO
from uuid import uuid4

from lazybridge_worker.errors import LazyBridgeError, UsageError
from lazybridge_worker.files.extras import require_extra
from lazybridge_worker.files.keeping import DONE, STATUS, keep_if_fuller
from lazybridge_worker.files.parquet import write_parquet
from lazybridge_worker.files.plain_writers import write_delimited, write_json, write_jsonl
from lazybridge_worker.files.rows import Row
from lazybridge_worker.files.xlsx import write_xlsx
from lazybridge_worker.flow.column_types import ColumnType

_WRITERS: dict[str, Callable[..., None]] = {
    ".jsonl": write_jsonl,
    ".ndjson": write_jsonl,
    ".json": write_json,
    ".csv": partial(write_delimited, separator=","),
    ".tsv": partial(write_delimited, separator="\t"),
    ".xlsx": write_xlsx,
    ".parquet": write_parquet,
}


def check_output(path: str | os.PathLike[str], input_path: str | os.PathLike[str] | None) -> None:
    """Raise UsageError now, before any spend, if results could not or should not be written to `path`."""
    if path != "-":
        check_file(path, input_path, list(_WRITERS))


def check_file(
    path: str | os.PathLike[str], input_path: str | os.PathLike[str] | None, extensions: Sequence[str]
) -> None:
    try:
        problem = _obstacle(Path(path), input_path, extensions)
    except OSError as error:
        problem = f"{error.strerror}. Choose another path."
    if problem:
        raise UsageError(f"Cannot write {os.fspath(path)!r}: {problem}")


def _obstacle(path: Path, input_path: str | os.PathLike[str] | None, extensions: Sequence[str]) -> str | None:
    if path.is_dir():
        return f"it is a directory. Name a file in it, such as results{extensions[0]}."
    if path.suffix.lower() not in extensions:
        return f"its format is unknown. End the name with one of {', '.join(extensions)}."
    require_extra(path.suffix.lower())
    folder = Path(os.path.realpath(path)).parent
    if not folder.is_dir():
        return f"the folder {str(folder)!r} does not exist. Create it first."
    if path.exists():
        if input_path is not None and _is_input(path, input_path):
            return "it is the input, which results never overwrite. Choose another name."
        if not path.is_file() or not os.access(path, os.W_OK):
            return "it is read-only or not an ordinary file. Choose another name."
    TemporaryFile(dir=folder).close()  # only trying shows that a folder takes files
    return None


def _is_input(path: Path, input_path: str | os.PathLike[str]) -> bool:
    try:
        return os.path.samestat(path.stat(), os.stat(sys.stdin.fileno() if input_path == "-" else input_path))
    except OSError:  # an input that is gone cannot be overwritten
        return False


def write_records(
    path: str | os.PathLike[str],
    columns: Sequence[str],
    records: Iterable[Row],
    types: Mapping[str, ColumnType] | None = None,
    selected: Collection[str] = (),
    keeps_fuller: bool = True,
    to_fill_in: Collection[str] = (),
) -> None:
    """Stream `records` to a file in the format of its extension, or as JSONL to standard output for "-".

    A file that has more rows done, or rows of a status that was not `selected`, is kept beside the new one.
    """
    if path == "-":
        sys.stdout.flush()
        write_jsonl(sys.stdout.buffer, columns, records)
        sys.stdout.buffer.flush()
        return
    check_output(path, None)
    real, extension, done = Path(os.path.realpath(path)), Path(path).suffix.lower(), 0

    def counted() -> Iterator[Row]:
        nonlocal done
        for record in records:
            done += record.get(STATUS) == DONE
            yield record

    options: dict[str, dict[str, object]] = {".parquet": {"declared": types or {}}, ".xlsx": {"as_text": to_fill_in}}

    def keep(draft: Path) -> None:
        if keeps_fuller:
            keep_if_fuller(real, extension, draft, done, selected)

    try:
        with replacing(real, keep) as file:
            _WRITERS[extension](file, columns, counted(), **options.get(extension, {}))
    except OSError as error:
        raise LazyBridgeError(
            f"Cannot write {os.fspath(path)!r}: {error.strerror or error}. Put that right, then export again."
        ) from error


@contextmanager
def replacing(path: Path, when_written: Callable[[Path], None] = lambda _: None) -> Iterator[BinaryIO]:
    draft = path.with_name(f".{uuid4().hex}.partial")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)  # results that were made private stay so
            yield file
            file.flush()
            os.fsync(file.fileno())
        when_written(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)  # the rename itself must survive a power cut
    finally:
        os.close(folder)
