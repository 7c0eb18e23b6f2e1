"""The package is a guest in the program that imports it."""

import subprocess
import sys

PROGRAM = """
import gc, os
os.environ["LAZYBRIDGE_PROGRAM"] = "mine"

def settings():
    ours = {name: value for name, value in os.environ.items() if name.startswith("LAZYBRIDGE_")}
    return gc.get_threshold(), gc.get_freeze_count(), gc.isenabled(), ours

before = settings()
from lazybridge_worker import Agent, LLMEngine
assert Agent(engine=LLMEngine("gpt-5-mini"), name="a").submit("x").result(60).ok
assert settings() == before, (before, settings())
"""


def test_running_a_worker_changes_neither_the_collector_nor_the_environment(standin):
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
