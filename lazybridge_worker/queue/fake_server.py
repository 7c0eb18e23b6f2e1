"""fakeredis on a TCP port, for machines with no Redis. The keeper loads this file alone, without the package.

The commands are fakeredis's. Its own TCP server will not do: it asks for no password, polls every connection, cuts off
large replies, and gives a message to a blocked client that has gone. This is the only user of its private names.
"""

import asyncio
import hmac
import socket
from collections.abc import Callable
from typing import Any, cast

import hiredis
import redis
import uvloop
from fakeredis import FakeServer
from fakeredis._clients._tcp_server import encode_reply
from fakeredis._helpers import NoResponse, SimpleError
from fakeredis._socket._fakesocket import FakeSocket

STRANGER_LIMIT_BYTES = 16 * 2**10
SUBSCRIBER_BACKLOG_LIMIT_BYTES = 64 * 2**20

Blocked = dict["FakeConnection", Callable[[], None]]
"""The clients that wait in a command such as BRPOP, longest first, each with the way to try it again."""


def serve(listener: socket.socket, password: str) -> None:
    server = FakeServer()
    server.config[b"requirepass"] = password.encode()
    blocked: Blocked = {}

    async def accept() -> None:
        loop = asyncio.get_running_loop()  # it turns Nagle's algorithm off
        accepting = await loop.create_server(lambda: FakeConnection(server, blocked), sock=listener, backlog=1024)
        await accepting.serve_forever()

    uvloop.run(accept())


class FakeConnection(FakeSocket, asyncio.Protocol):
    def __init__(self, server: FakeServer, blocked: Blocked) -> None:
        super().__init__(server, 0, client_class=redis.Redis, client_info={"user": "default"})
        self.loop, self.blocked = asyncio.get_running_loop(), blocked
        self.requests = hiredis.Reader()
        self.replies: list[bytes] = []
        self.timeout: asyncio.TimerHandle | None = None
        self.trusted, self.received_bytes = False, 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.stop_waiting()
        self.close()

    def eof_received(self) -> None:
        self.stop_waiting()  # now, or a message could be popped for nobody

    def data_received(self, data: bytes) -> None:
        self.received_bytes += len(data)
        self.requests.feed(data)
        self.run_requests()
        if not self.trusted and self.received_bytes > STRANGER_LIMIT_BYTES:
            self.transport.abort()

    def run_requests(self) -> None:
        if self.transport.is_closing():
            return
        while self not in self.blocked and (request := self.requests.gets()) is not False:
            self.trusted = self.trusted or self.gives_password(request)
            if self.trusted:
                self._process_command(request)
            else:
                self.put_response(SimpleError("NOAUTH Authentication required."))
        with self._server.lock:
            self._server.remove_expired_keys()
            for try_again in list(self.blocked.values()):
                try_again()

    def gives_password(self, request: list[bytes]) -> bool:
        match request:
            case [verb, password] | [verb, _, password] | [_, _, verb, _, password, *_] if verb.upper() == b"AUTH":
                return hmac.compare_digest(password, self._server.config[b"requirepass"])
        return False

    def put_response(self, msg: Any) -> None:
        if not self.replies:
            self.loop.call_soon(self.send_replies)
        self.replies.append(encode_reply(msg, self._client_info.protocol_version, nested=True))

    def send_replies(self) -> None:
        replies, self.replies = self.replies, []
        if self.transport.is_closing():
            return
        if self._pubsub and self.transport.get_write_buffer_size() > SUBSCRIBER_BACKLOG_LIMIT_BYTES:
            self.transport.abort()  # as Redis does, so that a stalled listener cannot take all the memory
        else:
            self.transport.writelines(replies)

    def _decode_error(self, error: SimpleError) -> Any:
        return error

    def _blocking(
        self, timeout: float | None, func: Callable[[bool], Any], shape: Callable[[Any], Any] | None = None
    ) -> Any:
        as_reply = shape or (lambda found: found)
        found = func(True)
        if found is not None or self._in_transaction:
            return as_reply(found)

        def finish(found: Any) -> None:
            self.stop_waiting()
            self.put_response(self._decode_result(as_reply(found)))
            self.loop.call_soon(self.run_requests)

        def try_again() -> None:
            if (found := func(False)) is not None:
                finish(found)

        self.blocked[self] = try_again
        self.timeout = self.loop.call_later(timeout, finish, None) if timeout else None
        return NoResponse()

    def stop_waiting(self) -> None:
        self.blocked.pop(self, None)
        if self.timeout:
            self.timeout.cancel()
