"""The budget that one delivery has reserved, and its calls' turns at reserving more."""

import asyncio
from collections.abc import Awaitable, Callable

from lazybridge_worker.runtime.attempt import WaitForPermit
from lazybridge_worker.runtime.faults import Park, Retry

Answer = float | Retry | Park | None


class Reservations:
    def __init__(self) -> None:
        self._out: dict[str, float] = {}  # by calls that will end without reserving more
        self._held: dict[str, float] = {}  # by functions that have called an agent
        self._changes, self._in_turn = 0, asyncio.Lock()
        self._next_change: asyncio.Future[None] | None = None

    async def reserve(self, key: str, ask: Callable[[float], Awaitable[Answer]], wait: WaitForPermit | None) -> Answer:
        """`ask` is given what is held. With `wait`, a call that its own stage's calls keep out waits for them.

        Postponing it would stop its function, and so those very calls, each time that the function ran.
        """
        answer = await ask(sum(self._held.values()))
        if wait and isinstance(answer, Retry):
            async with self._in_turn:
                answer = await self._ask_until_alone(ask, wait)
        if isinstance(answer, float) and answer:
            self._out[key] = answer
        return answer

    def hold(self, key: str) -> None:
        """From now on, this function's reservation keeps none of the stage's calls out."""
        if key in self._out:
            self._held[key] = self._out.pop(key)
            self._note_change()

    def end(self, key: str) -> None:
        if self._out.pop(key, None) or self._held.pop(key, None):
            self._note_change()

    async def _ask_until_alone(self, ask: Callable[[float], Awaitable[Answer]], wait: WaitForPermit) -> Answer:
        while True:
            changes = self._changes
            answer = await ask(sum(self._held.values()))
            if not isinstance(answer, Retry) or (changes == self._changes and not self._out):
                return answer
            if changes == self._changes:
                self._next_change = asyncio.get_running_loop().create_future()
                await wait(self._next_change)

    def _note_change(self) -> None:
        self._changes += 1
        if self._next_change and not self._next_change.done():
            self._next_change.set_result(None)
