"""Results as a pandas or Polars data frame."""

from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from lazybridge_worker.errors import UsageError
from lazybridge_worker.files.cells import ColumnTypes, storable
from lazybridge_worker.files.rows import Row
from lazybridge_worker.flow.column_types import BOOLEAN, DATE, INTEGER, LONG, NUMBER, TIMES, UTC_TIME, ColumnType

_PANDAS_TYPES = {BOOLEAN: "boolean", INTEGER: "Int64", LONG: "Int64", NUMBER: "float64"}  # each may have gaps
_PANDAS_TYPES |= dict.fromkeys(TIMES, "datetime64[us]") | {UTC_TIME: "datetime64[us, UTC]"}


def require_library(name: str) -> None:
    if find_spec(name) is None:
        raise UsageError(f"to_{name}() needs {name}. Install it with: pip install {name}")


def to_pandas(columns: Sequence[str], records: Iterable[Row], declared: Mapping[str, ColumnType]) -> Any:
    pandas, series = import_module("pandas"), {}
    for name, values, found in _by_column(columns, records, declared):
        if found in TIMES or (name in declared and isinstance(found, list | dict)):
            values = [storable(value, found) for value in values]
        series[name] = pandas.Series(
            values, dtype=_PANDAS_TYPES.get(found, object) if isinstance(found, str) else object
        )
    return pandas.DataFrame(series)


def to_polars(columns: Sequence[str], records: Iterable[Row], declared: Mapping[str, ColumnType]) -> Any:
    polars = import_module("polars")
    scalars = {BOOLEAN: polars.Boolean, INTEGER: polars.Int64, LONG: polars.Int64, NUMBER: polars.Float64}
    scalars |= dict.fromkeys(TIMES, polars.Datetime("us")) | {DATE: polars.Date, UTC_TIME: polars.Datetime("us", "UTC")}

    def dtype(found: ColumnType) -> Any:
        if isinstance(found, list):
            return polars.List(dtype(found[0]))
        if isinstance(found, dict):
            return polars.Struct({name: dtype(inner) for name, inner in found.items()})
        return scalars.get(found or "", polars.String)

    return polars.DataFrame(
        polars.Series(name, [storable(value, found) for value in values], dtype(found))
        for name, values, found in _by_column(columns, records, declared)
    )


def _by_column(
    columns: Sequence[str], records: Iterable[Row], declared: Mapping[str, ColumnType]
) -> Iterable[tuple[str, list[Any], ColumnType]]:
    types, values = ColumnTypes(columns, declared), [list[Any]() for _ in columns]
    for record in records:
        for position, column in enumerate(columns):
            values[position].append(value := record.get(column))
            types.note(position, value)
    return zip(columns, values, types.found, strict=True)
