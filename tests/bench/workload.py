"""What every contender runs: three stages on prompts of 1 KB, each wrapping its input as NAME(input)."""

import os
from dataclasses import dataclass

STAGES = ("a", "b", "c")
MODEL = "gpt-4o-mini"
IN_FLIGHT = 1000
PAUSE_SECONDS = 0.02  # between single chains, so that each finds the system idle


@dataclass
class Workload:
    kind: str  # trivial, model or single
    prompts: int
    processes: int = 2
    folder: str = ""
    redis: str = ""
    postgres: str = ""

    @property
    def calls_model(self):
        return self.kind == "model"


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

    async def stage(name, text):
        if client is None:
            return f"{name}({text})"
        reply = await client.chat.completions.create(model=MODEL, messages=messages(name, text))
        return reply.choices[0].message.content

    return stage


def path_in(workload, name):
    return os.path.join(workload.folder, name)
