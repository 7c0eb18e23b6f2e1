"""Finding the stage that kills its worker, by running each suspect with no other user code beside it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

PATIENCE_SECONDS = 60  # for others to finish; one that runs for hours must not hold up the worker


class Isolation:
    def __init__(self) -> None:
        self._company = 0
        self._door = asyncio.Lock()
        self._empty = asyncio.Event()
        self._empty.set()

    async def enter(self) -> None:
        if self._door.locked():
            async with self._door:
                pass
        self._company += 1
        self._empty.clear()

    def leave(self) -> None:
        self._company -= 1
        if not self._company:
            self._empty.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[bool]:
        """Keeps newcomers out, and says whether the others have left."""
        async with self._door:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._empty.wait(), PATIENCE_SECONDS)
            yield self._empty.is_set()
