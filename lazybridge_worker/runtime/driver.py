"""Driving a planner to its end in this process."""

import asyncio
from collections.abc import Awaitable, Callable

from lazybridge_worker.errors import PlanPaused
from lazybridge_worker.flow.node import Call
from lazybridge_worker.flow.planner import Planner
from lazybridge_worker.flow.values import Outcome


async def drive(planner: Planner, perform: Callable[[Call], Awaitable[Outcome]], calls: list[Call]) -> Outcome:
    """Perform whatever is due until the run ends. If one raises, those in flight still finish, since they are paid.

    PlanPaused stops only its own lane, and is raised once the others have ended.
    """
    running: set[asyncio.Future[Outcome]] = set()
    ended: asyncio.Queue[asyncio.Future[Outcome]] = asyncio.Queue()
    fault: BaseException | None = None
    paused: PlanPaused | None = None
    try:
        while calls or running:
            if len(calls) == 1 and not running:
                calls = planner.feed([await perform(calls[0])])
                continue
            for call in calls:
                task = asyncio.ensure_future(perform(call))
                task.add_done_callback(ended.put_nowait)
                running.add(task)
            running.remove(done := await ended.get())
            if isinstance(raised := done.exception(), PlanPaused):
                paused = raised
            elif raised:
                fault = raised
            calls = [] if fault or raised else planner.feed([done.result()])
    finally:
        for unfinished in running:
            unfinished.cancel()
    if stop := fault or paused:
        raise stop
    assert planner.result is not None
    return planner.result
