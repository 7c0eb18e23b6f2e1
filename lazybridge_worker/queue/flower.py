"""Flower, set up for stages: private by default, bounded in memory, with buckets that suit model calls."""

import asyncio
import ipaddress
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from flower.api.control import TaskRevoke, WorkerShutDown
from flower.api.tasks import GetQueueLengths
from flower.app import Flower
from flower.events import Events
from flower.options import options
from flower.urls import settings
from flower.views.broker import BrokerView
from kombu.exceptions import OperationalError
from tornado.ioloop import IOLoop
from tornado.web import HTTPError, authenticated

from lazybridge_worker.errors import UsageError
from lazybridge_worker.queue.app import create_app
from lazybridge_worker.queue.broker import BROKER_FAULTS
from lazybridge_worker.queue.canvas import TASK
from lazybridge_worker.queue.connection import BrokerAddress, disconnect

MOST_TASKS = 10_000
RUNTIME_BUCKETS = [0.01, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0, 30.0, 60.0, 120.0, 300.0, 600.0]  # seconds
POLL_SECONDS = 0.2
SILENT_SECONDS = 10  # workers send heartbeats, so after this long the connection may lead to a lost primary
REPLY_SECONDS = 2
PROBE = "lazybridge-probe"


class _Events(Events):  # type: ignore[misc]
    is_listening = False

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._stopping = threading.Event()

    def run(self) -> None:
        """Flower's own never ends, and would still be running while the interpreter does."""
        while not self._stopping.is_set():
            with suppress(Exception), self.capp.connection() as connection:
                receiver = self.capp.events.Receiver(connection, handlers={"*": self.on_event})
                receiver.connect_max_retries, self._heard_at = 0, monotonic()
                receiver.on_iteration = partial(self._stop_if_asked, receiver)
                for _ in receiver.consume(wakeup=True, safety_interval=POLL_SECONDS):
                    pass
            self._stopping.wait(POLL_SECONDS)

    def _stop_if_asked(self, receiver: Any) -> None:
        receiver.should_stop = self._stopping.is_set() or monotonic() - self._heard_at > SILENT_SECONDS

    def stop(self) -> None:
        self._stopping.set()
        self.join()

    def on_event(self, event: dict[str, Any]) -> None:
        self.is_listening, self._heard_at = True, monotonic()
        if event["type"] != PROBE:
            super().on_event(event)


class _Asking:
    """Flower's own revoke and shutdown say that they worked, whatever the workers answer."""

    async def ask(self: Any, command: str, arguments: dict[str, Any], destination: list[str] | None = None) -> None:
        if self.application.options.read_only:
            raise HTTPError(403, "Read only mode is enabled")
        asking = partial(
            self.capp.control.broadcast, command, arguments, destination, reply=True, timeout=REPLY_SECONDS
        )
        answers = [answer for reply in await asyncio.to_thread(asking) for answer in reply.values()]
        if done := [answer["ok"] for answer in answers if "ok" in answer]:
            self.write({"message": done[0]})
        else:
            self.set_status(403)
            self.set_header("Content-Type", "text/plain; charset=utf-8")
            self.write(" ".join(sorted({answer["error"] for answer in answers})) or "No worker answered.")


class _Revoke(_Asking, TaskRevoke):  # type: ignore[misc]
    @authenticated
    async def post(self, taskid: str) -> None:
        await self.ask("revoke", {"task_id": taskid, "terminate": self.get_argument("terminate", False, type=bool)})


class _ShutDown(_Asking, WorkerShutDown):  # type: ignore[misc]
    @authenticated
    async def post(self, workername: str) -> None:
        await self.ask("shutdown", {}, [workername])


class _Counting:
    """Flower's own client asks only the first Sentinel, and has no user or database on a socket."""

    def get_broker(self) -> "_Counting":
        return self

    async def queues(self: Any, names: list[str]) -> list[dict[str, Any]]:
        client = self.application.address.client()
        try:
            async with asyncio.timeout(SILENT_SECONDS):
                ours = (name for name in names if name != self.capp.conf.task_default_queue)
                return [{"name": name, "messages": await client.llen(name)} for name in ours]
        except BROKER_FAULTS as error:
            raise HTTPError(503, "%s", self.application.address.cause(error)) from None
        finally:
            await disconnect(client)


class _BrokerView(_Counting, BrokerView):  # type: ignore[misc]
    pass


class _QueueLengths(_Counting, GetQueueLengths):  # type: ignore[misc]
    pass


HANDLERS = [
    (r"/api/task/revoke/(.+)", _Revoke),
    (r"/api/worker/shutdown/(.+)", _ShutDown),
    (r"/api/queues/length", _QueueLengths),
    (r"/broker", _BrokerView),
]


class Monitor:
    def __init__(self, address: str, port: int, basic_auth: str | None) -> None:
        """`basic_auth` is USER:PASSWORD, or several with commas between."""
        logins = basic_auth.split(",") if basic_auth else []
        if not all(all(login.partition(":")) for login in logins):
            raise UsageError("Flower's login must be USER:PASSWORD, with neither empty and no comma in them.")
        if not logins and not _is_loopback(address):
            raise UsageError(
                f"On {address or 'every address'}, Flower would let others read prompts and stop workers. "
                "Set LAZYBRIDGE_FLOWER_AUTH to USER:PASSWORD, or keep it on 127.0.0.1."
            )
        options.address, options.port, options.basic_auth = address, port, logins
        options.max_tasks, options.task_runtime_metric_buckets = MOST_TASKS, RUNTIME_BUCKETS
        options.purge_offline_workers = 3600  # each worker process has a new name, and so new metrics
        options.tasks_columns = "name,uuid,state,args,result,received,runtime"

    def run(self, broker_url: str, on_ready: Callable[[], None], chore: Callable[[], None]) -> None:
        """Until SIGTERM or Ctrl-C. It is ready when it will miss no event. `chore` is called every second."""
        with suppress(KeyboardInterrupt, asyncio.CancelledError):
            asyncio.run(self._serve(broker_url, on_ready, chore))

    async def _serve(self, broker_url: str, on_ready: Callable[[], None], chore: Callable[[], None]) -> None:
        app = create_app(broker_url)
        app.tasks[TASK] = None  # or Flower would not pass a limit on, to be refused with the next step
        loop, task = IOLoop.current(), asyncio.current_task()
        assert task
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        events = _Events(app, loop, enable_events=False, max_tasks_in_memory=MOST_TASKS)  # workers always send them
        flower = Flower(options, app, events, loop, **settings)
        flower.address = BrokerAddress(broker_url)
        flower.broker_uri = flower.address.shown
        flower.add_handlers(".*", HANDLERS)
        try:
            flower.start_http_server()
        except OSError as error:
            raise UsageError(
                f"Flower cannot listen on {options.address}:{options.port}: {error.strerror}. Choose another port."
            ) from None
        events.start()
        try:
            while not events.is_listening:
                with suppress(OperationalError, *BROKER_FAULTS), app.events.default_dispatcher() as dispatcher:
                    dispatcher.send(PROBE)
                await asyncio.sleep(0.05)
            on_ready()
            flower.update_workers()
            while True:
                chore()
                await asyncio.sleep(1)
        finally:
            events.stop()


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"
