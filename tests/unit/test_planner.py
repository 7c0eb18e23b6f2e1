import asyncio
import random

import pytest

from lazybridge_worker import Agent
from lazybridge_worker.runtime.attempt import attempt
from lazybridge_worker.runtime.direct import MemoryKeyValues
from lazybridge_worker.runtime.stage_context import StageContext
from tests.support.random_flows import RandomFlow


def perform(call):
    return asyncio.run(
        attempt(call.link.stage, call.prompt, StageContext(call.key, MemoryKeyValues(), False), None, [])
    )


@pytest.mark.parametrize("seed", range(100, 145))
def test_a_new_planner_takes_up_exactly_where_the_checkpoints_end(seed):
    agent, chance, recorded = RandomFlow(seed, lists=seed >= 130).agent, random.Random(seed), []
    planner = agent.flow.planner("a task", inside=True)
    planner.feed()
    while planner.due:
        recorded.append(perform(chance.choice(list(planner.due.values()))))
        planner.feed(recorded[-1:] * 2)
        resumed = agent.flow.planner("a task", inside=True)
        resumed.feed(chance.sample(recorded, len(recorded)))
        assert resumed.due.keys() == planner.due.keys()
        assert resumed.result == planner.result
    assert len({outcome.key for outcome in recorded}) == len(recorded)
    assert planner.result.text == agent("a task").text()


@pytest.mark.parametrize("seed", range(200, 230))
def test_following_one_lane_asks_for_what_a_new_planner_would(seed):
    flow, chance, recorded = RandomFlow(seed, lists=seed % 2, wrapped=True).agent.flow, random.Random(seed), []
    planner = flow.planner("a task", inside=True)
    planner.feed()
    while planner.due:
        recorded.append(perform(chance.choice(list(planner.due.values()))))
        call = planner.follow(recorded[-1])
        resumed = flow.planner("a task", inside=True)
        resumed.feed(recorded)
        if call:
            due = resumed.due[call.key]
            assert (call.link, call.prompt, call.seconds_left) == (due.link, due.prompt, due.seconds_left)
        else:
            planner.feed()
    assert planner.result == resumed.result


def test_consecutive_stages_are_one_stretch_and_branches_are_due_together():
    flow = Agent.chain(str.upper, str.lower, Agent.parallel(Agent.chain(str.strip, str.title), str.swapcase)).flow
    planner = flow.planner("a task")
    (call,) = planner.feed()
    assert [link.label for link in (call.link, *call.then)] == ["upper", "lower"]
    (call,) = planner.feed([perform(call)])
    stretches = [[link.label for link in (each.link, *each.then)] for each in planner.feed([perform(call)])]
    assert stretches == [["parallel.chain.strip", "parallel.chain.title"], ["parallel.swapcase"]]
