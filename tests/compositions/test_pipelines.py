import pytest
from pydantic import BaseModel

from lazybridge_worker import Agent, Pipeline, PlanCompileError, RunFailed, UsageError, parallel, step
from lazybridge_worker.testing import MockAgent
from tests.compositions.cast import broken, cost_of, echo


class Mood(BaseModel):
    label: str
    confidence: float


def says(name, prompt=""):
    return step(name, agent=echo(name), prompt=prompt)


def desk(router):
    branches = {"ask": says("answer", "{input}"), "tell": says("noted", "{input}")}
    sort = step("sort", agent=MockAgent({"?": "ask", "*": "tell"}), prompt="{input}")
    return Pipeline(sort, step("handle", router=router, branches=branches), says("end", "{handle.output}"))


def test_templates_take_inputs_and_earlier_steps(run):
    second = says("write-up", "{facts.name}: {facts} {facts.output} {n.output}")
    env = run(
        Pipeline.sequential(says("facts", "on {topic}"), second, says("c", "{write-up.output}")), topic="tea", n=2
    )
    assert env.output == "c(write-up(facts: facts(on tea) facts(on tea) 2))"
    assert (env.steps["facts"].name, env.metadata.cost_usd) == ("facts", cost_of(3))
    assert env.to_dict()["steps"]["facts"] == {"name": "facts", "output": "facts(on tea)"}


def test_parallel_steps_feed_a_later_template_and_a_function_gets_the_last(run):
    both = parallel(says("pros", "{topic}"), says("cons", "{topic}"))
    env = run(Pipeline(both, step("loud", fn=str.upper), says("sum", "{pros.output} / {cons.output}")), topic="x")
    assert (env.steps["loud"].output, env.output) == ("CONS(X)", "sum(pros(x) / cons(x))")


def test_a_step_with_no_prompt_takes_the_latest_output(run):
    env = run(Pipeline(step("size", fn=len), says("a")), first="ignored", last="four")
    assert (env.steps["size"].payload, env.output) == ("4", "a(4)")


def test_a_prompt_that_renders_empty_stays_empty(run):
    assert run(Pipeline(step("shown", fn=repr, prompt="{a}")), a="", b="other").output == "''"


@pytest.mark.parametrize(("text", "branch"), [("why?", "answer"), ("so.", "noted")])
def test_a_routers_result_is_filed_under_both_names(run, text, branch):
    env = run(desk(lambda seen: seen["input"].output and seen["sort"].output), input=text)
    assert list(env.steps) == ["sort", branch, "handle", "end"]
    assert env.output == f"end({branch}({text}))"


def test_an_unknown_branch_is_an_error(run):
    assert run(desk(lambda seen: "neither"), input="x").error.type == "UnknownBranch"


def test_output_schema_gives_a_parsed_value_or_fails_after_three_tries(run):
    def pipeline(reply):
        return Pipeline(step("mood", agent=MockAgent(reply), prompt="{text}", output_schema=Mood))

    mood = Mood(label="glad", confidence=0.5)
    env = run(pipeline(mood), text="x")
    assert (env.steps["mood"].metadata["parsed"], env.to_dict()["steps"]["mood"]["parsed"]) == (mood, vars(mood))
    env = run(pipeline("glad"), text="x")
    assert (env.error.type, env.metadata.cost_usd) == ("OutputValidationError", cost_of(3))


def test_run_raises_and_the_error_holds_what_finished():
    with pytest.raises(RunFailed, match="at 'b'") as raised:
        Pipeline(says("a"), step("b", agent=broken())).run(text="x")
    assert raised.value.envelope.steps["a"].output == "a(x)"


def test_a_step_named_like_an_input_is_kept(run):
    env = run(Pipeline(says("topic", "{topic}"), says("b", "{topic}")), topic="x")
    assert (env.steps["topic"].output, env.output) == ("topic(x)", "b(topic(x))")


@pytest.mark.parametrize("prompt", ["{topci}", "{topci.output}", "{topci.name}"])
def test_an_unknown_key_is_refused_before_any_spend(run, prompt):
    first = echo("a")
    with pytest.raises(UsageError, match="topci"):
        run(Pipeline(step("a", agent=first, prompt="{topic}"), says("b", prompt)), topic="x")
    assert first.calls == []


MISTAKES = {
    "named 'a'": lambda: Pipeline(says("a"), parallel(says("a"), says("b"))),
    "nothing to run": lambda: Pipeline(step("a", prompt="x")),
    "'b' has not run": lambda: Pipeline(parallel(says("a", "{b.output}"), says("b"))),
    "together": lambda: Pipeline(step("a", router=len)),
    "a.outptu": lambda: Pipeline(says("a"), says("b", "{a.outptu}")),
    "named 'first draft'": lambda: Pipeline(says("first draft"), says("b", "{first draft.output}")),
    "must be step": lambda: Pipeline(echo("a")),
    "fn is 'upper'": lambda: Pipeline(step("a", fn="upper")),
    "no steps": lambda: Pipeline(parallel()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_when_the_pipeline_is_built(message):
    with pytest.raises(PlanCompileError, match=message):
        MISTAKES[message]()


def test_a_batch_takes_columns_by_name(tmp_path):
    (tmp_path / "rows.csv").write_text("id,tone,topic\n1,dry,tea\n2,warm,{tone}\n")
    pipeline = Pipeline(says("a", "{topic} in a {tone} tone"))
    outputs = [env.output for env in pipeline.batch("rows.csv", progress=False).results()]
    assert outputs == ["a(tea in a dry tone)", "a({tone} in a warm tone)"]
    with pytest.raises(UsageError, match="tone"):
        pipeline.batch([{"topic": "tea"}], progress=False)


def test_an_agent_remembers_nothing_between_rows(run_rows):
    agent = echo("a")
    run_rows(Pipeline(step("a", agent=agent, prompt="{x}")), [{"x": 1}, {"x": 2}])
    assert sorted((request.prompt, request.history) for request in agent.calls) == [("1", []), ("2", [])]


def test_a_nested_pipeline_takes_its_one_input_as_text_and_several_as_json(run):
    one, two = Pipeline(says("one", "<{x}>")), Pipeline(says("two", "{a}{b}"))
    assert run(Agent.chain(one, lambda text: {"a": text, "b": 2}, two), "x").text() == "two(one(<x>)2)"
    assert run(Agent.chain(one, two), "x").error.type == "MissingInput"
