"""A stock Celery worker's main process: it fetches stages and reconciles, and its own pool runs them.

kombu's consumer is passed by, since it would apply the app's key prefix, serializers and prefetching to our messages.
From the task's strategy on, a stage is like any task: it has the worker's events, signals, logs and limits.
"""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlencode

from celery import bootsteps
from celery.exceptions import WorkerShutdown
from celery.utils.text import str_to_list
from celery.worker import state

from lazybridge_worker.errors import LazyBridgeError, UsageError
from lazybridge_worker.queue.canvas import TASK, link_of
from lazybridge_worker.queue.control import nodes_of
from lazybridge_worker.queue.messages import TaskMessage
from lazybridge_worker.queue.stock_buttons import StockButtons, stage_queues
from lazybridge_worker.queue.stock_pool import StagePool
from lazybridge_worker.queue.worker import Fetcher
from lazybridge_worker.runtime.loop import block_on, shared_loop
from lazybridge_worker.runtime.revoking import revoke
from lazybridge_worker.runtime.runner import Runner
from lazybridge_worker.runtime.stages import check_engines, check_shareable, import_sdks
from lazybridge_worker.store.database import Database

BAD_USAGE = 2
MODEL_CALL_SECONDS = 3600  # in place of the worker's time limits; a model call has a timeout of its own

log = logging.getLogger(__name__)


def _stays_in_process(app: Any) -> bool:
    """As an app is set up for its own tests."""
    return bool(app.conf.task_always_eager) or str(app.conf.broker_write_url).startswith("memory:")


def broker_url_of(app: Any) -> str | None:
    """Raises UsageError unless the app's broker is a Redis that a URL can name, or it has none."""
    if _stays_in_process(app):
        return None
    url, options = app.conf.broker_write_url, app.conf.broker_transport_options
    scheme = url.partition("://")[0] if isinstance(url, str) and not app.conf.broker_use_ssl else ""
    if scheme == "sentinel":
        login = (options.get("sentinel_kwargs") or {}).items()
        named = {f"sentinel_{name}": value for name, value in login if value and name in ("username", "password")}
        return f"{url}?{urlencode({'master_name': options.get('master_name', ''), **named})}"
    if scheme not in ("redis", "rediss", "redis+socket") or ";" in url:
        raise UsageError(
            "Stages travel through Redis, and the broker of the registered Celery app is not given by a redis://, "
            "rediss://, redis+socket:// or sentinel:// URL alone. Set LAZYBRIDGE_BROKER_URL to a Redis."
        )
    return str(url)


class PoolMessage:
    """As much of kombu's Message as Celery reads. With no content type, the pool takes its body as it is."""

    content_type = content_encoding = None

    def __init__(self, message: TaskMessage, runs_user_code: bool) -> None:
        self.headers, self.runs_user_code = message.headers, runs_user_code
        self.properties, self.delivery_info = message.properties, message.delivery_info
        # The arguments are all that `celery inspect` shows, so the text is kept out of them.
        embedded = {"chain": message.embed["chain"], "stage": (message.handoff, message.link)}
        self.body = self.payload = [message.headers["argsrepr"]], {}, embedded  # type: Any


class Feeder(Fetcher):
    """It has a slot for each of the pool's, and its messages wait there in line with the app's own."""

    def __init__(self, pool: StagePool, pool_size: Callable[[], int]) -> None:
        super().__init__(pool.deployment.database, pool.deployment.courier, 0, pool.queues or (), None)
        for flow in pool.flows:
            self.runner.flows.add(flow, is_lent=False)
        self.is_consuming, self._pool_size = False, pool_size
        self.doorbell, self._button = socket.socketpair()  # wakes Celery's event loop
        self._button.setblocking(False)
        self._fetched: deque[tuple[PoolMessage, asyncio.Event]] = deque()
        self._in_pool: set[asyncio.Event] = set()

    def take(self) -> list[tuple[PoolMessage, Callable[..., Any]]]:
        """For Celery's thread, when the doorbell has rung: each message, and what to call when its task has ended."""
        self.doorbell.recv(4096)
        fetched = [self._fetched.popleft() for _ in range(len(self._fetched))]
        return [(message, partial(_set_soon, ended)) for message, ended in fetched]

    async def set_consuming(self, is_consuming: bool) -> None:
        """When Celery stops consuming it forgets the tasks that have not begun. The store sends them again."""
        self.is_consuming = is_consuming
        self._fetched.clear()
        for ended in (*self._in_pool, self._slot_freed):
            ended.set()

    def close(self) -> None:
        super().close()
        self.doorbell.close()
        self._button.close()

    def _new_runner(self, database: Database) -> Runner:
        return Runner(database, self._courier, lambda: -(2**31))  # only the pool's processes may claim

    def _free_slots(self) -> int:
        return self._pool_size() - len(self._running) if self.is_consuming else 0

    async def _execute(self, message: TaskMessage) -> None:
        if not self.is_consuming:
            return
        ticket, flow, ended = message.handoff.ticket, self.runner.flows.by_hash[message.handoff.flow], asyncio.Event()
        if ticket in state.revoked:  # Celery would only drop it, each time that the store sent it again
            await revoke(self.runner, ticket, even_if_running=False)
            return
        self._fetched.append((PoolMessage(message, link_of(flow, message.link).stage.runs_user_code), ended))
        self._in_pool.add(ended)
        self.runner.in_hand[ticket] = flow
        with suppress(BlockingIOError):  # then it is ringing already
            self._button.send(b"!")
        await ended.wait()
        self._in_pool.remove(ended)
        self.runner.in_hand.pop(ticket, None)


def _set_soon(event: asyncio.Event, *_: Any) -> None:
    shared_loop().call_soon_threadsafe(event.set)


class Stages(bootsteps.StartStopStep):  # type: ignore[misc]
    """A step of the worker's consumer, which Celery stops and starts each time that it loses its broker."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    pool: StagePool

    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        self._feeder: Feeder | None = None
        try:
            self.enabled = self._prepare(consumer)
        except LazyBridgeError as error:
            raise _refusal(error) from None

    def _prepare(self, consumer: Any) -> bool:
        """Before the pool forks. Returns whether this worker takes any stages."""
        pool, app = self.pool, consumer.app
        if _stays_in_process(app):
            return False
        known = {queue for flow in pool.flows for queue in flow.queues}
        chosen, excluded = (
            stage_queues(app, str_to_list(pool.options.get(name)) or []) for name in ("queues", "exclude_queues")
        )
        taken = (known & chosen if chosen else known) - excluded
        pool.queues = sorted(taken)
        if not taken:
            log.info("This worker runs no stages. For that, add one of these to --queues: %s", ", ".join(sorted(known)))
            return False
        if not consumer.hub:
            raise UsageError(
                "Stages need Celery's own event loop, which gevent, eventlet and some brokers do without. Use "
                "--pool prefork, threads or solo on Redis, or keep stages off this worker with --queues."
            )
        for flow in pool.flows:
            check_shareable(flow)
            import_sdks(flow)
            if taken == known:  # a worker for some queues needs only those stages' keys
                check_engines(flow)
        pool.deployment  # noqa: B018 (it opens the store, or finds it out of reach)
        pool.enter()
        task = app.tasks[TASK]
        task.acks_late = task.acks_on_failure_or_timeout = True  # the ack tells the feeder that a slot is free
        task.rate_limit = None  # the app's default or annotation is meant for its own tasks
        consumer.reset_rate_limits()
        return True

    def start(self, consumer: Any) -> None:
        if self._feeder is None:
            try:
                self._feeder = Feeder(self.pool, partial(_pool_size, consumer))
            except LazyBridgeError as error:
                raise _refusal(error) from None
            self.pool.reconciling = self._feeder.runner
            for node in nodes_of(consumer):
                node.handlers = StockButtons(self._feeder, self.pool).handlers()
            block_on(self._feeder.announce())
            log.info("Serving the stages of %s", ", ".join(f"{flow.name} ({flow.hash})" for flow in self.pool.flows))

    def register_with_event_loop(self, consumer: Any, hub: Any) -> None:
        if self._feeder:
            hub.add_reader(self._feeder.doorbell, self._hand_to_pool, consumer, self._feeder)
            block_on(self._feeder.set_consuming(True))

    def stop(self, consumer: Any) -> None:
        if self._feeder:
            block_on(self._feeder.set_consuming(False))

    def shutdown(self, consumer: Any) -> None:
        """The pool has stopped by now."""
        self.stop(consumer)
        if feeder := self._feeder:
            self._feeder = None
            block_on(feeder.drain())
            feeder.close()
            self.pool.leave()

    def _hand_to_pool(self, consumer: Any, feeder: Feeder) -> None:
        task, worker = consumer.app.tasks[TASK], consumer.controller
        has_limit = task.time_limit or task.soft_time_limit or worker.time_limit or worker.soft_time_limit
        for message, on_ended in feeder.take():
            if has_limit and not message.runs_user_code:  # ending it would throw a paid reply away, at every try
                message.headers["timelimit"] = MODEL_CALL_SECONDS, MODEL_CALL_SECONDS
            consumer.strategies[TASK](message, None, on_ended, on_ended, consumer.on_task_message)


def add_stages(app: Any, pool: StagePool, module: str) -> None:
    pool.add_task(app, module)
    app.steps["consumer"].add(type("Stages", (Stages,), {"pool": pool}))


def _pool_size(consumer: Any) -> int:
    """Under --autoscale the pool grows only if it is given more than it can run."""
    return int(getattr(consumer.controller, "max_concurrency", None) or consumer.pool.num_processes)


def _refusal(error: LazyBridgeError) -> BaseException:
    log.critical("%s", error)
    return WorkerShutdown(BAD_USAGE)  # type: ignore[no-any-return]
