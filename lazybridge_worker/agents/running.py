"""The two forms that a composition's `run` and `stream` take: awaited, or blocking."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from queue import SimpleQueue
from typing import Any

from lazybridge_worker.agents.composable import Composable
from lazybridge_worker.agents.tasks import Task
from lazybridge_worker.errors import RunFailed
from lazybridge_worker.flow.envelope import Envelope, Payload
from lazybridge_worker.flow.events import Event
from lazybridge_worker.runtime.loop import start


class Awaited(Composable[Payload]):
    """Those whose `run` is awaited, and whose `stream` yields text."""

    async def run(self, task: Any = None, /, **inputs: Any) -> Envelope[Payload]:
        """Run it here and now, awaited. A failure is returned in the Envelope."""
        return await self.arun(task, **inputs)

    async def stream(self, task: Any = None, /, **inputs: Any) -> AsyncIterator[str]:
        """The answer as it is written. Text that a judge or guard must see first comes whole. Raises RunFailed."""
        async for piece in self._stream_text(self._task(task, inputs)):
            if isinstance(piece, str):
                yield piece
            else:
                _raise_if_failed(piece)

    async def _stream_text(self, task: Task) -> AsyncIterator[str | Envelope]:
        """Pieces of the answer as they are written, and then the Envelope."""
        events: asyncio.Queue[Event | None] = asyncio.Queue()
        loop, pieces = asyncio.get_running_loop(), []

        def hear(event: Event | None) -> None:
            if event is None or (event.type == "text_delta" and event.payload["last"]):
                loop.call_soon_threadsafe(events.put_nowait, event)

        running = asyncio.ensure_future(self._perform(task, streaming=True, watchers=(hear,)))
        running.add_done_callback(lambda _: hear(None))
        try:
            while event := await events.get():
                pieces.append(event.message)
                yield event.message
        finally:
            running.cancel()
        envelope = running.result()
        if envelope.ok and not "".join(pieces).endswith(envelope.output):  # it came from a function, or past a judge
            yield envelope.output
        yield envelope


class Blocking(Composable[Payload]):
    """Those whose `run` blocks and raises, and whose `stream` yields events."""

    def run(self, task: Any = None, /, **inputs: Any) -> Envelope[Payload]:
        """Run it here and now. A failure raises RunFailed."""
        return _raise_if_failed(self(task, **inputs))

    def stream(self, task: Any = None, /, **inputs: Any) -> Iterator[Event]:
        """Run it here and now, and yield an Event as each part starts and ends."""
        return self._stream_events(self._task(task, inputs))

    def _stream_events(self, task: Task) -> Iterator[Event]:
        events: SimpleQueue[Event | None] = SimpleQueue()
        running = start(self._perform(task, streaming=True, watchers=(events.put,)))
        running.add_done_callback(lambda _: events.put(None))
        try:
            yield from self._narrate(iter(events.get, None))
            running.result()
        finally:
            running.cancel()


def _raise_if_failed(envelope: Envelope) -> Envelope:
    if error := envelope.error:
        raise RunFailed(f"'{envelope.name}' failed{error.stage and f' at {error.stage!r}'}. {error}", envelope)
    return envelope
