"""Being a worker, or Flower, in this process."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from lazybridge_worker.client import deployment as deployments
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.runtime.loop import block_on
from lazybridge_worker.runtime.threads import threads
from lazybridge_worker.settings import setting

MOST_ABANDONED_THREADS = 100
CHORE_SECONDS = 1.0

log = logging.getLogger(__name__)


class Ending(NamedTuple):
    was_shut_down: bool  # through Celery or Flower
    is_worn_out: bool


def serve(
    flows: Sequence[Flow],
    slots: int,
    queues: Collection[str],
    owner: str | None,
    on_ready: Callable[[], None],
) -> Ending:
    """Until it is asked to stop, and the calls in flight are saved."""
    deployment, signalled = deployments.current(), list[int]()

    def stop(number: int, _: object) -> None:
        signalled.append(number)
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # so that a second Ctrl-C stops at once
        if deployment.worker:
            deployment.worker.ask_to_stop()

    signal.signal(signal.SIGTERM, stop)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, stop)
    worker = deployment.start_worker(*flows, slots=slots, queues=queues, owner=owner)
    gc.freeze()
    on_ready()
    while not (signalled or worker.asked_to_stop.is_set() or threads.abandoned > MOST_ABANDONED_THREADS):
        with suppress(TimeoutError):
            block_on(asyncio.wait_for(worker.asked_to_stop.wait(), CHORE_SECONDS))
        deployment.keep_broker_alive()
    asked = bool(signalled) or worker.asked_to_stop.is_set()
    if not asked:
        log.warning("%d functions that timed out are still running. This process is ending.", threads.abandoned)
    deployments.shutdown()
    return Ending(was_shut_down=asked and not signalled, is_worn_out=not asked)


def serve_flower(address: str, port: int, on_ready: Callable[[], None], basic_auth: str | None = None) -> None:
    """Until it is interrupted or terminated."""
    from lazybridge_worker.queue.flower import Monitor

    monitor = Monitor(address, port, basic_auth or setting("LAZYBRIDGE_FLOWER_AUTH"))
    deployment = deployments.current()
    monitor.run(deployment.courier.broker.url, on_ready, deployment.keep_broker_alive)
