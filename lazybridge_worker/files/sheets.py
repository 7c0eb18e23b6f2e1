"""A sheet of drafts for a colleague to decide, and that sheet as they send it back.

Only `id`, `decision`, `note` and `correction` are taken from it. `text` is compared with the draft, since a decision
is on what the person saw.
"""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import is_zipfile

from lazybridge_worker.codec import digest
from lazybridge_worker.errors import UsageError
from lazybridge_worker.files.cells import cell_text, surveyed
from lazybridge_worker.files.output import check_output, write_records
from lazybridge_worker.files.reading import read_rows
from lazybridge_worker.files.rows import Row, TimeText
from lazybridge_worker.files.xlsx import MAX_CELL_CHARACTERS, Formula, count_sheets, read_every_sheet
from lazybridge_worker.flow.columns import as_key, listed
from lazybridge_worker.flow.display import printable, shortened

FORMATS = (".csv", ".tsv", ".xlsx")
PIECE = MAX_CELL_CHARACTERS // 2  # characters in one cell, of which Excel may count each as two
LONGEST_TASK = 2000
WORDS = dict.fromkeys(("approve", "approved", "accept", "accepted", "yes", "y", "ok"), True)
WORDS |= dict.fromkeys(("reject", "rejected", "no", "n"), False)

COLUMNS = ("row", "stage", "task", "text", "problem", "decision", "note", "correction", "id")
PLACEHOLDERS = ("-", "nan")  # that people and data frames put in a cell for nothing

_ID = re.compile(r"id([0-9a-f]{42,})([0-9a-f]{4})")
_ERROR = re.compile(r"#(?:NAME\?|VALUE!|REF!|DIV/0!|N/A|NUM!|NULL!|SPILL!|ERROR!)|Err:5\d\d")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*+"
_PLAIN_INTEGER = re.compile(r"0|[1-9]\d{0,10}")
_LIKE_A_VALUE = re.compile(rf"(?i:\s*+(?:true|false)\s*+|(?=\D*+\d)(?:[\s\d.,:/%$€£()+-]|{_MONTH}|[ap]m|e){{1,60}}+)")


class Shown(NamedTuple):
    row: int
    stage: str
    task: str
    text: str
    problem: str
    key: str


class Likeness(Enum):
    SAME = auto()
    LOSSY = auto()  # saved in an encoding that turned some characters into question marks
    CHANGED = auto()


class SheetLine(NamedTuple):
    """One that has been filled in."""

    place: str
    key: str
    approves: bool
    note: str
    correction: str | None
    text: Sequence[str]  # its cells, as many as the sheet still has


class Undecided(NamedTuple):
    """A line with only a note."""

    place: str


def has_other_tabs(path: str | os.PathLike[str]) -> bool:
    return is_zipfile(path) and count_sheets(path) > 1


def check_format(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in FORMATS:
        raise UsageError(f"A sheet's name ends with one of {', '.join(FORMATS)}, and {os.fspath(path)!r} does not.")


def write_sheet(path: str | os.PathLike[str], drafts: Iterable[Shown]) -> int:
    """Returns how many it wrote. A long text continues in further columns, in CSV too, or Excel would break its row."""
    check_format(path)
    check_output(path, None)
    is_typed, parts, has_problems, written = Path(path).suffix.lower() == ".xlsx", 1, False, 0

    def cells(draft: Shown) -> list[Any]:
        nonlocal parts, has_problems, written
        pieces = [piece if is_typed or not _is_converted(piece) else f"'{piece}" for piece in _pieces(draft.text)]
        parts, has_problems, written = max(parts, len(pieces)), has_problems or bool(draft.problem), written + 1
        task, problem = (printable(shortened(text, LONGEST_TASK)) for text in (draft.task, draft.problem))
        return [draft.row, draft.stage, task, problem, f"id{draft.key}{digest(draft.key)[:4]}", *pieces]

    with surveyed(map(cells, drafts), lambda *_: None) as rows:
        texts = ["text", *(f"text (part {number})" for number in range(2, parts + 1))]
        columns = ["row", "stage", "task", *texts, *["problem"] * has_problems, "decision", "note", "correction", "id"]
        names = ["row", "stage", "task", "problem", "id", *texts]
        if written:
            records = (dict(zip(names, row, strict=False)) for row in rows)
            write_records(path, columns, records, keeps_fuller=False, to_fill_in=("note", "correction"))
    return written


def _pieces(text: str) -> list[str]:
    text = printable(text)
    return [text[start : start + PIECE] for start in range(0, len(text), PIECE)]


def _is_converted(text: str) -> bool:
    """Whether a spreadsheet would take it for a number, a date or a truth value, and show something else."""
    return bool(_LIKE_A_VALUE.fullmatch(text)) and not _PLAIN_INTEGER.fullmatch(text)


def read_sheet(path: str | os.PathLike[str]) -> Iterator[SheetLine | Undecided | str]:
    """Each line that is filled in, or a sentence that says what is wrong with it."""
    read_workbook = partial(read_every_sheet, needed=("id", "decision"))
    suffix = ".tsv" if Path(path).suffix.lower() == ".txt" else ""  # as Excel names its tab-separated formats
    for row in read_rows(path, ("id", "decision", "note", "correction", "text"), read_workbook, suffix):
        cells = _by_key(row)
        if missing := [name for name in ("id", "decision") if name not in cells]:
            raise UsageError(
                f"{os.fspath(path)!r} has no column {listed(missing[:1])}; its columns are {listed(list(row)[:12])}. "
                "Keep the headings that `review -o` wrote."
            )
        word, correction = _text(cells["decision"]).strip(), "".join(map(_text, _parts(cells, "correction")))
        if (word or correction.strip()) and as_key(_text(cells["id"])) != "id":  # a second header, of pasted sheets
            place = _place(cells)
            try:
                yield _line(cells, place, word, correction)
            except UsageError as problem:
                yield f"{place}: {problem}"
        elif not word and _text(cells.get("note")).strip():
            yield Undecided(_place(cells))


def _by_key(row: Row) -> Row:
    cells: Row = {}
    for name, value in row.items():
        if (key := as_key(name)) in cells and key in ("id", "decision", "note", "correction"):
            raise UsageError(f"Two columns are called {key!r}. Rename one.")
        cells[key] = value
    return cells


def _place(cells: Row) -> str:
    row, stage = (_text(cells.get(name)).strip() for name in ("row", "stage"))
    if not row:
        return f"The line with the id {listed([_text(cells['id'])])}"
    return f"Row {row[:20]}{stage and f' at {listed([stage])}'}"


def _line(cells: Row, place: str, word: str, correction: str) -> SheetLine:
    approves, note = WORDS.get(word.casefold().rstrip(".!")), _written(_text(cells.get("note")))
    if not word:
        raise UsageError("it has a correction but no decision. Write approve, or clear the correction.")
    if approves is None:
        raise UsageError(f"{listed([word])} is no decision. Write approve or reject, or leave the cell empty.")
    match = _ID.fullmatch("".join(_text(cells["id"]).split()).lower().lstrip("'"))
    if not match or digest(match[1])[:4] != match[2]:
        raise UsageError("its id is missing or has been changed. Copy it from the sheet as it was written.")
    if (wanted := "correction" if approves else "note") not in cells and (other := _added_column(cells)):
        raise UsageError(
            f"it has text under {listed([other])}, and the column {wanted!r} is gone. Put that heading back."
        )
    if correction.strip().lower() in PLACEHOLDERS:
        raise UsageError(f"its correction is only {listed([correction])}. To approve the draft, clear that cell.")
    parts = _parts(cells, "correction")
    if correction.strip() and not approves:
        raise UsageError("it is rejected, but has a correction. Approve the correction, or move it to the note.")
    is_evaluated = isinstance(cells.get("note"), Formula) or any(isinstance(each, Formula | TimeText) for each in parts)
    if is_evaluated or any(_ERROR.fullmatch(text.strip()) for text in (note, correction)):
        raise UsageError("the spreadsheet took its note or correction for a formula or a date. Type ' in front of it.")
    if len(_text(parts[-1]).encode("utf-16-le", "surrogatepass")) // 2 == MAX_CELL_CHARACTERS:
        raise UsageError(f"its correction was cut off. Continue it in a column 'correction (part {len(parts) + 1})'.")
    text = [_text(part) for part in _parts(cells, "text")]
    return SheetLine(place, match[1], approves, note, _written(correction) or None, text)


def _added_column(cells: Row) -> str | None:
    filled = (name for name, value in cells.items() if _text(value).strip())
    return next((name for name in filled if name.partition("_part_")[0] not in COLUMNS), None)


def _parts(cells: Row, name: str) -> list[Any]:
    further = takewhile(cells.__contains__, (f"{name}_part_{number}" for number in count(2)))
    parts = [cells.get(name), *(cells[key] for key in further)]
    while len(parts) > 1 and parts[-1] in (None, ""):
        parts.pop()
    return parts


def _text(value: Any) -> str:
    return "" if value is None else cell_text(value)


def _written(text: str) -> str:
    """With plain line ends, and without the apostrophe that keeps a spreadsheet from evaluating it."""
    text = re.sub(r"\r+\n?", "\n", text).strip()
    is_guarded = text.startswith("'") and (text[1:].lstrip()[:1] in tuple("=+-@") or _is_converted(text[1:]))
    return text[1:] if is_guarded else text


def is_copy(correction: str, draft: str) -> bool:
    return _written(printable(draft)) == correction


def likeness(line: SheetLine, draft: str) -> Likeness:
    """Of the text that the person saw. An empty cell shows nothing to the contrary, nor does their own correction."""
    if line.correction and _written("".join(line.text)) == line.correction:
        return Likeness.SAME
    pieces = _pieces(draft)
    found = (
        _likeness(cell, pieces[at] if at < len(pieces) else "") for at, cell in enumerate(line.text) if cell.strip()
    )
    return max(found, key=lambda each: each.value, default=Likeness.SAME)


def _likeness(cell: str, piece: str) -> Likeness:
    cell, piece = (" ".join(unicodedata.normalize("NFC", text).lstrip("' \t\n").split()) for text in (cell, piece))
    if cell == piece:
        return Likeness.SAME
    if _LIKE_A_VALUE.fullmatch(piece):
        with suppress(ValueError):
            return Likeness.SAME if cell.lower() == piece.lower() or float(cell) == float(piece) else Likeness.CHANGED
    lost = {character for character in set(piece) - set(cell) if not character.isascii()}
    without = dict.fromkeys(map(ord, [*lost, "?"]))
    is_lossy = lost and cell.count("?") > piece.count("?") and cell.translate(without) == piece.translate(without)
    return Likeness.LOSSY if is_lossy else Likeness.CHANGED
