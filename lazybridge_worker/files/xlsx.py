"""Excel workbooks, in and out."""

import os
import re
import warnings
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime, time
from typing import Any, BinaryIO
from zipfile import BadZipFile

from lazybridge_worker.errors import UsageError
from lazybridge_worker.files.cells import cell_text, surveyed
from lazybridge_worker.files.rows import Row, check_size, json_value
from lazybridge_worker.files.tables import Cells, Header, check_header, find_header, head_of, named_rows
from lazybridge_worker.flow.columns import as_key

MAX_CELL_CHARACTERS = 32_767
MAX_SHEET_ROWS = 1_048_576
_MAX_EXACT_INTEGER = 10**15 - 1  # Excel keeps 15 digits

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
# The format spells a carriage return _x000D_, so text that looks like such a code needs its underscore spelled too.
_NEEDS_CODE = re.compile("\r|_(?=x[0-9A-Fa-f]{4}[_\r])")
_CODE = re.compile("_x(00[01][0-9A-Fa-f]|005[Ff])_")


class Formula(str):
    """A cell's formula, in place of a value that is not text or was never worked out."""


def read_xlsx(file: BinaryIO, wanted: Sequence[str]) -> Iterator[Row]:
    """The rows of the first visible sheet that has the wanted columns, or else any rows."""
    with _workbook(file) as book:
        if tables := _tables(book, wanted):
            sheet, header, head = max(tables, key=lambda table: (table[1].matches, _has_rows(*table[:2])))
            check_header(header, head)
            yield from named_rows(_grid(sheet), header.line, "row", None)


def read_every_sheet(file: BinaryIO, wanted: Sequence[str], needed: Collection[str]) -> Iterator[Row]:
    """For a workbook that a person has filled in: the rows of all the visible sheets that have the needed columns."""
    with _workbook(file) as book, _workbook(file, values=False) as formulas:
        tables = [
            (sheet, header)
            for sheet, header, _ in _tables(book, wanted)
            if {as_key(str(cell)) for cell in header.line[1]}.issuperset(needed)
        ]
        for sheet, header in tables:
            yield from named_rows(_grid_with_formulas(sheet, formulas[sheet.title]), header.line, "row", None)
    if not tables:  # whoever reads these can say what they lack
        yield from read_xlsx(file, wanted)


def count_sheets(path: str | os.PathLike[str]) -> int:
    with open(path, "rb") as file, _workbook(file) as book:
        return len(book.sheetnames)


@contextmanager
def _workbook(file: BinaryIO, values: bool = True) -> Iterator[Any]:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
            book = openpyxl.load_workbook(file, read_only=True, data_only=values)
        with closing(book):
            yield book
    except UsageError:
        raise
    except (BadZipFile, zlib.error, OSError, LookupError, SyntaxError, TypeError, ValueError):
        raise UsageError("it is not a readable workbook. Save it again as .xlsx, with no password.") from None


def _tables(book: Any, wanted: Sequence[str]) -> list[tuple[Any, Header, Any]]:
    visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
    return [(sheet, find_header(head, wanted), head) for sheet in visible if (head := head_of(_grid(sheet)))]


def _has_rows(sheet: Any, header: Header) -> bool:
    return any(number > header.line[0] and any(cells) for number, cells in _grid(sheet))


def _grid(sheet: Any) -> Iterator[tuple[int, Cells]]:
    sheet.reset_dimensions()  # some programs state a wrong size, which would cut rows off
    for number, values in enumerate(sheet.values, 1):
        cells = [_read_cell(value) for value in values]
        check_size("".join(map(str, cells)), "row", number)
        yield number, cells


def _grid_with_formulas(sheet: Any, formulas: Any) -> Iterator[tuple[int, Cells]]:
    for each in sheet, formulas:
        each.reset_dimensions()
    for number, rows in enumerate(zip(sheet.rows, formulas.rows, strict=True), 1):
        cells = [
            Formula(typed.value) if typed.data_type == "f" and saved.data_type in "nb" else _read_cell(saved.value)
            for saved, typed in zip(*rows, strict=True)
        ]
        check_size("".join(map(str, cells)), "row", number)
        yield number, cells


def _read_cell(value: Any) -> Any:
    if isinstance(value, str):
        return _CODE.sub(lambda match: chr(int(match[1], 16)), value)
    if isinstance(value, datetime) and value.time() == time.min:  # how a workbook stores a plain date
        value = value.date()
    return json_value(value)


def write_xlsx(file: BinaryIO, columns: Sequence[str], records: Iterable[Row], as_text: Collection[str] = ()) -> None:
    """What does not fit a cell continues in the next columns, and what does not fit a sheet on the next sheet.

    A spreadsheet keeps what is typed into the columns `as_text`, where it would turn 15% into 0.15.
    """
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    spans = [1] * len(columns)

    def note(position: int, pieces: Cells) -> None:
        spans[position] = max(spans[position], len(pieces))

    def append(sheet: Any, row: Iterable[Cells]) -> None:
        values = [value for pieces, span in zip(row, spans, strict=True) for value in _padded(pieces, span)]
        cells = [WriteOnlyCell(sheet, value) for value in values]
        for cell in cells:
            if cell.data_type in ("f", "e"):  # text that was taken for a formula or an error
                cell.data_type, cell.quotePrefix = "s", True
        for column in as_text:
            cells[sum(spans[: columns.index(column)])].number_format = "@"
        sheet.append(cells)

    def new_sheet(title: str) -> Any:
        sheet = book.create_sheet(title)
        sheet.freeze_panes = "A2"
        append(sheet, map(_headings, columns, spans))
        return sheet

    with surveyed(([_pieces(record.get(column)) for column in columns] for record in records), note) as rows:
        sheet = new_sheet("Results")
        for index, row in enumerate(rows):
            full_sheets, position = divmod(index, MAX_SHEET_ROWS - 1)
            if full_sheets and not position:
                sheet = new_sheet(f"Results {full_sheets + 1}")
            append(sheet, row)
    book.save(file)


def _padded(pieces: Cells, span: int) -> Cells:
    return pieces + [None] * (span - len(pieces))


def _headings(column: str, span: int) -> Cells:
    return [_coded(cell_text(f"{column} (part {n + 1})" if n else column, _NOT_IN_XML)) for n in range(span)]


def _coded(text: str) -> str:
    return _NEEDS_CODE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _pieces(value: Any) -> Cells:
    """The cells that one value needs."""
    if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) <= _MAX_EXACT_INTEGER):
        return [value]
    text, start, pieces = cell_text(value, _NOT_IN_XML), 0, []
    while piece := text[start : start + MAX_CELL_CHARACTERS]:
        # An emoji counts as two characters and a code as seven.
        while (excess := len(_coded(piece).encode("utf-16-le")) // 2 - MAX_CELL_CHARACTERS) > 0:
            piece = piece[: -max(1, excess // 7)]
        pieces.append(_coded(piece))
        start += len(piece)
    return pieces
