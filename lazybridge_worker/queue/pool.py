"""The asyncio pool, and all that leans on Celery's inner workings; pyproject.toml pins the range that it fits.

Each task runs in Celery's own tracer, inside a greenlet on the shared loop, so that its body can await. Messages
are fetched in bulk by `Worker`, not one at a time by kombu. A stock Celery worker runs beside it in a thread, to
send heartbeats and answer `celery inspect` and Flower.
"""

import asyncio
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

from celery.app.trace import build_tracer
from celery.concurrency.base import BasePool
from celery.exceptions import WorkerShutdown
from celery.utils.time import utcoffset
from celery.worker import WorkController, state
from celery.worker.consumer import Consumer
from celery.worker.request import Request
from greenlet import getcurrent, greenlet

from lazybridge_worker import forking
from lazybridge_worker.queue import messages
from lazybridge_worker.queue.canvas import TASK, Courier

T = TypeVar("T")
EVENT_SECONDS = 0.05  # events wait this long for company
RECONNECT_SECONDS = 0.5
STOP_SECONDS = 15  # longer than its connections' timeouts


def wait_for(work: Awaitable[T]) -> T:
    """Await, from the body of a task."""
    pool: Any = getcurrent().parent
    result: T = pool.switch(work)
    return result


async def _in_greenlet(function: Callable[..., T], *args: Any) -> T:
    task = greenlet(function)
    yielded = task.switch(*args)
    while not task.dead:
        try:
            value = await yielded
        except Exception as error:
            yielded = task.throw(error)
        else:
            yielded = task.switch(value)
    result: T = yielded
    return result


class TaskEvents:
    """Celery's task events, many to a message."""

    enabled = True

    def __init__(self, courier: Courier, hostname: str) -> None:
        self._broker, self._clock, self._hostname = courier.broker, courier.app.clock, hostname
        self._exchange = courier.app.conf.event_exchange
        self._channel = f"/{courier.broker.redis.get_connection_kwargs().get('db', 0)}.{self._exchange}/task.multi"
        self._common = {"hostname": hostname, "utcoffset": utcoffset(), "pid": os.getpid()}
        self._events: list[dict[str, Any]] = []

    def send(self, kind: str, **fields: Any) -> None:
        if not self._events:
            asyncio.get_running_loop().call_later(EVENT_SECONDS, self.flush)
        self._events.append(
            {"type": kind, "timestamp": time.time(), "clock": self._clock.forward(), **self._common, **fields}
        )

    def flush(self) -> None:
        if self._events:
            self._broker.broadcast(partial(self._compose, self._events))
            self._events = []

    def _compose(self, events: list[dict[str, Any]]) -> tuple[str, bytes]:
        tag = f"{self._hostname}.{events[0]['clock']}"
        return self._channel, messages.envelope(events, {"hostname": self._hostname}, tag, self._exchange, "task.multi")


class AsyncioPool(BasePool):  # type: ignore[misc]
    """What the stock worker reports of the pool. Its tasks are run by `Executor`."""

    task_join_will_block = False


class Executor:
    def __init__(self, courier: Courier, hostname: str, body: Callable[..., Any]) -> None:
        self._app, self._task, self._hostname, self._pid = courier.app, courier.task, hostname, os.getpid()
        self._task.run = body
        self._trace = build_tracer(TASK, self._task, hostname=hostname, app=self._app)
        self.events = TaskEvents(courier, hostname)

    async def execute(self, message: messages.TaskMessage) -> None:
        shown = message.headers["argsrepr"]  # `celery inspect` is shown no more of the text than Flower is
        request = Request(
            message,
            app=self._app,
            task=self._task,
            hostname=self._hostname,
            eventer=self.events,
            body=([shown], {}, {}),
            decoded=True,
        )
        state.task_reserved(request)
        lineage = {"root_id": request.root_id, "parent_id": request.parent_id}
        request.send_event("task-received", name=request.name, args=shown, kwargs="", retries=0, **lineage)
        request.on_accepted(self._pid, time.monotonic())
        # Told that there are no headers of a user's own, Celery does not sift ours for them.
        context = {**request.request_dict, "chain": message.embed["chain"], "headers": {}}
        del context["args"], context["kwargs"]
        result, failed, runtime, described = await _in_greenlet(
            self._trace, request.id, (message.handoff, message.link), {}, context
        )
        if failed:
            request.on_failure(result, return_ok=True)
        else:
            state.task_ready(request)
            request.send_event("task-succeeded", result=described, runtime=runtime)


class Control:
    """The stock worker."""

    def __init__(self, courier: Courier, hostname: str, concurrency: int, on_shutdown: Callable[[], None]) -> None:
        self._app, self._stopping = courier.app, threading.Event()
        stopping, starting = self._stopping, ExitStack()

        class ControlOnly(Consumer):  # type: ignore[misc]
            def loop(self, _: Any, connection: Any, *others: Any) -> None:
                starting.close()
                while not stopping.is_set():
                    with suppress(TimeoutError):
                        connection.drain_events(timeout=0.1)
                raise WorkerShutdown(0)

            def ensure_connected(self, connection: Any) -> Any:
                while not stopping.is_set():
                    with suppress(Exception):
                        return connection.ensure_connection(max_retries=0)
                    starting.close()
                    stopping.wait(RECONNECT_SECONDS)
                raise WorkerShutdown(0)

            def on_connection_error_after_connected(self, error: Exception) -> None:
                starting.close()
                super().on_connection_error_after_connected(error)
                stopping.wait(RECONNECT_SECONDS)

        def serve() -> None:
            self._app.conf.worker_timer_precision = 0.1  # stopping waits for the timer's thread to wake
            quiet = {"without_gossip": True, "without_mingle": True, "use_eventloop": False}
            with starting:
                starting.enter_context(forking.starting.entered())  # until Celery has made its imports
                worker = WorkController(
                    self._app,
                    hostname,
                    pool_cls=AsyncioPool,
                    consumer_cls=ControlOnly,
                    concurrency=concurrency,
                    **quiet,
                )
                worker.start()
            if not stopping.is_set():  # as by `celery control shutdown`
                on_shutdown()

        self._thread = threading.Thread(target=serve, name="lazybridge-control", daemon=True)

    def report_queues(self, added: Iterable[str], dropped: Iterable[str]) -> None:
        queues = self._app.amqp.queues
        for name in added:
            queues.select_add(name)
        for name in dropped:
            queues.consume_from.pop(name, None)
            queues.pop(name, None)

    def start(self) -> None:
        self._thread.start()

    def ask_to_stop(self) -> None:
        self._stopping.set()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join(STOP_SECONDS)
