"""The Celery application that workers, publishers and Flower share."""

from typing import Any

from celery import Celery
from redis import ConnectionPool

from lazybridge_worker.settings import setting


def create_app(broker_url: str) -> Any:
    """It is never made Celery's current app, so a program's own Celery is left alone."""
    app = Celery("lazybridge", broker=broker_url.partition("?")[0], set_as_current=False, fixups=[])
    app.conf.update(
        accept_content=["json"],
        task_always_eager=False,  # Celery asks for each link, and finds a default only after a long search
        task_ignore_result=True,
        worker_send_task_events=True,
        worker_hijack_root_logger=False,
        worker_cancel_long_running_tasks_on_connection_loss=True,
        broker_channel_error_retry=True,  # a Redis that is full or read-only must not end the worker
        broker_transport_options={"ack_emulation": False, "socket_timeout": 10, "socket_connect_timeout": 3},
    )
    if broker_url.startswith("rediss://"):  # left to itself, kombu would not check the certificate
        given = {
            name: value
            for name, value in ConnectionPool.from_url(broker_url).connection_kwargs.items()
            if name.startswith("ssl_")
        }
        app.conf.broker_use_ssl = {"ssl_cert_reqs": "required", **given}
    if namespace := setting("LAZYBRIDGE_NAMESPACE"):
        app.conf.update(event_exchange=f"{namespace}.celeryev", control_exchange=namespace)
    return app
