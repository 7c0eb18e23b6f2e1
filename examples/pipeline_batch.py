"""A durable batch on Celery, run twice: the second time makes no calls. A MockAgent stands in for a model.

Its store is under .lazybridge/ in the working directory.
"""

from lazybridge_worker import Pipeline, step
from lazybridge_worker.testing import MockAgent

writer = MockAgent(lambda prompt: f"[a model's answer to: {prompt}]")
slogans = Pipeline(
    step("slogan", agent=writer, prompt="Sell {product} to {audience}."),
    step("poster", fn=str.upper),
    name="slogans",
)
rows = [{"product": "tea", "audience": "sailors"}, {"product": "maps", "audience": "cyclists"}]

if __name__ == "__main__":
    for _ in range(2):
        before = len(writer.calls)
        for env in slogans.batch(rows, name="slogans").results():
            print(env.output)
        print(f"{len(writer.calls) - before} calls made")
