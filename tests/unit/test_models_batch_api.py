"""Both vendors' batch APIs: the real SDKs against the stand-in provider."""

import asyncio
import time

import pytest
import uvloop

from lazybridge_worker.models.base import Request
from lazybridge_worker.models.batch_api import batch_api, new_token
from lazybridge_worker.models.clients import close_clients
from lazybridge_worker.models.engine import LLMEngine
from lazybridge_worker.testing.standin import StandIn

ENGINES = {
    "responses": lambda **options: LLMEngine("gpt-5-mini", **options),
    "chat": lambda **options: LLMEngine("gpt-4o-mini", stop="END", **options),
    "messages": lambda **options: LLMEngine("claude-haiku-4-5", **options),
}
each_api = pytest.mark.parametrize("name", ENGINES)
each_vendor = pytest.mark.parametrize("name", ["responses", "messages"])


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        yield runner.run
        runner.run(close_clients())


@pytest.fixture(scope="module")
def running():
    with StandIn() as standin:
        yield standin


@pytest.fixture(autouse=True)
def provider(running, monkeypatch, tmp_path):
    running.reset()
    monkeypatch.chdir(tmp_path)
    for name, value in running.env.items():
        monkeypatch.setenv(name, value)
    return running


class Job:
    """One submission, moved by hand. A number stands for so many prompts."""

    def __init__(self, run, engine, requests=4, plain=False):
        self.run, self.token, self.id, self.plain = run, new_token(), None, plain
        self.requests = [Request(f"{self.token} {n}") for n in range(requests)] if type(requests) is int else requests
        self.api = batch_api(engine, self.requests[0].api)

    async def lines(self):
        for n, request in enumerate(self.requests):
            yield str(n), self.api.line(request, self.plain)

    async def send(self):
        async with self.api.packed(self.token, self.lines()) as parcel:
            self.id = await self.api.create(parcel)

    def submit(self):
        self.run(self.send())
        return self

    def wait(self):
        deadline = time.monotonic() + 20
        while not (progress := self.run(self.api.poll(self.id))).ended:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return progress

    def find(self, quiet_seconds=1000, others=()):
        return self.run(self.api.find(self.token, len(self.requests), 10, quiet_seconds, others))

    def results(self):
        async def read():
            return [result async for result in self.api.results(self.token, self.id)]

        return self.run(read())

    def outcomes(self):
        """Each line's reply or fault, in order; None for a missing one."""
        self.wait()
        found = {int(key): caught(self.api.reply, data) for key, data in self.results()}
        return [found.get(n) for n in range(len(self.requests))]

    def is_right(self):
        return [reply.text for reply in self.outcomes()] == [f"({request.prompt})" for request in self.requests]


def caught(function, *arguments):
    from lazybridge_worker.errors import StageError

    try:
        return function(*arguments)
    except StageError as fault:
        return fault


@each_api
def test_a_batch_costs_half_and_leaves_nothing_at_the_provider(run, provider, name):
    engine = ENGINES[name]()
    job = Job(run, engine, 20).submit()
    assert job.is_right()
    assert [result.key for result in job.results()] != list(map(str, range(20)))
    cost, bill = sum(reply.usage.cost_usd for reply in job.outcomes()), provider.stats()
    assert cost == pytest.approx(bill["batch_dollars"]) == pytest.approx(20 * engine.cost(100, 50) / 2)
    assert (bill["calls"], bill["batched"], bill["repeated"], bill["live_dollars"]) == (20, 20, 0, 0)
    for _ in range(2):
        run(job.api.clean_up(job.token, job.id))
    assert provider.stats()["files"] == 0
    assert name != "messages" or provider.batches()[0]["deleted"]
