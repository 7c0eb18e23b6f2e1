"""The process's one long-lived event loop. Model clients, workers and blocking calls all live on it."""

import asyncio
import atexit
import os
import socket
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeVar

import uvloop

from lazybridge_worker import forking
from lazybridge_worker.errors import UsageError
from lazybridge_worker.runtime.threads import threads

T = TypeVar("T")
STOP_SECONDS = 5
EXECUTOR_THREADS = 32

_loop: asyncio.AbstractEventLoop | None = None
_thread: threading.Thread
_this_fork = threading.local()
_starting = threading.Lock()
_tasks: set[asyncio.Task[Any]] = set()


class _LastingExecutor(Executor):
    """For `asyncio.to_thread`. Python's own refuses work once the program is ending, and so fails calls in flight."""

    def __init__(self) -> None:
        self._vacancies = asyncio.Semaphore(EXECUTOR_THREADS)

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        async def call() -> Any:
            async with self._vacancies:
                return await threads.call(partial(function, *args, **kwargs))

        return start(call())


class _Loop(uvloop.Loop):
    async def getaddrinfo(self, host: Any, port: Any, *, flags: int = 0, **options: Any) -> Any:
        """Not in libuv's threads. A child that is forked while they are looking can never look up an address."""
        with suppress(socket.gaierror):  # every new connection asks about a numeric one
            return socket.getaddrinfo(host, port, flags=flags | socket.AI_NUMERICHOST, **options)
        return await threads.call(_look_up, host, port, flags=flags, **options)


def _look_up(*args: Any, **options: Any) -> Any:
    with forking.starting.entered():
        return socket.getaddrinfo(*args, **options)


def shared_loop() -> asyncio.AbstractEventLoop:
    global _loop, _thread
    with _starting:
        if _loop is None:
            _loop = _Loop()
            _loop.set_default_executor(_LastingExecutor())
            _thread = threading.Thread(target=_loop.run_forever, name="lazybridge-loop", daemon=True)
            _thread.start()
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


@atexit.register
def stop() -> None:
    """End the loop's thread and the idle ones. One that still ran while the interpreter was ending could crash it."""
    global _loop
    if loop := _loop:
        with suppress(TimeoutError):
            start(_wind_down()).result(STOP_SECONDS)
        loop.call_soon_threadsafe(loop.stop)
        _thread.join(STOP_SECONDS)
        _loop = None
        if not loop.is_running():  # or a user's function is blocking it
            loop.close()
    threads.stop_idle()


async def _wind_down() -> None:
    await asyncio.gather(*map(cancel, asyncio.all_tasks() - {asyncio.current_task()}))
    if clients := sys.modules.get("lazybridge_worker.models.clients"):
        await clients.close_clients()


def _stand_still() -> None:
    """Between two callbacks the loop's thread holds no lock and is in no import."""
    if on_shared_loop():
        return
    forking.starting.shut()
    if _loop:
        arrived, _this_fork.is_over = threading.Event(), threading.Event()
        _loop.call_soon_threadsafe(_stand_until, arrived, _this_fork.is_over)
        arrived.wait(forking.PATIENCE_SECONDS)


def _stand_until(arrived: threading.Event, fork_is_over: threading.Event) -> None:
    arrived.set()
    fork_is_over.wait()


def _go_on() -> None:
    if is_over := vars(_this_fork).pop("is_over", None):
        is_over.set()
    forking.starting.reopen()


def _leave_loop_to_parent() -> None:
    global _loop, _starting
    if _loop:
        forking.never_finalize(_loop, *_tasks)
        atexit.register(_renew_resolver_threads)
    _loop, _starting = None, threading.Lock()
    _tasks.clear()
    vars(_this_fork).clear()


def _renew_resolver_threads() -> None:
    """libuv joins them at exit, and crashes on those of a parent. The first look-up in a child makes new ones."""
    with closing(uvloop.new_event_loop()) as loop:
        loop.run_until_complete(loop.getnameinfo(("127.0.0.1", 0), socket.NI_NUMERICHOST | socket.NI_NUMERICSERV))


# These hooks come before those of `forking`, which was imported first: the loop may need a transaction to get here.
os.register_at_fork(before=_stand_still, after_in_parent=_go_on, after_in_child=_leave_loop_to_parent)
