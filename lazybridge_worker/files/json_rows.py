"""JSONL and JSON arrays. The standard parser reads both, because orjson rounds huge integers."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any, TextIO

from lazybridge_worker.errors import UsageError
from lazybridge_worker.files.rows import MAX_ROW_BYTES, Row, check_distinct, check_size, json_value
from lazybridge_worker.files.text import lines
from lazybridge_worker.flow.columns import PROMPT

_CHUNK_CHARACTERS = 64 * 1024
_SPACE = re.compile(r"\s*")


def _object(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        check_distinct(name for name, _ in pairs)
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=lambda name: json_value(float(name)))


def _row(value: Any, line: int) -> Row:
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {PROMPT: value}
    raise UsageError(f'line {line} holds neither an object nor a string. Write each row like {{"prompt": "..."}}.')


def _malformed(line: int, error: Exception) -> UsageError:
    if isinstance(error, json.JSONDecodeError):
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        return UsageError(f"line {line} is not valid JSON ({reason}). Repair or remove it.")
    return UsageError(f"line {line} cannot be read: {error}")


def read_jsonl(text: TextIO) -> Iterator[Row]:
    for number, line in enumerate(lines(text), 1):
        if line := line.strip().removeprefix("\ufeff"):  # files joined with cat keep their byte-order marks
            try:
                value, end = _DECODER.raw_decode(line)
                if end < len(line):
                    raise json.JSONDecodeError("Extra data", line, end)
            except (ValueError, RecursionError) as error:
                raise _malformed(number, error) from None
            if row := _row(value, number):
                yield row


class _Window:
    """The part of a JSON document that is being parsed. Streaming parsers alter huge integers and lone surrogates."""

    def __init__(self, text: TextIO) -> None:
        text.seek(0)
        self._text, self._buffer, self._start = text, "", 0
        self.line = 1

    def _extend(self) -> bool:
        unread = self._buffer[self._start :]
        more = self._text.read(max(_CHUNK_CHARACTERS, len(unread)))
        self._buffer, self._start = unread + more, 0
        return bool(more)

    def _advance(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._start, end)
        self._start = end

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            if space := _SPACE.match(self._buffer, self._start):
                self._advance(space.end())
            if self._start < len(self._buffer) or not self._extend():
                return self._buffer[self._start : self._start + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._start += found
        return found

    def value(self, item: int) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._start)
            except json.JSONDecodeError as error:
                line = self.line + self._buffer.count("\n", self._start, error.pos)
                # An item that the window cuts short looks malformed, so read on as far as a row may reach.
                if len(self._buffer) - self._start > MAX_ROW_BYTES:
                    reached = len(self._buffer) if error.msg.startswith("Unterminated") else error.pos
                    check_size(self._buffer[self._start : reached], "item", item)
                elif self._extend():
                    continue
                raise _malformed(line, error) from None
            except (ValueError, RecursionError) as error:
                raise _malformed(self.line, error) from None
            check_size(self._buffer[self._start : end], "item", item)
            self._advance(end)
            return value


def read_json(text: TextIO) -> Iterator[Row]:
    window = _Window(text)
    if not window.take("["):
        if window.peek():
            window.value(1)
            if not window.peek():
                raise UsageError('it is not an array of rows. Write [{"prompt": "..."}, ...], or a .jsonl file.')
        yield from read_jsonl(text)  # pandas and Spark save JSONL under this extension
        return
    for item in count(1):
        if window.take("]"):
            break
        if item > 1 and not window.take(","):
            raise UsageError(f"line {window.line} lacks a comma or the closing bracket. Is the file complete?")
        if row := _row(window.value(item), window.line):
            yield row
    if window.peek():
        raise UsageError(f"line {window.line} goes on after the array's end. Put all rows in one array.")
