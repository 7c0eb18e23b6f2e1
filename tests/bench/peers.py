"""The peers that run inside the caller's processes, each at its fastest settings that sync every checkpoint.

The prompts are split among the processes beforehand, and those on SQLite get a file each.
"""

import asyncio
import multiprocessing
import statistics
import time
from contextlib import asynccontextmanager
from typing import TypedDict

import uvloop

from tests.bench.workload import IN_FLIGHT, MODEL, PAUSE_SECONDS, STAGES, Answer, async_stage, path_in, prompt


@asynccontextmanager
async def no_durability(workload, shard):
    stage = async_stage(workload)

    async def run(number):
        text = prompt(number)
        for name in STAGES:
            text = await stage(name, text)
        return text

    yield run


@asynccontextmanager
async def lazybridge(workload, shard, durable=True):
    import openai
    from lazybridge import Agent, LLMEngine, Plan, Step, Store
    from lazybridge.core.providers.openai import OpenAIProvider

    client, stage = openai.AsyncOpenAI(http_client=openai.DefaultAioHttpClient()), async_stage(workload)

    class OnAiohttp(OpenAIProvider):
        def _get_async_client(self):
            return client

    def target(name):
        async def trivial(text):
            return await stage(name, text)

        return Agent(LLMEngine(MODEL, provider=provider, system=name), name=name) if workload.calls_model else trivial

    provider, store = OnAiohttp(model=MODEL), Store(db=path_in(workload, f"lazybridge{shard}.db"))
    steps = [Step(target(name), name=name) for name in STAGES]
    if workload.kind == "judged":  # it takes a verdict that starts with "approved", as the stand-in's then does
        typed = Agent(
            LLMEngine(MODEL, provider=provider, system="b"), output=Answer, verify=target("approved"), name="b"
        )
        steps = [steps[0], Step(typed, name="b")]
    plain = Agent(Plan(*steps), name="chain")

    async def run(number):
        if not durable:
            return (await plain.run(prompt(number))).text()
        plan = Plan(*steps, store=store, checkpoint_key=str(number), resume=True)
        result = await Agent(plan, name="chain").run(prompt(number))
        return result.payload.text if workload.kind == "judged" else result.text()

    yield run


def lazybridge_call(workload, shard):
    return lazybridge(workload, shard, durable=False)


@asynccontextmanager
async def our_call(workload, shard):
    from tests.bench.pipelines import trivial

    async def run(number):
        return (await trivial.run(prompt(number))).text()

    yield run


@asynccontextmanager
async def dbos(workload, shard):
    from dbos import DBOS, SetWorkflowID

    tuning = {"max_executor_threads": 8, "db_engine_kwargs": {"pool_pre_ping": False}, "log_level": "ERROR"}
    identity = {"name": "bench", "application_version": "1", "executor_id": str(shard)}
    DBOS(config={"system_database_url": workload.postgres, "enable_otlp": False, **identity, **tuning})
    stage = DBOS.step()(async_stage(workload))

    @DBOS.workflow()
    async def chain(text):
        for name in STAGES:
            text = await stage(name, text)
        return text

    async def run(number):
        with SetWorkflowID(str(number)):
            handle = await DBOS.start_workflow_async(chain, prompt(number))
        return await handle.get_result()

    DBOS.launch()
    yield run


@asynccontextmanager
async def langgraph(workload, shard):
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.graph import START, StateGraph

    stage = async_stage(workload)

    class State(TypedDict):
        text: str

    def node(name):
        async def call(state):
            return {"text": await stage(name, state["text"])}

        return name, call

    async with AsyncSqliteSaver.from_conn_string(path_in(workload, f"langgraph{shard}.db")) as saver:
        await saver.setup()
        await saver.conn.execute("PRAGMA synchronous = FULL")
        graph = StateGraph(State).add_sequence(list(map(node, STAGES))).add_edge(START, STAGES[0]).compile(saver)

        async def run(number):
            thread = {"configurable": {"thread_id": str(number)}}
            return (await graph.ainvoke({"text": prompt(number)}, thread, durability="sync"))["text"]

        yield run


async def _share(peer, workload, shard, ready, reports):
    async with peer(workload, shard) as run:
        await asyncio.gather(*(run(-1 - number - 10 * shard) for number in range(10)))
        reports.put("warm")
        await asyncio.to_thread(ready.wait)
        numbers, took = iter(range(shard, workload.prompts, workload.processes)), []

        async def lane():
            for number in numbers:
                if workload.kind == "single":
                    await asyncio.sleep(PAUSE_SECONDS)
                began = time.perf_counter()
                assert await run(number) == workload.expected(number)
                took.append(time.perf_counter() - began)

        began = time.time()
        await asyncio.gather(
            *(lane() for _ in range(1 if workload.kind == "single" else IN_FLIGHT // workload.processes))
        )
        reports.put((began, time.time(), statistics.median(took)))
        await asyncio.Event().wait()


def _work(*arguments):
    uvloop.run(_share(*arguments))


def measure(peer, workload):
    spawn = multiprocessing.get_context("spawn")
    ready, reports, processes = spawn.Event(), spawn.Queue(), []
    try:
        for shard in range(workload.processes):  # one at a time, so that only the first creates a schema
            processes.append(spawn.Process(target=_work, args=(peer, workload, shard, ready, reports)))
            processes[-1].start()
            reports.get(timeout=60)
        ready.set()
        starts, ends, medians = zip(*(reports.get(timeout=120) for _ in processes), strict=True)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return {"seconds": max(ends) - min(starts), "median_ms": 1000 * medians[0]}
