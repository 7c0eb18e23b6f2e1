"""The pipeline as the workers of a scenario load it: with traps patched into the product, which has no hooks.

A file in the working directory, named after a point, arms its trap for the first worker to get there.
"""

import os
import signal
from contextlib import suppress

from lazybridge_worker import LLMEngine
from lazybridge_worker.codec import loads
from lazybridge_worker.queue.broker import Broker
from lazybridge_worker.runtime.dispatch import Dispatch
from lazybridge_worker.runtime.writer import Writer
from lazybridge_worker.runtime.writes import Commit
from tests.support.fleet_pipelines import chain

__all__ = ["chain"]

complete, write, close, push, pop = LLMEngine.complete, Writer.write, Dispatch.close, Broker.push, Broker.pop
awaited_replies = 0


def spring(point, blow=signal.SIGKILL):
    with suppress(FileNotFoundError):
        os.unlink(point)
        signal.raise_signal(blow)


async def trapped_complete(*arguments):
    global awaited_replies
    spring("after the claim")
    awaited_replies += 1
    try:
        reply = await complete(*arguments)
    finally:
        awaited_replies -= 1
    spring("after the reply")
    return reply


def trapped_write(writer, entry):
    answer = write(writer, entry)
    if isinstance(entry, Commit):
        answer.add_done_callback(lambda _: spring("after the commit"))
    return answer


def trapped_push(broker, queue, message):
    if message:
        spring("before the publish")
    push(broker, queue, message)


def trapped_close(dispatch):
    if dispatch.batches and awaited_replies:
        spring("holding its locks", signal.SIGSTOP)
    return close(dispatch)


async def doubling_pop(broker, *arguments):
    """While there is a file named "twice", a copy of each message is next in its queue, marked by a final space."""
    messages = await pop(broker, *arguments)
    if os.path.exists("twice"):
        copies = broker.redis.pipeline(transaction=False)
        for message in messages:
            if message.endswith(b"}"):
                with suppress(ValueError, LookupError):  # a malformed one names no queue
                    copies.rpush(loads(message)["properties"]["delivery_info"]["routing_key"], message + b" ")
                    copies.incr("doubled")
        await copies.execute()
    return messages


LLMEngine.complete, Writer.write, Dispatch.close = trapped_complete, trapped_write, trapped_close
Broker.push, Broker.pop = trapped_push, doubling_pop
