"""Which stages travel as one Celery chain, read from the messages that go to Redis."""

import asyncio
from collections import defaultdict

import pytest
from pydantic import BaseModel

from lazybridge_worker import (
    Agent,
    ContentGuard,
    GuardAction,
    Memory,
    Pipeline,
    Plan,
    Step,
    Store,
    compose,
    from_start,
    keep,
    step,
)
from lazybridge_worker.errors import PassingFault
from lazybridge_worker.queue.broker import Broker
from lazybridge_worker.queue.messages import TaskMessage
from lazybridge_worker.runtime import replays
from lazybridge_worker.testing import MockAgent
from tests.compositions.cast import DONE, assign, broken, caller, delegate, echo, team_of


class Score(BaseModel):
    score: int


def split(text) -> list[str]:
    return ["one", "two"]


def with_first(text, a):
    return text + a


def abc(**options):
    return Agent.chain(*(echo(name, **options) for name in "abc"))


def around(middle, **options):
    return Agent.chain(echo("a"), middle, echo("c"), **options)


def templated(**options):
    prompts = {"a": "On {topic}", "b": "{topic}: {a}", "c": "{a} or {b}"}
    return Pipeline(*(step(name, agent=echo(name, **options), prompt=prompt) for name, prompt in prompts.items()))


def guard():
    return ContentGuard(lambda text: GuardAction.modify(text.upper()), lambda text: GuardAction.allow())


def routed():
    branches = {key: step(key, agent=echo(key)) for key in "xy"}
    pick = step("pick", router=lambda seen: "y", branches=branches)
    return Pipeline(step("a", agent=echo("a")), pick, step("c", agent=echo("c")))


def planned(**options):
    return Plan(Step(echo("a"), **options), Step(echo("b"), task=from_start), Step(echo("c"), context="Be brief."))


def rejoining():
    routing = Step(echo("a"), routes={"x": bool}, after_branches="c")
    return Plan(routing, *(Step(echo(name)) for name in "xycd"))


WHOLE = {
    "plain": (abc, "a b c"),
    "timeout": (lambda: abc(timeout=60), "a b c"),
    "queue": (lambda: around(echo("b", queue="gpu")), "a b c"),
    "sources": (lambda: abc(sources=["A fact."]), "a b c"),
    "a source that is read": (lambda: around(echo("b", sources=[lambda: "A fact."])), "a b.sources b c"),
    "verbose": (lambda: abc(verbose=True), "a b c"),
    "templates": (lambda: templated(timeout=60), "a b c"),
    "nested": (lambda: around(Agent.chain(echo("x"), echo("y"), name="b")), "a b.x b.y c"),
    "typed": (lambda: around(MockAgent('{"score": 1}', name="b", output=Score)), "a b b.validate c"),
    "guards": (lambda: around(echo("b", guard=guard())), "a b.input_guard b b.output_guard c"),
    "unused fallback": (lambda: around(echo("b", fallback=echo("other"))), "a b c"),
    "earlier step": (lambda: around(with_first), "a with_first c"),
    "judge": (lambda: abc_judged(lambda text: True), "a b c judge"),
    "keep": (lambda: around(keep(bool)), "a bool c"),
    "memory": (lambda: around(echo("b", memory=Memory())), "a b.memory b b.memory c"),
    "tools": (lambda: around(caller(delegate("x"), tools=[echo("x")])), "a caller c"),
    "plan": (lambda: planned(writes="first"), "a a.writes b c"),
    "store": (lambda: around(echo("b", store=Store())), "a b b.store c"),
    "pipe": (lambda: compose(echo("a"), echo("b"), transform=lambda result: "text"), "a b.task b"),
}
CUT = {
    "fan": (
        lambda: around(Agent.parallel(abc(timeout=9), echo("x"), name="b")),
        "a|b.chain.a b.chain.b b.chain.c|b.x|c",
    ),
    "map": (
        lambda: Agent.chain(split, Agent.map(templated(), name="m"), echo("z")),
        "split|" + "m.a m.b m.c|" * 2 + "z",
    ),
    "router": (routed, "a pick.router|y c"),
    "route": (lambda: planned(routes={"b": bool}), "a a.route|b c"),
    "rejoin": (rejoining, "a a.route|x|c d"),
    "put off": (lambda: around(MockAgent([PassingFault("Overloaded", "Later.", 0.01), "fine"], name="b")), "a b|b c"),
    "team": (lambda: team_of([assign("x"), DONE], echo("x")), "coordinator|x coordinator"),
    "rejection": (lambda: abc_judged(lambda text: "again" in text or "again"), "a b c judge|a b c judge"),
    "invalid": (
        lambda: around(MockAgent(["no", '{"score": 1}'], name="b", output=Score)),
        "a b b.validate|b b.validate c",
    ),
    "used fallback": (lambda: around(broken("b", fallback=echo("x"))), "a b|b.fallback.x c"),
}


def abc_judged(judge):
    def a(text, context):
        return f"{text} {context}"

    return Agent.chain(a, echo("b"), echo("c"), verify=judge)


@pytest.fixture
def sent(monkeypatch):
    push, sent = Broker.push, []

    def noting_push(broker, queue, message):
        sent.extend([TaskMessage(message)] if message else [])
        push(broker, queue, message)

    monkeypatch.setattr(Broker, "push", noting_push)
    return sent


def chains_in(sent):
    """The tasks of a chain have one root. Each is sent by the one before, from the links that it carried."""
    chains = defaultdict(list)
    for message in sent:
        if chain := chains[message.headers["root_id"]]:
            *rest, link = chain[-1].embed["chain"]
            assert (message.headers["parent_id"], message.link) == (chain[-1].headers["id"], *link["args"])
            assert (message.embed["chain"] or []) == rest
        chain.append(message)
    return [" ".join(message.link["label"] for message in chain) for chain in chains.values()]


@pytest.mark.parametrize("case", WHOLE | CUT)
def test_a_chain_ends_only_where_the_next_stage_was_not_known(sent, case):
    build, chains = (WHOLE | CUT)[case]
    result = build().submit("task").result(30)
    assert result.ok and result.text() == asyncio.run(build().arun("task")).text()
    assert sorted(chains_in(sent)) == sorted(chains.split("|"))


@pytest.mark.parametrize("options", [{}, {"timeout": 60}])
def test_a_chain_has_at_most_sixteen_links(sent, options):
    assert Agent.chain(*(echo(f"s{number}", **options) for number in range(20))).submit("task").result(30).ok
    assert [len(chain.split()) for chain in chains_in(sent)] == [16, 4]


def test_a_function_that_takes_a_column_is_a_link(sent):
    def signed(text, author):
        return f"{text} by {author}"

    (result,) = around(signed).batch([{"prompt": "task", "author": "Ann"}], progress=False).results()
    assert (result.text(), chains_in(sent)) == ("c(a(task) by Ann)", ["a signed c"])


def test_each_link_has_its_own_time_left_and_knows_of_its_own_fallback(sent):
    around(echo("b", timeout=5, fallback=echo("x")), timeout=60).submit("task").result(30)
    assert [(round(each.handoff.seconds_left), each.handoff.has_fallback) for each in sent] == [
        (60, False),
        (5, True),
        (60, False),
    ]


def test_a_stage_that_is_recorded_already_is_not_sent(sent):
    def edited(first):
        return Agent.chain(Agent(first, name="a", timeout=60), echo("b"), echo("c"), name="edited")

    for first in (lambda text: "same", lambda text: "SAME".lower()):
        (result,) = edited(first).batch(["task"], name="edited", progress=False).results()
        assert result.text() == "c(b(same))"
    assert chains_in(sent) == ["a b c", "a"]


def test_a_reply_that_is_found_in_the_store_ends_its_chain(sent):
    for name in ("first", "second"):
        templated().batch(["task"], name=name, progress=False).wait()
    assert chains_in(sent) == ["a b c", "a", "b", "c"]


def test_a_history_that_only_the_call_names_is_read_and_written_apart(sent, key):
    assert compose(echo("a"), echo("b")).submit("task", session_id=key).result(30).ok
    assert chains_in(sent) == ["session", "a b", "session"]


def test_a_row_that_stays_in_its_worker_is_not_planned_again_for_each_link(monkeypatch):
    planner_for, planned = replays.planner_for, []
    monkeypatch.setattr(replays, "planner_for", lambda flow, *row: planned.append(flow) or planner_for(flow, *row))
    assert templated(timeout=60).submit("task").result(30).ok
    assert len(planned) <= 2  # where it starts, and where its first link ends
