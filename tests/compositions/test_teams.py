import pytest
from pydantic import BaseModel

from lazybridge_worker import Agent, AgentTeam, PlanCompileError, RunFailed, TeamAgent
from lazybridge_worker.testing import MockAgent, ScriptedModel
from tests.compositions.cast import DONE, assign, broken, cost_of, echo, prompts, systems, team_of


def test_a_coordinator_can_send_work_back_for_revision(run):
    decisions = [assign("writer"), assign("critic", "check it"), f"Next: {assign('writer', 'again')} Go.", DONE]
    coordinator = ScriptedModel(decisions)
    members = [TeamAgent("writer", "drafts", echo("w"), ["prose"]), TeamAgent("critic", "checks", echo("c"))]
    env = run(AgentTeam(name="desk", coordinator=coordinator, agents=members), "task")
    assert env.rounds == [
        (1, "writer", "task", "w(task)"),
        (2, "critic", "check it", "c(check it)"),
        (3, "writer", "again", "w(again)"),
    ]
    assert (env.output, env.metadata.cost_usd) == ("w(again)", cost_of(7))
    assert all(part in coordinator.requests[2].prompt for part in ("drafts", "prose", "task", "c(check it)"))


def test_long_work_is_never_cut(run):
    long, coordinator = "word " * 1000, MockAgent([assign("a"), {"done": True, "final_answer": "end"}])
    env = run(AgentTeam(coordinator=coordinator, agents=[TeamAgent("a", "writes", echo("a"))]), long)
    assert f"a({long})" in prompts(coordinator)[1]
    assert env.to_dict()["rounds"] == [{"number": 1, "agent": "a", "prompt": long, "output": f"a({long})"}]
    assert env.to_dict()["output"] == "end"


@pytest.mark.parametrize("reply", ["I think we are done.", '{"done": "false"}', "[]", DONE])
def test_an_unusable_decision_is_asked_for_again_and_then_fails(run, reply):
    assert run(team_of([reply, assign("a"), DONE], echo("a")), "x").output == "a(x)"
    env = run(team_of(reply, echo("a")), "x")
    assert (env.error.type, env.metadata.cost_usd) == ("InvalidDecision", cost_of(3))


def test_an_unknown_member_uses_a_round_and_is_reported_back(run):
    coordinator = MockAgent([assign("nobody"), assign("a"), DONE])
    env = run(AgentTeam(coordinator=coordinator, agents=[TeamAgent("a", "writes", echo("a"))]), "x")
    assert ([turn.number for turn in env.rounds], "no member named 'nobody'" in prompts(coordinator)[1]) == ([2], True)


def test_reaching_max_rounds_is_a_failure_that_keeps_the_work(run):
    env = run(team_of(assign("a"), echo("a"), max_rounds=2), "x")
    assert (env.error.type, env.output, len(env.rounds)) == ("MaxRoundsExceeded", "a(x)", 2)


def test_run_raises_when_a_member_fails():
    with pytest.raises(RunFailed, match="refused"):
        team_of(assign("broken"), broken()).run("x")


@pytest.mark.parametrize(("shared", "system"), [(False, ""), (True, "Context:\nRound 1, a:\na(x)")])
def test_shared_memory_shows_members_the_earlier_rounds(run, shared, system):
    second = echo("b")
    run(team_of([assign("a"), assign("b"), DONE], echo("a"), second, shared_memory=shared), "x")
    assert systems(second) == [system]


def test_a_team_can_give_a_typed_answer(run):
    class Count(BaseModel):
        total: int

    team = team_of({'"total"': {"done": True, "final_answer": {"total": 3}}}, echo("a"))
    assert run(Agent(team, output=Count), "x").payload == Count(total=3)


def test_a_team_needs_members_with_different_names():
    for members, says in [((), "one or more"), ((echo("a"), echo("a")), "named 'a'")]:
        with pytest.raises(PlanCompileError, match=says):
            team_of(DONE, *members)


def test_the_coordinator_is_understood_among_other_words_and_told_what_is_broken(run):
    replies = ['{"done": true, "final_answer": "a",}', 'Per [1] and {this}: {"done": true, "final_answer": "b"}']
    coordinator = ScriptedModel(replies)
    team = AgentTeam(coordinator=coordinator, agents=[TeamAgent("a", "helps", echo("a"))])
    assert run(team, "x").text() == "b"
    assert "The JSON is broken" in coordinator.requests[1].prompt
