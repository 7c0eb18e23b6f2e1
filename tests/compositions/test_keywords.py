import json

import pytest
from pydantic import BaseModel

from lazybridge_worker import (
    Agent,
    ContentGuard,
    Guard,
    GuardAction,
    GuardChain,
    LLMEngine,
    Memory,
    PassingFault,
    Pipeline,
    Session,
    Store,
    UsageError,
    step,
    version,
)
from lazybridge_worker.testing import MockAgent, ScriptedModel
from tests.compositions.cast import broken, caller, cost_of, delegate, echo, prompts, systems


class Score(BaseModel):
    points: int
    note: str = ""


def no_secrets(text):
    return GuardAction.block("a secret") if "secret" in text else GuardAction.allow()


def mask(text):
    return GuardAction.modify(text.replace("secret", "***"))


def test_an_engine_may_be_a_models_name_which_also_names_the_agent():
    agents = [Agent("gpt-5"), Agent(model="gpt-5"), Agent(engine=LLMEngine("gpt-5"))]
    assert {(agent.name, agent.flow.hash) for agent in agents} == {("gpt-5", agents[0].flow.hash)}


@pytest.mark.parametrize(
    "keywords",
    [
        *({"model": "gpt-5"}, {"name": ""}, {"tools": mask}, {"verify": "approved"}, {"max_verify": 0}),
        *({"output_validator": 1}, {"max_output_retries": -1}, {"memory": []}, {"store": {}}, {"session": "id"}),
        *({"sources": "text"}, {"guard": mask}, {"timeout": 0}, {"tool_timeout": 5}, {"max_retries": -1}),
        *({"retry_delay": "1"}, {"native_tools": ["shell"]}, {"allow_dangerous_native_tools": True}),
        *({"queue": "a b"}, {"version": "2"}, {"mcps": ["python", "server.py"]}),
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_bad_keyword_is_refused_by_name(keywords):
    with pytest.raises(UsageError, match="name" if "name" in keywords else next(iter(keywords))):
        Agent(ScriptedModel("hi"), **keywords)


def test_a_keyword_that_would_do_nothing_is_refused_by_name():
    for_models = {"tools": [mask], "tool_timeout": 1, "max_retries": 0, "retry_delay": 0, "cache": True}
    for_models |= {"native_tools": ["web_search"], "mcps": [["server"]], "model": "gpt-5", "version": "2"}
    for keyword, value in for_models.items():
        with pytest.raises(UsageError, match=f"{keyword}= cannot"):
            Agent.chain(echo("a"), **{keyword: value})
    with pytest.raises(UsageError, match="verify= cannot"):
        Agent.parallel(echo("a"), verify=mask)


def test_an_invalid_reply_is_retried_with_the_reason(run):
    agent = MockAgent(['{"points": "many"}', 'Here: ```json\n{"points": 3}\n```'], output=Score)
    env = run(agent, "x")
    assert (env.payload, env.metadata["parsed"], env.metadata.cost_usd) == (
        Score(points=3),
        Score(points=3),
        cost_of(2),
    )
    assert json.loads(env.text()) == {"points": 3, "note": ""}
    assert '"points"' in agent.calls[0].system and "points: Input should be" in agent.calls[1].system


@pytest.mark.parametrize(("options", "calls"), [({}, 3), ({"max_output_retries": 0}, 1)])
def test_a_reply_that_never_validates_is_an_error(run, options, calls):
    env = run(MockAgent("words", output=Score, **options), "x")
    assert (env.error.type, env.metadata.cost_usd) == ("OutputValidationError", cost_of(calls))


def test_a_chains_schema_goes_to_its_last_stage_and_the_complaint_to_its_first(run):
    first, last = echo("first"), MockAgent(["words", {"points": 1}])
    assert run(Agent.chain(first, last, output=Score), "x").payload == Score(points=1)
    assert [("schema" in system, "not valid" in system) for system in systems(first) + systems(last)] == [
        *[(False, False), (False, True)],
        *[(True, False), (True, False)],
    ]


def test_a_validator_of_text_may_force_a_retry_or_replace_the_answer(run):
    def digits(text):
        return f"{int(text):03}"

    assert run(MockAgent(["seven", "7"], output_validator=digits), "x").text() == "007"


def test_sources_reach_every_stage_and_are_read_once(run, tmp_path):
    reads, store, stages = [], Store(), [echo("a"), echo("b")]
    store.write("tone", "dry")
    (tmp_path / "notes.txt").write_text("from a file")

    def live():
        reads.append(1)
        return "live"

    run(Agent.chain(*stages, sources=["fixed", tmp_path / "notes.txt", live, store]), "x")
    assert systems(stages[0]) == systems(stages[1]) == ["Context:\nfixed\n\nfrom a file\n\nlive\n\ntone: dry"]
    assert reads == [1]


def test_a_function_that_asks_for_context_is_given_it(run):
    assert run(Agent(lambda text, context: f"{text}|{context}", sources=["s"]), "x").text() == "x|s"


def test_a_blocked_input_costs_nothing_and_skips_the_fallback(run):
    agent = echo("a", guard=ContentGuard(no_secrets), fallback=echo("b"))
    env = run(Agent.chain(agent), "a secret")
    assert (env.error[:2], env.metadata.cost_usd, agent.calls) == (("GuardBlocked", "a secret"), 0, [])


def test_a_blocked_output_cannot_be_read_anywhere_in_the_result(run):
    memory = Memory()
    guard = ContentGuard(output_fn=no_secrets)
    env = run(Agent.chain(MockAgent("the secret plan"), guard=guard, memory=memory), "x")
    assert (env.error.type, env.text(), env.payload, env.metadata.cost_usd) == ("GuardBlocked", "", None, cost_of(1))
    assert ("plan" in json.dumps(env.to_dict()), memory.turns) == (False, [])


def test_guards_modify_input_and_output_in_order(run):
    class Exclaim(Guard):
        async def check_output(self, text):
            return GuardAction.modify(text + "!")

    agent = MockAgent("my secret", guard=GuardChain(ContentGuard(mask, mask), ContentGuard(no_secrets), Exclaim()))
    assert (run(agent, "your secret").text(), prompts(agent)) == ("my ***!", ["your ***"])


def test_a_modified_output_keeps_its_type(run):
    agent = MockAgent(Score(points=1, note="secret"), output=Score, guard=ContentGuard(output_fn=mask))
    assert run(agent, "x").payload == Score(points=1, note="***")


def test_an_input_guard_sees_every_input_of_a_pipeline(run):
    pipeline = Pipeline(step("s", agent=echo("s"), prompt="{a} {b}"))
    assert run(Agent(pipeline, guard=ContentGuard(mask)), a="secret", b="2").text() == "s(*** 2)"


def test_a_fallback_gets_the_task_and_the_error_and_meets_the_output_guard(run):
    spare = MockAgent("spare secret")
    env = run(Agent.chain(echo("a"), broken(), fallback=spare, guard=ContentGuard(output_fn=mask)), "x")
    assert (env.text(), env.metadata.cost_usd, prompts(spare)) == ("spare ***", cost_of(2), ["x"])
    assert "BadRequestError: refused" in spare.calls[0].system


def test_one_timeout_covers_a_whole_chain(run):
    env = run(Agent.chain(*(echo(name, delay=0.1) for name in "abcd"), timeout=0.25), "x")
    assert (env.error.type, env.error.retryable) == ("TimeoutError", True)


def test_a_passing_fault_is_retried_max_retries_times_and_stays_retryable(run):
    down = MockAgent(PassingFault("InternalServerError", "down"), max_retries=2, retry_delay=0)
    assert (run(down, "x").error[:3], len(down.calls)) == (("InternalServerError", "down", True), 3)


def test_cache_and_native_tools_reach_the_model(run):
    agent = echo("a", cache=True, native_tools=["web_search"])
    run(agent, "x")
    assert (agent.calls[0].cache, agent.calls[0].web_search) == (True, True)


def test_a_stage_on_another_queue_is_served_by_the_local_worker(run):
    chain = Agent.chain(echo("a"), echo("b", queue="gpu"))
    assert (run(chain, "x").text(), chain.flow.queues) == ("b(a(x))", ["default", "gpu"])


def test_a_version_stands_in_for_a_functions_code():
    def signature(function, **options):
        return Agent(function, **options).node.signature

    assert signature(str.upper, version="1") == signature(str.lower, version="1") != signature(str.lower, version="2")
    assert signature(version("1")(lambda text: text)) == signature(version("1")(lambda text: text * 2))


def test_memory_round_a_chain_is_replayed_to_its_first_model(run):
    first, memory = echo("a"), Memory(max_turns=1)
    chain = Agent.chain(first, echo("b"), memory=memory)
    for task in "123":
        run(chain, task)
    assert [request.history for request in first.calls] == [[], [["1", "b(a(1))"]], [["2", "b(a(2))"]]]


def test_rows_read_the_memory_but_never_each_others_turns(run_rows):
    memory = Memory()
    memory.add("hello", "hi")
    agent = MockAgent("ok", memory=memory)
    assert all(env.ok for env in run_rows(Agent.chain(agent, Agent.chain(agent)), ["1", "2"]))
    histories = sorted([turn[0] for turn in request.history] for request in agent.calls)
    assert histories == [["hello"], ["hello"], ["hello", "1"], ["hello", "2"]]
    assert memory.turns == [("hello", "hi")]


def test_a_store_on_disk_keeps_types_and_memory(tmp_path):
    store = Store(db=tmp_path / "values.db")
    store.write("score", Score(points=2)), store.write("gone", 1), store.delete("gone")
    echo("a", memory=Memory(store))("x")
    again = Store(db=tmp_path / "values.db")
    assert (again.read_all(), again.keys(), again.read("gone", 0)) == ({"score": Score(points=2)}, ["score"], 0)
    assert [again.compare_and_swap("n", old, 1) for old in (None, None, 1)] == [True, False, True]
    assert Memory(again).turns == [("x", "a(x)")]


def test_a_session_round_a_chain_hears_all_that_is_inside(run):
    session = Session()
    tools = [echo("helper"), broken()]
    run(Agent.chain(caller(delegate("helper"), delegate("broken"), tools=tools), echo("b"), session=session), "x")
    assert {event.type for event in session.events} == {
        *("agent_start", "agent_finish", "loop_step", "model_request", "model_response"),
        *("tool_call", "tool_result", "tool_error"),
    }
    usage = session.usage_summary()
    assert (usage["total"]["cost_usd"], usage["by_agent"]["caller"]["calls"]) == (cost_of(4), 2)
