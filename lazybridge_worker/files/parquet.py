"""Parquet, in and out."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from lazybridge_worker.errors import UsageError
from lazybridge_worker.files.cells import ColumnTypes, cell_text, storable, surveyed
from lazybridge_worker.files.rows import Row, TimeText, check_distinct, check_size, json_value
from lazybridge_worker.flow.column_types import BOOLEAN, DATE, INTEGER, LONG, MIXED, NUMBER, TIMES, UTC_TIME, ColumnType

_READ_ROWS, _READ_BYTES = 256, 1024 * 1024
_GROUP_BYTES = 8 * 1024 * 1024
_SCALARS = {BOOLEAN: "bool", INTEGER: "int64", LONG: "int64", NUMBER: "float64"}


def read_parquet(file: BinaryIO) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        check_distinct(table.schema_arrow.names)
        batches = table.iter_batches(_rows_at_a_time(table.metadata))
        rows = (row for batch in batches for row in with_times_as_text(batch).to_pylist())
        times = [field.name for field in table.schema_arrow if pyarrow.types.is_timestamp(field.type)]
        for number, row in enumerate(map(json_value, rows), 1):
            row |= {name: TimeText(row[name]) for name in times if row[name]}  # even those that Arrow has spelled
            if cells := [_text_in(value) for value in row.values() if value is not None]:
                check_size("".join(cells), "row", number)
                yield row
    except (pyarrow.ArrowException, OSError, OverflowError) as error:
        raise UsageError(f"it is not a readable Parquet file ({str(error)!r}). Export it again.") from None


def _rows_at_a_time(metadata: Any) -> int:
    """Few, where they hold images or PDFs."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    row_bytes = max((group.total_byte_size // group.num_rows for group in groups if group.num_rows), default=0)
    return max(1, min(_READ_ROWS, _READ_BYTES // (row_bytes + 1)))


def _text_in(value: Any) -> str:
    """A file's bytes are no part of the row, and have a limit of their own."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=lambda _: "")
    return "" if isinstance(value, bytes) else str(value)


def with_times_as_text(batch: Any) -> Any:
    """Nanoseconds are finer than Python's times, so Arrow has to spell them."""
    import pyarrow.compute

    for position, field in enumerate(batch.schema):
        if getattr(field.type, "unit", None) == "ns":
            text = batch[position].cast("string")
            batch = batch.set_column(position, field.name, pyarrow.compute.replace_substring(text, " ", "T"))
    return batch


def write_parquet(
    file: BinaryIO, columns: Sequence[str], records: Iterable[Row], declared: Mapping[str, ColumnType]
) -> None:
    """Lists and objects are kept as such only where their type was declared, and otherwise are JSON text."""
    import pyarrow
    import pyarrow.parquet

    survey = ColumnTypes(columns, declared)
    with surveyed(([record.get(column) for column in columns] for record in records), survey.note) as rows:
        types = [
            MIXED if isinstance(found, list | dict) and column not in declared else found
            for column, found in zip(columns, survey.found, strict=True)
        ]
        schema = pyarrow.schema(zip(map(cell_text, columns), map(_arrow_type, types), strict=True))
        with pyarrow.parquet.ParquetWriter(file, schema) as writer:
            for group in _groups(rows, types):
                writer.write_table(pyarrow.table(list(zip(*group, strict=True)), schema=schema))


def _arrow_type(found: ColumnType) -> Any:
    import pyarrow

    if isinstance(found, list):
        return pyarrow.list_(_arrow_type(found[0]))
    if isinstance(found, dict):
        return pyarrow.struct([(name, _arrow_type(inner)) for name, inner in found.items()])
    if found in TIMES:
        return pyarrow.date32() if found == DATE else pyarrow.timestamp("us", "UTC" if found == UTC_TIME else None)
    return pyarrow.type_for_alias(_SCALARS.get(found or "", "string"))


def _groups(rows: Iterable[list[Any]], types: Sequence[ColumnType]) -> Iterator[list[list[Any]]]:
    with_text = [position for position, found in enumerate(types) if found not in list(_SCALARS)]
    group, size = [], 0
    for row in rows:
        size += 32 * len(row)  # about what a cell weighs beside its text
        for position in with_text:
            row[position] = storable(row[position], types[position])
            size += len(str(row[position]))
        group.append(row)
        if size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
