"""Checkpoints are found by key, and queues by a flow's hash. A drift in either pays for every stored batch again."""

import random
from dataclasses import replace
from typing import Literal

import pytest
from pydantic import BaseModel

from lazybridge_worker import (
    Agent,
    AgentTeam,
    ContentGuard,
    GuardAction,
    LLMEngine,
    Memory,
    Pipeline,
    Plan,
    Session,
    Step,
    TeamAgent,
    compose,
    from_start,
    parallel,
    step,
    when,
)
from lazybridge_worker.codec import digest
from lazybridge_worker.flow.values import Outcome


class Choice(BaseModel):
    next: Literal["b"]


def tidy(text: str) -> str:
    return text.strip()


def allow(text):
    return GuardAction.allow()


def route(seen):
    return "yes"


def agent(name, system=None, **options):
    return Agent(LLMEngine("claude-haiku-4-5", system=system or name), name=name, **options)


def calls_of(composition, answer, task="task", seed="seed"):
    """Plan a run with `answer(call)` in place of each call."""
    planner, made = composition.flow.planner(task, seed=seed, inside=True), []
    due = planner.feed()
    while due:
        made += due
        due = planner.feed([replace(answer(call), key=call.key) for call in due])
    assert planner.result.error is None
    return made


def canned(call):
    label, prompt = call.link.label, call.prompt
    if label == "coordinator":
        return Outcome('{"done": true}' if "Round 1" in prompt.text else '{"next_agent": "a"}')
    if label == "judge":
        return Outcome("approved" if "#2" in call.link.path else "again")
    if prompt.data and "exchanges" in prompt.data and not prompt.data["exchanges"]:
        return Outcome(data={"said": [], "calls": [["1", "tidy", '{"text": "t"}'], ["2", "b", '{"task": "t"}']]})
    return Outcome("yes")


KINDS = {
    "agent": lambda: agent("a"),
    "chain": lambda: Agent.chain(agent("a"), tidy, agent("b")),
    "parallel": lambda: Agent.parallel(agent("a"), agent("b")),
    "verify": lambda: Agent.chain(agent("a"), agent("b"), verify=agent("judge")),
    "tools": lambda: agent("a", tools=[tidy, agent("b")]),
    "output": lambda: agent("a", output=Choice),
    "boundary": lambda: agent("a", guard=ContentGuard(allow, allow), memory=Memory(), sources=["s"], fallback=tidy),
    "plan": lambda: Plan(
        Step(agent("a"), routes={"b": when.field("next").equals("b")}), Step(agent("b"), context=from_start, writes="b")
    ),
    "pipeline": lambda: Pipeline(
        parallel(step("a", agent=agent("a"), prompt="<{topic}>"), step("b", fn=tidy)),
        step("c", router=route, branches={"yes": step("d", agent=agent("d"), prompt="{a.output}")}),
    ),
    "team": lambda: AgentTeam(coordinator=LLMEngine("gpt-5"), agents=[TeamAgent("a", "writes", agent("a"))]),
    "pipe": lambda: compose(agent("a"), agent("b"), when=route, transform=route, session_id="s"),
}
# The number of its calls, and a digest of their keys.
GOLDEN = {
    "agent": (1, "5ac11a010b4170946ea53464"),
    "chain": (3, "3c4dd49ae1edc005f9ae8cff"),
    "parallel": (2, "8e66ae6c1b760e37bf08c7da"),
    "verify": (6, "96f0705f754d8f094dcc6e0f"),
    "tools": (4, "a975862721bd492a34cdb340"),
    "output": (2, "bfa9af1eb73017092bf4eadd"),
    "boundary": (5, "03665cb66988dfd67e52bc34"),
    "plan": (4, "fc58089e529e279eacb74f23"),
    "pipeline": (4, "1a09b0d83f2ecdafc2ed5877"),
    "team": (3, "eef04013748b04bc83f6f612"),
    "pipe": (6, "031c0280a1ed05231dd79c60"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_keys_never_drift(kind):
    composition = KINDS[kind]()
    keys = [call.key for call in calls_of(composition, canned)]
    assert (len(keys), digest(keys)) == GOLDEN[kind]


def echoed(call):
    return Outcome(digest(call.link.stage.signature, call.prompt.text))


def random_flow(seed, edited=None, **settings):
    """Chains and parallels of agents named by their place. The one at `edited` has another system prompt."""
    chance = random.Random(seed)

    def build(place):
        if len(place) > 3 or (len(place) > 1 and chance.random() < 0.4):
            return agent(place, "edited" if place == edited else "same", **settings)
        children = [build(place + str(number)) for number in range(chance.randint(1, 3))]
        return chance.choice([Agent.chain, Agent.parallel])(*children, name=place)

    return build("n")


@pytest.mark.parametrize("seed", range(12))
def test_a_key_changes_with_what_shapes_the_answer_and_with_nothing_else(seed):
    def keys(flow, **run):
        return {call.link.label: call.key for call in calls_of(flow, echoed, **run)}

    calls, before = calls_of(random_flow(seed), echoed), keys(random_flow(seed))
    assert len(set(before.values())) == len(calls)
    assert keys(random_flow(seed, timeout=9, max_retries=1, queue="q", session=Session(), cache=True)) == before
    for other_run in ({"task": "other"}, {"seed": "other"}):
        assert not set(keys(random_flow(seed), **other_run).values()) & set(before.values())

    edited = random.Random(seed).choice(calls).link.label
    texts = {call.link.label: call.prompt.text for call in calls}
    for call in calls_of(random_flow(seed, edited.rpartition(".")[2]), echoed):
        label = call.link.label
        assert (call.key != before[label]) == (label == edited or call.prompt.text != texts[label])


def test_adding_a_judge_or_a_later_stage_reuses_the_calls_already_made():
    def keys(composition):
        return [call.key for call in calls_of(composition, canned)]

    assert keys(Agent.chain(agent("a"), agent("b"), verify=tidy))[:1] == keys(Agent.chain(agent("a")))
