"""Rows that a program holds: strings, dicts, or a data frame. No frame library is imported until one is given."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from lazybridge_worker.errors import UsageError
from lazybridge_worker.files.parquet import with_times_as_text
from lazybridge_worker.files.rows import Row, check_distinct, json_value
from lazybridge_worker.flow.columns import PROMPT, is_frame, listed

_CHUNK_ROWS = 1024
_ROWS_WITH_FILES = 8  # copied out of a frame at a time


def held_rows(rows: Any) -> Iterator[Row]:
    if isinstance(rows, Mapping) and rows and all(map(is_frame, rows.values())):
        raise UsageError(f"This has the splits {listed(map(str, rows))}. Choose one, as in rows[{next(iter(rows))!r}].")
    if is_frame(rows):
        rows = ({name: json_value(_cell(value)) for name, value in row.items()} for row in _frame_rows(rows))
    elif isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable):
        raise UsageError(
            f"A batch takes a list of strings or dicts, a data frame or a file's path, not a {type(rows).__name__}."
        )
    for number, row in enumerate(rows, 1):
        if isinstance(row, str):
            yield {PROMPT: row}
        elif isinstance(row, Mapping):
            yield {str(name): _cell(value) for name, value in row.items()}
        else:
            raise UsageError(f"Row {number} is a {type(row).__name__}. Each row must be a string or a dict.")


def _cell(value: Any) -> Any:
    if type(value) is str:
        return value
    if getattr(value, "ndim", 0):  # an array, whose text would leave out its middle
        return json_value(value)
    try:
        return None if value != value else value  # NaN and NaT are empty cells
    except TypeError:  # and so is pandas' NA, which is neither equal nor unequal
        return None


def _frame_rows(frame: Any) -> Iterator[Mapping[Any, Any]]:
    import narwhals.stable.v2 as narwhals
    from narwhals.exceptions import DuplicateError

    if hasattr(type(frame), "set_transform") and frame.format["type"] == "custom":
        yield from frame  # a Hugging Face dataset's transform is not applied to its Arrow tables
        return
    for part in _parts(frame):
        try:
            table = narwhals.from_native(part, eager_only=True)
        except DuplicateError:
            check_distinct(map(str, part.columns))
            raise
        except TypeError:
            raise UsageError(
                f"The rows of a {type(frame).__name__} cannot be read. Collect it first, or pass a list of dicts."
            ) from None
        check_distinct(map(str, table.columns))
        step = _ROWS_WITH_FILES if "Binary" in str(table.schema) else _CHUNK_ROWS
        for start in range(0, len(table), step):
            yield from table[start : start + step].iter_rows(named=True)


def _parts(frame: Any) -> Iterable[Any]:
    """Frames that are in memory. One that is lazy, on disk or a stream is never loaded whole."""
    kind = type(frame)
    if hasattr(kind, "collect_batches"):  # lazy Polars
        return frame.collect_batches(chunk_size=_CHUNK_ROWS)  # type: ignore[no-any-return]
    if hasattr(kind, "features"):  # Hugging Face
        return map(_arrow_table, frame.with_format("arrow", **_shown_columns(frame)).iter(_CHUNK_ROWS))
    if hasattr(kind, "__arrow_c_stream__") and not (hasattr(kind, "iloc") or hasattr(kind, "iter_rows")):
        import pyarrow

        return map(_arrow_table, pyarrow.RecordBatchReader.from_stream(frame))
    return [frame]


def _shown_columns(dataset: Any) -> dict[str, Any]:
    """A dataset's format may hide some of its columns."""
    shown = getattr(dataset, "format", None)
    return {"columns": shown["columns"]} if shown and not shown["output_all_columns"] else {}


def _arrow_table(batch: Any) -> Any:
    import pyarrow

    check_distinct(batch.schema.names)
    table = pyarrow.table(batch)
    for position, field in enumerate(table.schema):
        if pyarrow.types.is_timestamp(field.type) and field.type.unit == "ns":
            with suppress(pyarrow.ArrowInvalid):  # it does hold nanoseconds
                times = table[position].cast(pyarrow.timestamp("us", field.type.tz))
                table = table.set_column(position, field.name, times)
    return with_times_as_text(table)
