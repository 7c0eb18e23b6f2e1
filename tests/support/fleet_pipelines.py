"""Pipelines that tests and their workers both import. Functions leave a line in effects.log each time they run."""

import asyncio
import json
import os
import signal
import threading
import time
from collections import Counter
from pathlib import Path

from lazybridge_worker import Agent, LLMEngine, idempotency_key, version

MODULE = __name__


def model(name, **options):
    """The stand-in answers NAME(PROMPT)."""
    return Agent(engine=LLMEngine("gpt-5-mini", system=name), name=name, **options)


def note(*effect):
    with open("effects.log", "a") as log:
        log.write(json.dumps(effect) + "\n")


def effects():
    log = Path("effects.log")
    return Counter(tuple(json.loads(line)) for line in log.read_text().splitlines()) if log.exists() else Counter()


def numbered(count, word="row"):
    return [f"{word} {number}" for number in range(1, count + 1)]


def chained(row):
    """What `chain` makes of a row."""
    return f"c(b(a({row})))"


def misbehave(text):
    note("misbehave", text)
    if text == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if text == "hang":
        threading.Event().wait()
    if text == "exit":
        raise SystemExit(1)
    if text == "cancel":
        raise asyncio.CancelledError
    return text


def block_a_thread(text):
    note("block_a_thread")
    time.sleep(float(text.strip("[slow:]")))
    return text


async def block_the_loop(text):
    note("block_the_loop")
    await asyncio.sleep(1)  # the other branches start meanwhile
    time.sleep(float(text.strip("[slow:]")))
    return text


@version("1")  # or opening the gate would be a change that runs rows again
def is_open():
    return os.path.exists("open")


def wait_at_gate(text: str):
    """Given "wait", it waits until there is a file named "open"."""
    note("wait_at_gate", text, idempotency_key())
    while text == "wait" and not is_open():
        time.sleep(0.02)
    return text


def show_the_key(_):
    raise ValueError(f"Refused: {os.environ['OPENAI_API_KEY']}")


def ask_inside(text):
    return model("inner")(text).text()


def process_id(_):
    return str(os.getpid())


chain = Agent.chain(model("a"), model("b"), model("c"), name="chain")
joined = Agent.chain(Agent.parallel(model("a"), misbehave), model("b"), name="joined")
timed = Agent.chain(Agent(misbehave, timeout=4), model("a"), name="timed")
lasting = Agent.parallel(model("a"), block_a_thread, block_the_loop, name="lasting")
gated = Agent.chain(wait_at_gate, model("a", tools=[wait_at_gate]), name="gated")
placed = Agent.chain(Agent(process_id, name="anywhere"), Agent(process_id, name="special", queue="gpu"), name="placed")
nested = Agent.chain(model("a"), ask_inside, name="nested")
careless = Agent.chain(model("a"), show_the_key, name="careless")
