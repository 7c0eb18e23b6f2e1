"""A batch against a rate-limited server, in virtual time. The limiters and their shared state are the real ones."""

import heapq
import itertools
import math
import random
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from lazybridge_worker.flow.values import Usage
from lazybridge_worker.runtime.rate_limiter import PlaceInLine, RateLimiter

EPOCH = 1_800_000_000.0
TOKENS = 1000


class Unlimited:
    """A server's rule. `rate` is the usual calls that it allows in a second."""

    rate = math.inf

    def takes(self, now, tokens, ends_at):
        return True


class Bucket:
    """It saves up `seconds` of unused allowance. With `counted`, it charges for that share of a call's tokens."""

    def __init__(self, rate, seconds, counted=None):
        self.rate, self.size, self.counted = rate, max(2, rate * seconds), counted
        self.level, self.at = self.size, 0

    def takes(self, now, tokens, ends_at):
        self.level, self.at = min(self.size, self.level + (now - self.at) * self.rate), now
        cost = self.counted(tokens) / self.counted(TOKENS) if self.counted else 1
        if cost > self.level:
            return False
        self.level -= cost
        return True


class FixedWindow:
    def __init__(self, rate, seconds):
        self.rate, self.seconds, self.window, self.count = rate, seconds, 0, 0

    def takes(self, now, tokens, ends_at):
        if (window := now // self.seconds) != self.window:
            self.window, self.count = window, 0
        self.count += 1
        return self.count <= self.rate * self.seconds


class SlidingWindow:
    def __init__(self, rate, seconds):
        self.rate, self.seconds, self.taken = rate, seconds, deque()

    def takes(self, now, tokens, ends_at):
        while self.taken and self.taken[0] <= now - self.seconds:
            self.taken.popleft()
        if len(self.taken) >= self.rate * self.seconds:
            return False
        self.taken.append(now)
        return True


class InFlight:
    def __init__(self, most, latency):
        self.rate, self.most, self.ends = most / latency, most, []

    def takes(self, now, tokens, ends_at):
        while self.ends and self.ends[0] <= now:
            heapq.heappop(self.ends)
        if len(self.ends) >= self.most:
            return False
        heapq.heappush(self.ends, ends_at)
        return True


class Permit:
    def __init__(self, go):
        self.go, self.is_given = go, False

    def done(self):
        return self.is_given

    def set_result(self, _):
        self.is_given = True
        self.go()


class Process(RateLimiter):
    """It asks by the simulation's clock, in place of an event loop's."""

    def __init__(self, world):
        super().__init__("model", world.rpm, world.tpm, None, lambda: world.now)
        self.world, self.is_asking = world, False

    def _keep_asking(self):
        if not self.is_asking:
            self.is_asking = True
            self.world.after(0, self.tick)

    _wake = _keep_asking

    def tick(self):
        world, self.is_asking = self.world, self.has_news()
        if self.is_asking:
            world.stored, permits = self.ask()(world.stored, EPOCH + world.now)
            world.transactions += 1
            world.after(self.hand_out(permits) + world.chance.uniform(0.001, 0.005), self.tick)


@dataclass
class World:
    """An endless batch. A refused row gives up its slot, and comes again after a second."""

    server: object
    latency: float = 1
    processes: int = 1
    concurrency: int = 100
    rpm: float | None = None
    tpm: float | None = None
    spell: tuple[float, float] = (0, 0)  # between these times everything is refused
    refusal_seconds: float = 0.06
    estimate: object = lambda row: TOKENS
    tokens: object = None  # what a row really uses, if not its estimate
    refuses: object = lambda row: False
    seed: int = 0
    stored: object = None
    now: float = 0
    transactions: int = 0
    taken: list = field(default_factory=list)  # the time of each call that was
    taken_rows: list = field(default_factory=list)
    refused: list = field(default_factory=list)

    def __post_init__(self):
        self.chance, self.events, self.order = random.Random(self.seed), [], itertools.count()
        self.rows, self.due_again = itertools.count(), deque()
        self.limiters = [Process(self) for _ in range(self.processes)]
        for _ in range(self.concurrency):
            self.after(self.chance.uniform(0, 0.2), self.fill_slot)

    def after(self, seconds, action, *arguments):
        heapq.heappush(self.events, (self.now + seconds, next(self.order), action, arguments))

    def step(self):
        self.now, _, action, arguments = heapq.heappop(self.events)
        action(*arguments)

    def run(self, until):
        while self.events[0][0] < until:
            self.step()
        self.now = until
        return self

    def fill_slot(self):
        row = self.due_again.popleft() if self.due_again else next(self.rows)
        limiter, turn = self.chance.choice(self.limiters), PlaceInLine(str(row), self.estimate(row))
        if limiter.is_open():
            self.send(limiter, turn, row)
        else:
            limiter.join(turn, Permit(lambda: self.send(limiter, turn, row)))

    def send(self, limiter, turn, row):
        limiter.send(turn)
        tokens, seconds = (self.tokens or self.estimate)(row), self.latency * self.chance.uniform(0.5, 1.5)
        is_barred = self.spell[0] <= self.now < self.spell[1] or self.refuses(row)
        if not is_barred and self.server.takes(self.now, tokens, self.now + seconds):
            self.taken.append(self.now)
            self.taken_rows.append(row)
            self.after(seconds, self.end, limiter, turn, tokens)
        else:
            self.refused.append(self.now)
            self.after(self.refusal_seconds * self.chance.uniform(0.5, 1.5), self.refuse, limiter, turn, row)

    def refuse(self, limiter, turn, row):
        limiter.refuse(turn)
        self.after(1, self.due_again.append, row)
        self.end(limiter, turn, 0)

    def end(self, limiter, turn, tokens):
        limiter.end(turn, Usage(tokens))
        self.after(0.01, self.fill_slot)

    @property
    def possible_rate(self):
        return min(self.server.rate, self.concurrency / self.latency)

    def use(self, start=0, end=None):
        """The calls taken, as a share of what the server's steady rate allows."""
        end = end or self.now
        return (bisect_left(self.taken, end) - bisect_left(self.taken, start)) / (end - start) / self.possible_rate

    @property
    def refused_share(self):
        return len(self.refused) / (len(self.refused) + len(self.taken))

    @property
    def recovery_seconds(self):
        """From the spell's end until a second, or the time for five calls if longer, has been 80% used."""
        span, end = max(1, 5 / self.possible_rate), self.spell[1]
        times = (end + tenth / 10 for tenth in range(int(10 * (self.now - end))))
        return next((time - end for time in times if self.use(time - span, time) >= 0.8), math.inf)


class Case(NamedTuple):
    server: Callable[[], object]
    latency: float
    estimate: Callable[[int], int] = lambda row: TOKENS


def _at_each_rate(kind, *arguments, **options):
    """From 60 calls a minute to 12,000."""
    rates = ((1, 5), (3, 0.5), (10, 10), (50, 2), (200, 0.5))
    return [Case(partial(kind, rate, *arguments), latency, **options) for rate, latency in rates]


def _uneven(row):
    return 500 + row * 7919 % 1001


CAPS = ((1, 2), (4, 0.5), (4, 5), (8, 2), (16, 10), (64, 1), (200, 5))
KINDS = {
    "Token bucket, a second deep": _at_each_rate(Bucket, 1),
    "Token bucket, a minute deep": _at_each_rate(Bucket, 60),
    "Fixed window of a second": _at_each_rate(FixedWindow, 1),
    "Fixed window of 10 s, as Azure's": _at_each_rate(FixedWindow, 10),
    "Fixed window of a minute": _at_each_rate(FixedWindow, 60),
    "Sliding window of 10 s": _at_each_rate(SlidingWindow, 10),
    "Sliding window of a minute": _at_each_rate(SlidingWindow, 60),
    "Tokens a minute, cached ones left out": _at_each_rate(Bucket, 60, lambda tokens: tokens - 400, estimate=_uneven),
    "Cap on calls in flight": [Case(partial(InFlight, most, latency), latency) for most, latency in CAPS],
}


def measure(case, processes, seed=0):
    """(use, share refused, seconds to recover). The first two are from a cold start; then comes a spell of 429s."""
    server = case.server()
    concurrency = max(100, round(2 * server.rate * case.latency))
    seconds = 60 * max(5, math.ceil(60 / server.rate))  # five minutes, or the time for 3,600 calls
    world = World(server, case.latency, processes, concurrency, estimate=case.estimate, seed=seed).run(seconds)
    use, refused = world.use(), world.refused_share
    world.spell = seconds + 7, seconds + 7 + (12, 40)[seed % 2]
    return use, refused, world.run(world.spell[1] + 30).recovery_seconds


def _long_enough(server):
    """Ten minutes, or the time for 3,600 calls."""
    return max(600, 3600 / server.rate)


def with_random_refusals(share, server, latency, concurrency, seed=0):
    """(use, share refused) over ten minutes behind a gateway that refuses `share` of all calls, whatever the pace."""
    chance = random.Random(f"gateway {seed}")
    world = World(server, latency, 2, concurrency, refuses=lambda row: chance.random() < share, seed=seed).run(600)
    return world.use(), world.refused_share


def with_slow_refusals(case, seed=0):
    """(use, share refused) where a 429 takes 0.75 to 2.25 s to come."""
    server = case.server()
    concurrency = max(100, round(2 * server.rate * case.latency))
    world = World(server, case.latency, 2, concurrency, refusal_seconds=1.5, estimate=case.estimate, seed=seed)
    return world.run(_long_enough(server)).use(), world.refused_share


def with_a_new_limit(before, after, seed=0):
    """(use, share refused) over the ten minutes after the limit changes."""
    world = World(before, processes=2, seed=seed).run(180)
    world.server, world.taken, world.refused = after, [], []
    return world.run(780).use(180), world.refused_share


def with_a_rival(case, seed=0):
    """(use, share refused, the smaller one's use) for two batches that share a server, but not what they learn."""
    server = case.server()
    worlds = [World(server, case.latency, estimate=case.estimate, seed=2 * seed + each) for each in range(2)]
    while (next_up := min(worlds, key=lambda world: world.events[0][0])).events[0][0] < _long_enough(server):
        next_up.step()
    uses = [len(world.taken) / world.now / server.rate for world in worlds]
    refused = sum(len(world.refused) for world in worlds)
    return sum(uses), refused / (refused + sum(len(world.taken) for world in worlds)), min(uses)
