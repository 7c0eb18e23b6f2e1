"""The fields and headers that a user adds to every request."""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any

from pydantic import Field

from lazybridge_worker.errors import UsageError
from lazybridge_worker.models.dialect import Json, without_none
from lazybridge_worker.options import Must
from lazybridge_worker.settings import keep_unshown

Body = Annotated[Mapping[str, Any], Must("a dict of JSON values", secret=True)]
Headers = Annotated[
    Mapping[Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")], Annotated[str, Field(pattern=r"^[ -~]*$")]],
    Must("a dict of header names and values, each one line of ASCII", secret=True),
]

NOT_EXTRA = {"model", "messages", "input", "system", "instructions", "stream", "background"}


def merged(body: Json, extra: Json) -> Json:
    """Objects are merged one level deep, tools are added, and None takes a field out."""
    result = body | extra
    for name in body.keys() & extra.keys():
        if isinstance(body[name], dict) and isinstance(extra[name], dict):
            result[name] = without_none(body[name] | extra[name])
        elif name == "tools" and extra[name]:
            result[name] = [*body[name], *extra[name]]
    return without_none(result)


def copied_body(extra: Mapping[str, Any]) -> Json:
    if taken := NOT_EXTRA.intersection(extra):
        raise UsageError(f"extra_body cannot set {min(taken)!r}, which the engine fills in. Leave it out.")
    try:
        copied: Json = json.loads(json.dumps(extra, allow_nan=False, default=_as_dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"extra_body must hold only JSON values: {error}.") from None
    return copied


def _as_dict(value: object) -> Json:
    if not isinstance(value, Mapping):
        raise TypeError(f"it has a {type(value).__name__}")
    return dict(value)


def read_only(value: Any) -> Any:
    if isinstance(value, dict):
        return MappingProxyType({name: read_only(inner) for name, inner in value.items()})
    return tuple(map(read_only, value)) if isinstance(value, list) else value


def secret_headers(headers: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    for value in headers.values():
        keep_unshown(value.strip())
        keep_unshown(value.strip().rpartition(" ")[2])  # a server may quote a token without its "Bearer"
    return tuple((name, value.strip()) for name, value in headers.items())
