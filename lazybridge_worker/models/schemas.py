"""Turns a JSON schema into the strict form that servers can hold an answer to, where that keeps its meaning.

Rules that a server may not know are left out. The prompt still states them, and validation still applies them.
"""

import json
import re
from functools import lru_cache
from typing import NamedTuple

from lazybridge_worker.flow.reasoning import without_reasoning
from lazybridge_worker.models.dialect import Json

BOUNDS = ("minimum", "maximum", "minItems", "maxItems")
NOT_STRICT = {"allOf", "not", "if", "prefixItems", "patternProperties", "propertyNames"}
JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
WRAPPER = "output"
WRAPPED = re.compile(rf'(?:```\w*\s+)?\{{\s*"{WRAPPER}"\s*:(.*)\}}(?:\s*```)?', re.DOTALL)


class Strict(NamedTuple):
    schema: Json
    wrapped: bool  # servers want an object, so anything else is asked for as the one field of one

    def answer_in(self, text: str) -> str:
        """A server that ignores the schema answers as the prompt says, with no wrapper."""
        if self.wrapped and (inside := WRAPPED.fullmatch(without_reasoning(text).strip())):
            try:
                json.loads(inside[1])
            except (ValueError, RecursionError):
                return text
            return inside[1].strip()
        return text


class _NoStrictForm(Exception):
    pass


@lru_cache(maxsize=256)
def strict_form(text: str, with_bounds: bool) -> Strict | None:
    schema, kept = json.loads(text), ("description", *(BOUNDS if with_bounds else ()))
    definitions = schema.get("$defs", {})
    if "$ref" in schema:  # as that of a recursive model is
        schema = definitions.get(schema["$ref"].rpartition("/")[2], {})
    wrapped = schema.get("type") != "object"
    if wrapped and any(WRAPPER in each.get("properties", ()) for each in definitions.values()):
        return None  # an answer with no wrapper could pass for one with it
    try:
        root = _strict({"properties": {WRAPPER: schema}, "required": [WRAPPER]} if wrapped else schema, kept)
        strict_definitions = {name: _strict(each, kept) for name, each in definitions.items()}
    except _NoStrictForm:
        return None
    return Strict(root | {"$defs": strict_definitions} if definitions else root, wrapped)


def _strict(rule: object, kept: tuple[str, ...]) -> Json:
    if not isinstance(rule, dict) or not NOT_STRICT.isdisjoint(rule):
        raise _NoStrictForm
    extras = {name: rule[name] for name in kept if name in rule}
    match rule:
        case {"$ref": reference}:
            return {"$ref": reference}
        case {"anyOf": choices} | {"oneOf": choices}:
            return {"anyOf": [_strict(choice, kept) for choice in choices], **extras}
        case {"const": value}:
            return _one_of([value]) | extras
        case {"enum": values}:
            return _one_of(values) | extras
        case {"properties": fields} if fields and not rule.get("additionalProperties"):
            if not all(name in rule.get("required", ()) or _can_say_nothing(each) for name, each in fields.items()):
                raise _NoStrictForm
            properties = {name: _strict(each, kept) for name, each in fields.items()}
            closed = {"required": list(fields), "additionalProperties": False}
            return {"type": "object", "properties": properties, **closed, **extras}
        case {"type": "array", "items": item}:
            return {"type": "array", "items": _strict(item, kept), **extras}
        case {"type": kind} if kind in JSON_TYPES.values():
            return {"type": kind, **extras}
    raise _NoStrictForm  # a dict, or Any: in strict form it could only be empty


def _can_say_nothing(field: object) -> bool:
    """Every field becomes required. That would have the model invent one that a factory should fill, such as an id."""
    return isinstance(field, dict) and ("default" in field or field.get("type") == "array")


def _one_of(values: list[object]) -> Json:
    by_type: dict[str, list[object]] = {}
    for value in values:
        if type(value) not in JSON_TYPES:
            raise _NoStrictForm
        by_type.setdefault(JSON_TYPES[type(value)], []).append(value)
    choices = [{"type": kind} if kind == "null" else {"type": kind, "enum": each} for kind, each in by_type.items()]
    return choices[0] if len(choices) == 1 else {"anyOf": choices}
