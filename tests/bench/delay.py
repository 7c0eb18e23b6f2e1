"""A loopback relay that holds back each reply, as a network would. It runs in a process of its own."""

import asyncio
import subprocess
import sys
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import uvloop


@contextmanager
def delayed(url, milliseconds):
    """The URL of a relay to that server."""
    if not milliseconds:
        yield url
        return
    port = urlsplit(url).port
    with subprocess.Popen(
        [sys.executable, "-m", __name__, str(port), str(milliseconds)], stdout=subprocess.PIPE
    ) as relay:
        try:
            yield url.replace(f":{port}/", f":{int(relay.stdout.readline())}/")
        finally:
            relay.kill()


async def copy(reader, writer, seconds):
    with suppress(ConnectionError, RuntimeError):
        while data := await reader.read(2**20):
            if seconds:
                await asyncio.sleep(seconds)
            writer.write(data)
    writer.close()


async def serve(port, seconds):
    async def connect(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port, limit=2**22)
        await asyncio.gather(copy(from_client, to_server, 0), copy(from_server, to_client, seconds))

    server = await asyncio.start_server(connect, "127.0.0.1", 0, limit=2**22)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), float(sys.argv[2]) / 1000))
