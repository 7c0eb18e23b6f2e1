"""The asyncio pool. It leans on Celery's inner workings; pyproject.toml pins the range that it fits.

Each task runs in Celery's own tracer, inside a greenlet on the shared loop, so that its body can await. Messages
are fetched in bulk by `Worker`, not one at a time by kombu.
"""

import os
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from celery.app.trace import build_tracer
from celery.exceptions import Retry
from celery.worker import state
from celery.worker.request import Request
from greenlet import getcurrent, greenlet

from lazybridge_worker.queue.canvas import TASK, Courier
from lazybridge_worker.queue.events import TaskEvents
from lazybridge_worker.queue.messages import TaskMessage

T = TypeVar("T")
MOST_IDLE_GREENLETS = 1000


def wait_for(work: Awaitable[T]) -> T:
    """Await, from the body of a task."""
    pool: Any = getcurrent().parent
    result: T = pool.switch(work)
    return result


def running_request() -> Any:
    """Celery's record of the task whose body is calling."""
    return getattr(getcurrent(), "request", None)


class _Requests:
    """In place of the task's stack of requests, which is slow. A greenlet runs one task at a time."""

    top = property(lambda _: running_request())

    def __len__(self) -> int:
        """Asked for inside a stock worker's processes."""
        return int(running_request() is not None)

    def push(self, request: Any) -> None:
        getcurrent().request = request

    def pop(self) -> None:
        getcurrent().request = None


class Greenlets:
    """They are used again, since Python maps new memory for each one's frames."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._idle = function, list[greenlet]()
        self._passed: list[Any] = []  # arguments in, or a result out. An idle greenlet would hold what a switch passed.

    async def call(self, *args: Any) -> Any:
        task = self._idle.pop() if self._idle else greenlet(self._serve)
        self._passed.append(args)
        work = task.switch()
        while work:
            try:
                value = await work
            except Exception as error:
                work = task.throw(error)
            else:
                work = task.switch(value)
        if len(self._idle) < MOST_IDLE_GREENLETS:
            self._idle.append(task)
        return self._passed.pop()

    def _serve(self) -> None:
        loop: Any = getcurrent().parent
        while True:
            self._passed.append(self._function(*self._passed.pop()))
            loop.switch()


class ActiveTask:
    """As much of Celery's Request as `celery inspect` reads. It is shown no more of the text than Flower is."""

    __slots__ = ("__weakref__", "_hostname", "_message", "eventer", "id", "name", "time_start")

    def __init__(self, message: TaskMessage, hostname: str) -> None:
        self.id, self.name, self.time_start = message.headers["id"], message.headers["shadow"], time.time()
        self._message, self._hostname = message, hostname

    def info(self, safe: bool = False) -> dict[str, Any]:
        message = self._message
        task = {"id": self.id, "name": self.name, "type": TASK, "args": [message.headers["argsrepr"]], "kwargs": {}}
        place = {"hostname": self._hostname, "worker_pid": os.getpid(), "delivery_info": message.delivery_info}
        return {**task, **place, "time_start": self.time_start, "acknowledged": True}


class Executor:
    def __init__(self, courier: Courier, hostname: str, body: Callable[..., Any]) -> None:
        self._app, self._task, self._hostname = courier.app, courier.task, hostname
        self._task.run, self._task.request_stack = body, _Requests()
        self._tracing = Greenlets(build_tracer(TASK, self._task, hostname=hostname, app=self._app))
        self.events = TaskEvents(courier, hostname)

    async def execute(self, message: TaskMessage) -> None:
        active = ActiveTask(message, self._hostname)
        self.events.send("task-started", headers=message.headers)
        # Told that there are no headers of a user's own, Celery does not sift ours for them.
        context = {**message.headers, "hostname": self._hostname, "chain": message.embed["chain"], "headers": {}}
        state.task_accepted(active)
        try:
            arguments = message.handoff, message.link
            result, failed, runtime, described = await self._tracing.call(active.id, arguments, {}, context)
        finally:
            state.requests.pop(active.id, None)
            state.active_requests.discard(active)
        if failed:
            self._request(message).on_failure(result, return_ok=True)
        elif isinstance(result, Retry):
            self.events.send("task-retried", uuid=active.id, exception=repr(result), traceback="")
        else:
            self.events.send("task-succeeded", uuid=active.id, result=described, runtime=runtime)

    def _request(self, message: TaskMessage) -> Any:
        known = {"app": self._app, "task": self._task, "hostname": self._hostname, "eventer": self.events}
        return Request(message, body=([], {}, {}), decoded=True, **known)
