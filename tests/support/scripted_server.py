"""A server on loopback that gives whatever reply a test hands it, to a real engine."""

import asyncio
import json

import pytest
from aiohttp import web

from lazybridge_worker.errors import StageError
from lazybridge_worker.models.answers import Answers
from lazybridge_worker.models.base import Request
from lazybridge_worker.models.clients import close_clients
from lazybridge_worker.models.engine import LLMEngine
from lazybridge_worker.testing.standin_dialects import server_sent


class Script:
    def __init__(self, run):
        self.run = run

    async def handle(self, request):
        self.headers, self.query, self.body = request.headers, request.query, await request.json()
        self.path = request.path
        return self.response

    def ask(self, engine, reply, request=None, status=200, headers=None):
        body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.response = web.Response(body=body, status=status, headers=headers, content_type="application/json")
        return self.run((LLMEngine(engine) if isinstance(engine, str) else engine).complete(request or Request("x")))

    def stream(self, model, events, request=None, last_line=b""):
        """The pieces that were heard are left in `pieces`."""
        body, self.pieces = b"".join(map(server_sent, events)) + last_line, []
        self.response = web.Response(body=body, content_type="text/event-stream")
        return self.run(Answers(LLMEngine(model)).to(request or Request("x"), self.pieces.append))

    def fault(self, *arguments, **options):
        with pytest.raises(StageError) as caught:
            self.ask(*arguments, **options)
        return caught.value


@pytest.fixture(scope="module")
def script_server():
    async def listen(script):
        server = web.ServerRunner(web.Server(script.handle))
        await server.setup()
        await web.TCPSite(server, "127.0.0.1", 0).start()
        return server

    with asyncio.Runner() as runner:
        script = Script(runner.run)
        server = script.server = runner.run(listen(script))
        script.url = f"http://127.0.0.1:{server.addresses[0][1]}"
        yield script
        runner.run(close_clients())
        runner.run(server.cleanup())


@pytest.fixture
def script(script_server, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for vendor in ("OPENAI", "ANTHROPIC", "GEMINI"):
        monkeypatch.setenv(f"{vendor}_BASE_URL", script_server.url)
        monkeypatch.setenv(f"{vendor}_API_KEY", f"secret-of-{vendor}")
    return script_server
