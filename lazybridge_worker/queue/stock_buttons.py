"""What `celery control` and Flower's buttons do to a stock worker's stages. For the app's tasks they are Celery's."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from celery.utils.functional import maybe_list
from celery.worker.control import Panel, nok

from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.scope import DEFAULT_QUEUE
from lazybridge_worker.queue.buttons import NOT_REVOKED, PATIENCE_SECONDS, REFUSED, Steered
from lazybridge_worker.queue.canvas import TASK
from lazybridge_worker.queue.stock_pool import StagePool
from lazybridge_worker.runtime.loop import start
from lazybridge_worker.runtime.revoking import Revocation, revoke


def stage_queues(app: Any, names: list[str]) -> set[str]:
    """The app's default queue stands for ours."""
    return {*names, *([DEFAULT_QUEUE] if app.conf.task_default_queue in names else [])}


class StockButtons:
    def __init__(self, worker: Steered, pool: StagePool) -> None:
        self._worker, self._pool = worker, pool

    def handlers(self) -> Mapping[str, Callable[..., Any]]:
        """By command. Celery calls them on its event loop, with its own state and the command's arguments."""
        own: dict[str, Callable[..., Any]] = {
            "revoke": self._revoke,
            "terminate": partial(self._revoke, terminate=True),
            "add_consumer": partial(self._take_queue, True),
            "cancel_consumer": partial(self._take_queue, False),
            "rate_limit": _rate_limit,
        }
        return ChainMap(own, Panel.data)

    def _revoke(self, celery: Any, task_id: Any, terminate: bool = False, **more: Any) -> Any:
        """The store is told first, since Celery forgets when the worker stops."""
        ids, running = maybe_list(task_id) or [], list[str]()

        async def revoke_stages() -> list[str]:
            return [each for each in ids if await self._revoke_stage(str(each), terminate) is Revocation.RUNNING]

        with suppress(TimeoutError):  # it is done when the store is back
            running = start(revoke_stages()).result(PATIENCE_SECONDS)
        reply = Panel.data["revoke"](celery, list({*ids} - {*running}), terminate, **more)
        return nok(" ".join(f"{each} {NOT_REVOKED[Revocation.RUNNING]}" for each in running)) if running else reply

    async def _revoke_stage(self, ticket: str, terminate: bool) -> Revocation:
        """Only the runner that holds a claim can give it up before its call ends."""
        return await revoke(self._pool.runner_of(ticket) or self._worker.runner, ticket, terminate)

    def _take_queue(self, takes: bool, celery: Any, queue: str, **more: Any) -> Any:
        async def take() -> None:
            for name in stage_queues(celery.app, [queue]):
                with suppress(UsageError):  # only the app's own tasks use it
                    await self._worker.take_queue(name, takes)

        with suppress(TimeoutError):
            start(take()).result(PATIENCE_SECONDS)
        return Panel.data["add_consumer" if takes else "cancel_consumer"](celery, queue, **more)


def _rate_limit(celery: Any, task_name: str, **more: Any) -> Any:
    """Celery drops the tasks that wait for a limit whenever any limit is changed, and their slots would be lost."""
    return nok(REFUSED["rate_limit"]) if task_name == TASK else Panel.data["rate_limit"](celery, task_name, **more)
