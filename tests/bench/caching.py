"""The stand-in's bill for rows that share a 5,000-token prompt: python -m tests.bench.caching [ROWS]"""

import os
import sys
from tempfile import TemporaryDirectory

from lazybridge_worker import Agent, LLMEngine
from lazybridge_worker.client import deployment
from lazybridge_worker.testing.standin import StandIn
from tests.support.cached_prompts import CLAUDE, GPT, bills, handbook, questions


def main(count=2000):
    rows = questions(int(count))
    with StandIn() as provider, TemporaryDirectory() as folder:
        os.environ.update(provider.env, LAZYBRIDGE_STORE_URL=f"sqlite:///{folder}/store.db")
        for model in CLAUDE, GPT:
            least = bills(model, rows)[0]
            for cache in None, False:
                provider.reset()
                provider.configure(caching=True, latency=0.1)
                agent = Agent(LLMEngine(model, system=handbook()), cache=cache)
                booked = agent.batch(rows, name=f"{model} {cache}", fresh=True, progress=False).wait().cost_usd
                paid = provider.stats()["dollars"]
                print(f"{model}, cache={cache}: billed ${paid:.4f}, booked ${booked:.4f}, least ${least:.4f}")
        deployment.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
