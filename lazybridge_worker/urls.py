"""Servers' URLs as people write them: with several hosts, or a password whose `/`, `@`, `#` or `?` is not escaped."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

_HOST = r"(?:\[[^\]@]*\]|[\w.%~-]*)(?::\d*)?"
_URL = re.compile(  # the login ends at the first `@` that leaves a well-formed rest, if the URL needs one at all
    rf"(?P<scheme>[a-z][\w+.-]*)://(?:(?P<login>.*?)@)??(?P<hosts>{_HOST}(?:,{_HOST})*)"
    r"(?P<path>/[^?@]*)?(?:\?(?P<query>\w+=.*)?)?",
    re.IGNORECASE,
)


class ServerUrl(NamedTuple):
    scheme: str
    user: str
    password: str
    hosts: str  # as written, with their ports
    path: str
    options: list[tuple[str, str]]

    def __repr__(self) -> str:
        """Safe to show."""
        return f"{self.scheme}://{self.hosts}{self.path}"


def split_url(url: str) -> ServerUrl | None:
    """None if it is malformed. Then nobody can tell which part is the password, so show none of it."""
    if not (parts := _URL.fullmatch(url)):
        return None
    user, _, password = map(unquote, (parts["login"] or "").partition(":"))
    if password and not parts["path"] and "@" in (parts["query"] or ""):
        return None  # `me:p@ss?w=rd@host` can be read in two ways
    options = parse_qsl(parts["query"] or "", keep_blank_values=True)
    password = dict(options).get("password", password)
    options = [option for option in options if option[0] != "password"]
    return ServerUrl(parts["scheme"].lower(), user, password, parts["hosts"], parts["path"] or "", options)
