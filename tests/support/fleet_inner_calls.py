"""Functions that call an agent many times, for a test to kill midway."""

from concurrent.futures import ThreadPoolExecutor

from lazybridge_worker import Agent
from tests.support.fleet_pipelines import model

MODULE, LOOPS, ROUNDS = __name__, 3, 12
inner = model("i")


def refine(text):
    for _ in range(ROUNDS):
        text = inner(text).output
    return text


def refine_in_threads(row):
    with ThreadPoolExecutor(LOOPS) as pool:
        return " ".join(pool.map(refine, [f"{row}.{number}" for number in range(LOOPS)]))


looping = Agent(refine_in_threads, name="looping")
