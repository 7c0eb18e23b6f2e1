"""The sockets under the SDKs: many at once, and kept alive through long calls."""

import socket
from functools import partial
from typing import Any

from lazybridge_worker.open_files import MAX_CONNECTIONS, allow_many_connections

# A NAT forgets a connection that is silent for a few minutes, as one is while a model thinks.
KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 30, "TCP_KEEPCNT": 5}  # macOS has the second


def http_client(sdk: Any) -> Any:
    import httpx2

    allow_many_connections()
    client = sdk.DefaultAioHttpClient(
        limits=httpx2.Limits(max_connections=MAX_CONNECTIONS),
        follow_redirects=False,  # a redirect could carry the key to another host
    )
    # These transports drop the socket options that they are given. There is one for each proxy too.
    for transport in filter(None, [client._transport, *client._mounts.values()]):
        transport.client = partial(_session, transport)
    return client


def _session(transport: Any) -> Any:
    import aiohttp

    connector = aiohttp.TCPConnector(
        limit=MAX_CONNECTIONS,
        keepalive_timeout=transport.limits.keepalive_expiry,
        ssl=transport.ssl_context,
        socket_factory=_kept_alive,
    )
    return aiohttp.ClientSession(connector=connector)


def _kept_alive(address: tuple[Any, ...]) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEPALIVE.items():
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made
