"""Reading a batch's input, whole, before anything is stored or spent."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any

import orjson

from lazybridge_worker.client.comparing.reading import joined_reading
from lazybridge_worker.client.enclosing import as_cell
from lazybridge_worker.client.enclosing_rows import RowEnclosing, conversation_column
from lazybridge_worker.client.held_files import HeldFiles
from lazybridge_worker.errors import UsageError
from lazybridge_worker.files import MAX_ROW_BYTES, held_rows, read_rows
from lazybridge_worker.files.rows import TimeText
from lazybridge_worker.flow.attachments import AS_FILE, TASK, Enclosed
from lazybridge_worker.flow.checks import reads_task
from lazybridge_worker.flow.columns import NO_HEADER, PROMPT, find_column, listed, matching, prompt_column
from lazybridge_worker.flow.fields import Unfilled, cell_at
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import EVERY_INPUT
from lazybridge_worker.flow.variants import Variants
from lazybridge_worker.runtime.rows import ENCLOSED, INPUT_ROW, Drawn, Reading, spec_of
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.spool import DiskDict, Spool

REMEMBERED_READINGS = 5

Source = str | os.PathLike[str] | Iterable[Any]  # a path; or strings, dicts or a data frame


class Intake:
    """Rows from strings, dicts, a data frame or a file's path ("-" for standard input)."""

    drawn: Drawn | None = None  # for a comparison

    def __init__(
        self, flow: Flow, source: Source, column: str | None = None, limit: int | None = None, attach: str | None = None
    ) -> None:
        self.path = path_of(source)
        self.column, self.columns, self._flow = PROMPT if column == NO_HEADER else column, dict[str, Any](), flow
        self.attach, self.encloses, self.times = _checked(attach), False, set[str]()
        self.files = HeldFiles(Path(self.path).parent if self.path and self.path != "-" else None, notes=DiskDict)
        wanted = [column] if column else [*flow.node.required_inputs, *flow.node.wants]
        wanted += [*flow.file_inputs, *filter(None, [attach])]
        rows = held_rows(source) if self.path is None else read_rows(self.path, wanted)
        self.spool = Spool(self._read(self._numbered(islice(rows, limit))))
        if not self.spool.total:
            raise UsageError("The batch has no rows. Give it at least one.")

    def renamings(self, batch: BatchRow) -> Iterator[dict[str, str]]:
        """From the identities that these rows had when the flow read other columns, to those that they have now."""
        for reading in earlier_readings(batch, self.reading):
            rows = (row for chunk in self.spool.chunks(batch.sample) for row in chunk)
            with closing(Spool((reading.content(json.loads(cells)), now) for now, cells in rows)) as before:
                yield from map(dict, before.chunks(batch.sample))

    def _numbered(self, rows: Iterable[Mapping[str, Any]]) -> Iterator[tuple[int, Mapping[str, Any]]]:
        return enumerate(rows, 1)

    def _read(self, rows: Iterable[tuple[int, Mapping[str, Any]]]) -> Iterator[tuple[str, str]]:
        enclosing = None
        for number, row in rows:
            if enclosing is None:
                self.reading = _reading_of_first(self._flow, row, self.column, self.attach)
                enclosing = RowEnclosing(self._flow, self.files, self.reading, self.column)
            if not row.keys() <= self.columns.keys():
                self._flow.checks.inputs([name for name in row if name not in self.columns], self.reading.inputs)
                self.columns |= dict.fromkeys(row)
                if ENCLOSED in row:
                    raise UsageError(f"Row {number} has a column called {ENCLOSED!r}, which is reserved. Rename it.")
            self.times.update(name for name, value in row.items() if isinstance(value, (TimeText, date)))
            row, enclosed = enclosing.of(row, number)
            if enclosed:
                row, self.encloses = {**row, ENCLOSED: enclosed}, True
            cells = _as_json(row)
            if len(cells) > MAX_ROW_BYTES:
                raise UsageError(
                    f"Row {number} is over {MAX_ROW_BYTES // 10**6} MB. Split it, or pass a path to its text."
                )
            yield self.reading.content(row), cells


def path_of(source: Source) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def _checked(attach: object) -> str | None:
    if attach is None or (isinstance(attach, str) and attach):
        return attach
    raise UsageError(f"For many rows, attach is the name of the column with their files, not {attach!r:.60}.")


def _as_json(row: Mapping[str, Any]) -> str:
    try:
        return orjson.dumps(row, default=as_cell).decode()
    except TypeError:  # a huge integer or a lone surrogate
        return json.dumps(row, default=as_cell)


def earlier_readings(batch: BatchRow, now: Reading) -> list[Reading]:
    spec = spec_of(batch.spec)
    stored = [spec["reading"], *spec.get("earlier_readings", ())] if batch.input_version else []
    return [reading for reading in map(Reading.unpack, stored) if reading != now][:REMEMBERED_READINGS]


def _reading_of_first(flow: Flow, row: Mapping[str, Any], asked: str | None, attach: str | None) -> Reading:
    reading = reading_of(flow, list(row), asked, attach)
    for column in filter(None, (reading.task, *reading.files.values())):
        try:
            cell_at(row, column)
        except Unfilled as reason:
            raise UsageError(f"Row 1 has no {column!r}: {reason}. Check the column's name.") from None
    return reading


def reading_of(flow: Flow, columns: Sequence[str], asked: str | None, attach: str | None = None) -> Reading:
    """Templates and functions' further parameters take columns by name. Anything else takes the prompt's column."""
    if isinstance(node := flow.node, Variants):
        columns = [name for name in columns if name != INPUT_ROW]
        alone = {name: reading_of(Flow(name, each), columns, asked, attach) for name, each in node.variants.items()}
        return joined_reading(flow, node, columns, alone)
    flow.check_arguments(columns, has_task=asked is not None)
    wanted = {name: find_column(columns, name) for name in flow.node.wants}
    files = {name + AS_FILE: find_column(columns, name) for name in flow.file_inputs}
    if attach:
        files[TASK] = prompt_column(columns, attach)
    if wanted and not (files or reads_task(flow.node)):
        asked = asked or wanted[flow.node.wants[0]]
    reading = _text_reading(flow, columns, asked, files)._replace(files=files)
    return reading._replace(arguments={name: wanted.get(name) or reading.inputs[name] for name in flow.arguments})


def _text_reading(flow: Flow, columns: Sequence[str], asked: str | None, files: Mapping[str, str]) -> Reading:
    named = flow.node.required_inputs
    optional = {name: find_column(columns, name) for name in flow.node.optional_inputs if matching(columns, name)}
    flow.checks.inputs(columns, optional)
    flow.checks.rows_are_read(columns)
    every = {column.strip(): column for column in columns} if EVERY_INPUT in flow.node.inputs else {}
    if not named:
        only_optional = optional and not (asked or matching(columns, PROMPT))
        return Reading(
            [*optional.values()][-1] if only_optional else _task_column(flow, columns, asked, files), every | optional
        )
    if len(named) == 1 and (asked or list(columns) == [PROMPT]):
        inputs = {named[0]: prompt_column(columns, asked)}
    else:
        inputs = {name: find_column(columns, name) for name in named}
    return Reading(prompt_column(columns, asked) if asked else inputs[named[-1]], every | optional | inputs)


def _task_column(flow: Flow, columns: Sequence[str], asked: str | None, files: Mapping[str, str]) -> str:
    """Empty where the files are all that is sent."""
    if asked is None and not matching(columns, PROMPT):
        if files and (not reads_task(flow.node) or set(columns) <= set(files.values())):
            return ""
        if column := conversation_column(columns):
            return column
        if files:
            raise UsageError(
                f"Which column holds the prompt? The columns are {listed(columns)}. Choose one with --column "
                f"(column= in Python); to send the files with no text, choose {listed([*files.values()][-1:])}."
            )
    column = prompt_column(columns, asked)
    return "" if column in files.values() else column


def tasks_in(
    flow: Flow, rows: Any, column: str | None, attach: str | None
) -> Iterator[tuple[str, dict[str, str], Enclosed, HeldFiles]]:
    """What a batch would make of each row: its task, its inputs, and what comes with them."""
    files = HeldFiles()
    for number, row in enumerate(held_rows(rows), 1):
        if number == 1:
            reading = _reading_of_first(flow, row, column, _checked(attach))
            enclosing = RowEnclosing(flow, files, reading, column)
        if missing := reading.missing(flow, row):
            raise UsageError(f"Row {number} has no {listed(missing)}. Give every row the same keys.")
        cells, enclosed = enclosing.of(row, number)
        yield *reading.of(cells), enclosed, files
