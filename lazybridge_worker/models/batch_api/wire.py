"""Requests to a batch API, through the SDK client of the live calls. Nothing is ever sent twice by itself."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from typing import IO, Any, NamedTuple

from lazybridge_worker import codec
from lazybridge_worker.errors import StageError
from lazybridge_worker.models import faults
from lazybridge_worker.models.calls import ApiCaller
from lazybridge_worker.models.clients import CONNECT_SECONDS, client_for
from lazybridge_worker.models.dialect import Json

SILENT_SECONDS = 300  # after which a request is given up on. A download may take longer, as long as it keeps coming.
CHUNK_BYTES = 1 << 18


class Refused(Exception):
    """An answer that is not a success. What it means depends on what was asked."""

    def __init__(self, status: int, fault: StageError) -> None:
        self.status, self.fault = status, fault


class Page(NamedTuple):
    items: list[Json]
    now: float  # by the provider's clock, since ours may be wrong


class Wire:
    """Its methods raise Refused, or the fault of a connection that failed."""

    def __init__(self, caller: ApiCaller) -> None:
        self._caller = caller

    async def ask(self, method: str, path: str, **sent: Any) -> Json:
        return self._json(await self._request(method, path, **sent))

    async def send_file(self, path: str, file: IO[bytes]) -> Json:
        async def chunks() -> AsyncIterator[bytes]:
            file.seek(0)
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

        headers = {"Content-Length": str(file.seek(0, 2))}
        return await self.ask("post", path, content=chunks(), headers=headers)

    async def pages(self, path: str, cursor: str, **query: Any) -> AsyncGenerator[Page]:
        while True:
            response = await self._request("get", path, params=query)
            page, date = self._json(response), parsedate_tz(response.headers.get("date", ""))
            yield Page(page["data"], mktime_tz(date) if date else time.time())
            if not page["has_more"]:
                return
            query[cursor] = page["data"][-1]["id"]

    async def lines(self, path: str) -> AsyncGenerator[bytes]:
        """Only a line feed ends a line: a model's text may hold U+2028, at which other ways of splitting break it."""
        response = await self._request("get", path, stream=True, headers={"Accept": "application/binary"})
        begun: list[bytes] = []
        try:
            with self._sorting_faults():
                async for chunk in response.aiter_bytes():
                    *whole, rest = chunk.split(b"\n")
                    for line in whole:
                        yield b"".join([*begun, line])
                        begun.clear()
                    begun.append(rest)
            yield b"".join(begun)
        finally:
            await response.aclose()

    async def _request(
        self, method: str, path: str, *, headers: Json | None = None, params: Json | None = None, **sent: Any
    ) -> Any:
        import httpx2

        timeout = httpx2.Timeout(SILENT_SECONDS, connect=CONNECT_SECONDS)
        options = {"headers": headers or {}, "params": params or {}, "timeout": timeout}
        send = getattr(client_for(self._caller.dialect, self._caller.address).sdk, method)
        with self._sorting_faults():
            return await send(path, cast_to=httpx2.Response, options=options, **sent)

    @contextmanager
    def _sorting_faults(self) -> Iterator[None]:
        model, address = self._caller.model, self._caller.address
        client = client_for(self._caller.dialect, address)
        try:
            yield
        except client.refusal as error:
            reply = error.response
            fault = faults.from_status(reply.status_code, reply.content, reply.headers, model, address)
            raise Refused(reply.status_code, fault) from None  # the SDK's error may quote the key
        except client.breakdowns as error:
            raise faults.from_connection(error, address) from None

    def _json(self, response: Any) -> Json:
        try:
            return dict(codec.loads(response.content))
        except (ValueError, TypeError):
            raise faults.unreadable(self._caller.address) from None
