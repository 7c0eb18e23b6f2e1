"""CSV and TSV, with whichever usual separator the file has."""

import csv
import re
from collections.abc import Iterator, Sequence
from statistics import mode
from typing import NamedTuple, TextIO

from lazybridge_worker.errors import UsageError
from lazybridge_worker.files.rows import MAX_ROW_BYTES, Row, check_size
from lazybridge_worker.files.tables import Cells, Header, HeadRow, check_header, find_header, head_of, named_rows
from lazybridge_worker.files.text import lines

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # the csv module needs one, and prompts do not hold this
_FENCE = "```"


class Layout(NamedTuple):
    separator: str
    head: list[HeadRow]
    header: Header


def _grid(text: TextIO, separator: str, strict: bool, spaced: bool = False) -> Iterator[tuple[int, Cells]]:
    """Each record, with the number of the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    number, end = 1, rf"(?=[{separator}\r\n]|\Z)"
    has_padding = re.compile(rf'" ++{end}').search
    cell = re.compile(rf'({" *+" if spaced else ""}"(?:[^"]++|"")*+"?)(?: ++{end})?|([^{separator}]+)')

    def unpadded() -> Iterator[str]:
        """Without spaces after a closing quote, which the csv module refuses."""
        for place, line in enumerate(lines(text), 1):
            if has_padding(line):
                opening = '"' if place > number else ""  # only an open quote carries a record onto another line
                line = cell.sub(r"\1\2", opening + line)[len(opening) :]
            yield line

    reader = csv.reader(unpadded(), delimiter=separator, strict=strict, skipinitialspace=spaced)
    try:
        for cells in reader:
            if reader.line_num > number:  # single lines are already measured
                check_size("".join(cells), "the row on line", number)
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        if not strict and number > 1:  # a wrong separator, on trial, can take any quote for an opening one
            return
        if "limit" in str(error):
            problem = f"is over the limit of {MAX_ROW_BYTES >> 20} MB a row, or has an unclosed quote"
        else:
            problem = "has an unclosed quote, or text after a closing quote"
        raise UsageError(
            f'the row on line {number} {problem}. Put the whole cell in quotes, and write a quote inside it as "".'
        ) from None


def find_layout(text: TextIO, wanted: Sequence[str], usual_separator: str = ",") -> Layout | None:
    """The separator that reveals the wanted names, or else the most columns. None for a file with no cells."""
    layouts = []
    for separator in dict.fromkeys(usual_separator + _SEPARATORS):
        head = head_of(_grid(text, separator, strict=False))
        if not head:
            return None
        layouts.append(Layout(separator, head, find_header(head, wanted)))
    return max(layouts, key=_fit)


def _fit(layout: Layout) -> tuple[int, bool, int, int]:
    columns = len(layout.header.line.cells)
    usual_columns = mode(len(line.cells) for line in reversed(layout.head))
    return layout.header.matches, columns > 1 and columns == usual_columns, columns, usual_columns


def _is_one_column(rows: list[HeadRow]) -> bool:
    """Some have one cell, and the others are cut only where a sentence has its commas."""
    return any(len(row.cells) == 1 for row in rows) and all(len(row.cells) == 1 or row.is_prose for row in rows)


def read_delimited(text: TextIO, wanted: Sequence[str], usual_separator: str = ",") -> Iterator[Row]:
    layout = find_layout(text, wanted, usual_separator)
    if layout is None:
        return
    separator, head, (header, matches) = layout
    check_header(layout.header, head)
    if len(header.cells) == 1 and (matches or _is_one_column(head[1:])):  # so a comma below is part of the prompt
        separator = _NO_SEPARATOR
    # A header like "id, prompt" shows that the space belongs to the separator.
    spaced = header.is_prose and all(name.startswith(" ") and name == name.rstrip() for name in header.cells[1:])
    grid = _grid(text, separator, strict=True, spaced=spaced)
    if spaced:
        header = header._replace(cells=[name.lstrip() for name in header.cells])
    if head[0].cells[0].startswith(_FENCE):  # pasted from a chat: a fence is no row to pay for
        grid = (record for record in grid if record[0] != head[0].number and record[1] != [_FENCE])
    yield from named_rows(grid, header, "line", "")
