"""Celery's task events, which Flower shows, many to a message. They are spelled out only if somebody is listening."""

import asyncio
import os
import time
from collections.abc import Iterator
from typing import Any

from celery.utils.time import utcoffset

from lazybridge_worker.queue import messages
from lazybridge_worker.queue.canvas import Courier
from lazybridge_worker.runtime.loop import spawn

EVENT_SECONDS = 0.05  # events wait this long for company
ROUTING_KEY = "task.multi"
Noted = tuple[str, float, dict[str, Any]]


class TaskEvents:
    enabled = True

    def __init__(self, courier: Courier, hostname: str) -> None:
        self._broker, self._clock, self._hostname = courier.broker, courier.app.clock, hostname
        self._exchange = courier.app.conf.event_exchange
        self._channel = f"/{courier.broker.redis.get_connection_kwargs().get('db', 0)}.{self._exchange}/{ROUTING_KEY}"
        self._common = {"hostname": hostname, "utcoffset": utcoffset(), "pid": os.getpid()}
        self._noted: list[Noted] = []
        self._sending: asyncio.Task[None] | None = None

    def send(self, kind: str, **fields: Any) -> None:
        """Celery's own requests call it so. The start of a task has its message's `headers`, and nothing else."""
        self._noted.append((kind, time.time(), fields))
        self._sending = self._sending or spawn(self._keep_sending())

    async def flush(self) -> None:
        if self._sending:
            await self._sending

    async def _keep_sending(self) -> None:
        try:
            while self._noted:
                await asyncio.sleep(EVENT_SECONDS)
                noted, self._noted = self._noted, []
                if await self._publish([]):
                    await self._publish(list(self._spelled_out(noted)))
        finally:
            self._sending = None

    async def _publish(self, events: list[dict[str, Any]]) -> int:
        """Returns how many heard it."""
        tag = f"{self._hostname}.{self._clock.forward()}"
        message = messages.envelope(events, {"hostname": self._hostname}, tag, self._exchange, ROUTING_KEY)
        return await self._broker.publish(self._channel, message)

    def _spelled_out(self, noted: list[Noted]) -> Iterator[dict[str, Any]]:
        for kind, timestamp, fields in noted:
            if kind == "task-started":
                yield self._event("task-received", timestamp, _as_received(fields["headers"]))
                yield self._event(kind, timestamp, {"uuid": fields["headers"]["id"]})
            else:
                yield self._event(kind, timestamp, fields)

    def _event(self, kind: str, timestamp: float, fields: dict[str, Any]) -> dict[str, Any]:
        return {"type": kind, "timestamp": timestamp, "clock": self._clock.forward(), **self._common, **fields}


def _as_received(headers: dict[str, Any]) -> dict[str, Any]:
    lineage = {name: headers.get(name) for name in ("root_id", "parent_id")}
    shown = {"name": headers["shadow"], "args": headers["argsrepr"], "kwargs": ""}
    return {"uuid": headers["id"], "retries": 0, **shown, **lineage}
