"""Everyday jobs against a stand-in that answers at once, so that the time is all this package's and the SDK's."""

import runpy
import shutil

import pandas

from lazybridge_worker import Agent, LLMEngine
from lazybridge_worker.client.deployment import shutdown
from lazybridge_worker.files import write_records
from lazybridge_worker.testing.standin import StandIn
from tests.bench.alone import quietly, scratch, timed
from tests.bench.ours import COMMAND
from tests.bench.workload import IN_FLIGHT, MODEL
from tests.support.recipes import RECIPES, write_modules

CALLS = 300


def recipes(options):
    """Each recipe of the manual through each way in, at one size and ten times it."""
    print(f"\nModel calls/s{'':13}{'rows':>7}{'call':>9}{'submit':>9}{'batch':>9}{'run':>9}")
    for name, recipe in RECIPES.items():
        for count in (CALLS * scale // recipe.calls for scale in (1, 10) if not options.only or name in options.only):
            with StandIn() as standin, scratch(**standin.env):
                standin.configure(schemas="obeyed")
                seconds = _each_way(name, recipe.rows(count), recipe.column)
                assert standin.stats()["calls"] == (4 * count + 1) * recipe.calls
            print(
                f"{name:26}{count:7}{''.join(f'{count * recipe.calls / each:9,.0f}' for each in seconds)}", flush=True
            )


def _each_way(name, rows, column):
    write_modules()
    pipeline, source = runpy.run_path(f"{name}.py")[name], "in.jsonl"
    write_records(source, list(rows[0]), rows)

    def submitted(row):
        task = column or "prompt"
        return pipeline.submit(row.get(task), **{key: value for key, value in row.items() if key != task})

    def call():
        assert all(result.ok for result in pipeline.run_many(pandas.DataFrame(rows), column=column))

    def submit():
        assert all(run.result().ok for run in list(map(submitted, rows)))

    def batch():
        assert all(result.ok for result in pipeline.batch(source, column=column, progress=False).results())

    submitted(rows[0]).result()
    seconds = [timed(call), timed(submit), timed(batch)]
    shutdown()
    shutil.rmtree(".lazybridge")
    return [
        *seconds,
        timed(quietly, *COMMAND, "run", f"{name}.py:{name}", source, *(["--column", column] if column else [])),
    ]


def reuse(options):
    """A batch of a tenth of --rows model calls, then with its stage renamed, then under another name."""
    rows = [f"row {number}" for number in range(options.rows // 10)]
    print(f"\n{len(rows):,} rows of one model call{'':10}{'rows/s':>9}{'calls':>9}")
    with StandIn() as standin, scratch(**standin.env):
        for title, stage, name in (
            ("paid for", "a", "one"),
            ("stage renamed", "b", "one"),
            ("another batch", "b", "two"),
        ):
            agent, before = Agent.chain(Agent(LLMEngine(MODEL), name=stage)), standin.stats()["calls"]
            seconds = timed(_finish, agent, rows, name)
            print(f"{title:38}{len(rows) / seconds:9,.0f}{standin.stats()['calls'] - before:9,}", flush=True)


def _finish(agent, rows, name):
    assert agent.batch(rows, name=name, concurrency=IN_FLIGHT, progress=False).wait().done == len(rows)
