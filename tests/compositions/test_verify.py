import re

import numpy
import pytest
from pydantic import BaseModel

from lazybridge_worker import Agent, GuardAction, Memory, Pipeline, Plan, Step, step
from lazybridge_worker.testing import MockAgent
from tests.compositions.cast import DONE, assign, broken, caller, cost_of, delegate, echo, prompts, systems, team_of


class Review(BaseModel):
    approved: bool


class Marking(BaseModel):
    is_correct: bool


@pytest.mark.parametrize(
    "verdict",
    [
        *(True, 1, "approved", " Approved.\n", re.match("a", "a"), ["found"], (True, ""), Review(approved=True)),
        *(Marking(is_correct=True), {"approved": True, "is_long": False}),
    ],
)
def test_a_function_approves_with_a_true_value_or_the_plain_verdict(verdict):
    assert echo("a", verify=lambda text: verdict)("x").ok


@pytest.mark.parametrize(
    "verdict",
    [
        *(False, None, 0, [], "", "ok", "Allowed values: spam, ham.", "Approved senders only.", "Yes or no, please."),
        *((False, "thin"), {"approved": False}, Review(approved=False), ValueError("thin"), GuardAction.block("thin")),
        *({"faithful": False, "why": "thin"}, Marking(is_correct=False), (0, "thin"), ("rejected", "thin")),
        *((numpy.False_, "thin"), (each for each in [False]), [True, False], {True, False}, float("nan")),
    ],
)
def test_anything_else_from_a_function_is_a_rejection(verdict):
    assert echo("a", verify=lambda text: verdict)("x").error.type == "VerificationFailed"


@pytest.mark.parametrize(("verdict", "error"), [(True, None), ("approved", None), ("ok", "VerificationFailed")])
def test_an_agent_with_no_model_judges_as_a_function_does(verdict, error):
    env = echo("a", verify=Agent(lambda question: verdict))("x")
    assert (env.error and env.error.type) == error


def test_a_function_that_returns_an_envelope_is_read_by_its_answer():
    assert echo("a", verify=lambda text: MockAgent("approved")(text))("x").ok
    assert echo("a", verify=lambda text: MockAgent("thin")(text))("x").error.type == "VerificationFailed"
    assert echo("a", verify=lambda text: broken()(text))("x").error.type == "BadRequestError"


JUDGED = {
    "agent": lambda writer, judge: Agent(writer, verify=judge),
    "chain": lambda writer, judge: Agent.chain(str.strip, writer, verify=judge),
    "plan step": lambda writer, judge: Plan(Step(Agent(writer, verify=judge))),
    "tool": lambda writer, judge: caller(delegate("t"), tools=[writer.as_tool("t", verify=judge)]),
    "team": lambda writer, judge: team_of([assign("w"), DONE], Agent(writer, name="w", verify=judge)),
}


@pytest.mark.parametrize("place", JUDGED)
def test_an_unclear_verdict_goes_back_to_the_judge_and_not_to_the_writer(run, place):
    writer, judge = MockAgent(["draft"]), MockAgent(["Nice work, mostly.", 'So: {"approved": true, "reason": ""}'])
    assert run(JUDGED[place](writer, judge), "x").text() == "draft"
    assert all(part in judge.calls[1].prompt for part in ("draft", "Nice work, mostly.", '"reason"'))


def test_the_reason_of_a_structured_rejection_is_the_feedback(run):
    judge = MockAgent(["Pass/Fail: Fail", '{"approved": false, "reason": "Wrong year."}', "<think>hm</think>approved"])
    writer = MockAgent(["one", "two"], verify=judge)
    assert (run(writer, "x").text(), systems(writer)[1]) == ("two", "Context:\nFeedback from judge: Wrong year.")


def test_a_verdict_that_stays_unclear_fails_the_row_and_a_retry_pays_only_the_judge(key):
    judge = MockAgent(["Hmm.", '{"approved": tru', "approved"])
    writer = MockAgent(["draft"], verify=judge)
    (env,) = writer.batch(["x"], name=key, progress=False).results()
    assert (env.error.type, env.text()) == ("UnclearVerdict", "draft")
    assert "The JSON is broken" in env.error.message
    (env,) = writer.batch(["x"], name=key, progress=False).results()
    assert (env.ok, len(writer.calls), len(judge.calls)) == (True, 1, 3)


@pytest.mark.parametrize(("judge", "calls"), [(echo("j"), 2), (Agent.parallel(echo("j"), echo("k")), 3), (bool, 1)])
def test_a_dry_run_assumes_that_the_judge_approves_at_once(judge, calls, key):
    assert echo("a", verify=judge).dry_run(["x"], name=key).calls == calls


def test_a_retry_gets_the_same_task_and_only_the_latest_verdict(run):
    async def judge(text):
        return "approved" if text == "three" else f"{text} is weak"

    before, writer = echo("before"), MockAgent(["one", "two", "three"], verify=judge)
    env = run(Agent.chain(before, writer), "x")
    assert (env.text(), env.metadata.cost_usd, len(before.calls)) == ("three", cost_of(4), 1)
    assert prompts(writer) == ["before(x)"] * 3
    assert systems(writer) == ["", *(f"Context:\nFeedback from judge: {draft} is weak" for draft in ("one", "two"))]


def test_an_agent_judge_sees_output_and_task_and_is_paid_for(run):
    judge = MockAgent(["rejected: thin", "approved"])
    env = run(MockAgent(["first draft", "second draft"], verify=judge), "the task")
    assert (env.text(), env.metadata.cost_usd) == ("second draft", cost_of(4))
    assert all(part in judge.calls[0].prompt for part in ("first draft", "the task", "approved"))


def test_running_out_of_attempts_fails_and_keeps_draft_and_verdict(run):
    writer = MockAgent(["one", "two", "unused"], verify=lambda text: f"{text} is weak", max_verify=2)
    env = run(writer, "x")
    assert (env.error.type, env.text(), env.metadata.cost_usd) == ("VerificationFailed", "two", cost_of(2))
    assert "two is weak" in env.error.message


@pytest.mark.parametrize("build", [Agent.chain, lambda *stages, **more: Agent(Plan(*map(Step, stages)), **more)])
def test_a_rejected_chain_runs_again_with_feedback_for_its_first_model(run, build):
    first, last = echo("first"), MockAgent(["bad", "fine"], name="last")
    env = run(build(str.strip, first, last, verify=lambda text: text == "fine" or "redo"), "x")
    assert (env.text(), env.metadata.cost_usd) == ("fine", cost_of(4))
    assert (systems(first), systems(last)) == (["", "Context:\nFeedback from judge: redo"], ["", ""])


@pytest.mark.parametrize(
    "build",
    [
        lambda: str.strip,
        lambda: Agent.chain(str.strip, str.lower),
        lambda: Agent.chain(str.strip, echo("a")),
        lambda: Agent.parallel(str.strip, echo("a")),
        lambda: Plan(Step(str.strip), Step(echo("a"))),
        lambda: Pipeline(step("s", fn=str.strip, prompt="<{task}>")),
        lambda: Agent(str.strip, verify=MockAgent("approved"), fallback=echo("a")),
        lambda: Agent(str.strip, memory=Memory()),
    ],
)
def test_feedback_is_never_part_of_a_result(run, build):
    env = run(Agent(build(), verify=MockAgent(["rejected: SECRET", "approved"])), "x")
    assert env.ok
    assert "secret" not in str(env.to_dict()).lower()


def test_a_failed_attempt_is_neither_judged_nor_repeated(run):
    judge = echo("judge")
    writer = broken(verify=judge)
    assert (run(writer, "x").error.type, len(writer.calls), judge.calls) == ("BadRequestError", 1, [])


@pytest.mark.parametrize(("judge", "kind"), [(broken(), "BadRequestError"), (lambda _: 1 / 0, "ZeroDivisionError")])
def test_a_judge_that_fails_is_an_error_and_not_a_rejection(run, judge, kind):
    writer = echo("a", verify=judge)
    assert (run(writer, "x").error.type, len(writer.calls)) == (kind, 1)


def test_rejected_drafts_are_not_remembered(run):
    memory = Memory()
    run(MockAgent(["bad", "fine"], verify=lambda text: text == "fine", memory=memory), "x")
    assert memory.turns == [("x", "fine")]


def test_a_rejected_attempt_leaves_no_steps_behind(run):
    routed = Pipeline(
        step("pick", agent=MockAgent(["left", "right"])),
        step(
            "go",
            router=lambda seen: seen["pick"].output,
            branches={"left": step("left", fn=str.upper), "right": step("right", fn=str.upper)},
        ),
    )
    env = run(Agent(routed, verify=lambda text: text == "RIGHT"), "x")
    assert list(env.steps) == ["pipeline.pick", "pipeline.right", "pipeline.go", "pipeline"]


def test_the_judge_of_a_pipeline_is_shown_all_its_inputs(run):
    judge = MockAgent("approved")
    assert run(Agent(Pipeline(step("s", agent=echo("s"), prompt="{a}{b}")), verify=judge), a="1", b="2").ok
    assert '{"a": "1", "b": "2"}' in judge.calls[0].prompt
