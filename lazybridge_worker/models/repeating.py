"""Having an SDK build a request once. Building it anew takes as much processor time as all the rest of a call."""

from typing import Any

LENGTH = "Content-Length"


class Repeater:
    """Stands in for an SDK's `_build_request`, where the key is fixed and so only the body changes."""

    def __init__(self, sdk: Any, path: str) -> None:
        import httpx2

        self._build, self._path, self._httpx = sdk._build_request, path, httpx2
        self._url: Any = None
        self._headers: Any = None
        self._extensions: Any = None
        self._is_steady = False  # two in a row were alike, so no header is meant for one request alone

    def __call__(self, options: Any, **more: Any) -> Any:
        if options.url != self._path or type(content := options.content) is not bytes:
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
