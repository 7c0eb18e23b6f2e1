"""The type of a column, as JSON: a scalar's name, [the type of its items], or {a field: its type}."""

from typing import Any, TypeAlias

ColumnType: TypeAlias = "str | list[Any] | dict[str, Any] | None"  # None while nothing is known of it

BOOLEAN, INTEGER, NUMBER, STRING = "boolean", "integer", "number", "string"  # as JSON Schema names them
LONG = "long"  # integers, some of which a float would round
MIXED = "mixed"  # no one type holds its values, so a table has them as text


def type_of(value: Any) -> ColumnType:
    match value:
        case None:
            return None
        case str():
            return STRING
        case bool():
            return BOOLEAN
        case float():
            return NUMBER
        case int() if abs(value) < 2**63:
            return INTEGER if abs(value) <= 2**53 else LONG
        case list():
            items: ColumnType = None
            for item in value:
                items = common(items, type_of(item))
            return MIXED if items == MIXED else [items]
        case dict() if value:
            fields = {name: type_of(item) for name, item in value.items()}
            return MIXED if MIXED in fields.values() else fields
    return MIXED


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
    wider = other if one == INTEGER else one if other == INTEGER else MIXED
    return wider if wider in (NUMBER, LONG) else MIXED
