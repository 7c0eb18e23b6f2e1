import pytest

from lazybridge_worker import Agent, Memory, Pipeline, Plan, Step, step
from lazybridge_worker.flow.verdicts import approves
from lazybridge_worker.testing import MockAgent
from tests.compositions.cast import broken, cost_of, echo, prompts, systems

APPROVALS = [
    *("approved", "APPROVE", "Accepted.", "allowed", "pass", "Passed!", "OK", "okay", "Yes.", "good", "Valid"),
    *("**Approved**", "\n\n1. approved", "## Approved\nBut mind the typo next time.", "Approved: no issues found"),
    *("Verdict: approved", '"approved"', '{"approved": true}', '```json\n{"verdict": "approved"}\n```'),
    *("Yes it answers the question", "OK looks fine", "Approved: terse but right"),
]
REJECTIONS = [
    *(
        "not approved",
        "LGTM",
        "true",
        "1",
        "None",
        "",
        "rejected",
        "Unapproved",
        "Yesterday's news",
        "Okra is off topic",
    ),
    *("Good try, but wrong", "Valid points are missing", "OK but rewrite it", "Approved? No.", "Approved: no"),
    *('{"approved": false}', '{"approved": "false"}', "{broken", "Allow more room", "Approved with minor changes"),
    *("Rejected.\napproved", "Yes, but it is wrong", "Approved if you cut it", "Yes it needs work"),
]


def test_only_a_clear_approval_approves():
    assert [verdict for verdict in APPROVALS if not approves(verdict)] == []
    assert [verdict for verdict in REJECTIONS if approves(verdict)] == []


@pytest.mark.parametrize(("verdict", "ok"), [(True, True), ("ok", True), (False, False), (None, False), (1, False)])
def test_a_function_approves_with_true_or_with_words(verdict, ok):
    assert echo("a", verify=lambda text: verdict)("x").ok is ok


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


def test_a_chain_of_functions_finds_the_feedback_in_its_text(run):
    env = run(Agent.chain(str.upper, verify=lambda text: "REDO" in text or "redo"), "x")
    assert env.text() == "X\n\nFEEDBACK FROM JUDGE: REDO"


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
