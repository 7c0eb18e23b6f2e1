"""Making calls wait their turn under a rate limit. With no limit stated or met, it costs next to nothing."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from itertools import islice
from time import monotonic
from typing import Any

from lazybridge_worker.errors import RateLimited
from lazybridge_worker.runtime.loop import spawn
from lazybridge_worker.runtime.meter import FORGET_SECONDS, WINDOW_SECONDS, Meter, Report

TICK_SECONDS = 0.04
MOST_AT_ONCE = 1000

Edit = Callable[[Any, float], tuple[Any, Any]]  # (stored value, the time) → (new value, answer)
Share = Callable[[str, Edit], Awaitable[Any]]  # applies an edit to the named value, for one process at a time


class Gate:
    """This process's queue for one limit. It lives on the shared loop."""

    def __init__(self, name: str, rpm: float | None, tpm: float | None, share: Share) -> None:
        self.name, self.rpm, self.tpm, self._share = f"{name} {float(rpm or 0)} {float(tpm or 0)}", rpm, tpm, share
        self.output_tokens = 256.0  # a running mean, for estimates
        self.waiting: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._report = Report()
        self._unpaced: deque[float] = deque()  # when calls were let through without a permit, lately
        self._paced_until = 0.0
        self._pump: asyncio.Task[None] | None = None

    def is_open(self) -> bool:
        """Whether a call may go with no permit; if so, it is counted."""
        now = monotonic()
        if self.rpm or self.tpm or now < self._paced_until:
            return False
        self._unpaced.append(now)
        while self._unpaced[0] < now - WINDOW_SECONDS:
            self._unpaced.popleft()
        return True

    def join(self, tokens: int) -> asyncio.Future[None]:
        permit: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.waiting.append((tokens, permit))
        self._keep_pumping()
        return permit

    def settle(self, estimate: int, input_tokens: int, output_tokens: int) -> None:
        self.output_tokens += (output_tokens - self.output_tokens) / 8
        if estimate and input_tokens:
            self._report.extra_tokens += input_tokens + output_tokens - estimate

    def refused(self, fault: RateLimited, estimate: int) -> None:
        report, now = self._report, monotonic()
        report.sent += sum(sent > now - WINDOW_SECONDS for sent in self._unpaced)
        self._unpaced.clear()
        report.refused += 1
        report.extra_tokens -= estimate
        report.retry_after_seconds = fault.retry_after_seconds or 0
        report.rpm, report.tpm = fault.rpm or report.rpm, fault.tpm or report.tpm
        self._paced_until = now + FORGET_SECONDS
        self._keep_pumping()

    def _keep_pumping(self) -> None:
        if self._pump is None or self._pump.done():
            self._pump = spawn(self._hand_out_permits())

    async def _hand_out_permits(self) -> None:
        while self.waiting or self._report.refused:
            self.waiting = deque(waiter for waiter in self.waiting if not waiter[1].done())
            report, self._report = self._report, Report()
            report.wanted = [tokens for tokens, _ in islice(self.waiting, MOST_AT_ONCE)]
            granted, wait, limited = await self._share(self.name, self._asking(report))
            for _ in range(granted):
                _, permit = self.waiting.popleft()
                if not permit.done():
                    permit.set_result(None)
            if limited:
                self._paced_until = monotonic() + FORGET_SECONDS
            await asyncio.sleep(min(max(wait, TICK_SECONDS), WINDOW_SECONDS))

    def _asking(self, report: Report) -> Edit:
        def edit(stored: Any, now: float) -> tuple[Any, Any]:
            meter = Meter(**stored or {})
            granted = meter.grant(now, report, self.rpm, self.tpm)
            return asdict(meter), (granted, meter.free_at - now, meter.learned is not None)

        return edit


class Gates(dict[tuple[str, float | None, float | None], Gate]):
    def __init__(self, share: Share) -> None:
        self._share = share

    def named(self, name: str, rpm: float | None, tpm: float | None) -> Gate:
        return self.get((name, rpm, tpm)) or self.setdefault((name, rpm, tpm), Gate(name, rpm, tpm, self._share))

    @property
    def waiting(self) -> int:
        return sum(len(gate.waiting) for gate in self.values())
