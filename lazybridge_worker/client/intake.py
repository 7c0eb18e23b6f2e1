"""Reading a batch's input, whole, before anything is stored or spent."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import orjson

from lazybridge_worker.codec import digest
from lazybridge_worker.errors import UsageError
from lazybridge_worker.files import MAX_ROW_BYTES, held_rows, read_rows
from lazybridge_worker.flow.checks import reads_task
from lazybridge_worker.flow.columns import NO_HEADER, PROMPT, find_column, listed, matching, prompt_column
from lazybridge_worker.flow.fields import Unfilled, cell_at
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import EVERY_INPUT
from lazybridge_worker.runtime.rows import Reading, spec_of
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.spool import Spool

REMEMBERED_READINGS = 5

Source = str | os.PathLike[str] | Iterable[Any]  # a path; or strings, dicts or a data frame


class Intake:
    """Rows from strings, dicts, a data frame or a file's path ("-" for standard input)."""

    def __init__(self, flow: Flow, source: Source, column: str | None = None, limit: int | None = None) -> None:
        self.path = path_of(source)
        self.column, self.columns, self._flow = PROMPT if column == NO_HEADER else column, dict[str, Any](), flow
        wanted = [column] if column else [*flow.node.required_inputs, *flow.node.wants]
        rows = held_rows(source) if self.path is None else read_rows(self.path, wanted)
        self.spool = Spool(self._read(islice(rows, limit)))
        if not self.spool.total:
            raise UsageError("The batch has no rows. Give it at least one.")

    def renamings(self, batch: BatchRow) -> Iterator[dict[str, str]]:
        """From the identities that these rows had when the flow read other columns, to those that they have now."""
        for reading in earlier_readings(batch, self.reading):
            rows = (row for chunk in self.spool.chunks(batch.sample) for row in chunk)
            with closing(Spool((digest(*reading.of(json.loads(cells))), now) for now, cells in rows)) as before:
                yield from map(dict, before.chunks(batch.sample))

    def _read(self, rows: Iterable[Mapping[str, Any]]) -> Iterator[tuple[str, str]]:
        for number, row in enumerate(rows, 1):
            if number == 1:
                self.reading = _reading_of_first(self._flow, row, self.column)
            if not row.keys() <= self.columns.keys():
                self._flow.checks.inputs([name for name in row if name not in self.columns], self.reading.inputs)
                self.columns |= dict.fromkeys(row)
            cells = _as_json(row)
            if len(cells) > MAX_ROW_BYTES:
                raise UsageError(
                    f"Row {number} is over {MAX_ROW_BYTES // 10**6} MB. Split it, or pass a path to its text."
                )
            yield digest(*self.reading.of(row)), cells


def path_of(source: Source) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def _as_json(row: Mapping[str, Any]) -> str:
    try:
        return orjson.dumps(row, default=str).decode()
    except TypeError:  # a huge integer or a lone surrogate
        return json.dumps(row, default=str)


def earlier_readings(batch: BatchRow, now: Reading) -> list[Reading]:
    spec = spec_of(batch.spec)
    stored = [spec["reading"], *spec.get("earlier_readings", ())] if batch.input_version else []
    return [reading for reading in map(Reading.unpack, stored) if reading != now][:REMEMBERED_READINGS]


def _reading_of_first(flow: Flow, row: Mapping[str, Any], asked: str | None) -> Reading:
    reading = reading_of(flow, list(row), asked)
    try:
        cell_at(row, reading.task)
    except Unfilled as reason:
        raise UsageError(f"Row 1 has no {reading.task!r}: {reason}. Check the column's name.") from None
    return reading


def reading_of(flow: Flow, columns: Sequence[str], asked: str | None) -> Reading:
    """Templates and functions' further parameters take columns by name. Anything else takes the prompt's column."""
    flow.check_arguments(columns, has_task=asked is not None)
    wanted = {name: find_column(columns, name) for name in flow.node.wants}
    if wanted and not reads_task(flow.node):
        asked = asked or wanted[flow.node.wants[0]]
    reading = _text_reading(flow, columns, asked)
    return reading._replace(arguments={name: wanted.get(name) or reading.inputs[name] for name in flow.arguments})


def _text_reading(flow: Flow, columns: Sequence[str], asked: str | None) -> Reading:
    named = flow.node.required_inputs
    optional = {name: find_column(columns, name) for name in flow.node.optional_inputs if matching(columns, name)}
    flow.checks.inputs(columns, optional)
    flow.checks.rows_are_read(columns)
    every = {column.strip(): column for column in columns} if EVERY_INPUT in flow.node.inputs else {}
    if not named:
        only_optional = optional and not (asked or matching(columns, PROMPT))
        return Reading([*optional.values()][-1] if only_optional else prompt_column(columns, asked), every | optional)
    if len(named) == 1 and (asked or list(columns) == [PROMPT]):
        inputs = {named[0]: prompt_column(columns, asked)}
    else:
        inputs = {name: find_column(columns, name) for name in named}
    return Reading(prompt_column(columns, asked) if asked else inputs[named[-1]], every | optional | inputs)


def tasks_in(flow: Flow, rows: Any, column: str | None) -> Iterator[tuple[str, dict[str, str]]]:
    """The task and the inputs that a batch would make of each row."""
    for number, row in enumerate(held_rows(rows), 1):
        if number == 1:
            reading = _reading_of_first(flow, row, column)
        if missing := reading.missing(flow, row):
            raise UsageError(f"Row {number} has no {listed(missing)}. Give every row the same keys.")
        yield reading.of(row)
