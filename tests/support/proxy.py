"""A TCP proxy on loopback, to put between the product and a test's own server."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Proxy:
    """`url` is the server's, by way of the proxy. New connections go to `port`, or are refused while it is None."""

    def __init__(self, url):
        self.port = urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self.port}", f":{self._listener.getsockname()[1]}")
        self._sockets, self._stalled, self._threads = [], set(), []
        self._stall_at = None
        self.has_stalled = False

    def __enter__(self):
        self._start(self._accept)
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for each in self._listener, *self._sockets:
            each.close()

    def cut(self):
        self.port = None
        for each in self._sockets:
            _hang_up(each)

    def stall(self):
        """The connections that are open now carry nothing more, not even a hang-up. TCP stays alive on both sides."""
        self._stalled.update(self._sockets)
        self.has_stalled = True

    def stall_at(self, marker):
        """Stall just before these bytes would pass."""
        self._stall_at = marker

    def _start(self, work, *arguments):
        self._threads.append(thread := threading.Thread(target=work, args=arguments, daemon=True))
        thread.start()

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                server = None
                if port := self.port:
                    with suppress(OSError):
                        server = socket.create_connection(("127.0.0.1", port))
                if server is None:
                    client.close()
                    continue
                self._sockets += client, server
                for source, sink in (client, server), (server, client):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._start(self._carry, source, sink)

    def _carry(self, source, sink):
        with suppress(OSError):
            while (data := source.recv(65536)) and source not in self._stalled:
                if (marker := self._stall_at) and marker in data:
                    self._stall_at, data = None, data.partition(marker)[0]
                    self.stall()
                sink.sendall(data)
        if source not in self._stalled:
            _hang_up(sink)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
