"""Keeping keys and passwords off a page that is made to be sent to others."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lazybridge_worker.settings import SECRET_NAME, SHORTEST_SECRET

HIDDEN = "***"
MOST_SECRETS = 100  # from rows' columns, to look for in other texts
# The page may be written where a key is not set, so these go by their look. What is in the first group stays.
_LOOKS = [
    re.compile(r"\b()(?:sk-[\w-]{20,}|AIza[\w-]{35}|A[KS]IA[A-Z0-9]{16})"),  # the providers' keys
    re.compile(r"(Bearer )[\w.~+/=-]{20,}"),
    re.compile(r'(?i)([?&](?:sig|[\w-]{0,20}(?:signature|credential|token|secret|key))=)[^&\s"]+'),  # in a URL
    re.compile(  # in JSON, or in a dict as Python prints it
        r"""(?i)((?:(?:api|secret|access)[_-]?key|secret|password|(?:auth|access)_?token)\\?["'] ?: ?\\?(["']))"""
        r"(?:(?!\2)[^\\]|\\.)*+"
    ),
]

Hide = Callable[[str], str]


def hiding(redact: Hide, secrets: Iterable[str] = ()) -> Hide:
    """More than `redact`: also those secrets, and whatever looks like one."""
    known = [each for each in dict.fromkeys(secrets) if len(each) >= SHORTEST_SECRET][:MOST_SECRETS]
    known.sort(key=len, reverse=True)

    def hide(text: str) -> str:
        for secret in known:
            text = text.replace(secret, HIDDEN)
        text = redact(text)
        for look in _LOOKS:
            text = look.sub(rf"\1{HIDDEN}", text)
        return text

    return hide


def is_secret(name: str) -> bool:
    return bool(SECRET_NAME.search(re.sub(r"[ -]", "_", name[-64:])))


def secrets_in(value: Any) -> Iterator[str]:
    """The values of the columns, and of the fields inside them, that are named as secrets."""
    if isinstance(value, list):
        for each in value:
            yield from secrets_in(each)
    elif isinstance(value, dict):
        for name, each in value.items():
            yield from [str(each)] if is_secret(name) else secrets_in(each)
