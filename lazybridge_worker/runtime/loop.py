"""The process's one long-lived event loop. Model clients, workers and blocking calls all live on it."""

import asyncio
import atexit
import os
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import uvloop

from lazybridge_worker.errors import UsageError

T = TypeVar("T")

_loop: asyncio.AbstractEventLoop | None = None
_starting = threading.Lock()
_tasks: set[asyncio.Task[Any]] = set()


def shared_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _starting:
        if _loop is None:
            _loop = uvloop.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="lazybridge-loop", daemon=True).start()
        return _loop


def on_shared_loop() -> bool:
    return _loop is not None and asyncio._get_running_loop() is _loop


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, shared_loop())


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task on the running loop that is not collected before it ends."""
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


async def cancel(task: asyncio.Task[Any]) -> None:
    """Insists, because a library's own timeout can swallow a cancellation that arrives with its answer."""
    while task.cancel():
        await asyncio.wait([task], timeout=0.02)


def block_on(work: Coroutine[Any, Any, T]) -> T:
    """Works from any thread, with or without a running loop of its own, as in a notebook."""
    if on_shared_loop():
        work.close()
        raise UsageError(
            "A blocking call in an async stage would stop every other stage. Await its async form instead."
        )
    future = start(work)
    try:
        return future.result()
    finally:
        future.cancel()


async def await_on_shared_loop(work: Coroutine[Any, Any, T]) -> T:
    """Await work that must run on the shared loop, from whichever loop the caller is on."""
    return await (work if on_shared_loop() else asyncio.wrap_future(start(work)))


def _forget_loop() -> None:
    global _loop, _starting
    _loop, _starting = None, threading.Lock()


@atexit.register
def _close_clients() -> None:
    if _loop and (clients := sys.modules.get("lazybridge_worker.models.clients")):
        with suppress(TimeoutError):
            start(clients.close_clients()).result(timeout=2)


os.register_at_fork(after_in_child=_forget_loop)
