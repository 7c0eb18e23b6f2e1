"""What every contender runs: three stages on prompts of 1 KB, each wrapping its input as NAME(input)."""

import os
from dataclasses import dataclass

from pydantic import BaseModel

STAGES = ("a", "b", "c")
MODEL = "gpt-4o-mini"
IN_FLIGHT = 1000
STOCK_POOLS = {"prefork": 2, "threads": 100}  # with the slots of each worker
PAUSE_SECONDS = 0.02  # between single chains, so that each finds the system idle


@dataclass
class Workload:
    kind: str  # trivial, model, judged, single, submits or large
    prompts: int
    processes: int = 2
    latency: float = 0.5  # of a model call
    folder: str = ""
    redis: str = ""
    postgres: str = ""

    @property
    def calls_model(self):
        return self.kind in ("model", "judged")

    def expected(self, number):
        return f"a({prompt(number)})" if self.kind == "judged" else expected(number)


class Answer(BaseModel, extra="forbid"):
    text: str


class Verdict(BaseModel, extra="forbid"):
    approved: bool
    reason: str


def prompt(number):
    return f"{number:08d} " + "x" * 1000


def expected(number):
    return f"c(b(a({prompt(number)})))"


def messages(system, text):
    return [{"role": "system", "content": system}, {"role": "user", "content": text}]


def async_stage(workload):
    """`stage(name, text)`, for the peers: a trivial function, or a call through the SDK's aiohttp transport."""
    import openai

    client = openai.AsyncOpenAI(http_client=openai.DefaultAioHttpClient()) if workload.calls_model else None

    async def judged(name, text):
        """The second stage gives an Answer, and the third judges it."""
        schema = Answer if name == STAGES[1] else Verdict
        reply = await client.chat.completions.parse(model=MODEL, messages=messages(name, text), response_format=schema)
        parsed = reply.choices[0].message.parsed
        return parsed.text if schema is Answer else parsed.approved and text

    async def stage(name, text):
        if client is None:
            return f"{name}({text})"
        if workload.kind == "judged" and name != STAGES[0]:
            return await judged(name, text)
        reply = await client.chat.completions.create(model=MODEL, messages=messages(name, text))
        return reply.choices[0].message.content

    return stage


def path_in(workload, name):
    return os.path.join(workload.folder, name)
