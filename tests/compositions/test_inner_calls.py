"""An agent that a function calls is a call inside that function's stage."""

import asyncio
import gc
import itertools
import os
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.pool import ThreadPool

import pytest

from lazybridge_worker import Agent, ContentGuard, GuardAction, Memory, Plan, PlanPaused, Session, Step, Store, version
from lazybridge_worker.errors import AccountFault, PassingFault, Refusal, StageError, UsageError
from lazybridge_worker.runtime.stage_context import current_stage
from lazybridge_worker.runtime.writer import Writer
from lazybridge_worker.testing import MockAgent, ScriptedModel
from tests.compositions.cast import caller, cost_of, delegate, echo, prompts
from tests.support.waiting import wait_until

WORDS = ["a", "b", "b"]
STARTED = set()


def stage(function, **options):
    """Its checkpoints do not depend on the state that a test keeps round it."""
    return Agent(version("1")(function), name="outer", **options)


def scripted(script, **options):
    return MockAgent(version("1")(script), name="inner", **options)


def failing_once(prompt_that_fails, error, **options):
    errors = [error]
    return scripted(lambda prompt: errors.pop() if prompt == prompt_that_fails and errors else prompt, **options)


def start(agent, name, rows=("row",), **options):
    """A batch's first start is fresh, so that it takes no replies from other tests' batches."""
    is_first = name not in STARTED
    STARTED.add(name)
    return agent.batch(list(rows), name=name, progress=False, fresh=is_first, **options)


def in_threads(inner):
    found = {}
    threads = [threading.Thread(target=lambda n=n: found.update({n: inner(WORDS[n])})) for n in range(len(WORDS))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [found[n] for n in sorted(found)]


def in_pool(kind, inner):
    with kind(3) as pool:
        return list(pool.map(inner, WORDS))


async def gathered(inner):
    return await asyncio.gather(*map(inner.arun, WORDS))


async def streamed(inner):
    return ["".join([piece async for piece in inner.stream(word)]) for word in WORDS]


WAYS = {
    "loop": lambda inner: [inner(word) for word in WORDS],
    "run_many": lambda inner: inner.run_many(WORDS),
    "threads": in_threads,
    "executor": lambda inner: in_pool(ThreadPoolExecutor, inner),
    "thread pool": lambda inner: in_pool(ThreadPool, inner),
    "gather": lambda inner: asyncio.run(gathered(inner)),
    "stream": lambda inner: asyncio.run(streamed(inner)),
}


@pytest.mark.parametrize("way", WAYS)
def test_inner_calls_are_in_the_cost_and_the_session(way, run):
    inner, session = echo("inner"), Session()
    result = run(stage(lambda _: " ".join(map(str, WAYS[way](inner))), session=session), "t")
    assert (result.output, result.metadata.cost_usd) == ("inner(a) inner(b) inner(b)", cost_of(3))
    assert session.usage_summary()["total"]["cost_usd"] == cost_of(3)
    assert session.usage_summary()["by_agent"]["inner"]["calls"] == 3


@pytest.mark.parametrize("way", WAYS)
def test_a_postponed_function_runs_again_with_its_calls_answered_and_stores_no_excuse(way, key):
    inner, runs = failing_once("a", PassingFault("Overloaded", "later"), delay=0.01), []

    def outer(_):
        runs.append(inner("first").output)
        try:
            return " ".join(map(str, WAYS[way](inner)))
        except:  # noqa: E722
            return "an excuse"

    batch = start(stage(outer), key)
    assert [result.output for result in batch.results()] == ["a b b"]
    assert (runs, sorted(prompts(inner))) == (["first"] * 2, ["a", "a", "b", "b", "first"])
    assert batch.status().cost_usd == cost_of(4)


ROLES = {
    "tool": lambda ask: caller(delegate("ask", text="t"), tools=[ask]),
    "judge": lambda ask: Agent(str.strip, verify=lambda text: bool(ask(text))),
    "guard": lambda ask: Agent(str.strip, guard=ContentGuard(lambda text: GuardAction.modify(ask(text)))),
    "source": lambda ask: Agent(str.strip, sources=[lambda: ask("t")]),
    "validator": lambda ask: Agent(str.strip, output_validator=ask),
    "a function inside a function": lambda ask: stage(lambda text: Agent(ask)(text).output),
}


@pytest.mark.parametrize("role", ROLES)
def test_every_kind_of_function_has_its_inner_calls_billed_once(role, key):
    inner = failing_once("again", PassingFault("Overloaded", "later"))

    @version("1")
    def ask(text: str):
        return inner(text).output + inner("again").output

    agent, calls = ROLES[role](ask), 4 if role == "tool" else 2
    batch = start(agent, key, ["t"])
    (result,) = batch.results()
    assert (result.error, prompts(inner)) == (None, ["t", "again", "again"])
    assert result.metadata.cost_usd == batch.status().cost_usd == agent("t").metadata.cost_usd == cost_of(calls)


@pytest.mark.parametrize("part", [lambda result: result, lambda result: result.steps["b"], str])
def test_a_returned_envelope_is_not_billed_again(part, key):
    inner = Agent.chain(echo("a"), echo("b"))
    outer = stage(lambda text: part(inner(text)))
    batch = start(outer, key)
    assert [result.metadata.cost_usd for result in (*batch.results(), outer("t"))] == [cost_of(2)] * 2
    assert batch.status().cost_usd == cost_of(2)


def test_show_lists_the_inner_calls(key):
    inner = echo("inner")
    batch = start(Agent.chain(stage(lambda text: inner(f"about {text}").output)), key)
    batch.wait(30)
    assert [(call.stage, call.inside, call.input, call.cost_usd) for call in batch.show(1).calls] == [
        ("outer.inner", True, "about row", cost_of(1)),
        ("outer", False, "row", 0),
    ]


def test_equal_calls_are_samples_that_are_found_in_any_order(key):
    numbers, orders = itertools.count(), [["x", "y", "x", "z"], ["y", "x", "x"]]
    inner = scripted(lambda prompt: f"{prompt}{next(numbers)}")

    def outer(_):
        replies = sorted(inner(word).output for word in orders.pop())
        if orders:
            raise PassingFault("Busy", "again", 0.01)
        return " ".join(replies)

    assert start(stage(outer), key).wait(30).cost_usd == cost_of(4)
    assert [result.output for result in start(stage(outer), key).results()] == ["x1 x2 y0 z3"]


@pytest.mark.parametrize("raises", [True, False])
def test_a_retry_makes_only_the_calls_that_failed(raises, key):
    inner = failing_once("b", StageError("BadRequestError", "refused"))

    def outer(_):
        return [inner(word).output for word in "abc"][1] or ("" if not raises else 1 / 0)

    agent = Agent.chain(stage(outer), echo("next"))
    assert [result.metadata.cost_usd for result in start(agent, key).results() if result.error] == [cost_of(2)]
    (result,) = start(agent, key).results()
    assert (result.output, result.metadata.cost_usd, prompts(inner)) == ("next(b)", cost_of(4), list("abcb"))


def test_an_answer_reached_past_a_failed_inner_call_says_so(run):
    inner = failing_once("t", StageError("BadRequestError", "refused"))
    assert run(stage(lambda text: inner(text).output or "unknown"), "t").detours == ("agent inner failed",)


@pytest.mark.parametrize("stop", [PlanPaused("ask a person"), AccountFault("Revoked", "ask a person", certain=True)])
def test_an_inner_pause_pauses_the_batch(stop, key):
    inner = failing_once("b", stop)
    agent = stage(lambda _: "".join(inner(word).output for word in "ab"))
    status = start(agent, key).wait(30)
    assert (status.state, "ask a person" in status.reason) == ("paused", True)
    assert ([result.output for result in start(agent, key).results()], prompts(inner)) == (["ab"], list("abb"))


def test_a_conversation_inside_a_function_survives_its_being_run_again(key):
    faults = [PassingFault("Overloaded", "later")]
    model = ScriptedModel(
        version("1")(lambda request: faults.pop() if request.prompt == "c" and faults else str(len(request.history)))
    )

    def outer(_):
        chat = Agent(model, memory=Memory())
        return "".join(chat(word).output for word in "abcd")

    assert [result.output for result in start(stage(outer), key).results()] == ["0123"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_that_outlives_its_timeout_starts_no_more_calls(is_async, run):
    inner, ended = echo("inner"), threading.Event()

    def blocking(_):
        inner("early")
        time.sleep(0.5)
        with suppress(BaseException):
            inner("late")
        ended.set()

    async def awaiting(_):
        await inner.arun("early")
        with suppress(BaseException):
            await asyncio.sleep(9)
        with suppress(BaseException):
            await inner.arun("late")
        ended.set()

    result = run(stage(awaiting if is_async else blocking, timeout=0.3), "t")
    assert ended.wait(10)
    assert (result.error.type, result.metadata.cost_usd, prompts(inner)) == ("TimeoutError", cost_of(1), ["early"])


def test_a_function_that_never_gives_up_is_abandoned(key, monkeypatch):
    monkeypatch.setattr("lazybridge_worker.runtime.durable_calls.UNWINDING_SECONDS", 0.05)
    inner, done = failing_once("row", PassingFault("Overloaded", "later")), threading.Event()

    def outer(text):
        while not done.is_set():
            with suppress(BaseException):
                return inner(text).output

    results = [result.output for result in start(stage(outer), key).results()]
    done.set()
    assert (results, prompts(inner)) == (["row"], ["row"] * 2)


def test_one_that_gives_up_at_once_is_not_held_for_the_time_that_it_was_allowed(key, monkeypatch):
    monkeypatch.setattr("lazybridge_worker.runtime.durable_calls.UNWINDING_SECONDS", 1000)
    inner, tries = failing_once("row", PassingFault("Overloaded", "later")), []

    def outer(text):
        tries.append(weakref.ref(current_stage.get().inner))
        return inner(text).output

    assert [result.output for result in start(stage(outer), key).results()] == ["row"]
    gc.collect()
    assert (len(tries), tries[0]()) == (2, None)


def test_inner_calls_keep_to_the_rate_and_their_waiting_uses_no_timeout(key):
    times = []
    inner = scripted(lambda prompt: times.append(time.monotonic()) or prompt)
    batch = start(stage(lambda _: str(len(inner.run_many(["t"] * 16))), timeout=0.7), key, rpm=600)
    assert [result.output for result in batch.results()] == ["16"]
    assert times[-1] - times[0] > 0.7


@pytest.mark.parametrize("way", ["loop", "gather", "a new agent for each call"])
def test_a_cap_of_two_cents_holds_and_is_reported_rightly(way, key):
    paid = []
    script = version("1")(lambda request: paid.append(request.prompt) or request.prompt)
    inner = Agent(ScriptedModel(script, delay=0.002))

    def outer(text):
        tasks = [f"{text} {number}" for number in range(5)]
        if way == "gather":
            return str(len(inner.run_many(tasks)))
        return str(
            len([(inner if way == "loop" else Agent(ScriptedModel(script, system=task)))(task) for task in tasks])
        )

    batch = start(stage(outer), key, map(str, range(12)), max_cost=0.02)
    status = batch.wait(30)
    assert (status.state, status.cost_usd, len(paid) in (20, 21)) == ("paused", cost_of(len(paid)), True)
    results = list(batch.resume(max_cost=1).results())
    assert [(result.output, result.metadata.cost_usd) for result in results] == [("5", cost_of(5))] * 12
    assert len(paid) == len(set(paid)) == 60


def test_a_budget_refuses_an_inner_model_of_unknown_price(key):
    inner = echo("inner", cost_usd=None)
    (result,) = start(stage(lambda text: inner(text)), key, max_cost=1).results()
    assert ("needs prices" in result.error.message, inner.calls) == (True, [])


def test_a_pool_that_the_host_shares_with_a_stage_bills_each_rightly(key):
    inner, has_asked, may_end = echo("inner"), threading.Event(), threading.Event()

    def outer(text):
        reply = pool.submit(inner, text).result().output
        has_asked.set()
        may_end.wait(30)
        return reply

    with ThreadPoolExecutor(1) as pool:
        batch = start(stage(outer), key)
        assert has_asked.wait(30)
        assert pool.submit(inner, "during").result().ok
        assert len(in_threads(inner)) == 3
        may_end.set()
        assert batch.wait(30).cost_usd == cost_of(1)
        assert pool.submit(inner, "after").result().ok


def test_a_thread_that_outlives_its_stage_is_refused():
    inner, may_call, errors = echo("inner"), threading.Event(), []

    def later():
        may_call.wait(30)
        try:
            inner("late")
        except UsageError as error:
            errors.append(str(error))

    assert stage(lambda text: threading.Thread(target=later).start() or text).submit("t").result(30).ok
    may_call.set()
    wait_until(lambda: errors)
    assert ("outlived the stage" in errors[0], inner.calls) == (True, [])


def test_a_forked_process_is_refused():
    inner = echo("inner")

    def outer(text):
        if not (child := os.fork()):
            try:
                inner(text)
            except UsageError:
                os._exit(7)
            finally:
                os._exit(0)
        return str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    assert stage(outer).submit("t").result(30).output == "7"


def test_a_call_that_the_function_stopped_waiting_for_is_still_billed(key):
    inner = echo("inner", delay=0.3)

    async def outer(text):
        asking = asyncio.ensure_future(inner.arun(text))
        while not inner.calls:
            await asyncio.sleep(0.005)
        return str(asking.cancel())

    batch = start(stage(outer), key)
    assert [result.metadata.cost_usd for result in batch.results()] == [batch.status().cost_usd] == [cost_of(1)]


def test_a_durable_stream_tells_of_inner_calls():
    inner = echo("inner")
    events = list(Agent.chain(stage(lambda text: inner(text).output), echo("next")).submit("t").stream())
    assert [event.payload["stage"] for event in events if event.type == "inner_call"] == ["outer.inner"]
    assert (events[-1].type, events[-1].payload["output"]) == ("run_completed", "next(inner(t))")


def test_a_function_that_calls_no_agent_asks_nothing_more_of_the_store(key, monkeypatch):
    kinds, write = set(), Writer.write
    monkeypatch.setattr(Writer, "write", lambda self, what: kinds.add(type(what).__name__) or write(self, what))
    assert start(Agent.chain(str.upper, str.lower), key, "abc").wait(30).done == 3
    assert kinds == {"Claim", "Commit"}


def test_a_plan_with_a_checkpoint_key_is_inside_the_stage_too(key):
    plan = Agent(Plan(Step(echo("inner")), store=Store(), checkpoint_key=key))
    batch = start(stage(lambda text: plan(text).output), key, "ab")
    assert ([result.output for result in batch.results()], batch.status().cost_usd) == (
        ["inner(a)", "inner(b)"],
        cost_of(2),
    )


def test_a_loop_that_starts_over_draws_new_inner_samples(key):
    inner = MockAgent(["bad", "good"])
    agent = stage(lambda text: inner(text).output, verify=lambda text: text == "good", max_verify=1)
    assert [start(agent, key).wait(30).failed for _ in range(2)] == [1, 0]


def test_a_route_may_ask_an_agent(run):
    inner = echo("inner")
    routes = {"last": version("1")(lambda result: inner(result.output).ok)}
    plan = Agent(Plan(Step(echo("first"), routes=routes), Step(echo("skipped")), Step(echo("last"))))
    result = run(plan, "t")
    assert (result.output, result.metadata.cost_usd) == ("last(first(t))", cost_of(3))


@pytest.mark.parametrize("max_cost", [None, 5])
def test_random_faults_change_no_result_and_repay_no_reply(max_cost, key):
    chance, paid = random.Random(1), []

    def reply(prompt):
        if prompt == "3 b":
            return Refusal("BadRequestError", "not this one")
        return PassingFault("Overloaded", "later") if chance.random() < 0.2 else paid.append(prompt) or prompt

    inner = scripted(reply, delay=0.002)
    twice = stage(lambda text: inner(inner(text).output + "!").output)

    def outer(text):
        with ThreadPoolExecutor(3) as pool:
            return "/".join(map(str, pool.map(twice, [f"{text} {word}" for word in "abc"])))

    batch = start(stage(outer), key, map(str, range(10)), max_cost=max_cost)
    expected = [f"{row} a!/{'' if row == 3 else f'{row} b'}!/{row} c!" for row in range(10)]
    batch.wait(30)
    assert [result.output for result in batch.results()] == expected
    assert (len(paid), len(set(paid)), batch.status().cost_usd) == (59, 59, cost_of(59))


def test_an_edited_function_pays_only_for_its_new_calls(key):
    numbers = itertools.count()
    inner = scripted(lambda prompt: f"{prompt}{next(numbers)}")

    def asking(words):
        return Agent(lambda _: " ".join(inner(word).output for word in words), name="outer", version=words)

    assert [result.output for result in start(asking("xx"), key).results()] == ["x0 x1"]
    (result,) = (batch := start(asking("yxxx"), key)).results()
    assert (result.output, result.metadata.cost_usd, batch.status().cost_usd) == ("y2 x0 x1 x3", cost_of(4), cost_of(4))
