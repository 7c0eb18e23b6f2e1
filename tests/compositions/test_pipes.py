from uuid import uuid4

import pytest

from lazybridge_worker import PlanCompileError, compose, pipe
from lazybridge_worker.client.deployment import shutdown
from lazybridge_worker.testing import MockAgent
from tests.compositions.cast import broken, cost_of, echo


def histories(agent):
    return [[turn[0] for turn in request.history] for request in agent.calls]


def test_compose_hands_each_result_on(run):
    env = run(compose(echo("a"), echo("b"), echo("c")), "x")
    assert (env.text(), env.metadata.cost_usd) == ("c(b(a(x)))", cost_of(3))


def test_transform_builds_each_later_prompt_and_leaves_the_last_result(run):
    async def numbered(result, index):
        return f"{index}:{result.text()}"

    assert run(compose(echo("a"), echo("b"), echo("c"), transform=numbered), "x").text() == "c(1:b(0:a(x)))"


def test_a_false_when_ends_the_pipe_well_with_the_untransformed_result(run):
    asked = []

    async def go_on(result, index):
        asked.append((index, result.text()))
        return index == 0

    env = run(compose(echo("a"), echo("b"), broken(), when=go_on, transform=lambda result: f"<{result}>"), "x")
    assert (env.ok, env.text(), asked) == (True, "b(<a(x)>)", [(0, "a(x)"), (1, "b(<a(x)>)")])


def test_then_applies_its_options_to_its_own_stage_and_leaves_the_old_pipe(run):
    short = pipe(echo("a")).then(echo("b"), transform=lambda result: f"# {result.text()}")
    long = short.then(echo("c"), when=lambda result: len(result.text()) > 12).then(echo("d"))
    assert run(short, "longer").text() == "b(# a(longer))"
    assert [run(long, task).text() for task in ("x", "longer")] == ["b(# a(x))", "d(c(b(# a(longer))))"]


def test_mistakes_are_refused_when_the_pipe_is_built():
    with pytest.raises(PlanCompileError, match="two agents"):
        compose(echo("a"))
    with pytest.raises(PlanCompileError, match="when is False"):
        compose(echo("a"), echo("b"), when=False)


def test_a_session_is_shared_by_agents_and_runs_and_can_be_overridden(run, key):
    first, second = MockAgent("one"), MockAgent("two")
    talk = compose(first, second, session_id=uuid4())
    run(talk, "x"), run(talk, "y"), run(talk, "z", session_id=key)
    assert histories(first) == [[], ["x", "one"], []]
    assert histories(second) == [["x"], ["x", "one", "y"], ["z"]]


def test_without_a_session_nothing_is_shared(run):
    second = echo("b")
    talk = compose(echo("a"), second)
    run(talk, "x"), run(talk, "y")
    assert histories(second) == [[], []]


def test_a_pipe_inside_a_session_records_each_turn_once(run, key):
    first = MockAgent("one")
    talk = pipe(compose(first, MockAgent("two")))
    run(talk, "x", session_id=key), run(talk, "y", session_id=key)
    assert histories(first) == [[], ["x"]]


def test_a_failed_run_adds_nothing_to_its_session(run, key):
    first = echo("a")
    run(compose(first, broken(), session_id=key), "x"), run(pipe(first, session_id=key), "y")
    assert histories(first) == [[], []]


def test_a_submitted_session_outlives_the_worker(key):
    first = echo("a")
    talk = pipe(first, session_id=key)
    talk.submit("x").result(30)
    shutdown()
    talk.submit("y").result(30)
    assert (histories(first), talk("z").ok, histories(first)[2]) == ([[], ["x"]], True, [])


def test_rows_that_share_a_session_id_do_not_see_each_other(run_rows, key):
    first, second = MockAgent("one"), MockAgent("two")
    run_rows(compose(first, second, session_id=key), ["1", "2"])
    assert (histories(first), sorted(histories(second))) == ([[], []], [["1"], ["2"]])
