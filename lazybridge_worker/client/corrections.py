"""Checking a person's correction at once, with no pipeline code."""

import json
import math
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.exact import without_numpy
from lazybridge_worker.flow.payloads import written
from lazybridge_worker.runtime.drafts import Draft


def text_of(correction: Any, draft: Draft) -> str:
    """`approve(is_good)`, or an empty cell of a data frame, must not pass for a correction."""
    value = without_numpy(correction)
    is_verdict = isinstance(value, bool) and draft.text not in ("true", "false")
    is_empty = isinstance(value, float) and math.isnan(value)
    if is_verdict or is_empty or (draft.schema is None and not isinstance(value, str)):
        wanted = "text" if draft.schema is None else "value"
        raise UsageError(
            f"{correction!r:.80} is no correction of this draft. Call approve() with nothing or with the corrected "
            f"{wanted}, or call reject(note)."
        )
    return written(value)[0]


def check_correction(draft: Draft, text: str | None) -> None:
    """As far as a schema can tell. The type's own validators run in a worker, and the person is asked again."""
    if text is None or text == draft.text:
        return
    if not text.strip():
        raise UsageError("The correction is empty. To pass nothing on, reject the draft.")
    if draft.schema is None:
        return
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The correction must be JSON, as the draft is: {error}.") from None
    if (problems := _misfits(draft.schema, value)) and not _misfits(draft.schema, json.loads(draft.text or "null")):
        raise UsageError(f"The correction is not of the draft's type. {'; '.join(problems)}.")


def _misfits(schema: dict[str, Any], value: Any) -> list[str]:
    errors = islice(_validator()(schema).iter_errors(value), 3)
    return [f"{'.'.join(map(str, each.absolute_path)) or 'The whole'}: {each.message:.200}" for each in errors]


@cache
def _validator() -> Any:
    from jsonschema import Draft202012Validator, ValidationError, validators  # slow to import

    usual = Draft202012Validator.VALIDATORS

    def known_fields(validator: Any, fields: Any, value: Any, schema: Any) -> Iterator[Any]:
        """A mistyped field would be dropped, and the one that was meant would get its default."""
        yield from usual["properties"](validator, fields, value, schema)
        if isinstance(value, dict) and "additionalProperties" not in schema:
            yield from (ValidationError(f"it has no field {name!r}") for name in value if name not in fields)

    def local_only(validator: Any, ref: str, value: Any, schema: Any) -> Any:
        return usual["$ref"](validator, ref, value, schema) if ref.startswith("#") else ()

    # Patterns are in pydantic's dialect, which `re` cannot always read, so they are left to the worker.
    keywords = {"properties": known_fields, "$ref": local_only, "pattern": None, "patternProperties": None}
    extend: Any = validators.extend
    return extend(Draft202012Validator, keywords)
