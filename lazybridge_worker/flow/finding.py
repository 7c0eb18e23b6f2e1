"""Finding the JSON that a model meant among its other words, in one pass. In doubt it raises, and says why."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from lazybridge_worker.flow.reasoning import without_reasoning

MAX_NESTING = 100
FENCE = "```"
NEARBY = 40  # characters on each side of a value that show how it stands in the text

_OPENING = re.compile(r"[{\[]")
_STRING_OR_BRACKET = re.compile(r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?|[{}\[\]]')
_STARTS_AS_JSON = re.compile(r"""\{\s*+(?:["'/]|\w++\s*+:)|\[\s*+["'{\[]|\[\s*+-?[\d.]++\s*+,""")
_LANGUAGE = re.compile(r"\A(?:json\b|\w+\n)", re.IGNORECASE)
# Every escape is matched, so that the second half of `\\` is never taken for the start of one.
_ESCAPE = re.compile(
    r"\\(?:([bfr][a-z]+|(?:text[a-z]*|times|theta|tanh?|tau|top?|tfrac|tilde|triangle|therefore"
    r"|neq|neg|nabla|notin|nu)(?![A-Za-z]))|.)"
)


class NoJSON(ValueError):
    """The text holds no JSON of the kind wanted, whole or broken."""


class _Span(NamedTuple):
    """A pair of brackets that no others enclose."""

    text: str
    before: str
    after: str

    @property
    def is_fenced(self) -> bool:
        opened = self.before.rstrip().lower().removesuffix("json").rstrip(" ").endswith(FENCE)
        return opened and self.after.lstrip().startswith(FENCE)

    def read(self) -> Any:
        value = _load(self.text)
        if self.before.rstrip().endswith('":') or re.match(r'\s*,\s*"', self.after):
            raise ValueError("The JSON is broken: its brackets do not pair up.")
        return value

    def is_aside(self, value: Any) -> bool:
        """Whether it may be a citation, an index or a check box, and so is no answer."""
        before, after = self.before.rpartition("\n")[2], self.after.partition("\n")[0]
        if self.is_fenced or not (before + after).strip(" \t\r`*"):
            return False
        if isinstance(value, list) and (before[-1:].isalnum() or before.endswith("]")):
            return True
        if not all(type(item) is int and (len(value) == 1 or 0 <= item < 1000) for item in value):
            return False
        return len(value) == 1 or not before.rstrip(" `*").endswith(":") or bool(after.strip(" \r.`*"))


def find_json(reply: str, fits: Callable[[Any], bool]) -> Any:
    """The one value in the reply that `fits`. If none does, the likeliest, so that the caller can say what is wrong.

    Raises ValueError, worded for the model, if the JSON is broken, absent, or could be either of two values.
    """
    text = without_reasoning(reply).strip()
    if text.startswith('"') and _STRING_OR_BRACKET.fullmatch(text) and text.endswith('"'):
        return _load(text)
    found, broken = _bracketed(text)
    fitting = [(span, value) for span, value in found if fits(value)]
    if fitting:
        span, value = fitting[0]
        for other, error in broken:
            if other.is_fenced or not span.is_fenced:  # else it is a remark on the answer
                raise error
        _require_one([each for _, each in fitting] + [each for _, each in found if _share_keys(each, value)])
        return value
    if broken and (text.startswith(("{", "[")) or FENCE in text or not fits(text)):
        raise broken[0][1]
    bare = [_bare(block.strip(), fits) for block in _fenced(text)]
    if words := [value for value in bare if fits(value)] or [value for value in [_bare(text, fits)] if fits(value)]:
        _require_one(words)
        return words[0]
    if found:
        return max(found, key=lambda each: len(each[0].text))[1]
    for span in _spans(text):
        if span.is_fenced or span.text == text:
            span.read()
    if bare or len(text.split()) == 1:
        return bare[0] if bare else _bare(text, fits)
    raise NoJSON("It is neither JSON nor an allowed value. Reply with the JSON alone.")


def _bracketed(text: str) -> tuple[list[tuple[_Span, Any]], list[tuple[_Span, ValueError]]]:
    """The objects and arrays that may be the answer, and those that are broken."""
    found, broken = [], []
    for span in _spans(text):
        try:
            value = span.read()
        except ValueError as error:
            if _STARTS_AS_JSON.match(span.text):
                broken.append((span, error))
        else:
            if not span.is_aside(value):
                found.append((span, value))
    return found, broken


def _spans(text: str) -> Iterator[_Span]:
    """One that is never closed runs to the end, so that nothing inside it is taken for the whole."""
    end = 0
    while opening := _OPENING.search(text, end):
        start, end, depth = opening.start(), len(text), 0
        for token in _STRING_OR_BRACKET.finditer(text, start):
            depth += (token[0] in "{[") - (token[0] in "}]")
            if depth > MAX_NESTING:
                raise ValueError(f"The JSON is nested more than {MAX_NESTING} levels deep.")
            if not depth:
                end = token.end()
                break
        yield _Span(text[start:end], text[max(0, start - NEARBY) : start], text[end : end + NEARBY])


def _fenced(text: str) -> list[str]:
    """The fenced blocks that hold a word or a number."""
    blocks = (_LANGUAGE.sub("", block, count=1).strip() or block for block in text.split(FENCE)[1:-1:2])
    return [block for block in blocks if not _OPENING.match(block)]


def _bare(text: str, fits: Callable[[Any], bool]) -> Any:
    """`1` is a number, unless only the text "1" fits."""
    if not _OPENING.match(text):
        with suppress(ValueError):
            value = _load(text)
            return text if not fits(value) and fits(text) else value
    return text


def _load(text: str) -> Any:
    for escape in _ESCAPE.finditer(text):
        if escape[1]:
            raise ValueError(
                f"In JSON, {escape[0][:20]} starts with a control character. "
                f"Write a backslash as two: \\{escape[0][:20]}. If the control character is meant, use a \\u escape."
            )
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - NEARBY) : error.pos + 10]
        raise ValueError(f"The JSON is broken. {error}, near: {near}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    for name, value in pairs:
        if fields[name] is not value and fields[name] != value:
            raise ValueError(f"The JSON gives {name!r:.80} twice, with different values.")
    return fields


def _share_keys(one: Any, other: Any) -> bool:
    """If so, the one that does not fit may be the real answer, and the other an example."""
    return isinstance(one, dict) and isinstance(other, dict) and any(name in other for name in one)


def _require_one(values: list[Any]) -> None:
    if any(value is not values[0] and value != values[0] for value in values):
        raise ValueError("It holds several JSON values that could be the answer. Reply with just one.")
