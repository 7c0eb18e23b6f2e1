import asyncio

import pytest
import uvloop

from lazybridge_worker.models.clients import close_clients
from tests.support.scripted_server import script, script_server

__all__ = ["script", "script_server"]


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        yield runner.run
        runner.run(close_clients())
