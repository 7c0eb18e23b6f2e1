"""Settings and secrets, from the environment or from `.env` in the working directory."""

import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

from dotenv import dotenv_values

from lazybridge_worker.errors import UsageError

SECRET_NAME = re.compile(r"(?i)(api_?key|(^|_)(secret(_\w*key)?|password)|(auth|access|hf|github)_token)$")
NAMED_PASSWORD = re.compile(r"""(?i)(password ?= ?)('(?:[^'\\]|\\.)*'|\S+)""")  # in a URL's query or a libpq string
AFTER_SCHEME = re.compile(r"(?i)(?:(?<=http)|(?<=https))(://[^/:@\s]*:\d+/\S*)|://\S+")
SHORTEST_SECRET = 8
PROGRAM_SETTING = "LAZYBRIDGE_PROGRAM"  # a command passes it to its own worker processes
THIS_PROGRAM = os.environ.get(PROGRAM_SETTING) or os.urandom(8).hex()  # the place of what is kept in memory

_secrets: set[str] = set()
_unshown: set[str] = set()


@cache
def _dotenv(folder: str) -> dict[str, str | None]:
    return dotenv_values(Path(folder, ".env"), encoding="utf-8-sig")


def setting(name: str) -> str | None:
    return (os.environ.get(name) or _dotenv(os.getcwd()).get(name) or "").strip() or None


def number(name: str, default: float) -> float:
    value = setting(name)
    try:
        return default if value is None else float(value)
    except ValueError:
        raise UsageError(f"{name} is {value!r}. Set it to a number, or unset it.") from None


def switch(name: str, default: bool) -> bool:
    value = setting(name)
    return default if value is None else value.lower() not in ("0", "false", "no", "off")


def keep_secret(value: str) -> None:
    """Have `redact` hide a secret that did not come from the environment."""
    _secrets.add(value)


def keep_unshown(value: str) -> None:
    """Have `redact` hide what may be a secret, but may as well be a plain word, as a header's value may."""
    _unshown.add(value)


def redactor(*, only_secrets: bool = False) -> Callable[[str], str]:
    """A quick `redact` for the secrets known now. A digest hides `only_secrets`, or it would miss a changed word."""
    named = {**_dotenv(os.getcwd()), **os.environ}
    known = _secrets.union(value.strip() for name, value in named.items() if value and SECRET_NAME.search(name))
    known |= set() if only_secrets else _unshown
    secrets = sorted((secret for secret in known if len(secret) >= SHORTEST_SECRET), key=len, reverse=True)

    def hide(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, "***")
        if "=" in text:
            text = NAMED_PASSWORD.sub(r"\1***", text)
        return AFTER_SCHEME.sub(_without_password, text) if "://" in text else text

    return hide


def _without_password(url: re.Match[str]) -> str:
    """A password may hold any character, so all from the user's name to the last `@` goes."""
    login, _, place = url[0].removeprefix("://").rpartition("@")
    user, colon, _ = login.partition(":")
    is_web_port = url[1]
    return f"://{user}:***@{place}" if colon and "/" not in user and not is_web_port else url[0]


def redact(text: str, *, only_secrets: bool = False) -> str:
    """The text without API keys or passwords."""
    return redactor(only_secrets=only_secrets)(text)
