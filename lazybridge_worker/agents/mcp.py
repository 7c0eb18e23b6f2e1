"""MCP servers as toolboxes, through the official SDK. A process keeps one connection to each."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from typing import Any, TypeVar
from urllib.parse import urlsplit

from lazybridge_worker.codec import digest
from lazybridge_worker.errors import AccountFault, PassingFault, PlanCompileError, StageError
from lazybridge_worker.flow.data import BoxContents, NameInBox
from lazybridge_worker.flow.tool_loop import Toolbox
from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.runtime.loop import await_on_shared_loop, block_on, spawn
from lazybridge_worker.runtime.stages import FunctionStage
from lazybridge_worker.tracking.outside import Holder, look_at_file
from lazybridge_worker.tracking.watch import note_read

T = TypeVar("T")
IDLE_SECONDS = LISTING_SECONDS = 30
SOURCE_FILES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")
_HTTP_ERROR = "Server returned an error response"  # all that the SDK tells of a gateway's 502, or any such status


def toolbox(server: Any) -> Toolbox:
    """`server` is a URL, a command as a list, or whatever else `mcp.Client` takes."""
    if not find_spec("mcp"):
        raise PlanCompileError("mcps= needs the 'mcp' extra of lazybridge-worker. Install it.")
    if server in ([], ()) or (isinstance(server, str) and not server.startswith(("http://", "https://"))):
        raise PlanCompileError("Each of mcps= is a URL or a command as a list, as in [['python', 'server.py']].")
    connection, identity = _Connection(server), _identity(server)

    async def contents(_: Prompt) -> Outcome:
        tools = await connection.tools()
        note_read(connection.name_of("tools"), lambda: digest(tools))
        return Outcome(data=tools)

    async def call(prompt: Prompt) -> Outcome:
        name: NameInBox = prompt.data
        arguments = json.loads(prompt.text or "{}")
        result = await connection.use(lambda client: client.call_tool(name, arguments))
        if result.is_error:
            raise StageError("ToolError", _text_of(result))
        return Outcome(_text_of(result))

    listing = FunctionStage(contents, ["mcp tools", identity], reaches=[connection])
    return Toolbox(listing, FunctionStage(call, ["mcp call", identity], reaches=[connection]))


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


def _command_of(server: Any) -> list[str]:
    if isinstance(server, list | tuple):
        return list(map(str, server))
    return list(map(str, [server.command, *server.args])) if hasattr(server, "command") else []


def _identity(server: Any) -> Any:
    """Not its port, credentials or environment, nor where its program is installed."""
    if isinstance(server, str):
        return [urlsplit(server).hostname, urlsplit(server).path]
    if words := _command_of(server):
        return [word.rpartition("/")[2] for word in words[1:] or words]
    return getattr(server, "name", type(server).__name__)


class _Connection(Holder):
    """The SDK's client must be opened and closed by one task, so a task holds it for as long as it is in use."""

    place = "mcp"

    def __init__(self, server: Any) -> None:
        self._server = server
        self._client: asyncio.Future[Any] | None = None
        self._users = self._uses = 0
        self._started_with = self._sources()

    def __tracked__(self) -> list[Any]:
        """A local server's program. One that was started before an edit is let go."""
        if (sources := self._sources()) != self._started_with:
            self._started_with, self._client = sources, None
        return [_identity(self._server), *sources]

    def _sources(self) -> list[str]:
        return [look_at_file(word).seen for word in _command_of(self._server) if word.endswith(SOURCE_FILES)]

    def look(self, key: str) -> str | None:
        try:
            return digest(block_on(asyncio.wait_for(self.tools(), LISTING_SECONDS)))
        except Exception:  # an outage is for its calls to meet
            return None

    async def tools(self) -> BoxContents:
        tools, cursor = BoxContents(), None
        while True:
            page = await self.use(lambda client: client.list_tools(cursor=cursor))
            tools += [(tool.name, tool.description or tool.name, tool.input_schema) for tool in page.tools]
            if not (cursor := page.next_cursor):
                return tools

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
