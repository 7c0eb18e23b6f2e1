"""Typed values as text and back. A checkpoint names a type; it never holds code, and nothing is imported for it."""

import json
import re
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from lazybridge_worker.codec import digest
from lazybridge_worker.errors import StageError

PLAIN = "json"
_PLAIN_TYPES = (dict, list, int, float, bool, type(None))
_adapters: dict[str, TypeAdapter[Any]] = {}


@cache
def kind_of(annotation: Any) -> str:
    """A name for the type that is the same in every process. Raises PydanticUserError if it has no JSON form."""
    adapter = adapter_of(annotation)
    name = annotation.__name__ if isinstance(annotation, type) else re.sub(r"[\w<>]+\.", "", repr(annotation))
    kind = f"{name}#{digest(adapter.json_schema())[:8]}"
    _adapters[kind] = adapter
    return kind


@cache
def adapter_of(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def encode(value: Any, declared: str = "") -> tuple[str, str]:
    """A value's text and kind. `declared` is the kind that a return annotation promised."""
    if type(value) is str:
        return value, ""
    if value is None:
        return "", PLAIN
    if declared:
        with suppress(ValueError):
            return _adapters[declared].dump_json(value, by_alias=True, warnings="error").decode(), declared
    try:
        if type(value) in _PLAIN_TYPES:
            return json.dumps(value, ensure_ascii=False, default=_plain), PLAIN
        annotation: Any = type(value)
        kind = kind_of(annotation)
        return _adapters[kind].dump_json(value, by_alias=True).decode(), kind
    except (PydanticUserError, ValueError, TypeError) as error:
        if isinstance(value, str):
            return str(value), ""
        message = f"A {type(value).__name__} cannot be checkpointed. Return text, JSON values or a pydantic model."
        raise StageError("TypeError", message) from error


def _plain(value: Any) -> Any:
    return adapter_of(Any).dump_python(value, mode="json", by_alias=True)


def decode(text: str, kind: str) -> Any:
    """The value again. If its type is not defined in this process, or has changed since, it is plain JSON."""
    if not kind:
        return text
    if not text:
        return None
    if kind != PLAIN and (adapter := _adapters.get(kind) or _find(kind)):
        with suppress(ValueError):
            return adapter.validate_json(text, by_alias=True, by_name=True)
    return json.loads(text)


@cache
def _find(kind: str) -> TypeAdapter[Any] | None:
    """Look among the loaded modules, for a type that a function returned without declaring it."""
    name = kind.partition("#")[0]
    for module in list(sys.modules.values()):
        candidate = getattr(module, "__dict__", {}).get(name)
        with suppress(PydanticUserError):
            if isinstance(candidate, type) and kind_of(candidate) == kind:
                return _adapters[kind]
    return None
