"""A worker's answers to `celery control` and to Flower's buttons. Each acts, or says why not and what to do instead."""

import logging
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Protocol

from celery.worker import state
from celery.worker.control import Panel, nok, ok

from lazybridge_worker.errors import LazyBridgeError
from lazybridge_worker.queue.events import TaskEvents
from lazybridge_worker.runtime.loop import start
from lazybridge_worker.runtime.revoking import Revocation, revoke
from lazybridge_worker.runtime.runner import Runner

PATIENCE_SECONDS = 5
REFUSED = {
    "rate_limit": "Celery's limits hold in one worker only. Give the batch --rpm or --tpm, or the engine rpm= or tpm=.",
    "time_limit": "Time limits are part of the pipeline. Give the agent timeout=, and start workers on that code.",
    "pool_restart": "It has no pool of processes. Stop the worker with SIGTERM, and start it again.",
    "autoscale": "An idle slot costs nothing, so it does not scale. Use pool_grow, pool_shrink or --concurrency.",
    "revoke_by_stamped_headers": "Stages have no stamps. Revoke one by its id, or use `lazybridge-worker cancel`.",
    "disable_events": "Task events are sent whenever somebody listens. Stop Flower to stop them.",
}
NOT_REVOKED = {
    Revocation.RUNNING: "is running. Terminate it to give up its reply.",
    Revocation.NOT_DUE: "is not a stage that is due or running.",
    Revocation.NOT_SERVED: "is a stage of a pipeline that this worker does not serve.",
}

log = logging.getLogger(__name__)
Reply = dict[str, str]


class Steered(Protocol):
    """A worker. It is used on the shared loop."""

    owner: str | None
    slots: int
    runner: Runner

    @property
    def queue_names(self) -> list[str]: ...

    async def take_queue(self, name: str, takes: bool) -> str: ...

    def ask_to_stop(self) -> None: ...


class Buttons:
    def __init__(self, worker: Steered, events: TaskEvents, broker: str) -> None:
        """`broker` is its address, safe to show."""
        self._worker, self._events, self._broker = worker, events, broker

    def handlers(self) -> dict[str, Callable[..., Any]]:
        """By command. Celery calls them in the control thread, with its own state and the command's arguments."""
        acting: dict[str, Callable[..., Coroutine[Any, Any, Any]]] = {
            "revoke": self._revoke,
            "terminate": partial(self._revoke, terminate=True),
            "pool_grow": partial(self._resize, 1),
            "pool_shrink": partial(self._resize, -1),
            "add_consumer": partial(self._take_queue, True),
            "cancel_consumer": partial(self._take_queue, False),
            "shutdown": self._shut_down,
            "active_queues": self._active_queues,
        }
        return {
            **Panel.data,
            **{name: partial(_refuse, name, reason) for name, reason in REFUSED.items()},
            **{name: partial(_on_loop, act) for name, act in acting.items()},
            "stats": self._stats,
            "conf": self._conf,
            "report": lambda _: ok(f"lazybridge-worker, on {self._broker}"),
        }

    async def _revoke(self, task_id: Any, terminate: bool = False, **_: Any) -> Reply:
        revoked, problems = [], []
        for ticket in map(str, task_id if isinstance(task_id, list) else [task_id]):
            found = await revoke(self._worker.runner, ticket, terminate)
            if found is Revocation.DONE:
                revoked.append(ticket)
                state.revoked.add(ticket)
                self._events.send("task-revoked", uuid=ticket, terminated=terminate, signum=None, expired=False)
            else:
                problems.append(f"{ticket} {NOT_REVOKED[found]}")
        done = [f"Failed as Revoked: {', '.join(revoked)}."] if revoked else []
        if revoked and terminate:
            done.append("A call in flight is left to end, and its cost is recorded.")
        reply: Reply = nok(" ".join(problems + done) or "Name a task.") if problems or not done else ok(" ".join(done))
        return reply

    async def _resize(self, sign: int, n: Any = 1, **_: Any) -> Reply:
        worker = self._worker
        if type(n) is not int or n < 1 or worker.slots + sign * n < 1:
            raise LazyBridgeError(f"Its slots are {worker.slots:,}. Give a whole number above 0 that leaves it one.")
        worker.slots += sign * n
        return {"ok": f"Its slots are now {worker.slots:,}."}

    async def _take_queue(self, takes: bool, queue: Any, **_: Any) -> Reply:
        name = await self._worker.take_queue(str(queue), takes)
        return {"ok": f"It {'now takes' if takes else 'no longer takes'} the stages of the queue {name!r}."}

    async def _shut_down(self, **_: Any) -> Reply:
        if self._worker.owner:
            raise LazyBridgeError("It belongs to a command or a program. Stop that, or use `lazybridge-worker pause`.")
        self._worker.ask_to_stop()
        return {"ok": "It is saving its calls in flight, and will then stop."}

    async def _active_queues(self) -> list[dict[str, Any]]:
        shown = ("exclusive", "durable", "exchange", "no_ack", "alias", "queue_arguments", "binding_arguments")
        blank = dict.fromkeys((*shown, "auto_delete"))  # Flower's page has a column for each
        return [{**blank, "name": name, "routing_key": name} for name in self._worker.queue_names]

    def _stats(self, celery: Any, **_: Any) -> dict[str, Any]:
        """Celery's own would show a Sentinel's password, or a socket's."""
        stats: dict[str, Any] = Panel.data["stats"](celery)
        stats["pool"]["max-concurrency"] = self._worker.slots
        return {**stats, "broker": {"transport": "redis", "hostname": self._broker}}

    def _conf(self, celery: Any, **arguments: Any) -> dict[str, Any]:
        conf = Panel.data["conf"](celery, **arguments)
        return {name: value for name, value in conf.items() if not name.lower().startswith("broker_")}


def _refuse(command: str, reason: str, _: Any, /, **arguments: Any) -> Any:
    log.info("Refused Celery's %s: %s", command, reason)
    return nok(reason)


def _on_loop(act: Callable[..., Coroutine[Any, Any, Any]], _: Any, /, **arguments: Any) -> Any:
    try:
        return start(act(**arguments)).result(PATIENCE_SECONDS)
    except LazyBridgeError as error:
        return nok(str(error))
    except TimeoutError:
        return nok("The worker or its store is busy. It will be done as soon as it can be.")
