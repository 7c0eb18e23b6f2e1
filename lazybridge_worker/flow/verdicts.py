"""Reading a judge's verdict. An approval is made only of words known to approve; any other wording is unclear."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import fields as dataclass_fields
from dataclasses import is_dataclass
from enum import Enum
from typing import Any, NamedTuple

from pydantic import BaseModel

from lazybridge_worker.flow.finding import find_json
from lazybridge_worker.flow.reasoning import without_reasoning

APPROVED, REJECTED = "approved", "rejected"
SCHEMA = json.dumps(
    {
        "type": "object",
        "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
        "required": ["approved", "reason"],
    }
)

_MARKUP = re.compile(r"[*_#>`\"'✅]")
_LABEL = r"(?:(?:final |overall )?(?:verdict|decision|result|status|answer|assessment|judge?ment|overall)[:\s]++)?"
_YES = r"approved?|accept(?:ed)?|allow(?:ed)?|pass(?:ed)?|ok(?:ay)?|yes|true|valid|good|correct|lgtm"
_PRAISE = (  # no sentence made of these takes an approval back
    r"no (?:issues|errors|problems)(?: found)?|the|this|it|output|answer|response|summary|task|question|and|is|does"
    r"|meets|answers|addresses|completes|fulfill?s|satisfies|all|requirements|looks|fine|accurate(?:ly)?"
    r"|correct(?:ly)?|clear(?:ly)?|concise(?:ly)?|complete(?:ly)?|fully|good|well|approved"
)
_GAP = r"[\s.,:;!\-\u2013\u2014]"
_APPROVAL = re.compile(
    rf"(?!!){_GAP}*+(?:1\. )?{_LABEL}(?:(?:{_YES})|(?:approved|accepted)(?:{_GAP}++(?:{_PRAISE})\b)++){_GAP}*+"
)
_REJECTION = re.compile(
    rf"{_GAP}*+{_LABEL}(?:(?:rejected|not approved)\b(?!\s*+[?/]| or\b)|(?:no|false){_GAP}*+\Z"
    r"|(?:reject|fail(?:ed)?|redo|(?:try )?again)(?= *+(?:[.:!\n\-\u2013\u2014]|\Z)))"
    rf"(?!{_GAP}*+(?:no|none|nothing|false|n/a|0) *+(?:[.,\n\-]|\Z))"
)
_AROUND_JSON = re.compile(rf"(?:{_GAP}|(?:here|heres|my|so|sure|final|verdict|json|{_PRAISE})\b)*+")
_SECOND_THOUGHT = re.compile(r"(?<!not )(?<!be )\bapproved\b")

_VERDICT_FIELDS = ("approved", "approve", "verdict", "decision")
_LOOSE_FIELDS = ("accepted", "passed", "pass", "ok", "valid", "is_valid", "is_approved", "allowed", "status", "result")


class Verdict(NamedTuple):
    approved: bool | None  # None if it is unclear
    feedback: str


def model_verdict(reply: str) -> Verdict:
    """What a judge's reply says beyond doubt."""
    text = without_reasoning(reply)
    whole = text.strip().strip("`").removeprefix("json").strip()
    if whole.startswith("{") and whole.endswith("}"):
        with suppress(ValueError):
            fields = find_json(whole, lambda value: isinstance(value, dict))
            if isinstance(fields, dict) and json.loads(whole) == fields:
                return Verdict(_in_fields(fields), text)
        return Verdict(None, text)
    return Verdict(_in_words(text), text)


def structured_verdict(reply: str) -> Verdict:
    """The reply of a judge that was asked for SCHEMA. If that is unclear too, the feedback says why."""
    plain = model_verdict(reply)
    try:
        fields = find_json(reply, _is_structured)
    except ValueError as error:
        return plain if plain.approved is not None else Verdict(None, f"{plain.feedback} ({error})")
    if not _is_structured(fields):
        return plain
    if fields["approved"] and not _stands_alone(plain.feedback):
        return Verdict(None, plain.feedback)
    return Verdict(_in_fields(fields), str(fields.get("reason") or plain.feedback))


def is_plain_approval(text: str) -> bool:
    """The only text with which a function approves."""
    return text.strip().rstrip(".!").lower() == APPROVED


def value_approves(value: Any) -> bool:
    """A true value does, unless it spells out a refusal, as `(False, "why")` and `{"approved": False}` do."""
    if isinstance(value, Exception | bytes | Iterator):  # a generator is true whatever it would yield
        return False
    if isinstance(value, Enum):
        return bool(value.value) and _in_words(value.name) is True
    if not value or (isinstance(value, float) and math.isnan(value)):
        return False
    if isinstance(value, tuple | list) and _opens_with_refusal(value):
        return False
    fields = _fields_of(value)
    if answers := _answers(fields):
        return all(answers)
    parts = value if isinstance(value, tuple | list | Set) else fields.values()
    return not any(map(_is_false, parts))  # any of them could be the verdict, as `is_correct` is


def _opens_with_refusal(values: Sequence[Any]) -> bool:
    first = values[0]
    if first is None or _is_false(first):
        return True
    return isinstance(values, tuple) and (_in_words(first) is False if isinstance(first, str) else not first)


def _is_false(value: Any) -> bool:
    return type(value).__name__ in ("bool", "bool_") and not value  # numpy's too


def _fields_of(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, BaseModel):
        names = list(dict(value))
    elif is_dataclass(value):
        names = [field.name for field in dataclass_fields(value)]
    elif hasattr(value, "_asdict"):
        names = list(value._asdict())
    else:
        return value if isinstance(value, Mapping) else {}
    names += (*_VERDICT_FIELDS, *_LOOSE_FIELDS, REJECTED)  # which may be properties
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _is_structured(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("approved"), bool)


def _stands_alone(text: str) -> bool:
    """Whether it is one JSON object, with no words around it that could take it back."""
    start, end = text.find("{"), text.rfind("}") + 1
    try:
        json.loads(text[start:end])
    except ValueError:
        return False
    return bool(_AROUND_JSON.fullmatch(_MARKUP.sub("", f"{text[:start]} {text[end:]}".lower())))


def _in_words(text: str) -> bool | None:
    words = _MARKUP.sub("", text.lower()).strip()
    if _APPROVAL.fullmatch(words):
        return True
    rejects = _REJECTION.match(words) or _REJECTION.match(words.rpartition("\n")[2])
    return False if rejects and not _SECOND_THOUGHT.search(words) else None


def _in_fields(fields: dict[str, Any]) -> bool | None:
    fields = {name.lower(): value for name, value in fields.items()}
    answers = set(_answers(fields))
    if answers != {True}:
        return False if False in answers and True not in answers else None
    if any(name in fields for name in _VERDICT_FIELDS):
        return True
    # `"status": "ok"` may be about the judging, so it counts only where no other field could be the verdict.
    others = (value for name, value in fields.items() if name not in (*_LOOSE_FIELDS, "reason", "feedback"))
    said = any(value is True or value == APPROVED for value in fields.values())
    return True if said and not any(isinstance(value, bool | str | dict) for value in others) else None


def _answers(fields: Mapping[Any, Any]) -> list[bool | None]:
    """What each field that is named like a verdict says."""
    answers: list[bool | None] = [False] if fields.get(REJECTED) else []
    for name, value in fields.items():
        if str(name).lower() in (*_VERDICT_FIELDS, *_LOOSE_FIELDS):
            answers.append(value if isinstance(value, bool) else _in_words(str(getattr(value, "name", value))))
    return answers
