"""The pipeline that demo.py runs. For a real one, name a real model and leave out provider, base_url and price."""

import os
import zlib

from lazybridge_worker import Agent, LLMEngine


def agent(name: str) -> Agent:
    engine = LLMEngine("stand-in", system=name, provider="openai", base_url=os.environ["STAND_IN_URL"], price=(1, 2))
    return Agent(engine, name=name)


def judge(draft: str) -> str:
    """Sends back about one first draft in five. The stand-in repeats the feedback, which marks a second draft."""
    is_weak = "Feedback" not in draft and zlib.crc32(draft.encode()) % 5 == 0
    return "rejected: cite a source" if is_weak else "approved"


brief = Agent.chain(agent("research"), agent("write"), agent("edit"), verify=judge, name="brief")
