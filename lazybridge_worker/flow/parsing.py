"""A reply as a value of the type that was asked for. The type's validators run once, on the JSON that was chosen."""

import json
from typing import Any

from pydantic import ValidationError

from lazybridge_worker.flow.finding import find_json
from lazybridge_worker.flow.payloads import already_valid
from lazybridge_worker.flow.schemas import NO_KNOWN_FIELD, adapter_of, shape_of


def parse(text: str, kind: str, annotation: Any) -> Any:
    """Raises ValueError, which may be a ValidationError, with what the model should be told."""
    if (value := already_valid(text, kind, annotation)) is not None:
        return value
    adapter = adapter_of(annotation)

    def misfit(candidate: Any) -> ValidationError | None:
        try:
            shape_of(adapter).validate_json(json.dumps(candidate), strict=False, by_alias=True, by_name=True)
        except ValidationError as error:
            return error
        return None

    found = json.loads(text) if kind and text else find_json(text, lambda candidate: not misfit(candidate))
    for problem in error.errors() if (error := misfit(found)) else ():
        if problem["type"] == NO_KNOWN_FIELD:
            raise ValueError(problem["msg"])
    return adapter.validate_json(json.dumps(found), by_alias=True, by_name=True)
