"""Reading a batch's input, whole, before anything is stored or spent."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice, starmap
from typing import Any

import orjson

from lazybridge_worker.codec import digest
from lazybridge_worker.errors import UsageError
from lazybridge_worker.files import MAX_ROW_BYTES, find_column, prompt_column, read_rows
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import EVERY_INPUT
from lazybridge_worker.flow.templates import as_key, check_braces
from lazybridge_worker.runtime.rows import Reading, spec_of
from lazybridge_worker.store.spool import Spool
from lazybridge_worker.store.sql import Row

REMEMBERED_READINGS = 5

Source = str | os.PathLike[str] | Iterable[str | Mapping[str, Any]]


class Intake:
    """Rows from strings, dicts or a file's path ("-" for standard input)."""

    def __init__(self, flow: Flow, source: Source, column: str | None = None, limit: int | None = None) -> None:
        if limit is not None and (type(limit) is not int or limit < 1):
            raise UsageError(f"The limit is {limit!r}. Give a whole number above 0.")
        self.path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        self.column, self.columns, self._flow = column, dict[str, Any](), flow
        named = flow.node.required_inputs
        rows = _listed(source) if self.path is None else read_rows(self.path, [column] if column else named)
        self.spool = Spool(self._read(islice(rows, limit)))
        if not self.spool.total:
            raise UsageError("The batch has no rows. Give it at least one.")

    def renamings(self, batch: Row) -> Iterator[dict[str, str]]:
        """From the identities that these rows had when the flow read other columns, to those that they have now."""
        for reading in starmap(Reading, earlier_readings(batch, self.reading)):
            rows = (row for chunk in self.spool.chunks(batch.sample) for row in chunk)
            with closing(Spool((digest(*reading.of(json.loads(cells))), now) for now, cells in rows)) as before:
                yield from map(dict, before.chunks(batch.sample))

    def _read(self, rows: Iterable[Mapping[str, Any]]) -> Iterator[tuple[str, str]]:
        for number, row in enumerate(rows, 1):
            if number == 1:
                self.reading = reading_of(self._flow, list(row), self.column)
            if not row.keys() <= self.columns.keys():
                self.columns |= dict.fromkeys(row)
            cells = _as_json(row)
            if len(cells) > MAX_ROW_BYTES:
                raise UsageError(
                    f"Row {number} is over {MAX_ROW_BYTES // 10**6} MB. Split it, or pass a path to its text."
                )
            yield digest(*self.reading.of(row)), cells


def _as_json(row: Mapping[str, Any]) -> str:
    try:
        return orjson.dumps(row, default=str).decode()
    except TypeError:  # a huge integer or a lone surrogate
        return json.dumps(row, default=str)


def _listed(rows: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(rows, Mapping | bytes) or hasattr(rows, "columns") or not isinstance(rows, Iterable):
        hint = " For a data frame, pass frame.to_dict('records')." if hasattr(rows, "columns") else ""
        raise UsageError(
            f"A batch takes a list of strings or dicts, or a file's path, not a {type(rows).__name__}.{hint}"
        )
    for number, row in enumerate(rows, 1):
        if isinstance(row, str):
            yield {"prompt": row}
        elif isinstance(row, Mapping):
            yield {str(name): None if value != value else value for name, value in row.items()}  # NaN is an empty cell
        else:
            raise UsageError(f"Row {number} is a {type(row).__name__}. Each row must be a string or a dict.")


def earlier_readings(batch: Row, now: Sequence[Any]) -> list[list[Any]]:
    spec = spec_of(batch.spec)
    readings = [spec["reading"], *spec.get("earlier_readings", ())] if batch.load else []
    return [reading for reading in readings if reading != list(now)][:REMEMBERED_READINGS]


def reading_of(flow: Flow, columns: Sequence[str], asked: str | None) -> Reading:
    """Templates take columns by name. Anything else takes the prompt's column."""
    check_braces(flow.nodes, columns)
    named = flow.node.required_inputs
    every = {column.strip(): column for column in columns} if EVERY_INPUT in flow.node.inputs else {}
    if not named:
        return Reading(prompt_column(columns, asked), every)
    if len(named) == 1 and (asked or list(columns) == ["prompt"]):
        inputs = {named[0]: prompt_column(columns, asked)}
    else:
        inputs = {name: _column_for(name, columns) for name in named}
    return Reading(find_column(columns, asked) if asked else inputs[named[-1]], every | inputs)


def _column_for(key: str, columns: Sequence[str]) -> str:
    alike = [column for column in columns if as_key(column) == as_key(key)]
    return alike[0] if len(alike) == 1 else find_column(columns, key)
