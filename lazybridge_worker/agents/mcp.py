"""MCP servers as toolboxes, through the official SDK. A process keeps one connection to each."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from typing import Any, TypeVar
from urllib.parse import urlsplit

from lazybridge_worker.errors import AccountFault, PassingFault, PlanCompileError, StageError
from lazybridge_worker.flow.data import BoxContents, NameInBox
from lazybridge_worker.flow.tool_loop import Toolbox
from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.runtime.loop import await_on_shared_loop, spawn
from lazybridge_worker.runtime.stages import FunctionStage

T = TypeVar("T")
IDLE_SECONDS = 30
_HTTP_ERROR = "Server returned an error response"  # all that the SDK tells of a gateway's 502, or any such status


def toolbox(server: Any) -> Toolbox:
    """`server` is a URL, a command as a list, or whatever else `mcp.Client` takes."""
    if not find_spec("mcp"):
        raise PlanCompileError("mcps= needs the 'mcp' extra of lazybridge-worker. Install it.")
    if server in ([], ()) or (isinstance(server, str) and not server.startswith(("http://", "https://"))):
        raise PlanCompileError("Each of mcps= is a URL or a command as a list, as in [['python', 'server.py']].")
    connection, identity = _Connection(server), _identity(server)

    async def contents(_: Prompt) -> Outcome:
        tools, cursor = BoxContents(), None
        while True:
            page = await connection.use(lambda client: client.list_tools(cursor=cursor))
            tools += [(tool.name, tool.description or tool.name, tool.input_schema) for tool in page.tools]
            if not (cursor := page.next_cursor):
                return Outcome(data=tools)

    async def call(prompt: Prompt) -> Outcome:
        name: NameInBox = prompt.data
        arguments = json.loads(prompt.text or "{}")
        result = await connection.use(lambda client: client.call_tool(name, arguments))
        if result.is_error:
            raise StageError("ToolError", _text_of(result))
        return Outcome(_text_of(result))

    return Toolbox(FunctionStage(contents, ["mcp tools", identity]), FunctionStage(call, ["mcp call", identity]))


def _text_of(result: Any) -> str:
    """All of a tool's result that is text. Structured content is left out only if the text already spells it."""
    texts, structured = [_text_of_part(part) for part in result.content], result.structured_content
    values = [_json_or_text(text) for text in texts]
    spelled = [*values, *({"result": value} for value in (*texts, *values, texts, values))]  # as the SDK wraps them
    if not texts or (structured is not None and structured not in spelled):
        texts.append(json.dumps(structured, ensure_ascii=False))
    return "\n".join(texts) or '""'


def _text_of_part(part: Any) -> str:
    if part.type == "text":
        return str(part.text)
    if part.type == "resource_link":
        return f"[link to {part.name}: {part.uri}] {part.description or ''}".rstrip()
    if part.type == "resource" and hasattr(part.resource, "text"):
        return f"[resource {part.resource.uri}]\n{part.resource.text}"
    return f"[{part.type} left out]"


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _is_outage(error: Exception) -> bool:
    """As against an error that the server's own code answered this call with."""
    import anyio
    import httpx2
    from mcp import MCPError, SessionNotFoundError, types

    if not isinstance(error, MCPError):
        return isinstance(error, httpx2.HTTPError | anyio.ClosedResourceError | anyio.BrokenResourceError | OSError)
    undelivered = types.INVALID_REQUEST, types.METHOD_NOT_FOUND, types.PARSE_ERROR
    return (
        isinstance(error, SessionNotFoundError)
        or error.code in (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, *undelivered)
        or error.message == _HTTP_ERROR
    )


def _fault(problem: str, error: BaseException) -> StageError:
    cause = re.sub(r"\?\S+", "", repr(error))  # a URL's query often holds a key
    if isinstance(error, FileNotFoundError | PermissionError):
        return AccountFault("MCPError", f"Could not start the MCP server: {cause}. Check its command.", certain=True)
    return PassingFault("MCPError", f"{problem} the MCP server: {cause}")


def _identity(server: Any) -> Any:
    """Not its port, credentials or environment, nor where its program is installed."""
    if isinstance(server, str):
        return [urlsplit(server).hostname, urlsplit(server).path]
    if isinstance(server, list | tuple) or hasattr(server, "command"):
        words = server if isinstance(server, list | tuple) else [server.command, *server.args]
        return [str(word).rpartition("/")[2] for word in words[1:] or words]
    return getattr(server, "name", type(server).__name__)


class _Connection:
    """The SDK's client must be opened and closed by one task, so a task holds it for as long as it is in use."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self._client: asyncio.Future[Any] | None = None
        self._users = self._uses = 0

    async def use(self, work: Callable[[Any], Awaitable[T]]) -> T:
        return await await_on_shared_loop(self._use(work))

    async def _use(self, work: Callable[[Any], Awaitable[T]]) -> T:
        if self._client is None or self._client.get_loop() is not asyncio.get_running_loop():  # as after a fork
            self._client = asyncio.get_running_loop().create_future()
            spawn(self._hold(self._client))
        client = self._client
        self._users, self._uses = self._users + 1, self._uses + 1
        try:
            return await work(await asyncio.shield(client))
        except Exception as error:
            if not _is_outage(error):
                raise
            self._forget(client)
            raise _fault("Lost", error) from None
        finally:
            self._users -= 1

    def _forget(self, client: asyncio.Future[Any]) -> None:
        if self._client is client:
            self._client = None

    async def _hold(self, ready: asyncio.Future[Any]) -> None:
        from mcp import Client, StdioServerParameters

        server, uses = self._server, -1
        if isinstance(server, list | tuple):
            server = StdioServerParameters(command=str(server[0]), args=list(map(str, server[1:])))
        try:
            async with Client(server) as client:
                ready.set_result(client)
                while self._client is ready and (self._users or self._uses != uses):
                    uses = self._uses
                    await asyncio.sleep(IDLE_SECONDS)
                self._forget(ready)
        except Exception as error:
            self._forget(ready)
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not ready.done():
                ready.set_exception(_fault("Could not reach", error))
