"""Commands, programs and pipelines that share a store each get their own results."""

from itertools import count
from pathlib import Path

import pytest

from lazybridge_worker import Agent, UsageError, list_batches, open_batch
from lazybridge_worker.codec import digest
from lazybridge_worker.testing import MockAgent
from lazybridge_worker.testing.standin import StandIn
from tests.support.cli import calls, column, open_gate, write_prompts

pytest_plugins = ["tests.support.cli"]
ROWS = [f"row number {number}" for number in range(20)]
SUBMITTING = """
from pipeline import both
assert all(run.result(60).ok for run in [both.submit(str(number)) for number in range(100)])
"""


def texts(batch):
    return [result.text() for result in batch.results()]


@pytest.mark.parametrize("way", ["command", "program"])
def test_two_runs_of_one_pipeline_each_use_their_own_server(cli, monkeypatch, way):
    with StandIn(latency=0.2) as one, StandIn(latency=0.2) as other:
        started = []
        for name, server in (("one", one), ("other", other)):
            Path(f"{name}.txt").write_text("".join(f"{name} {number}\n" for number in range(100)))
            for setting, value in server.env.items():
                monkeypatch.setenv(setting, value)
            line = f"run pipeline.py:both {name}.txt --concurrency 30"
            started.append(cli.start(line) if way == "command" else cli.python("-c", SUBMITTING))
        for process in started:
            process.ends()
        assert (one.stats()["calls"], other.stats()["calls"]) == (300, 300)


def test_a_command_whose_batch_is_replaced_says_so_and_writes_nothing(cli):
    write_prompts("wait one", "wait two")
    first = cli.start("run pipeline.py:gated in.txt --name b -o first.jsonl").until(lambda: len(calls()) == 2)
    second = cli.start("run pipeline.py:process_id in.txt --name b -o second.jsonl")
    second.until(lambda: open_batch("b").status().pipeline == "process_id")
    open_gate()
    assert "started again with other code" in first.ends(2).stderr
    second.ends()
    assert not Path("first.jsonl").exists()


def test_a_trial_of_the_first_rows_leaves_a_running_command_its_whole_batch(cli):
    prompts = ["quick one", "quick two", *(f"wait for {number}" for number in range(8))]
    write_prompts(*prompts)
    whole = cli.start("run pipeline.py:gated in.txt -o whole.jsonl").until(lambda: len(calls()) == 10)
    cli("run pipeline.py:gated in.txt -o trial.jsonl --limit 2")
    open_gate()
    whole.ends()
    assert column("output", "trial.jsonl") == ["QUICK ONE", "QUICK TWO"]
    assert (column("output", "whole.jsonl"), len(calls())) == ([prompt.upper() for prompt in prompts], 10)


def test_a_command_takes_its_batch_back_when_a_later_one_is_killed(cli):
    write_prompts("wait for it", *ROWS)
    line = "run pipeline.py:gated in.txt --name b --concurrency 1 -o out.jsonl"
    first = cli.start(line).until(calls)
    started_at = open_batch("b").status().started_at
    second = cli.start(line).until(lambda: open_batch("b").status().started_at > started_at)
    second.process.kill()
    open_gate()
    first.ends()
    assert set(column("status")) == {"done"}


@pytest.mark.parametrize("change", [{"column": "other"}, {"fresh": True}], ids=["another column", "fresh"])
def test_a_handle_never_gives_the_results_of_a_later_start(change):
    agent, rows = Agent(str.upper), [{"prompt": "a", "other": "b"}]
    first = agent.batch(rows, name="b")
    agent.batch(rows, name="b", **change).wait(30)
    for read in (first.wait, first.status, first.records, lambda: texts(first), lambda: first.export("out.csv")):
        with pytest.raises(UsageError, match="started again"):
            read()


def test_a_limit_selects_rows_and_the_batch_keeps_the_others(store_url, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", store_url)
    numbers = count()
    agent = MockAgent(lambda _: str(next(numbers)))
    before = texts(agent.batch(ROWS, name="b"))
    trial = agent.batch(ROWS, name="b", limit=5)
    assert (texts(trial), trial.wait(30).total, open_batch("b").status().done) == (before[:5], 5, 20)
    assert texts(agent.batch(ROWS, name="b", limit=1, fresh=True)) == ["20"]
    assert texts(open_batch("b")) == texts(agent.batch(ROWS, name="b")) == ["20", *before[1:]]
    assert [call.current for call in open_batch("b").show(1).calls] == [False, True]
    assert len(agent.calls) == 21


def test_a_limited_run_of_an_edit_spends_on_its_own_rows_alone():
    Agent(str.upper).batch(ROWS, name="b").wait(30)
    edited = MockAgent(str.title)
    assert edited.batch(ROWS, name="b", limit=3).wait(30).state == "finished"
    whole = open_batch("b").wait(30)
    assert (whole.state, whole.done, whole.total, len(edited.calls)) == ("paused", 3, 20, 3)
    assert (edited.resume("b").wait(30).done, len(edited.calls)) == (20, 20)


def test_a_limit_reads_no_further_than_it_must():
    assert texts(Agent(str.upper).batch(map("q{}".format, count()), limit=2)) == ["Q0", "Q1"]


def test_unnamed_chains_on_one_file_have_a_batch_each_and_an_edit_keeps_its_own():
    write_prompts("a b")
    first = MockAgent(str.strip)
    chains = [Agent.chain(first, str.upper), Agent.chain(first, str.title), Agent.chain(MockAgent("X"))]
    for _ in range(2):
        started = [chain.batch("in.txt") for chain in chains]
        assert list(map(texts, started)) == [["A B"], ["A B"], ["X"]]
    first.calls.clear()  # one or two, as the second batch may have found the first one's reply
    longer = Agent.chain(first, str.upper, str.lower).batch("in.txt")
    assert (texts(longer), longer.name, len(first.calls), len(list_batches())) == (["a b"], started[0].name, 0, 3)


def test_unnamed_chains_under_one_key_have_an_answer_each():
    shared = MockAgent(str.strip)
    chains = [Agent.chain(shared, MockAgent(answer)) for answer in "xyz"]
    for _ in range(2):
        assert [chain.submit("task", key="k").result(30).text() for chain in chains] == list("xyz")
    assert [chain.find("k").result(30).text() for chain in chains] == list("xyz")
    assert len(shared.calls) == 3


def test_an_unnamed_chain_that_failed_is_mended_under_its_key():
    shared = MockAgent(str.strip)
    assert not Agent.chain(shared, MockAgent(ValueError("no"))).submit("task", key="k").result(30).ok
    assert Agent.chain(shared, MockAgent("fine")).submit("task", key="k").result(30).text() == "fine"
    assert len(shared.calls) == 1


def test_paths_whose_digests_start_alike_have_a_batch_each():
    seen = {}
    for path in map("{}/in.txt".format, count()):
        if (twin := seen.setdefault(digest(path)[:4], path)) != path:
            break
    for each in (path, twin):
        Path(each).parent.mkdir()
        Path(each).write_text(f"from {each}\n")
    agent = Agent(str.strip, name="echo")
    short_name = f"echo-in-{digest(path)[:4]}"
    agent.batch(path, name=short_name).wait(30)  # as format 0001 named it
    started = [agent.batch(each) for each in (path, twin)]
    assert list(map(texts, started)) == [[f"from {path}"], [f"from {twin}"]]
    assert started[0].name == short_name
