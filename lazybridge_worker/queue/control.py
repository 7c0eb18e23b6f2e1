"""A stock Celery worker that runs no tasks. In a thread, it beats and answers `celery inspect` and Flower."""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any

from celery.concurrency.base import BasePool
from celery.exceptions import WorkerShutdown
from celery.worker import WorkController
from celery.worker.consumer import Consumer
from kombu.asynchronous.timer import Timer

from lazybridge_worker import forking
from lazybridge_worker.queue.canvas import Courier

RECONNECT_SECONDS = 0.5
LISTEN_SECONDS = 0.025  # nothing can wake kombu from its wait, so stopping takes up to this long
STOP_SECONDS = 15  # longer than its connections' timeouts


class AsyncioPool(BasePool):  # type: ignore[misc]
    """What the stock worker reports of the pool. Its tasks are run by `Executor`."""

    task_join_will_block = False
    Timer = Timer  # it has no thread, which would have to wake before the worker could stop


class Control:
    def __init__(self, courier: Courier, hostname: str, concurrency: int, on_shutdown: Callable[[], None]) -> None:
        self._app, self._stopping = courier.app, threading.Event()
        stopping, starting = self._stopping, ExitStack()

        class ControlOnly(Consumer):  # type: ignore[misc]
            def loop(self, _: Any, connection: Any, *others: Any) -> None:
                starting.close()
                schedule = iter(self.timer)
                while not stopping.is_set():
                    if due := next(schedule)[1]:
                        self.timer.apply_entry(due)
                    with suppress(TimeoutError):
                        connection.drain_events(timeout=LISTEN_SECONDS)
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
