"""An event loop whose clock jumps to the next timer, and the package put on that loop and that clock."""

import asyncio
import selectors
import sys
import time

from lazybridge_worker.runtime import loop as shared
from lazybridge_worker.runtime.threads import Threads

EPOCH = 1_000_000.0
TICK = 1e-6  # each look at the clock takes this long, so that no two events have the same time


class _Jumping(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything is waiting, and no timer is left"
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Jumping()
        super().__init__(self._clock)

    def time(self):
        self._clock.now += TICK
        return self._clock.now

    def adopt_package(self, patch):
        """Its modules read this clock, and call blocking functions on this loop, in no thread."""

        async def call(_, function, *args, **kwargs):
            return function(*args, **kwargs)

        clocks = {"monotonic": self.time, "time": lambda: EPOCH + self.time(), "thread_time": lambda: 0}
        for module in [module for name, module in sys.modules.items() if name.startswith("lazybridge_worker.")]:
            for name, clock in clocks.items():
                if vars(module).get(name) is getattr(time, name):
                    patch.setattr(module, name, clock)
        patch.setattr(shared, "_loop", self)
        patch.setattr(Threads, "call", call)
