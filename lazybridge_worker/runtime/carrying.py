"""Telling a thread which stage its work is for. Python's threads and pools do not carry context variables.

Their methods are wrapped once a function is made a stage. Outside a stage, the wrappers change nothing.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from functools import cache, partial, wraps
from threading import Thread
from typing import Any

from lazybridge_worker.errors import LazyBridgeError
from lazybridge_worker.runtime.stage_context import StageContext, Unwound, current_stage
from lazybridge_worker.tracking.watch import watching

Method = Callable[..., Any]
POOL_METHODS = ("apply_async", "imap", "imap_unordered", "map", "map_async", "starmap", "starmap_async")


@cache
def carry_stages_into_threads() -> None:
    from multiprocessing.pool import ThreadPool  # slow to import

    _wrap(Thread, "start", _starting)
    _wrap(ThreadPoolExecutor, "submit", _submitting)
    _wrap(ThreadPool, "__init__", _for_no_stage)
    for name in POOL_METHODS:
        _wrap(ThreadPool, name, _mapping)


def _wrap(kind: type, name: str, wrapping: Callable[[Method], Method]) -> None:
    method = getattr(kind, name)
    setattr(kind, name, wraps(method)(wrapping(method)))


def _for_no_stage(method: Method) -> Method:
    """The threads that a pool starts for one stage will later serve others."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return Context().run(method, *args, **kwargs) if current_stage.get(None) else method(*args, **kwargs)

    return wrapper


def _within(stage: StageContext, work: Method, /, *args: Any, **kwargs: Any) -> Any:
    token, watch_token = current_stage.set(stage), watching.set(stage.watch)
    try:
        return work(*args, **kwargs)
    finally:
        watching.reset(watch_token)
        current_stage.reset(token)


def _starting(start: Method) -> Method:
    def wrapper(thread: Thread) -> None:
        if stage := current_stage.get(None):
            run = thread.run

            def run_within() -> None:
                del thread.run  # or it would hold the thread in a cycle
                with suppress(Unwound):
                    _within(stage, run)

            thread.run = run_within  # type: ignore[method-assign]
        start(thread)

    return wrapper


def _submitting(submit: Method) -> Method:
    def wrapper(pool: Any, work: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not (stage := current_stage.get(None)):
            return submit(pool, work, *args, **kwargs)
        return _for_no_stage(submit)(pool, partial(_within, stage, work), *args, **kwargs)

    return wrapper


def _mapping(method: Method) -> Method:
    def wrapper(pool: Any, func: Method, *args: Any, **kwargs: Any) -> Any:
        stage = current_stage.get(None)
        return method(pool, partial(_sparing_the_thread, stage, func) if stage else func, *args, **kwargs)

    return wrapper


def _sparing_the_thread(stage: StageContext, work: Method, /, *args: Any, **kwargs: Any) -> Any:
    """A ThreadPool's thread dies of anything but an Exception, and the pool then waits for ever."""
    try:
        return _within(stage, work, *args, **kwargs)
    except Unwound:
        raise LazyBridgeError("The stage that this work is for has been stopped.") from None
