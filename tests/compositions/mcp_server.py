"""An MCP server for the tests. It speaks on standard input and output, or with the argument `http`, on a free port."""

import logging
import os
import socket
import sys
from pathlib import Path

from mcp import types
from mcp.server.mcpserver import MCPServer

server = MCPServer("sums", log_level="CRITICAL")
logging.disable()  # about the odd names below


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def crash(unless: str = "") -> int:
    """Die, unless that file shows that it has died before."""
    if not (unless and Path(unless).exists()):
        Path(unless or os.devnull).touch()
        os._exit(1)
    return os.getpid()


@server.tool()
def report() -> types.CallToolResult:
    notes = types.TextResourceContents(uri="file:///notes.txt", text="Tides turn.")
    parts = [
        types.TextContent(text="Found one."),
        types.EmbeddedResource(resource=notes),
        types.ResourceLink(uri="file:///more.txt", name="more"),
        types.ImageContent(data="", mime_type="image/png"),
    ]
    return types.CallToolResult(content=parts, structured_content={"rows": 1})


def answering(name):
    return lambda: name


for name in ("files.read", "files/read", "files_read", "x" * 70, "x" * 71):
    server.tool(name)(answering(name))


if sys.argv[1:2] == ["http"]:
    import uvicorn

    app = server.streamable_http_app()

    async def gateway(scope, receive, send):
        """Answers 502 for as long as the file named after `http` exists."""
        if scope["type"] != "http" or not Path(sys.argv[2]).exists():
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 502})
        await send({"type": "http.response.body"})

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(gateway, log_level="critical")).run([listener])
else:
    server.run()
