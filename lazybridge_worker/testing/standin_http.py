"""As much of HTTP as the stand-in provider needs."""

import asyncio
import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from lazybridge_worker import codec

CONTENT_LENGTH = re.compile(rb"(?im)^content-length:\s*(\d+)")
JSON = b"content-type: application/json\r\n"


class HttpRequest(NamedTuple):
    method: str
    path: str
    query: dict[str, str]
    body: bytes

    @staticmethod
    async def read(reader: asyncio.StreamReader) -> "HttpRequest":
        head = await reader.readuntil(b"\r\n\r\n")
        length = CONTENT_LENGTH.search(head)
        method, target, _ = head.split(maxsplit=2)
        path, _, query = target.decode().partition("?")
        body = await reader.readexactly(int(length[1]) if length else 0)
        return HttpRequest(method.decode(), path, dict(parse_qsl(query)) if query else {}, body)


class Response(NamedTuple):
    status: int
    body: bytes
    headers: bytes = JSON
    cut_at: int | None = None  # hang up after sending data[:cut_at]

    @property
    def data(self) -> bytes:
        whole = b"HTTP/1.1 %d Stand-in\r\n%bcontent-length: %d\r\n\r\n%b"
        return (whole % (self.status, self.headers, len(self.body), self.body))[: self.cut_at]


def ok(value: Any) -> Response:
    return Response(200, codec.dumps(value))


def error(status: int, kind: str, message: str, headers: bytes = b"") -> Response:
    body = codec.dumps({"type": "error", "error": {"type": kind, "code": kind, "message": message}})
    return Response(status, body, JSON + headers)
