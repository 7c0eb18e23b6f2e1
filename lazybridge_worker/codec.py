"""JSON and hashes that carry any Python string, lone surrogates included."""

import json
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any, TypeVar

import orjson
from pydantic_core import from_json

T = TypeVar("T")


def dumps(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:  # a lone surrogate, which only an escape can spell
        return json.dumps(value, separators=(",", ":")).encode()


def dumps_to_keep(value: Any) -> bytes:
    """orjson's own buffer is many times larger than what it holds."""
    return bytes(memoryview(dumps(value)))


def loads(data: bytes | str) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return json.loads(data)


def loads_exactly(text: str) -> Any:
    """For users' data. `loads` rounds integers of over 64 bits."""
    try:
        return from_json(text, cache_strings=False)
    except (ValueError, TypeError):  # a lone surrogate, or very deep nesting
        return json.loads(text)


def from_fields(kind: type[T], fields: Mapping[str, Any]) -> T:
    """A dataclass or named tuple from a JSON object. Fields that it does not know are a later release's."""
    known = kind.__annotations__
    if fields.keys() <= known.keys():
        return kind(**fields)
    return kind(**{name: value for name, value in fields.items() if name in known})


def digest(*parts: Any) -> str:
    """96 bits that name these JSON values. Checkpoints are found by it, so it must never change."""
    return blake2b(dumps(parts), digest_size=12).hexdigest()
