"""A model call that a batch has paid for is not paid for again anywhere in the store, and no two calls share it."""

from itertools import count
from pathlib import Path

import pytest

from lazybridge_worker import Agent, LLMEngine, Pipeline, step
from lazybridge_worker.testing import ScriptedModel, call_tool
from lazybridge_worker.testing.standin import StandIn
from tests.support.cli import write_prompts

pytest_plugins = ["tests.support.cli"]
ROWS = [f"q{number}" for number in range(10)]


@pytest.fixture(autouse=True)
def store(isolation, store_url, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", store_url)


class Inventor(ScriptedModel):
    """Never gives the same reply twice. With tools, it first calls one."""

    def __init__(self):
        numbers = count()

        def reply(request):
            return call_tool("look", text="it") if request.tools and not request.exchanges else f"#{next(numbers)}"

        super().__init__(reply)

    def identity(self):
        return "inventor"


def look(text: str) -> str:
    return text


def texts(agent, rows, name="b", **options):
    return [result.text() for result in agent.batch(rows, name=name, **options).results()]


def stage(name, **options):
    return Agent(LLMEngine("gpt-4o-mini", system="write", **options), name=name)


def test_nothing_is_repaid_for_a_name_a_wrapper_a_path_or_a_higher_max_tokens(standin):
    expected = texts(Agent.chain(stage("a", max_tokens=60), stage("b")), ROWS)
    for agent, rows, name in [
        (Agent.chain(stage("first", max_tokens=60), stage("second")), ROWS, "b"),
        (Agent.chain(Agent.chain(str.strip, stage("a", max_tokens=4000), name="inner"), stage("b")), ROWS, "b"),
        (Agent.chain(stage("a", max_tokens=60), stage("b")), ROWS, "b"),
        (Agent.chain(stage("x"), stage("y")), ROWS[::-1], "another"),
    ]:
        assert agent.dry_run(rows, name=name).calls == 0
        assert sorted(texts(agent, rows, name)) == sorted(expected)
    assert standin.stats()["calls"] == 20
    status = agent.batch([*ROWS[:4], "new"], name="overlap").wait(30)
    assert (status.borrowed, status.calls, status.calls_used, standin.stats()["calls"]) == (8, 2, 10, 22)


@pytest.mark.parametrize(
    "change", [{"temperature": 0.5}, {"max_tokens": 10}, {"top_p": 0.5}, {"server": "elsewhere"}], ids=str
)
def test_another_request_is_paid_for(standin, change):
    texts(stage("a"), ROWS)
    texts(stage("a", **change), ROWS, "another")
    assert standin.stats()["calls"] == 20


def test_replies_belong_to_their_server_which_can_be_named_if_it_moves():
    with StandIn() as one, StandIn() as other:
        for name in (None, "ours"):
            for server in (one, other):
                texts(Agent(LLMEngine("local", base_url=f"{server.url}/v1", server=name)), ROWS, f"{name} {server.url}")
        assert (one.stats()["calls"], other.stats()["calls"]) == (20, 10)


@pytest.mark.parametrize("tools", [[], [look]], ids=["plain", "tool loop"])
def test_equal_rows_never_share_a_reply_and_keep_their_own(tools):
    model, turns = Inventor(), 1 + len(tools)

    def people(name, ids, batch="b"):
        invent = step(name, agent=Agent(model, tools=tools), prompt="Invent a person.")
        pipeline = Pipeline(step("id", fn=str, prompt="{id}"), invent)
        return dict(zip(ids, texts(pipeline, [{"id": each} for each in ids], batch), strict=True))

    first = people("person", range(30))
    renamed = people("human", range(-5, 30))
    assert renamed | first == renamed
    assert (len(set(renamed.values())), len(model.requests)) == (35, 35 * turns)
    replaced = people("human", range(10, 45))  # fifteen rows are gone, and leave their replies to the new ones
    assert (set(replaced.values()), len(model.requests)) == (set(renamed.values()), 35 * turns)
    everyone = people("human", range(-5, 45))
    assert (len(set(everyone.values())), len(model.requests)) == (50, 50 * turns)
    elsewhere = people("person", range(60), "another")
    assert (len(set(elsewhere.values())), len(model.requests)) == (60, 60 * turns)


@pytest.mark.parametrize("tools", [[], [look]], ids=["plain", "tool loop"])
def test_branches_that_ask_the_same_never_share_a_reply_however_they_are_renamed(tools):
    model, most = Inventor(), 0
    for names in ("ab", "cb", "abc", "d", "dcba", "ba"):
        batch = Agent.parallel(*(Agent(model, tools=tools, name=name) for name in names)).batch(ROWS[:3], name="b")
        replies = [each.text() for result in batch.results() for each in result.steps.values()]
        most = max(most, len(replies))
        assert (len(set(replies)), len(model.requests)) == (3 * len(names), most * (1 + len(tools)))


def test_fresh_samples_are_paid_for_and_the_old_ones_are_never_given_out():
    agent = Agent(Inventor())
    old = texts(agent, ROWS)
    assert not set(old) & set(texts(agent, ROWS, "another", fresh=True))
    new = texts(agent, ROWS, fresh=True)
    [newest] = texts(agent, ROWS, fresh=True, limit=1)
    assert len({*old, *new, newest}) == 21
    assert not set(old) & set(texts(agent, ROWS * 2, "third"))


def test_a_retry_takes_none_of_the_replies_that_failed_it():
    model = Inventor()
    agent = Agent(model, verify=lambda text: text == "#2" or "No.", max_verify=1)
    assert [texts(agent, ["q"], name) for name in ("b", "another", "b", "b")] == [["#0"], ["#0"], ["#1"], ["#2"]]


def test_a_redo_takes_no_spare_reply_of_its_own_row():
    model = Inventor()
    assert len(set(texts(Agent.parallel(Agent(model, name="a"), Agent(model, name="b")), ["q"]))) == 1
    assert texts(Agent.parallel(Agent(model, name="a")), ["q"], redo="a") == ["[a]\n#2"]


def test_searches_submitted_runs_and_direct_calls_keep_to_themselves():
    model = Inventor()
    agent = Agent(model)
    assert [agent("q").text(), agent.submit("q").result(30).text(), *texts(agent, ["q"])] == ["#0", "#1", "#2"]
    assert [agent("q").text(), agent.submit("q").result(30).text()] == ["#3", "#4"]
    searching = [Agent.chain(Agent(model, native_tools=["web_search"], name=name)) for name in "ab"]
    assert [texts(searching[0], ["q"], "s"), texts(searching[1], ["q"], "s"), texts(searching[1], ["q"], "t")] == [
        ["#5"],
        ["#5"],
        ["#6"],
    ]


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
def test_the_summary_counts_the_replies_of_other_batches(cli, standin):
    write_prompts("one a", "two b")
    cli("run pipeline.py:both in.txt")
    Path("copy.txt").write_text("one a\ntwo b\nthree c\n")
    assert "3 new calls, 6 reused (6 from other batches)" in cli("run pipeline.py:both copy.txt").stderr


def test_a_fault_in_looking_for_stored_replies_does_not_stop_the_worker(standin, monkeypatch):
    looks = []
    monkeypatch.setattr("lazybridge_worker.store.replies.known", lambda *_, requests: looks.append(requests) or 1 / 0)
    status = Agent(LLMEngine("gpt-5-mini")).batch(["task"], progress=False).wait(20)
    assert (status.done, len(looks)) == (1, 1)
