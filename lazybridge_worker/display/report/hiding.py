"""Keeping keys and passwords off a page that is made to be sent to others."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from lazybridge_worker.settings import SECRET_NAME, SHORTEST_SECRET

HIDDEN = "***"
MOST_SECRETS = 100  # of one row, to look for in its other texts
# The page may be written where a key is not set, so these go by their look: OpenAI's and Anthropic's, Google's, AWS's.
_KEY = re.compile(r"\b(?:sk-[\w-]{20,}|AIza[\w-]{35}|A[KS]IA[A-Z0-9]{16})")
_SIGNED = re.compile(r"(?i)([?&](?:sig|[\w-]{0,20}(?:signature|credential|token|secret|key))=)[^&\s\"]+")  # in a URL
_FIELD = re.compile(r'("([\w-]{1,64})"\s{0,8}:\s{0,8}")((?:[^"\\]|\\.)*+)')

Hide = Callable[[str], str]


def hiding(redact: Hide, cells: Any = None) -> Hide:
    """More than `redact`: also what looks like a key, and the columns and JSON fields that are named as secrets."""
    secrets = sorted({each for each in _secrets_in(cells) if len(each) >= SHORTEST_SECRET}, key=len, reverse=True)

    def hide(text: str) -> str:
        for secret in secrets[:MOST_SECRETS]:
            text = text.replace(secret, HIDDEN)
        return _FIELD.sub(_field, _SIGNED.sub(rf"\1{HIDDEN}", _KEY.sub(HIDDEN, redact(text))))

    return hide


def is_secret(name: str) -> bool:
    return bool(SECRET_NAME.search(re.sub(r"[ -]", "_", name[-64:])))


def _field(found: re.Match[str]) -> str:
    return found[1] + HIDDEN if is_secret(found[2]) else found[0]


def _secrets_in(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for each in value:
            yield from _secrets_in(each)
    elif isinstance(value, dict):
        for name, each in value.items():
            yield from [str(each)] if is_secret(name) else _secrets_in(each)
