"""Rows that a program holds: strings, dicts, or a data frame. No frame library is imported until one is given."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lazybridge_worker.errors import UsageError
from lazybridge_worker.files.parquet import python_rows
from lazybridge_worker.files.rows import Row, check_distinct, json_value
from lazybridge_worker.flow.columns import PROMPT, is_frame

_CHUNK_ROWS = 1024


def held_rows(rows: Any) -> Iterator[Row]:
    if is_frame(rows):
        rows = map(json_value, _frame_rows(rows))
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
        return None if value != value else value  # NaN is an empty cell
    except TypeError:  # and so is pandas' NA, which is neither equal nor unequal
        return None


def _frame_rows(frame: Any) -> Iterator[Mapping[Any, Any]]:
    kind = type(frame)
    if hasattr(kind, "iloc"):  # pandas
        check_distinct(map(str, frame.columns))
        for start in range(0, len(frame), _CHUNK_ROWS):
            chunk = frame.iloc[start : start + _CHUNK_ROWS]
            for values in chunk.astype(object).where(chunk.notna(), None).to_numpy():
                yield dict(zip(frame.columns, values, strict=True))
    elif hasattr(kind, "iter_rows"):  # Polars
        yield from frame.iter_rows(named=True)
    elif hasattr(kind, "__arrow_c_stream__"):
        import pyarrow

        reader = pyarrow.RecordBatchReader.from_stream(frame)
        check_distinct(reader.schema.names)
        for batch in reader:
            for start in range(0, len(batch), _CHUNK_ROWS):
                yield from python_rows(batch.slice(start, _CHUNK_ROWS))
    elif hasattr(kind, "features"):  # a Hugging Face dataset
        yield from frame
    else:
        raise UsageError(f"The rows of a {kind.__name__} cannot be read. Collect it first, or pass a list of dicts.")
