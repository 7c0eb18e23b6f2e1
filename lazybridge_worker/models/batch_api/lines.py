"""A line's id, and the stored form of its result."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from lazybridge_worker import codec
from lazybridge_worker.models.dialect import Json

PLAIN, STRICT, WRAPPED = "p", "s", "w"  # how a line asks for its answer
KEY = re.compile(r"[A-Za-z0-9_-]{1,36}")  # Anthropic's rule for an id, less the room for a token and a form


class LineId(NamedTuple):
    token: str
    form: str
    key: str

    @staticmethod
    def read(result: Json) -> "LineId":
        token, _, rest = result["custom_id"].partition("-")
        return LineId(token, rest[:1], rest[1:])

    def spelled(self) -> bytes:
        assert KEY.fullmatch(self.key), self.key
        return f"{self.token}-{self.form}{self.key}".encode()


class Answer(NamedTuple):
    """What a result says, in the terms of a live call."""

    status: int  # 0 if the line's turn never came
    body: Json
    form: str = PLAIN

    @staticmethod
    def unpack(data: bytes) -> "Answer":
        return codec.from_fields(Answer, codec.loads(data))

    @property
    def is_error(self) -> bool:
        return self.status != 200 or bool(self.body.get("error"))

    def pack(self, hide: Callable[[str], str]) -> bytes:
        """An error may quote the key."""
        fields = self._asdict() | {"body": _hidden(self.body, hide) if self.is_error else self.body}
        return codec.dumps_to_keep(fields)


def _hidden(value: Any, hide: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _hidden(each, hide) for name, each in value.items()}
    if isinstance(value, list):
        return [_hidden(each, hide) for each in value]
    return hide(value) if isinstance(value, str) else value
