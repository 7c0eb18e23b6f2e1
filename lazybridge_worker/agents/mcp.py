"""MCP servers as toolboxes, through the official SDK. A process keeps one connection to each."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from typing import Any, TypeVar
from urllib.parse import urlsplit

from lazybridge_worker.errors import PlanCompileError, StageError
from lazybridge_worker.flow.tool_loop import Toolbox
from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.runtime.loop import await_on_shared_loop, spawn
from lazybridge_worker.runtime.stages import Action

T = TypeVar("T")
IDLE_SECONDS = 30


def toolbox(server: Any) -> Toolbox:
    """`server` is a URL, a command as a list, or whatever else `mcp.Client` takes."""
    if not find_spec("mcp"):
        raise PlanCompileError("mcps= needs the 'mcp' extra of lazybridge-worker. Install it.")
    if server in ([], ()) or (isinstance(server, str) and not server.startswith(("http://", "https://"))):
        raise PlanCompileError("Each of mcps= is a URL or a command as a list, as in [['python', 'server.py']].")
    connection, identity = _Connection(server), _identity(server)

    async def contents(_: Prompt) -> Outcome:
        tools, cursor = [], None
        while True:
            page = await connection.use(lambda client: client.list_tools(cursor=cursor))
            tools += [[tool.name, tool.description or tool.name, tool.input_schema] for tool in page.tools]
            if not (cursor := page.next_cursor):
                return Outcome(data=tools)

    async def call(prompt: Prompt) -> Outcome:
        result = await connection.use(lambda client: client.call_tool(prompt.data, json.loads(prompt.text or "{}")))
        text = "\n".join(getattr(part, "text", None) or f"[{part.type} left out]" for part in result.content)
        if result.is_error:
            raise StageError("ToolError", text)
        return Outcome(text or json.dumps(result.structured_content))

    return Toolbox(Action(contents, ["mcp tools", identity]), Action(call, ["mcp call", identity]))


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
        from mcp import ConnectionClosedError

        if self._client is None:
            self._client = asyncio.get_running_loop().create_future()
            spawn(self._hold(self._client))
        client = self._client
        self._users, self._uses = self._users + 1, self._uses + 1
        try:
            return await work(await asyncio.shield(client))
        except ConnectionClosedError:
            self._forget(client)
            raise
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
                cause = re.sub(r"\?\S+", "", repr(error))  # a URL's query often holds a key
                ready.set_exception(StageError("MCPError", f"Could not reach the MCP server: {cause}"))
