"""Having an SDK build a request once. Building it anew takes as much processor time as all the rest of a call."""

from collections.abc import Awaitable
from importlib import import_module
from typing import Any

from lazybridge_worker.models.dialect import Dialect

LENGTH = "Content-Length"


class Repeater:
    """Posts through an SDK whose key is fixed, so that only the body changes. It stands in for `_build_request`."""

    def __init__(self, sdk: Any, dialect: Dialect) -> None:
        import httpx2

        self._sdk, self._build, self._httpx = sdk, sdk._build_request, httpx2
        options = import_module(f"{dialect.sdk}._models").FinalRequestOptions
        self._options = options.construct(method="post", url=dialect.path)
        self._url: Any = None
        self._headers: Any = None
        self._extensions: Any = None
        self._is_steady = False  # two in a row were alike, so no header is meant for one request alone
        sdk._build_request = self._build_request

    def post(self, content: bytes, stream: bool) -> Awaitable[Any]:
        options = self._options.model_copy(update={"content": content})
        posting: Awaitable[Any] = self._sdk.request(self._httpx.Response, options, stream=stream)
        return posting

    def _build_request(self, options: Any, **more: Any) -> Any:
        if options.url != self._options.url or type(content := options.content) is not bytes:
            return self._build(options, **more)
        if not self._is_steady:
            return self._learn_from(self._build(options, **more))
        headers, stream = self._headers.copy(), self._httpx.ByteStream(content)
        headers[LENGTH] = str(len(content))
        request = self._httpx.Request("POST", self._url, headers=headers, stream=stream, extensions=self._extensions)
        request.read()
        return request

    def _learn_from(self, request: Any) -> Any:
        headers = request.headers.copy()
        for name in LENGTH, "Cookie":  # the session keeps the cookies up to date
            headers.pop(name, None)
        self._is_steady = request.url == self._url and headers == self._headers
        self._url, self._headers, self._extensions = request.url, headers, dict(request.extensions)
        return request
