"""The columns that a declared type makes, read from its JSON Schema."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from lazybridge_worker.flow.column_types import (
    BOOLEAN,
    DATE,
    DATE_TIME,
    INTEGER,
    MIXED,
    NUMBER,
    STRING,
    ColumnType,
    common,
)
from lazybridge_worker.flow.payloads import json_schema_of

Schema = Mapping[str, Any]
Path = tuple[str, ...]


class Declared(NamedTuple):
    """A type, as a part of the schema that holds its definitions."""

    part: Any
    schema: Schema

    @classmethod
    def of(cls, kind: str) -> "Declared":
        schema = json_schema_of(kind)
        return cls(schema, schema)

    def fields(self) -> list[tuple[Path, ColumnType]]:
        return [(path, found) for path, found in _flattened(self.part, self.schema, (), ()) if path]

    def items(self) -> list["Declared"]:
        """Empty unless it may be a list."""
        choices = _choices(self.part, self.schema)
        return [Declared(choice["items"], self.schema) for choice in choices if "items" in choice]

    def has_fields(self) -> bool:
        """It, or its items."""
        return any(each.fields() for each in (self, *self.items()))

    def with_sets_sorted(self, value: Any) -> Any:
        """A JSON value of this type. Equal sets are otherwise written in any order."""
        for choice in _choices(self.part, self.schema):
            if isinstance(value, list) and "items" in choice:
                value = list(map(Declared(choice["items"], self.schema).with_sets_sorted, value))
                value = sorted(value, key=repr) if choice.get("uniqueItems") else value
            elif isinstance(value, dict) and choice.get("type") == "object":
                parts, others = choice.get("properties", {}), choice.get("additionalProperties")
                types = {name: Declared(parts.get(name, others), self.schema) for name in value}
                value = {name: types[name].with_sets_sorted(each) for name, each in value.items()}
        return value


def _choices(part: Any, schema: Schema) -> Iterator[Schema]:
    """The members of a union, other than null."""
    if not isinstance(part, Mapping):  # `true` stands for any value
        yield {}
    elif "$ref" in part:
        yield schema.get("$defs", {}).get(part["$ref"].rpartition("/")[2], {})
    elif members := part.get("anyOf") or part.get("oneOf"):
        for member in members:
            yield from _choices(member, schema)
    elif part.get("type") != "null":
        yield part


def _flattened(part: Any, schema: Schema, path: Path, around: Sequence[Schema]) -> Iterator[tuple[Path, ColumnType]]:
    """A model inside itself, which is one of those `around` it, is a single value."""
    for choice in _choices(part, schema):
        if choice.get("properties") and choice not in around:
            for name, inner in choice["properties"].items():
                yield from _flattened(inner, schema, (*path, name), (*around, choice))
        else:
            yield path, _type(choice, schema, around)


def _type(part: Any, schema: Schema, around: Sequence[Schema]) -> ColumnType:
    def of(choice: Schema) -> ColumnType:
        if choice.get("format") in (DATE, DATE_TIME):
            return str(choice["format"])
        if choice.get("type") in (BOOLEAN, INTEGER, NUMBER, STRING):
            return str(choice["type"])
        if choice in around or "prefixItems" in choice:
            return MIXED
        if "items" in choice:
            items = _type(choice["items"], schema, (*around, choice))
            return MIXED if items == MIXED else [items]
        fields = {name: _type(inner, schema, (*around, choice)) for name, inner in choice.get("properties", {}).items()}
        return fields if fields and MIXED not in fields.values() else MIXED

    return reduce(common, map(of, _choices(part, schema)), None)
