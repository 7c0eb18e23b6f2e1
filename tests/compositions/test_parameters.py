"""A function's further parameters are columns or earlier steps."""

from datetime import date
from functools import wraps

import pytest
from pydantic import BaseModel

from lazybridge_worker import Agent, Pipeline, Plan, PlanCompileError, Step, UsageError, keep, parallel, step
from lazybridge_worker.testing import MockAgent
from tests.compositions.cast import echo, prompts

ROWS = [{"prompt": "2+2", "gold": 4}, {"prompt": "2+3", "gold": 5}]


class Label(BaseModel):
    kind: str


def right(text, gold):
    return f"{text}={gold!r}"


def outputs(envelopes):
    return [str(env.error) if env.error else env.output for env in envelopes]


def batched(composition, rows, **options):
    return outputs(composition.batch(rows, progress=False, **options).results())


SCORERS = {
    "chain": lambda solver: Agent.chain(solver, right),
    "nested": lambda solver: Agent.chain(solver, Agent.chain(str.strip, Agent(right))),
    "pipeline": lambda solver: Pipeline(step("a", agent=solver, prompt="{prompt}"), step("right", fn=right)),
    "plan": lambda solver: Plan(Step(solver), Step(right)),
    "routed plan": lambda solver: Plan(Step(solver, routes={"right": bool}), Step(str.upper), Step(right)),
}


@pytest.mark.parametrize("kind", SCORERS)
def test_a_scorer_sees_the_gold_answer_and_the_model_does_not(kind):
    solver = MockAgent("4", name="solver")
    assert batched(SCORERS[kind](solver), ROWS, fresh=True) == ["4=4", "4=5"]
    assert sorted(prompts(solver)) == ["2+2", "2+3"]


@pytest.mark.parametrize("kind", SCORERS)
def test_a_call_gives_parameters_as_keywords_or_in_a_row(run, kind):
    solver = MockAgent("4", name="solver")
    scored = SCORERS[kind](solver)
    assert outputs([run(scored, "2+2", gold=4), run(scored, ROWS[1]), *scored.run_many(ROWS[:1])]) == [
        "4=4",
        "4=5",
        "4=4",
    ]
    with pytest.raises(UsageError, match="takes 'gold', which is neither"):
        run(scored, "2+4")
    assert prompts(solver) == ["2+2", "2+3", "2+2"]


def test_a_keyword_for_a_parameter_is_never_taken_for_the_task(run):
    pipeline = Pipeline(step("a", agent=echo("a")), step("right", fn=right))
    assert run(pipeline, question="q", gold=Label(kind="k")).output == "a(q)={'kind': 'k'}"
    assert run(Agent(right), {"a": 1}, gold=[1]).output == '{"a": 1}=[1]'
    with pytest.raises(UsageError, match="Which column"):
        run(Agent(right), {"question": "q", "gold": 1})
    with pytest.raises(UsageError, match="not the keywords glod"):
        run(Agent(right), "q", gold=1, glod=2)


def test_an_agent_that_a_function_calls_is_given_its_keywords(run):
    scorer = Agent(right)
    assert run(Agent(lambda text: [scorer(text, gold=gold).output for gold in (1, 2)]), "x").payload == ["x=1", "x=2"]


def test_a_bare_function_takes_columns_in_their_own_types():
    rows = [{"text": "t", "Gold": gold} for gold in ("4", 4, 4.5, True, None, ["a"], {"a": 1})]
    assert batched(Agent(right), rows, column="text") == [f"t={row['Gold']!r}" for row in rows]


def test_an_annotation_converts_a_cell(tmp_path):
    def typed(text, n: int, day: date, tags: list[str], label: Label, zip_code: str, *, price: float | None):
        return repr((n, day.year, tags, label.kind, zip_code, price))

    rest = '2030-01-02,"[""a""]","{""kind"": ""k""}",007,\n'
    (tmp_path / "rows.csv").write_text(f"prompt,n,day,tags,label,Zip code,price\nx,3,{rest}y,many,{rest}")
    good, bad = batched(Agent(typed), "rows.csv")
    assert good == "(3, 2030, ['a'], 'k', '007', None)"
    assert "typed() cannot take 'many' as 'n'" in bad


def test_the_nearest_earlier_step_comes_before_a_column():
    def inner(text, label, outer):
        return f"{label!r} {outer}"

    def gold(text, gold):
        return gold

    labeller = MockAgent(Label(kind="bug"), output=Label, name="label")
    chain = Agent.chain(echo("label"), echo("outer"), Agent.chain(labeller, inner), right)
    row = {"prompt": "p", "label": "column", "gold": 1}
    assert batched(chain, [row]) == ["Label(kind='bug') outer(label(p))=1"]
    assert batched(Agent.chain(gold, right), [row]) == ["1=1"]


def test_an_item_of_a_list_sees_its_row_and_its_own_steps():
    def split(text) -> list[str]:
        return text.split("+")

    def is_below(text, gold: int):
        return int(text) < gold - 2

    def shown(text, split, strip, gold):
        return f"{strip} of {split}: {gold}"

    chain = Agent.chain(split, Agent.map(Agent.chain(str.strip, keep(is_below), shown)))
    assert chain(ROWS[1]).payload == ["2 of ['2', '3']: 5"]


def test_a_judge_takes_columns_and_the_steps_that_it_judges():
    def judge(text, gold: int, draft):
        return draft == f"draft(2+{gold - 2})" and gold == 4

    chain = Agent.chain(echo("draft"), echo("edit"), verify=judge, max_verify=1)
    passed, failed = batched(chain, ROWS)
    assert passed == "edit(draft(2+2))"
    assert failed.startswith("VerificationFailed")


def test_a_decorator_may_supply_a_judges_parameter():
    def judge(text, secret):
        return secret

    supplied = wraps(judge)(lambda text: judge(text, True))
    assert echo("a", verify=supplied)("x").ok


def test_a_name_that_is_neither_is_refused_before_any_spend():
    first = echo("first")
    later = Agent.chain(first, right, echo("gold"))
    beside = Pipeline(parallel(step("gold", agent=first), step("right", fn=right)))
    for composition in later, beside:
        with pytest.raises(UsageError, match=r"right\(\) takes 'gold', which is neither .* 'prompt'"):
            composition.batch(["x"])
    assert not first.calls
    with pytest.raises(PlanCompileError, match="a tool sees no row"):
        Agent(right).as_tool()


def test_the_gold_answer_is_not_sent_for_want_of_a_prompt():
    pipeline = Pipeline(step("a", agent=echo("a")), step("right", fn=right))
    for start in lambda: pipeline.batch([{"gold": 1}]), lambda: pipeline(gold=1), lambda: Agent(right)({"gold": 1}):
        with pytest.raises(UsageError, match="only 'gold', which a function takes"):
            start()
    assert batched(pipeline, [{"gold": 1}], column="gold") == ["a(1)=1"]


def test_a_row_without_the_column_fails_unpaid():
    solver = echo("a")
    assert "has no 'gold'" in batched(Agent.chain(solver, right), [ROWS[0], {"prompt": "x"}], fresh=True)[1]
    assert prompts(solver) == ["2+2"]


def test_a_step_that_a_route_passed_by_is_named():
    branches = {"gold": step("gold", fn=str), "other": step("other", fn=str)}
    pipeline = Pipeline(step("pick", router=lambda seen: seen["prompt"].output, branches=branches), step("r", fn=right))
    taken, passed = batched(pipeline, ["gold", "other"])
    assert taken == "gold='gold'"
    assert "takes 'gold', which did not run on this route" in passed


def test_a_parameter_means_what_the_pipelines_braces_mean():
    pipeline = Pipeline(step("a", fn=right, prompt="<{gold}>"))
    assert batched(pipeline, [{"gold": 4}]) == ["<4>=4"]
    assert outputs([pipeline(gold=4), pipeline("4")]) == ["<4>=4", "<4>='4'"]
    assert batched(Agent.chain(str.upper, pipeline), ["x"]) == ["<X>='X'"]


def test_a_corrected_gold_answer_is_scored_again_with_the_same_reply(key):
    chain = Agent.chain(solver := echo("a"), right)
    assert batched(chain, ROWS, name=key, fresh=True) == ["a(2+2)=4", "a(2+3)=5"]
    assert batched(chain, [ROWS[0], {"prompt": "2+3", "gold": "5"}], name=key) == ["a(2+2)=4", "a(2+3)='5'"]
    assert len(solver.calls) == 2


def test_adding_a_scorer_pays_for_no_reply_again(key):
    solver = echo("a")
    batched(Agent.chain(solver), ROWS, name=key, fresh=True)
    assert batched(Agent.chain(solver, right), ROWS, name=key) == ["a(2+2)=4", "a(2+3)=5"]
    assert len(solver.calls) == 2


def test_an_edited_step_reruns_the_function_that_takes_it(key):
    for word in "old", "new":
        pipeline = Pipeline(step("gold", fn=str, prompt=word + "{prompt}"), step("right", fn=right, prompt="same"))
        assert batched(pipeline, ["x"], name=key) == [f"same='{word}x'"]


def test_a_column_may_be_inside_another(tmp_path):
    rows = [{"body": {"input": "a", "turns": ["b"]}}, {"body": '{"input": "c", "turns": ["d"]}'}]
    assert batched(Agent(str.upper), rows, column="body.input") == ["A", "C"]
    assert batched(Pipeline(step("a", fn=str, prompt="<{x}>")), rows, column="body.turns[0]") == ["<b>", "<d>"]
    assert batched(Agent(str.upper), [{"body.input": "flat", **rows[0]}], column="body.input") == ["FLAT"]
    (tmp_path / "titled.csv").write_text('# Exported: today\nbody,id\n"{""input"": ""e""}",1\n')
    assert batched(Agent(str.upper), "titled.csv", column="body.input") == ["E"]
    with pytest.raises(UsageError, match="no field 'inptu' among 'input', 'turns'"):
        Agent(str.upper).batch(rows, column="body.inptu")


def test_a_list_that_pandas_wrote_to_a_csv_fits_a_list_parameter():
    def last(text, tags: list[str]):
        return tags[-1]

    assert Agent(last)("a", tags="['x', 'y']").output == "y"
