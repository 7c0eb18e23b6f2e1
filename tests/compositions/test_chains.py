import asyncio
import threading

import pytest

from lazybridge_worker import Agent, PlanCompileError, UsageError, pipe
from lazybridge_worker.testing import MockAgent
from tests.compositions.cast import broken, caller, cost_of, delegate, echo, prompts


async def shout(text):
    return text.upper()


def test_each_stage_is_given_the_text_of_the_one_before(run):
    env = run(Agent.chain(echo("a"), shout, echo("b"), str.strip), "x")
    assert (env.ok, env.text(), env.output, str(env), env.payload) == (True, *["b(A(X))"] * 4)
    assert {name: step.output for name, step in env.steps.items()} == {
        "a": "a(x)",
        "shout": "A(X)",
        "b": "b(A(X))",
        "strip": "b(A(X))",
    }
    assert (env.task, env.name) == ("x", "chain")


def test_the_cost_is_the_whole_cost_and_the_nested_cost_adds_nothing(run):
    env = run(Agent.chain(echo("a"), Agent.parallel(echo("b"), echo("c")), echo("d")), "x")
    spent = env.metadata
    assert (spent.cost_usd, spent.input_tokens, spent.output_tokens) == (cost_of(4), 400, 200)
    assert (spent.nested_cost_usd, spent.nested_input_tokens, spent.nested_output_tokens) == (0, 0, 0)
    assert (spent.model, spent.provider) == ("mock", "scripted")
    assert env.steps["parallel"].metadata.cost_usd == cost_of(2)


def test_one_unknown_price_makes_the_total_unknown(run):
    env = run(Agent.chain(echo("a"), echo("b", cost_usd=None)), "x")
    assert (env.metadata.cost_usd, env.steps["a"].metadata.cost_usd) == (None, cost_of(1))


def test_the_first_error_ends_a_chain_and_is_returned(run):
    never = echo("never")
    env = run(Agent.chain(echo("a"), broken(), never), "x")
    assert env.error[:4] == ("BadRequestError", "refused", False, "broken")
    assert (env.ok, env.text(), env.payload, env.metadata.cost_usd, never.calls) == (False, "", None, cost_of(1), [])


def test_an_exception_in_a_function_is_named_by_its_class(run):
    assert run(Agent.chain(lambda text: {}[text]), "x").error.type == "KeyError"


def test_an_empty_output_is_not_sent_on_to_a_model(run):
    later = echo("later")
    assert (run(Agent.chain(lambda text: " ", later), "x").error.type, later.calls) == ("EmptyPrompt", [])


def test_an_empty_chain_returns_its_input(run):
    assert run(Agent.chain(), "x").text() == "x"


def test_default_names_are_numbered():
    env = Agent.chain(MockAgent("1"), MockAgent("2"), Agent.chain(shout), Agent.chain(shout))("x")
    assert list(env.steps) == ["mock", "mock_2", "chain.shout", "chain", "chain_2.shout", "chain_2"]


@pytest.mark.parametrize("build", [Agent.chain, Agent.parallel])
def test_two_stages_given_one_name_are_refused(build):
    with pytest.raises(PlanCompileError, match="named 'a'"):
        build(echo("a"), echo("a"))


@pytest.mark.parametrize(("stage", "says"), [([shout], "one by one"), ("text", "must be"), (divmod, "one argument")])
def test_what_cannot_be_a_stage_is_refused(stage, says):
    with pytest.raises(PlanCompileError, match=says):
        Agent.chain(stage)


def test_a_long_chain_meets_no_iteration_cap(run):
    assert run(Agent.chain(*[lambda text: text + "."] * 120), "x").text() == "x" + "." * 120


def test_compositions_nest_150_deep(run):
    nested = echo("core")
    for level in range(150):
        nested = Agent.parallel(nested, name="p") if level % 50 == 0 else Agent.chain(nested, name="c")
    env = run(nested, "x")
    assert (env.text(), env.metadata.cost_usd) == ("[c]\n[c]\n[core]\ncore(x)", cost_of(1))


def test_nested_pipes_grow_with_their_depth_and_no_faster():
    nested = echo("core")
    for _ in range(12):
        nested = pipe(nested)
    assert (len(nested.flow.nodes) < 120, nested("x").text()) == (True, "core(x)")


def test_nesting_past_the_limit_is_refused_when_built():
    nested = echo("core")
    with pytest.raises(PlanCompileError, match="too deeply"):
        for _ in range(1000):
            nested = Agent.chain(nested)


def test_branches_run_at_once_and_fold_in_declared_order(run):
    together = threading.Barrier(2, timeout=10)

    def meet(text):
        together.wait()
        return text

    env = run(Agent.parallel(Agent(meet, name="b"), Agent(meet, name="a")), "x")
    assert env.text() == "[b]\nx\n\n[a]\nx"


def test_a_failed_branch_lets_the_others_finish_and_stops_the_chain(run):
    never = echo("never")
    env = run(Agent.chain(Agent.parallel(broken(), echo("b", delay=0.02), lambda _: 1 / 0), never), "x")
    assert env.text() == "[broken]\n(error) refused\n\n[b]\nb(x)\n\n[lambda]\n(error) division by zero"
    assert (env.error.type, env.metadata.cost_usd, never.calls) == ("BadRequestError", cost_of(1), [])


def test_run_branches_gives_one_envelope_for_each():
    good, bad = asyncio.run(Agent.parallel(echo("a"), broken()).run_branches("x"))
    assert (good.text(), good.metadata.cost_usd, bad.error.message) == ("a(x)", cost_of(1), "refused")


def test_concurrency_limit_caps_the_branches_in_flight(run):
    inside, peaks = [], []

    async def branch(text):
        inside.append(text)
        await asyncio.sleep(0.02)
        peaks.append(len(inside))
        return inside.pop()

    assert run(Agent.parallel(*[branch] * 5, concurrency_limit=2), "x").ok
    assert (len(peaks), max(peaks) <= 2) == (5, True)


def test_a_branch_that_times_out_says_so(run):
    env = run(Agent.parallel(echo("slow", delay=60), echo("b"), step_timeout=0.2), "x")
    assert (env.error.type, env.steps["b"].output) == ("TimeoutError", "b(x)")
    assert "0.2 s" in env.error.message


def test_a_task_may_be_json_or_an_envelope_but_not_none():
    agent = echo("a")
    agent({"k": None}), agent(echo("b")("x")), agent(task="by name")
    assert prompts(agent) == ['{"k": null}', "b(x)", "by name"]
    for task, says in [(None, "None"), (broken()("x"), "failed"), (object(), "not a object")]:
        with pytest.raises(UsageError, match=says):
            agent(task)
    with pytest.raises(UsageError, match="images"):
        agent("x", images=["a.png"])


def test_blocking_and_async_forms_work_inside_a_running_loop():
    chain = Agent.chain(echo("a"), shout)

    async def as_in_a_notebook():
        envelopes = [chain("x"), chain.submit("x").result(30), *chain.run_many(["x"]), await chain.run("x")]
        envelopes += [*chain.batch(["x"], progress=False).results(), await (await chain.asubmit("x")).aresult(30)]
        return [env.text() for env in envelopes]

    assert asyncio.run(as_in_a_notebook()) == ["A(X)"] * 6


def test_a_function_may_call_an_agent_and_its_cost_is_counted(run):
    inner = echo("inner")
    env = run(Agent.chain(lambda text: inner(text), lambda text: inner.run(text)), "x")
    assert (env.text(), env.metadata.cost_usd) == ("inner(inner(x))", cost_of(2))


def test_rows_keep_their_order_and_fail_alone(run_rows):
    results = run_rows(Agent.chain(lambda text: str(6 // int(text))), ["3", "0", "2"])
    assert [(env.text(), env.ok) for env in results] == [("2", True), ("", False), ("3", True)]


def test_verbose_shows_each_stage_its_tools_and_the_totals(run, capsys):
    helper = Agent.chain(echo("hidden"), name="helper")
    stages = caller(delegate("helper"), tools=[helper]), Agent.chain(shout), Agent.chain(shout)
    run(Agent.chain(*stages, verbose=True, name="note"), "x\x1b[2J")
    assert capsys.readouterr().out.splitlines() == [
        "[note ▶ stage 1/3: caller  model=scripted]",
        "  user: x\\x1b[2J",
        '  assistant: ◆ tool_call helper({"task": "t"})',
        "  tool[helper]: hidden(t)",
        "  assistant: hidden(t)",
        "[note ▶ stage 2/3: chain.shout  function]",
        "  user: hidden(t)",
        "  assistant: HIDDEN(T)",
        "[note ▶ stage 3/3: chain_2.shout  function]",
        "  user: HIDDEN(T)",
        "  assistant: HIDDEN(T)",
        "[done] stages=3  total_cost=$0.0030  total_tokens=300/150",
    ]
