"""Reads a server's error, in any of the shapes that providers and proxies give one."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple

from lazybridge_worker.settings import redact

LONGEST_READ = 2000
LONGEST_QUOTE = 300
CODE_FIELDS = ("type", "code", "status", "error_code", "reason", "quotaId")
QUOTED = re.compile(r"""(?<!\w)(["'`]).*?(\1(?!\w)|$)""")
WORD = re.compile(r"[\w.,+/=-]+")
NUMBER_OR_ID = re.compile(r"\d|.{24}")


class Complaint(NamedTuple):
    message: str  # on one line, without secrets
    codes: tuple[str, ...] = ()  # every structured name for what went wrong, at any depth
    param: str = ""
    retry_delay: str = ""  # Google's, such as "44s"

    @staticmethod
    def read(reply: Any) -> "Complaint":
        match reply:
            case [inner, *_] | {"error": dict() as inner}:  # Gemini wraps its error in a list
                return Complaint.read(inner)
            case dict():
                message = reply.get("message") or reply.get("error") or reply.get("detail") or reply
                fields = list(_fields(reply))
                return Complaint(
                    one_line(str(message), LONGEST_READ),
                    tuple(value for name, value in fields if name in CODE_FIELDS),
                    str(reply.get("param") or ""),
                    dict(fields).get("retryDelay", ""),
                )
        return Complaint(one_line(str(reply), LONGEST_READ))

    @property
    def own_words(self) -> str:
        """The message without what it quotes, which may be the row's text."""
        return QUOTED.sub("''", self.message)

    def likeness(self, status: int) -> str:
        words = WORD.sub(lambda word: "#" if NUMBER_OR_ID.search(word[0]) else word[0], self.own_words)
        return one_line(f"{status} {' '.join(self.codes)}: {words}")

    def retry_after_seconds(self, headers: Mapping[str, str]) -> float | None:
        if (milliseconds := amount(headers.get("retry-after-ms"))) is not None:
            return milliseconds / 1000
        if date := parsedate_tz(headers.get("retry-after", "")):
            with suppress(ValueError, OverflowError):  # no such date
                return max(0.0, mktime_tz(date) - time.time())
        return amount(headers.get("retry-after") or self.retry_delay.removesuffix("s"))


def _fields(value: Any, depth: int = 5) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list) and depth:
        for name, inner in value.items() if isinstance(value, dict) else (("", item) for item in value):
            if isinstance(inner, str | int):
                yield name, str(inner)
            else:
                yield from _fields(inner, depth - 1)


def one_line(text: str, longest: int = LONGEST_QUOTE) -> str:
    """Redacted before it is shortened, so that no part of a key is left."""
    return " ".join(redact(text).split())[:longest]


def amount(text: str | None) -> float | None:
    try:
        return value if 0 <= (value := float(text or "")) < math.inf else None
    except ValueError:
        return None
