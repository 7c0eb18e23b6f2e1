"""One official SDK client for each API, address and key. The SDKs are slow to import, so that waits for a call."""

import json
import os
import sys
from collections.abc import AsyncGenerator
from importlib import import_module
from typing import Any
from urllib.parse import parse_qsl

import orjson

from lazybridge_worker.forking import never_finalize
from lazybridge_worker.models import clouds, faults
from lazybridge_worker.models.connections import http_client
from lazybridge_worker.models.dialect import Dialect, Json
from lazybridge_worker.models.lazy_exports import LazyExports
from lazybridge_worker.models.providers import BY_NAME, CLOUDS, Address, basic_login, public_url, serves
from lazybridge_worker.models.repeating import Repeater

CONNECT_SECONDS = 30
# The SDKs' statistics about this machine. They would be half of a request's headers, and each takes time and memory.
STATISTICS = ("Lang", "Package-Version", "OS", "Arch", "Runtime", "Runtime-Version", "Async")


def import_sdk(name: str) -> Any:
    if name == "openai" and name not in sys.modules:  # Anthropic's own modules use nearly all of its types
        sys.meta_path.insert(0, LazyExports("openai.types"))
    import_module("aiohttp")
    return import_module(name)


class Client:
    """Bytes in and bytes out: the SDKs' typed layer costs CPU and rejects what compatible servers send."""

    def __init__(self, dialect: Dialect, address: Address) -> None:
        sdk, is_cloud = import_sdk(dialect.sdk), address.provider in CLOUDS
        import aiohttp
        import httpx2

        options = {
            "default_headers": _headers(dialect.sdk, address, sdk.Omit()),
            "default_query": dict(parse_qsl(address.url.query)),
            "max_retries": 0,
            "timeout": httpx2.Timeout(None, connect=CONNECT_SECONDS),  # the engine times the whole call
            "http_client": http_client(sdk),
        }
        self._repeater: Repeater | None = None
        if is_cloud:
            self.sdk = clouds.sdk_client(dialect, address, options)
        else:
            kind = sdk.AsyncAnthropic if dialect.sdk == "anthropic" else sdk.AsyncOpenAI
            self.sdk = kind(api_key=address.key, base_url=public_url(address.url), **options)
            self._repeater = Repeater(self.sdk, dialect)
        # Or each of the first calls would ask in a thread, holding a lock that a forked child inherits.
        self.sdk._platform = import_module(f"{dialect.sdk}._base_client").get_platform()
        self._httpx = httpx2
        self._path, self._address = dialect.path, address
        self._rewrites_body = is_cloud and dialect.sdk == "anthropic"  # it moves the model's name into the path
        self.refusal = sdk.APIStatusError
        self.breakdowns = (sdk.APIError, httpx2.HTTPError, aiohttp.ClientError, OSError)

    async def fetch(self, body: Json) -> bytes:
        content: bytes = (await self._post(body, stream=False)).content
        return content

    async def stream(self, body: Json) -> AsyncGenerator[str]:
        """The data of each server-sent event."""
        response = await self._post(body, stream=True)
        try:
            async for event in self._httpx.EventSource(response, max_event_size=None):
                if event.data:
                    yield event.data
        except self.breakdowns as error:
            raise faults.from_connection(error, self._address) from None
        finally:
            await response.aclose()

    async def close(self) -> None:
        await self.sdk.close()

    async def _post(self, body: Json, stream: bool) -> Any:
        content = encode(body)
        try:
            if self._repeater:
                return await self._repeater.post(content, stream)
            sent = {"body": orjson.loads(content)} if self._rewrites_body else {"content": content}
            return await self.sdk.post(self._path, cast_to=self._httpx.Response, stream=stream, **sent)
        except self.refusal as error:
            reply = error.response
            raise faults.from_status(
                reply.status_code, reply.content, reply.headers, body["model"], self._address
            ) from None  # the SDK's error may quote the key
        except self.breakdowns as error:
            raise faults.from_connection(error, self._address) from None
        except Exception as error:
            if self._address.key:
                raise
            raise faults.from_sign_in(error, self._address) from None


def _headers(vendor: str, address: Address, omit: object) -> Json:
    headers: Json = {}
    if address.provider in CLOUDS or not serves(BY_NAME[vendor], address.url):
        # The SDKs take extra headers from the environment. They may be credentials, and are for the vendor alone.
        lines = os.environ.get(f"{vendor.upper()}_CUSTOM_HEADERS", "").splitlines()
        names = [line.partition(":")[0].strip() for line in lines if ":" in line]
        headers = dict.fromkeys([*names, "OpenAI-Organization", "OpenAI-Project"], omit)
    if headers and address.provider not in CLOUDS:
        headers |= {"X-Api-Key": address.key} if vendor == "anthropic" else {"Authorization": f"Bearer {address.key}"}
    if login := basic_login(address.url):
        headers["Authorization"] = f"Basic {login}"
    headers |= {f"X-Stainless-{name}": omit for name in STATISTICS}
    given = {name.lower() for name, _ in address.headers}
    return {name: value for name, value in headers.items() if name.lower() not in given} | dict(address.headers)


def encode(body: Json) -> bytes:
    try:
        return bytes(memoryview(orjson.dumps(body)))  # orjson's own buffer is many times larger, and would be kept
    except TypeError:  # a lone surrogate, which providers refuse even as an escape
        text = json.dumps(body, ensure_ascii=False)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


_clients: dict[tuple[str, Address], Client] = {}


def client_for(dialect: Dialect, address: Address) -> Client:
    key = dialect.name, address
    return _clients.get(key) or _clients.setdefault(key, Client(dialect, address))


async def close_clients() -> None:
    """Await this on the loop that made the calls. A later call opens a new client."""
    while _clients:
        await _clients.popitem()[1].close()


def _forget_clients() -> None:
    never_finalize(*_clients.values())
    _clients.clear()


os.register_at_fork(after_in_child=_forget_clients)
