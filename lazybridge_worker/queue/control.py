"""A stock Celery worker that runs no tasks. In a thread, it sends heartbeats and answers Celery's commands."""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from copy import copy
from typing import Any

from celery.concurrency.base import BasePool
from celery.exceptions import WorkerShutdown
from celery.worker import WorkController
from celery.worker.consumer import Consumer
from kombu.asynchronous.timer import Timer

from lazybridge_worker import forking
from lazybridge_worker.queue.canvas import Courier

RECONNECT_SECONDS = 0.5
LISTEN_SECONDS = 0.025  # between looks for a command
STOP_SECONDS = 15  # longer than its connections' timeouts

log = logging.getLogger(__name__)


class AsyncioPool(BasePool):  # type: ignore[misc]
    """What the stock worker reports of the pool. Its tasks are run by `Executor`."""

    task_join_will_block = False
    Timer = Timer  # it has no thread, which would have to wake before the worker could stop


def nodes_of(consumer: Any) -> list[Any]:
    """What answers its commands. There is none if remote control is off."""
    return [step.box.node for step in consumer.steps if hasattr(step, "box")]


class Control:
    def __init__(
        self, courier: Courier, hostname: str, concurrency: int, handlers: Mapping[str, Callable[..., Any]]
    ) -> None:
        self._stopping = threading.Event()
        app, broker, stopping, starting = courier.app, courier.broker, self._stopping, ExitStack()

        class ControlOnly(Consumer):  # type: ignore[misc]
            has_complained = False

            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options)
                (node,) = nodes_of(self)
                node.handlers, node.mailbox = handlers, copy(node.mailbox)
                node.mailbox.producer_pool = None  # a pooled connection could still lead to the last primary

            def on_decode_error(self, message: Any, error: Exception) -> None:
                """An app sends commands as it does its tasks, perhaps pickled. Celery would log a trace for each."""
                if not self.has_complained:
                    log.warning("It ignores Celery's commands that are not JSON. Send them with `celery -b URL`.")
                self.has_complained = True

            def loop(self, _: Any, connection: Any, *others: Any) -> None:
                starting.close()
                schedule = iter(self.timer)
                while not stopping.is_set():
                    if broker.losses != self.losses:  # a connection that only listens would never find out
                        raise ConnectionError
                    try:
                        with forking.starting.entered():  # kombu takes locks that a child's connections would share
                            if due := next(schedule)[1]:
                                self.timer.apply_entry(due)
                            connection.drain_events(timeout=0)
                    except TimeoutError:
                        stopping.wait(LISTEN_SECONDS)
                raise WorkerShutdown(0)

            def ensure_connected(self, connection: Any) -> Any:
                while not stopping.is_set():
                    self.losses = broker.losses
                    with suppress(Exception):
                        return connection.ensure_connection(max_retries=0)
                    starting.close()
                    stopping.wait(RECONNECT_SECONDS)
                raise WorkerShutdown(0)

            def on_connection_error_after_connected(self, error: Exception) -> None:
                """Celery's own would cancel running tasks, and log what the broker has logged already."""
                starting.close()
                with suppress(Exception):
                    self.connection.collect()
                stopping.wait(RECONNECT_SECONDS)

        def serve() -> None:
            quiet = {"without_gossip": True, "without_mingle": True, "use_eventloop": False}
            with starting:
                starting.enter_context(forking.starting.entered())  # until Celery has made its imports
                app.amqp.queues.select([default := app.conf.task_default_queue])
                app.amqp.queues.deselect([default])  # so that it declares none
                own = {"pool_cls": AsyncioPool, "consumer_cls": ControlOnly, "concurrency": concurrency}
                WorkController(app, hostname, **own, **quiet).start()

        self._thread = threading.Thread(target=serve, name="lazybridge-control", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def ask_to_stop(self) -> None:
        self._stopping.set()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join(STOP_SECONDS)
