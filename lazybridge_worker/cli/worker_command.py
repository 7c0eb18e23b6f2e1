"""The `worker` command. What is slow to import is imported only after its processes are spawned."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from lazybridge_worker.cli.signals import interrupt_on_signals
from lazybridge_worker.cli.supervisor import Supervisor
from lazybridge_worker.cli.target import Target
from lazybridge_worker.cli.terminal import Exit, start_logging
from lazybridge_worker.errors import UsageError

if TYPE_CHECKING:
    from lazybridge_worker.flow.flow import Flow

TEND_SECONDS = 0.25

log = logging.getLogger(__name__)


def work(targets: Sequence[Target], slots: int, processes: int, queues: Sequence[str], log_level: str) -> Exit:
    interrupt_on_signals()
    with Supervisor("worker", [str(target) for target in targets], lets_go=True) as workers:
        try:
            workers.spawn(processes)
            flows = [target.load() for target in targets]
            _check(flows, queues)
            start_logging(log_level)
            announce = partial(_announce, flows, slots * max(1, processes))
            from lazybridge_worker.cli.in_process import serve
            from lazybridge_worker.client import deployment as deployments

            if not processes:
                return Exit.SOME_FAILED if serve(flows, slots, queues, None, announce).is_worn_out else Exit.DONE
            deployment = deployments.current()
            deployment.courier  # noqa: B018 (it starts the broker, or finds it out of reach)
            workers.go(
                hashes=[flow.hash for flow in flows], slots=slots, queues=queues, owner=None, log_level=log_level
            )
            while not workers.tend():
                pass
            announce()
            while workers.children:
                time.sleep(TEND_SECONDS)
                workers.tend(0)
                deployment.keep_broker_alive()
        except KeyboardInterrupt:
            log.info("Saving the calls in flight, then stopping")
        finally:
            workers.drain()
    return Exit.DONE


def _check(flows: Sequence[Flow], queues: Sequence[str]) -> None:
    from lazybridge_worker.runtime.stages import check_engines

    known = sorted({queue for flow in flows for queue in flow.queues})
    for queue in queues:
        if queue not in known:
            raise UsageError(f"No stage of these pipelines uses the queue {queue!r}. They use: {', '.join(known)}.")
    if not queues:  # a worker for some queues needs only those stages' keys
        for flow in flows:
            check_engines(flow)


def _announce(flows: Sequence[Flow], slots: int) -> None:
    served = ", ".join(f"{flow.name} ({flow.hash})" for flow in flows)
    log.log(max(logging.INFO, log.getEffectiveLevel()), "Worker ready: %d slots for %s", slots, served)
