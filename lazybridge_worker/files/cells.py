"""JSON values as the cells of a table."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import Any

from lazybridge_worker.flow.column_types import (
    DATE,
    INTEGER,
    MIXED,
    NUMBER,
    STRING,
    TIMES,
    ColumnType,
    as_time,
    common,
    type_of,
)

_USUAL_TYPES = {"cost_usd": NUMBER, "input_tokens": INTEGER, "output_tokens": INTEGER}
_NOT_IN_UTF8 = re.compile("[\ud800-\udfff]")


def cell_text(value: Any, unwritable: re.Pattern[str] = _NOT_IN_UTF8) -> str:
    """Text as it is and other values as JSON, with a visible escape for each character that the format cannot hold."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return unwritable.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


class ColumnTypes:
    """Each column's declared type, widened as far as its values need."""

    def __init__(self, columns: Sequence[str], declared: Mapping[str, ColumnType]) -> None:
        self._declared = [declared.get(column) or _USUAL_TYPES.get(column) for column in columns]
        self.found: list[ColumnType] = list(self._declared)

    def note(self, position: int, value: Any) -> None:
        if value is not None and self.found[position] != MIXED:
            self.found[position] = common(self.found[position], type_of(value, self._declared[position]))


def storable(value: Any, column: ColumnType) -> Any:
    """The value as a column of that type holds it."""
    if value is None:
        return None
    if isinstance(column, list):
        return [storable(item, column[0]) for item in value]
    if isinstance(column, dict):
        return {name: storable(value[name], inner) for name, inner in column.items()}
    if column in TIMES:
        return as_time(value).date() if column == DATE else as_time(value)
    return cell_text(value) if column in (STRING, MIXED) else float(value) if column == NUMBER else value


@contextmanager
def surveyed(rows: Iterable[list[Any]], note: Callable[[int, Any], None]) -> Iterator[Iterator[list[Any]]]:
    """Show `note` every cell and its position, then give the rows back: for a header that depends on all of them."""
    with TemporaryFile("w+", encoding="ascii") as spool:
        for row in rows:
            for position, value in enumerate(row):
                note(position, value)
            spool.write(json.dumps(row) + "\n")
        spool.seek(0)
        yield map(json.loads, spool)
