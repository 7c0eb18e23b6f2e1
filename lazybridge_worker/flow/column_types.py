"""The type of a column, as JSON: a scalar's name, [the type of its items], or {a field: its type}."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TypeAlias

ColumnType: TypeAlias = "str | list[Any] | dict[str, Any] | None"  # None while nothing is known of it

BOOLEAN, INTEGER, NUMBER, STRING = "boolean", "integer", "number", "string"  # as JSON Schema names them
LONG = "long"  # integers, some of which a float would round
MIXED = "mixed"  # no one type holds its values, so a table has them as text
DATE, DATE_TIME = "date", "date-time"  # as JSON Schema names their formats. Values settle which of the next two it is.
LOCAL_TIME, UTC_TIME = "local time", "UTC time"
TIMES = (DATE, DATE_TIME, LOCAL_TIME, UTC_TIME)
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?P<time>[T ]\d\d:\d\d:\d\d(\.\d{1,6}0{0,3})?(Z|[-+][\d:]{4,5})?)?")


def type_of(value: Any, declared: ColumnType = None) -> ColumnType:
    """Text is a date only where one is declared."""
    match value:
        case None:
            return None
        case str():
            return _type_of_time(value) if declared in TIMES else STRING
        case bool():
            return BOOLEAN
        case float():
            return NUMBER
        case int() if abs(value) < 2**63:
            return INTEGER if abs(value) <= 2**53 else LONG
        case list():
            items: ColumnType = None
            for item in value:
                items = common(items, type_of(item, declared[0] if isinstance(declared, list) else None))
            return MIXED if items == MIXED else [items]
        case dict() if value:
            inner = declared if isinstance(declared, dict) else {}
            fields = {name: type_of(item, inner.get(name)) for name, item in value.items()}
            return MIXED if MIXED in fields.values() else fields
    return MIXED


def as_time(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    return moment.astimezone(UTC) if moment.tzinfo else moment


def _type_of_time(text: str) -> str:
    """One that would not come back the same, as with nanoseconds, stays text."""
    with suppress(ValueError, OverflowError):
        if spelled := _ISO.fullmatch(text):
            is_local = as_time(text).tzinfo is None
            return DATE if not spelled["time"] else LOCAL_TIME if is_local else UTC_TIME
    return STRING


def common(one: ColumnType, other: ColumnType) -> ColumnType:
    """The type that holds the values of both, unchanged."""
    if one is None or other is None or one == other:
        return one or other
    if isinstance(one, list) and isinstance(other, list):
        items = common(one[0], other[0])
        return MIXED if items == MIXED else [items]
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        fields = {name: common(one[name], other[name]) for name in one}
        return MIXED if MIXED in fields.values() else fields
    if one in TIMES and other in TIMES:
        settled = {one, other} - {DATE_TIME}
        return settled.pop() if len(settled) == 1 else LOCAL_TIME if UTC_TIME not in settled else MIXED
    wider = other if one == INTEGER else one if other == INTEGER else MIXED
    return wider if wider in (NUMBER, LONG) else MIXED
