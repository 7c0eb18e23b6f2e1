"""The Celery application that workers, publishers and Flower share."""

from functools import cached_property
from typing import Any

from celery import Celery
from celery.backends.base import DisabledBackend

from lazybridge_worker.queue.connection import BrokerAddress
from lazybridge_worker.settings import setting


class App(Celery):  # type: ignore[misc]
    @cached_property
    def backend(self) -> Any:
        """Results are in the store. To find that there is no backend, Celery would read every installed package."""
        return DisabledBackend(self)


def exchanges() -> tuple[str, str]:
    """For events, and for control commands."""
    namespace = setting("LAZYBRIDGE_NAMESPACE")
    return (f"{namespace}.celeryev", namespace) if namespace else ("celeryev", "celery")


def create_app(broker_url: str) -> Any:
    """It is never made Celery's current app, so a program's own Celery is left alone."""
    app, (events, control) = App("lazybridge", set_as_current=False, fixups=[]), exchanges()
    app.conf.update(
        BrokerAddress(broker_url).for_celery(),
        accept_content=["json"],
        task_always_eager=False,  # Celery asks for each link, and finds a default only after a long search
        task_ignore_result=True,
        worker_send_task_events=True,
        worker_hijack_root_logger=False,
        broker_channel_error_retry=True,  # a Redis that is full or read-only must not end the worker
        event_exchange=events,
        event_queue_prefix="lazybridge.celeryev",  # among the keys that an ACL allows
        control_exchange=control,
    )
    return app
