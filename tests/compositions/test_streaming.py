import asyncio
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from lazybridge_worker import Agent, ContentGuard, GuardAction, Pipeline, RunFailed, compose, parallel, pipe, step
from lazybridge_worker.testing import MockAgent, ScriptedModel
from tests.compositions.cast import DONE, assign, broken, caller, delegate, echo, team_of

ROOT = Path(__file__).parents[2]


@pytest.fixture(params=["direct", "submitted"])
def stream(request):
    if request.param == "direct":
        return lambda composition, *task, **inputs: list(composition.stream(*task, **inputs))
    return lambda composition, *task, **inputs: list(composition.submit(*task, **inputs).stream())


def outline(events):
    return [[event.type, event.payload] for event in events if "pipeline_step" not in event.payload]


def pieces(agent, task="x"):
    async def collect():
        return [piece async for piece in agent.stream(task)]

    return asyncio.run(collect())


def article():
    return Pipeline(step("a", agent=echo("a"), prompt="{topic}"), step("b", fn=str.upper), name="article")


def test_a_pipeline_tells_of_each_step_in_full(stream):
    long = "word " * 100
    assert outline(stream(article(), topic=long)) == [
        ["run_started", {"stages": 2, "inputs": ["topic"], "task": long}],
        ["step_started", {"step": "a"}],
        ["tool_completed", {"step": "a", "output": f"a({long})"}],
        ["step_started", {"step": "b"}],
        ["tool_completed", {"step": "b", "output": f"a({long})".upper()}],
        ["run_completed", {"output": f"a({long})".upper(), "steps_completed": 2}],
    ]


def test_a_parallel_group_starts_once_and_counts_once(stream):
    told = outline(stream(Pipeline(parallel(step("a", agent=echo("a")), step("b", agent=echo("b")))), text="x"))
    assert [kind for kind, _ in told] == ["run_started", "step_started", *["tool_completed"] * 2, "run_completed"]
    assert (told[1][1]["parallel"], told[1][1]["steps"], told[-1][1]["steps_completed"]) == (True, ["a", "b"], 1)


def test_inner_events_are_tagged_and_never_pass_for_the_pipelines_own(stream):
    inner = Agent.chain(caller(delegate("helper"), tools=[echo("helper")]), article())
    routed = step("route", router=lambda seen: "only", branches={"only": step("branch", agent=echo("z"))})
    events = stream(Pipeline(step("outer", agent=inner), routed), text="x")
    tagged = [event for event in events if "pipeline_step" in event.payload]
    assert {event.payload["pipeline_step"] for event in tagged} == {"outer", "route"}
    assert {"tool_call", "text_delta"} <= {event.type for event in tagged}
    assert not {event.type for event in tagged} & {"run_started", "step_started", "tool_completed", "run_completed"}
    assert [about["step"] for kind, about in outline(events) if kind == "tool_completed"] == ["outer", "route"]


@pytest.mark.parametrize("failing", [{"agent": broken()}, {"agent": echo("a"), "output_schema": list[int]}])
def test_a_failed_step_ends_the_stream(stream, failing):
    told = outline(stream(Pipeline(step("a", **failing), step("b", fn=str.upper)), text="x"))
    assert [kind for kind, _ in told] == ["run_started", "step_started", "tool_failed", "run_failed"]


def test_a_team_tells_of_each_round(stream):
    assert outline(stream(team_of([assign("nobody"), assign("a", "go"), DONE], echo("a")), "x")) == [
        ["run_started", {"task": "x", "agents": ["a"]}],
        ["planning_started", {"round": 1}],
        ["tool_failed", {"agent": "nobody"}],
        ["planning_started", {"round": 2}],
        ["tool_called", {"agent": "a", "prompt": "go"}],
        ["tool_completed", {"agent": "a", "output": "a(go)"}],
        ["planning_started", {"round": 3}],
        ["run_completed", {"output": "a(go)", "rounds": 1}],
    ]


def test_a_team_that_runs_out_of_rounds_ends_with_a_failure_and_its_output(stream):
    last = stream(team_of(assign("a"), echo("a"), max_rounds=1), "x")[-1]
    assert (last.type, last.payload["output"]) == ("run_failed", "a(x)")


def test_events_arrive_while_the_pipeline_runs():
    heard = threading.Event()
    for event in Pipeline(step("a", fn=str), step("b", fn=lambda _: heard.wait(10))).stream(text="x"):
        if event.type == "tool_completed":
            heard.set()
    assert event.payload["output"] == "True"


def test_an_agent_streams_its_last_stage_only():
    assert pieces(Agent.chain(MockAgent("not this"), MockAgent("one two"))) == ["one ", "two"]
    assert pieces(Agent.chain(MockAgent("one two"), str.upper)) == ["ONE TWO"]


def test_a_stream_never_shows_what_a_judge_or_guard_turns_down():
    assert pieces(MockAgent(["bad draft", "fine draft"], verify=lambda text: "fine" in text)) == ["fine draft"]
    assert pieces(MockAgent("a b", guard=ContentGuard(output_fn=lambda _: GuardAction.modify("c")))) == ["c"]
    with pytest.raises(RunFailed, match="GuardBlocked"):
        pieces(MockAgent("a b", guard=ContentGuard(output_fn=lambda _: GuardAction.block("no"))))


def test_on_chunk_is_given_the_text_of_the_agent_that_ends_the_pipe():
    first, last, chunks = MockAgent("not this"), MockAgent("one two"), []
    assert asyncio.run(pipe(first).then(last).run("x", on_chunk=chunks.append)).text() == "one two"
    asyncio.run(compose(first, last, when=lambda _: False).run("x", on_chunk=chunks.append))
    assert chunks == ["one ", "two", "not this"]


def test_a_submitted_run_streams_tokens_before_its_reply_is_whole():
    watching, heard = threading.Event(), threading.Event()

    class Halting(ScriptedModel):
        async def complete(self, request, on_text=None):
            on_text("one ")
            await asyncio.to_thread(heard.wait, 10)
            return await super().complete(request)

    chain = Agent.chain(lambda text: watching.wait(10) and text, Halting(lambda _: f"one {heard.is_set()}"))
    deltas = []
    for event in chain.submit("x").stream():
        watching.set()
        if event.type == "text_delta":
            deltas.append(event.payload["text"])
            heard.set()
    assert deltas == ["one ", "True"]


def test_a_late_reader_in_another_process_gets_the_whole_history(key):
    live = outline(article().submit(topic="x", key=key).stream())
    program = (
        "import json, sys; sys.path.insert(0, sys.argv[1])\n"
        "from tests.compositions.test_streaming import article, outline\n"
        "print(json.dumps(outline(article().find(sys.argv[2]).stream())))"
    )
    printed = subprocess.run([sys.executable, "-c", program, ROOT, key], stdout=subprocess.PIPE, check=True).stdout
    assert (json.loads(printed), len(live)) == (live, 6)
