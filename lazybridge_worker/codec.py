"""JSON and hashes that carry any Python string, lone surrogates included."""

import json
from hashlib import blake2b
from typing import Any

import orjson


def dumps(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:  # a lone surrogate, which only an escape can spell
        return json.dumps(value, separators=(",", ":")).encode()


def loads(data: bytes | str) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return json.loads(data)


def digest(*parts: Any) -> str:
    """96 bits that name these JSON values. Checkpoints are found by it, so it must never change."""
    return blake2b(dumps(parts), digest_size=12).hexdigest()
