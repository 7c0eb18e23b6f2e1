"""One pair of braces in a template: what it asks for, and the text that a value gives it. Only JSON is reached into."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from lazybridge_worker.flow.columns import listed, matching, nested

KEY = r"[^\W\d][\w-]*+"
_PLACE = re.compile(r"""\.(\w++)|\[(?:'([^']*+)'|"([^"]*+)"|(?P<bare>[^\[\]'":]++))\]""")
_INDEX = re.compile(r"-?[0-9]{1,9}")
# Python's format spec, with few digits: a width or a precision must not build a huge prompt.
_SPEC = (
    r"(?:[^\s'\"]?[<>^=])?(?:[+-]| (?=,?\.[0-9]+[eEfF%]))?#?0?[0-9]{0,3}[,_]?"
    r"(?:\.[0-9]{1,2}[eEfFgG%]|\.[0-9]{1,6}s?|[bdoxXeEfFgG%s])?"
)
_FIELD = re.compile(rf"\{{ *+(?P<key>{KEY})(?P<path>(?:{_PLACE.pattern})*)(?::(?P<spec>{_SPEC}))? *\}}")
_NUMBER = re.compile(r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]{1,3})?")
_FOR_TEXT = re.compile(r"(?:.?[<>^][0-9]*|[1-9][0-9]*)?(?P<precision>\.[0-9]+)?s?")


class Unfilled(Exception):
    """The value does not have what the braces ask for. Its message ends a sentence."""


class Field(NamedTuple):
    written: str  # with its braces
    key: str
    path: tuple[str | int, ...]
    spec: str

    @staticmethod
    def parse(written: str) -> "Field | None":
        match = _FIELD.fullmatch(written)
        if match is None or (match["spec"] is not None and not _is_spec(match["spec"])):
            return None
        path = [_key_or_index(place) for place in _PLACE.finditer(match["path"])]
        whole = re.match(r"\.output\b", match["path"])  # `{key.output}` is `{key}`
        return Field(written, match["key"], tuple(path[1:] if whole else path), match["spec"] or "")

    @property
    def may_be_text(self) -> bool:
        """Code and prose have `{ x }` and `{width:50%}` too, so those are filled only where the key is known."""
        if self.spec:
            return not re.search(r"\.[0-9]+[eEfFgG%]$", self.spec)
        return self.written[1] == " " or self.written[-2] == " "

    def of(self, text: str) -> str:
        if self.path:
            text = as_text(reach(_parsed(text), self.path))
        return _formatted(text, self.spec) if self.spec else text


def as_text(value: Any) -> str:
    """A named input's value, as a template shows it."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _key_or_index(place: re.Match[str]) -> str | int:
    text = "".join(place.groups(""))
    return int(text) if place["bare"] and _INDEX.fullmatch(text) else text


def _is_spec(spec: str) -> bool:
    """A bare width is not taken for one, since `{score:5}` is more often an example of a reply."""
    if spec and not re.fullmatch(r"0|[1-9][0-9]*", spec):
        for sample in (1, 1.0, ""):
            with suppress(ValueError):
                format(sample, spec)
                return True
    return False


def cell_at(cells: Mapping[str, Any], column: str) -> Any:
    """A row's value, which may be inside a column, as `body.input` is. Raises Unfilled if it has none."""
    if column in cells:
        return cells[column]
    for name in matching(cells, column):  # lines of JSON need not all spell a key alike
        return cells[name]
    if inside := nested(cells, column):
        outer = cells[inside[0]]
        return reach(_parsed(outer) if isinstance(outer, str) else outer, inside[1])
    raise Unfilled(f"its columns are {listed(cells)}")


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Unfilled(f"{listed([text])} is not a list or an object in JSON") from None


def reach(value: Any, path: Iterable[str | int]) -> Any:
    for place in path:
        if isinstance(value, dict):
            if str(place) not in value:
                raise Unfilled(f"there is no field {place!r} among {listed(list(value)[:20]) or 'none'}")
            value = value[str(place)]
        elif isinstance(value, list) and _INDEX.fullmatch(str(place)):
            if not -len(value) <= int(place) < len(value):
                raise Unfilled(f"there is no item {place} in a list of {len(value)}")
            value = value[int(place)]
        else:
            raise Unfilled(f"there is no {place!r} in {listed([as_text(value)])}")
    return value


def _formatted(text: str, spec: str) -> str:
    """A cell of a CSV is text whatever it holds, so the spec decides whether it is read as a number."""
    digits, for_text = text.strip(), _FOR_TEXT.fullmatch(spec)
    is_number = _NUMBER.fullmatch(digits)
    if for_text and not (is_number and for_text["precision"] and not spec.endswith("s")):
        return format(text, spec)
    if is_number:
        with suppress(ValueError, OverflowError):
            return format(int(digits), spec)
        with suppress(ValueError, OverflowError):
            number = float(digits)
            if math.isfinite(number):
                return format(int(number) if spec[-1] in "bdoxX" and number.is_integer() else number, spec)
    raise Unfilled(f"{listed([text])} is not a number that '{spec}' can show")
