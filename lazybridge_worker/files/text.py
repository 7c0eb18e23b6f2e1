"""A file's bytes as lines of text."""

from collections.abc import Iterator
from functools import partial
from io import TextIOWrapper
from itertools import islice
from typing import BinaryIO, TextIO

from lazybridge_worker.files.rows import MAX_ROW_BYTES, Row, check_size
from lazybridge_worker.flow.columns import PROMPT

# Left to choose among all encodings, the detector takes short Western files for rare ones.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "mac-roman", "cp1250", "cp1251", "cp932", "gb18030", "cp949"),
)
_SAMPLE_LINES, _SAMPLE_LINE_BYTES = 100, 1024


def as_text(file: BinaryIO) -> TextIO:
    import chardet

    encoding = chardet.detect(_sample(file), include_encodings=_ENCODINGS)["encoding"]
    file.seek(0)
    return TextIOWrapper(file, encoding or "utf-8", newline="")


def _sample(file: BinaryIO) -> bytes:
    """The lines that tell encodings apart. The first accent may come after a million plain rows."""
    start = file.read(_SAMPLE_LINE_BYTES)
    if b"\0" in start:  # UTF-16 and -32 cannot be cut into lines by the byte
        return start
    file.seek(0)
    pieces = iter(partial(file.readline, _SAMPLE_LINE_BYTES), b"")
    return b"".join(islice((piece for piece in pieces if not piece.isascii()), _SAMPLE_LINES))


def lines(text: TextIO) -> Iterator[str]:
    """Every line from the top, with its ending. A line over the limit is refused without being read whole."""
    text.seek(0)
    for number, line in enumerate(iter(partial(text.readline, MAX_ROW_BYTES + 1), ""), 1):
        check_size(line, "line", number)
        yield line


def read_text(text: TextIO) -> Iterator[Row]:
    for line in lines(text):
        if not line.isspace():
            yield {PROMPT: line.rstrip("\r\n")}
