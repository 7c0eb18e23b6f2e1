"""A grid of cells as rows: finding the header under a title, and naming each cell. CSV and xlsx share this."""

import re
from collections.abc import Iterable, Iterator, Sequence
from statistics import mode
from typing import Any, NamedTuple

from lazybridge_worker.errors import UsageError
from lazybridge_worker.files.rows import Row, check_distinct
from lazybridge_worker.flow.columns import NO_HEADER, PROMPT, folded, listed, matching, nested

Cells = list[Any]

HEAD_ROWS = 50
"""How many rows, empty ones aside, are looked at to find the header and the separator."""
_MAX_TITLE_ROWS = 10
_WORD = re.compile(r"[A-Za-z]\w*")
_USUAL_NAME = re.compile(
    r"(?i:(?:text|question|query|input|instruction|task|message|content|body|sentence|review|comment|document)s?)"
    r"|[a-z]+(?:_[a-z0-9]+)+"
)


class HeadRow(NamedTuple):
    """One of the first rows that are not empty."""

    number: int
    cells: list[str]
    follows_gap: bool

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def width(self) -> int:
        return max(position for position, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def is_prose(self) -> bool:
        """People put a space after a comma, and programs do not."""
        return any(cell.startswith(" ") for cell in self.cells[1:])


class Header(NamedTuple):
    line: HeadRow
    matches: int
    """How many of the wanted names it has."""


def head_of(grid: Iterable[tuple[int, Cells]]) -> list[HeadRow]:
    head: list[HeadRow] = []
    follows_gap = False
    for number, cells in grid:
        line = HeadRow(number, ["" if cell is None else str(cell) for cell in cells], follows_gap)
        follows_gap = not line.filled
        if line.filled:
            head.append(line)
        if len(head) == HEAD_ROWS:
            break
    return head


def find_header(head: Sequence[HeadRow], wanted: Sequence[str]) -> Header:
    """The row with the wanted names, else a full row that is plainly set apart from a title, else the first."""
    if NO_HEADER in wanted:
        return Header(HeadRow(0, [PROMPT], False), 1)
    candidates = [
        Header(line, _matches(line.cells, wanted))
        for position, line in enumerate(head[: _MAX_TITLE_ROWS + 1])
        if all(_could_be_title(above, line) for above in head[:position])
    ]
    best = max(candidates, key=lambda header: header.matches)
    if best.matches:
        return best
    usual_width = mode(line.width for line in reversed(head))
    for header in candidates:
        if header.line.width >= usual_width:
            padded = len(head[0].cells) >= header.line.width and head[0].filled == 1
            return header if (header.line.follows_gap or padded) and not header.line.is_prose else best
    return best


def _matches(cells: Sequence[str], wanted: Sequence[str]) -> int:
    if not wanted:
        return int(PROMPT in map(folded, cells))
    return sum(bool(matching(cells, name) or nested(cells, name)) for name in wanted)


def check_header(header: Header, head: Sequence[HeadRow]) -> None:
    """A single column's first line is a header if it was asked for, or is plainly a name above rows that are not."""
    if header.matches or header.line.filled > 1:
        return
    below = [line for line in head if line.number > header.line.number]
    name = "".join(header.line.cells).strip()
    if header.line.width > 1 and any(line.filled > 1 for line in below):  # under pandas' unnamed index
        return
    if not _USUAL_NAME.fullmatch(name) or any(_WORD.fullmatch("".join(line.cells).strip()) for line in below):
        raise UsageError(
            f"line {header.line.number}, {listed([name])}, may be a prompt, a title or a header. Name the prompts' "
            f"column with --column (column= in Python), or give --column {NO_HEADER} if every line is a prompt."
        )


def _could_be_title(line: HeadRow, header: HeadRow) -> bool:
    """Keeps a data cell that happens to say "prompt" from turning the rows above it into a title."""
    return (
        line.filled < max(header.filled, 2)
        or (line.is_prose and not header.is_prose)
        or (header.follows_gap and line.filled == 2)  # a label and its value
    )


def named_rows(grid: Iterable[tuple[int, Cells]], header: HeadRow, place: str, empty: str | None) -> Iterator[Row]:
    """The rows under the header. `empty` is what this format has in an empty cell."""
    width = header.width
    names = [cell if cell.strip() else f"column {index}" for index, cell in enumerate(header.cells[:width], 1)]
    unnamed = [name for name, cell in zip(names, header.cells, strict=False) if name != cell]
    check_distinct(map(folded, names))
    for number, cells in grid:
        if number <= header.number or _is_blank(cells):
            continue
        if len(cells) < width:
            cells += [empty] * (width - len(cells))
        elif len(cells) > width and not _is_blank(cells[width:]):
            if not header.number:
                raise UsageError(f"{place} {number} has several cells. Put a header above them.")
            raise UsageError(
                f"{place} {number} has more cells than the header on {place} {header.number}. Name every column, "
                "and quote text that holds the separator. If the file has one column, or a title, give --column."
            )
        row = dict(zip(names, cells, strict=False))
        for name in unnamed:
            if row[name] == empty:  # a margin or a spacer, not a column
                del row[name]
        yield row


def _is_blank(cells: Cells) -> bool:
    for cell in cells:  # noqa: SIM110  (runs for every row, where a generator would cost more than the parsing)
        if cell is not None and (not isinstance(cell, str) or cell.strip()):
            return False
    return True
