"""The compositions, for a worker in which rows stop for good: 1 and 2 before any call, 3 and 4 after one, and so on.

One kill then falls on every boundary, for both an odd row's route and an even row's.
"""

import asyncio
from collections import Counter

from lazybridge_worker.runtime.call_maker import CallMaker
from tests.support import fleet_compositions

call, calls = CallMaker.make, Counter()


async def call_or_park(maker, *arguments):
    run, row = maker.handoff.run_id, maker.handoff.row
    if calls[run] == (row - 1) // 2:
        await asyncio.Event().wait()
    calls[run] += 1
    return await call(maker, *arguments)


def __getattr__(name):
    return getattr(fleet_compositions, name)


CallMaker.make = call_or_park
