"""A cap on the bytes of attached files that one process has in flight, which bounds its memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache

MOST_BYTES = 128 * 1024 * 1024  # a request takes about five times its files while it is encoded and sent


class FileRoom:
    def __init__(self) -> None:
        self._taken, self._queue, self._freed = 0, asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def taking(self, size: int) -> AsyncIterator[None]:
        """First come, first served. One that is over the cap by itself goes alone."""
        async with self._queue:
            while self._taken and self._taken + size > MOST_BYTES:
                self._freed.clear()
                await self._freed.wait()
            self._taken += size
        try:
            yield
        finally:
            self._taken -= size
            self._freed.set()


@lru_cache(maxsize=1)
def room_on(loop: asyncio.AbstractEventLoop) -> FileRoom:
    """A forked child has a loop of its own, and none of its parent's calls."""
    return FileRoom()
