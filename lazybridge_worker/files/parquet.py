"""Parquet, in and out."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from lazybridge_worker.errors import UsageError
from lazybridge_worker.files.cells import cell_text, surveyed
from lazybridge_worker.files.rows import Row, check_distinct, check_size, json_value

_READ_ROWS = 256
_GROUP_BYTES = 8 * 1024 * 1024
_TYPES_WHEN_EMPTY = {"cost_usd": "float64", "input_tokens": "int64", "output_tokens": "int64"}


def read_parquet(file: BinaryIO) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        check_distinct(table.schema_arrow.names)
        rows = (row for batch in table.iter_batches(_READ_ROWS) for row in python_rows(batch))
        for number, row in enumerate(map(json_value, rows), 1):
            if cells := [str(value) for value in row.values() if value is not None]:
                check_size("".join(cells), "row", number)
                yield row
    except (pyarrow.ArrowException, OSError, OverflowError) as error:
        raise UsageError(f"it is not a readable Parquet file ({str(error)!r}). Export it again.") from None


def python_rows(batch: Any) -> list[Row]:
    import pyarrow.compute

    for position, field in enumerate(batch.schema):
        if getattr(field.type, "unit", None) == "ns":  # finer than Python's times, so Arrow has to spell them
            text = batch[position].cast("string")
            batch = batch.set_column(position, field.name, pyarrow.compute.replace_substring(text, " ", "T"))
    return list(batch.to_pylist())


def write_parquet(file: BinaryIO, columns: Sequence[str], records: Iterable[Row]) -> None:
    import pyarrow
    import pyarrow.parquet

    kinds: list[set[str]] = [set() for _ in columns]

    def note(position: int, value: Any) -> None:
        if value is not None:
            kinds[position].add(_kind(value))

    with surveyed(([record.get(column) for column in columns] for record in records), note) as rows:
        types = [_column_type(column, found) for column, found in zip(columns, kinds, strict=True)]
        schema = pyarrow.schema(zip(map(cell_text, columns), types, strict=True))
        with pyarrow.parquet.ParquetWriter(file, schema) as writer:
            for group in _groups(rows, types):
                writer.write_table(pyarrow.table(list(zip(*group, strict=True)), schema=schema))


def _kind(value: Any) -> str:
    match value:
        case bool():
            return "bool"
        case float():
            return "float64"
        case int() if abs(value) <= 2**53:
            return "int64"
        case int() if abs(value) < 2**63:
            return "int64 that a float would round"
        case _:
            return "string"


def _column_type(column: str, kinds: set[str]) -> str:
    """The type that holds all of a column's values unchanged, or else text."""
    if not kinds:
        return _TYPES_WHEN_EMPTY.get(column, "string")
    if all(kind.startswith("int64") for kind in kinds):
        return "float64" if column == "cost_usd" else "int64"
    if kinds <= {"int64", "float64"}:
        return "float64"
    return "bool" if kinds == {"bool"} else "string"


def _groups(rows: Iterable[list[Any]], types: Sequence[str]) -> Iterator[list[list[Any]]]:
    text_positions = [position for position, kind in enumerate(types) if kind == "string"]
    group, size = [], 0
    for row in rows:
        size += 32 * len(row)  # about what a cell weighs beside its text
        for position in text_positions:
            if row[position] is not None:
                row[position] = cell_text(row[position])
                size += len(row[position])
        group.append(row)
        if size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
