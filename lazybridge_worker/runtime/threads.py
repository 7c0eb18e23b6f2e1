"""Calling users' functions. A blocking one gets a thread of its own, which can be abandoned if it hangs."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

IDLE_SECONDS = 30


class Threads:
    """Unlike ThreadPoolExecutor's, these have no ceiling for hung ones to fill, and do not hold up the exit."""

    def __init__(self) -> None:
        self.abandoned = 0  # still running, with nobody waiting
        self._work: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = SimpleQueue()
        self._ending: SimpleQueue[threading.Thread] = SimpleQueue()
        self._idle: SimpleQueue[None] = SimpleQueue()  # a token for each thread that is free

    async def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        answer: asyncio.Future[tuple[Any, BaseException | None]] = asyncio.get_running_loop().create_future()
        if not self._take_idle():
            threading.Thread(target=self._serve, name="lazybridge-stage", daemon=True).start()
        self._work.put((partial(copy_context().run, function, *args, **kwargs), answer))
        try:
            value, error = await answer
        finally:
            self.abandoned += answer.cancelled()
        if error:
            raise error
        return value

    def stop_idle(self) -> None:
        while self._take_idle():
            self._work.put(None)
            self._ending.get().join()

    def _take_idle(self) -> bool:
        try:
            self._idle.get_nowait()
        except Empty:
            return False
        return True

    def _serve(self) -> None:
        while True:
            try:
                if not (work := self._work.get(timeout=IDLE_SECONDS)):
                    return self._ending.put(threading.current_thread())
                self._do(*work)
                del work  # or its arguments would be kept while the thread is idle
            except Empty:
                if self._take_idle():
                    return

    def _do(self, work: Callable[[], Any], answer: asyncio.Future[Any]) -> None:
        result: tuple[Any, BaseException | None]
        try:
            result = work(), None
        except BaseException as error:
            result = None, error
        self._idle.put(None)
        with suppress(RuntimeError):  # the caller's loop has closed
            answer.get_loop().call_soon_threadsafe(self._deliver, answer, result)

    def _deliver(self, answer: asyncio.Future[Any], result: Any) -> None:
        if answer.cancelled():
            self.abandoned -= 1
        else:
            answer.set_result(result)


threads = Threads()
os.register_at_fork(after_in_child=lambda: Threads.__init__(threads))


async def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function, sync or async, without blocking the loop."""
    return await awaitable_form(function)(*args, **kwargs)


def awaitable_form(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    return function if inspect.iscoroutinefunction(function) else partial(_in_thread, function)


async def _in_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    value = await threads.call(partial(function, *args, **kwargs))
    return await value if inspect.isawaitable(value) else value
