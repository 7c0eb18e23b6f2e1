"""No result is stale, and nothing runs again when nothing has changed."""

import os
import random
import sqlite3
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from lazybridge_worker import Agent, LLMEngine, UsageError, idempotency_key, version
from lazybridge_worker.runtime.served import ServedFlows
from lazybridge_worker.store import dependencies
from lazybridge_worker.testing import MockAgent, ScriptedModel, call_tool
from lazybridge_worker.testing.standin import StandIn
from lazybridge_worker.tracking import outside
from tests.support.edited_programs import KEPT, STALE, load
from tests.support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:unclosed:ResourceWarning")  # the programs are as casual as users'


@pytest.fixture(autouse=True)
def own_surroundings(monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("LANG_TO", "")
    monkeypatch.setenv("SEARCH_TOKEN", "")
    monkeypatch.setenv("SORT_KEY", "")


@pytest.fixture
def start(key):
    """Runs the test's batch to its end, and returns its texts and its causes."""

    def start(flow, rows=("a", "b"), **options):
        batch = flow.batch(list(rows), name=key, progress=False, **options)
        results = list(batch.results())
        assert [result.error for result in results] == [None] * len(results)
        return [result.text() for result in results], batch.causes()

    return start


@pytest.mark.parametrize("name", STALE)
def test_a_change_to_what_a_function_reached_or_read_runs_it_again(start, name):
    program = load(STALE[name])
    before, _ = start(program.flow, program.rows, concurrency=1)
    assert start(program.flow, program.rows) == (before, [])
    assert start(load(STALE[name]).flow, program.rows) == (before, [])
    edited = load(STALE[name], edited=True)
    after, causes = start(edited.flow, program.rows)
    assert causes and after != before
    assert start(edited.flow, program.rows) == (after, [])
    assert after == [result.text() for result in load(STALE[name], edited=True).flow.run_many(program.rows, 1)]


@pytest.mark.parametrize("name", KEPT)
def test_a_function_with_nothing_changed_stays_as_recorded(start, name):
    first = load(KEPT[name]).flow
    before, _ = start(first, concurrency=1)
    assert start(first) == (before, [])
    assert start(load(KEPT[name], edited=True).flow)[0] == before


def test_each_cause_is_told_before_anything_is_spent_and_by_a_dry_run(start, key, caplog, monkeypatch):
    def prompt(text):
        return f"{Path('lookup.csv').read_text()} {os.environ['LANG_TO']} {text}"

    model = MockAgent(lambda text: f"{len(caplog.messages)} told", name="write")
    Path("lookup.csv").write_text("old")
    start(flow := Agent.chain(prompt, model))
    assert flow.dry_run(["a", "b"], name=key).basis == "No model would be called."
    Path("lookup.csv").write_text("new")
    estimate = flow.dry_run(["a", "b"], name=key)
    assert (estimate.causes, estimate.calls) == (["'prompt' runs again: lookup.csv changed"], 2)
    assert start(flow) == (["1 told"] * 2, estimate.causes) and caplog.messages == estimate.causes
    monkeypatch.setenv("LANG_TO", "German")
    assert start(flow)[1] == ["'prompt' runs again: $LANG_TO changed"]
    assert start(Agent.chain(prompt, MockAgent("other", name="write"), str.strip))[1] == [
        "'write' runs again: its model, system prompt or settings changed",
        "'strip' runs: it is new, or has been renamed or moved",
    ]


def test_an_edit_names_the_function_and_a_value_that_always_differs_is_named(start):
    edited = "def helper(t): return t + '<<1|2>>'\ndef stage(t): return helper(t)"
    start(load(edited).flow)
    assert start(load(edited, True).flow)[1] == ["'stage' runs again: the code of helper changed"]
    timed = "import time\nT0 = time.time()\ndef stage(t): return t if T0 else ''"
    causes = [start(load(timed).flow)[1] for _ in range(3)]
    assert causes[1] == ["'stage' runs again: T0 changed"]
    assert "T0 changed, as it did at the last start. If it differs on every start" in causes[2][0]


def test_only_the_row_that_names_a_changed_file_runs_again(start):
    def read(path):
        return f"{Path(path).read_text()} {random.random()}"

    rows = [f"doc {number}.txt" for number in range(3)]
    for path in rows:
        Path(path).write_text("old")
    before, _ = start(Agent(read), rows)
    Path(rows[1]).write_text("new")
    after, causes = start(Agent(read), rows)
    assert causes == ["'read' runs again for 1 row: doc 1.txt changed"]
    assert after[::2] == before[::2] and after[1].startswith("new")


def test_a_cache_in_a_running_program_is_emptied_when_its_file_changes(start):
    flow = load(STALE["cache that two stages share"]).flow
    start(flow)
    Path("p.txt").write_text("new")
    assert start(flow)[0] == ["newa", "newb"]


def test_outside_data_that_changes_keeps_the_idempotency_key_and_the_replies(start):
    def send(text):
        return f"{Path('p.txt').read_text()} {idempotency_key()}"

    model = MockAgent("reply")
    flow = Agent.chain(lambda text: Path("p.txt").read_text() and text, model, send)
    Path("p.txt").write_text("old")
    before, _ = start(flow)
    Path("p.txt").write_text("new")
    assert start(flow)[0] == [text.replace("old", "new") for text in before] and len(model.calls) == 2


def test_a_call_that_is_out_when_its_file_changes_is_not_kept(start, key):
    has_read, may_end = threading.Event(), threading.Event()

    def read(text):
        tone = Path("p.txt").read_text()
        if text == "b":
            has_read.set(), may_end.wait(30)
        return tone

    Path("p.txt").write_text("old")
    flow = Agent(read)
    batch = flow.batch(["a", "b"], name=key)
    wait_until(lambda: has_read.is_set() and batch.status().done)
    Path("p.txt").write_text("new")
    batch = flow.resume(key)
    may_end.set()
    assert [result.text() for result in batch.results()] == ["new", "new"]


def test_no_value_of_a_variable_reaches_the_store(start, monkeypatch, shared_store):
    monkeypatch.setenv("LANG_TO", "quite-private")
    monkeypatch.setenv("SEARCH_TOKEN", "hunter2")
    start(Agent(lambda text: str(len(os.environ["LANG_TO"] + os.environ["SEARCH_TOKEN"]))))
    rows = str(sqlite3.connect(shared_store[10:]).execute("SELECT * FROM lazybridge_dependency").fetchall())
    assert "LANG_TO" in rows and "quite-private" not in rows
    assert """SEARCH_TOKEN"', 'absent'""" in rows and "hunter2" not in rows


def test_no_url_that_a_library_takes_for_a_path_reaches_the_store(start, shared_store):
    start(Agent(lambda text: str(len(os.path.expanduser(f"https://me:quite-private@host/{text}.csv?sig=signed")))))
    rows = str(sqlite3.connect(shared_store[10:]).execute("SELECT * FROM lazybridge_dependency").fetchall())
    assert "quite-private" not in rows and "signed" not in rows


def test_a_database_that_each_row_adds_to_is_not_hashed_for_each_row(start, monkeypatch):
    def stage(text):
        with closing(sqlite3.connect("log.db")) as database:
            database.execute(f"CREATE TABLE t{text} (x)")
        return text

    looks, look = [], outside.look_at_file
    monkeypatch.setattr(outside, "look_at_file", lambda path: looks.append(path) or look(path))
    rows = [str(number) for number in range(20)]
    start(Agent(stage), rows, concurrency=1)
    assert 0 < len(looks) < 5
    assert start(Agent(stage), rows) == (rows, [])


def test_late_news_that_a_batch_finished_does_not_bring_back_its_earlier_values(start, monkeypatch):
    late, prefer, forget = [], ServedFlows.prefer, ServedFlows.forget_start
    program = STALE["prose under a secret's name"]

    def prefer_then_hear(flows, *start):
        prefer(flows, *start)
        for news in late:
            forget(*news)

    monkeypatch.setattr(ServedFlows, "forget_start", lambda *news: late.append(news))
    monkeypatch.setattr(ServedFlows, "prefer", prefer_then_hear)
    before, _ = start(load(program).flow)
    wait_until(lambda: late)
    assert set(start(load(program, edited=True).flow)[0]).isdisjoint(before)


def test_a_row_does_not_count_the_inner_calls_that_an_edit_has_dropped(key):
    inner = MockAgent("ok")
    flow = Agent(lambda text: inner(text).text() + inner(Path("p.txt").read_text() + text).text())
    for tone in ("old", "new", "newest"):
        Path("p.txt").write_text(tone)
        batch = flow.batch([key], name=key, progress=False)
        assert [result.metadata.cost_usd for result in batch.results()] == [0.002]
        assert batch.status().calls_used == 2
    assert batch.status().calls == 4


def test_a_start_with_nothing_changed_reads_no_checkpoint_and_few_dependencies(start, monkeypatch):
    Path("p.txt").write_text("same")
    flow, rows, read = Agent.chain(lambda text: Path("p.txt").read_text() + text, MockAgent("ok")), range(200), []
    start(flow, map(str, rows))
    page = dependencies.page
    monkeypatch.setattr(dependencies, "page", lambda *given: read.extend(found := page(*given)) or found)
    monkeypatch.setattr(dependencies, "live_checkpoints", None)
    assert start(flow, map(str, rows))[1] == [] and 0 < len(read) < 20


def test_another_server_is_asked_again_and_going_back_costs_nothing(start, standin, monkeypatch):
    def flow():
        inner = Agent(LLMEngine("gpt-4o-mini", system="inner"))
        return Agent.chain(Agent(LLMEngine("gpt-4o-mini"), name="ask"), lambda text: inner(text).text())

    start(flow())
    with StandIn() as other, monkeypatch.context() as moved:
        moved.setenv("OPENAI_BASE_URL", other.env["OPENAI_BASE_URL"])
        assert "'ask' runs again: its server changed" in start(flow())[1]
        assert other.stats()["calls"] == 4
    start(flow())
    assert standin.stats()["calls"] == 4


def test_an_edit_of_an_mcp_server_runs_its_tools_again(start):
    program = """
        flow = using_tool([sys.executable, "server.py"])
        --- server.py
        from mcp.server.mcpserver import MCPServer
        server = MCPServer("x")
        @server.tool()
        def look(text: str) -> str:
            return "<<old|new>>"
        server.run()"""
    assert start(flow := load(program).flow) == (["old", "old"], [])
    assert start(flow) == (["old", "old"], [])
    load(program, edited=True)
    assert start(flow)[0] == ["new", "new"]


def test_an_mcp_server_that_offers_other_tools_is_noticed(start):
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("x")
    server.add_tool(lambda text: text, "one")
    flow = Agent(ScriptedModel(lambda request: ",".join(tool.name for tool in request.tools)), mcps=[server])
    start(flow)
    server.add_tool(lambda text: text, "two")
    texts, (cause,) = start(flow)
    assert texts == ["one,two"] * 2 and "list of tools changed" in cause


def noisy(name):
    return MockAgent(lambda text: f"{text} {time.perf_counter_ns()} {name}", name=name)


def test_redo_runs_a_stage_again_for_the_chosen_rows_and_pays_later_only_for_new_input(start, key):
    first, last, rows = noisy("first"), noisy("last"), [f"{key} {number}" for number in range(5)]
    flow = Agent.chain(first, lambda text: text if " 1 " in text else text[:14], last)
    flow.batch(rows, name=f"other {key}", progress=False).wait()  # its replies must not stand in for new ones
    before, _ = start(flow, rows)
    estimate = flow.dry_run(rows, name=key, redo="last", redo_rows="2,4-5")
    assert (estimate.calls, estimate.causes) == (3, ["'last' runs again for 3 rows: redo was asked for"])
    after, _ = start(flow, rows, redo="first", redo_rows="2,4-5")
    assert [old != new for old, new in zip(before, after, strict=True)] == [False, True, False, False, False]
    assert (len(first.calls), len(last.calls)) == (8, 6)
    flow.resume(key, redo="last").wait()
    assert (len(first.calls), len(last.calls)) == (8, 11)
    start(flow, ["new", *rows], redo="last", redo_rows=[2])
    assert last.calls[-1].prompt.startswith(("new", rows[0])) and len(last.calls) == 13


def test_redo_takes_the_rows_that_were_answered_past_a_fault(start, key):
    down, looked = {"b"}, []

    def look(text: str):
        looked.append(text)
        if text in down:
            raise OSError("down")
        return "found"

    def script(request):
        return request.exchanges[0].results[0].text if request.exchanges else call_tool("look", text=request.prompt)

    flow = Agent(ScriptedModel(script, system=key), tools=[version("1")(look)], name="search")
    assert start(flow)[0] == ["found", "Error: OSError: down"]
    down.clear()
    assert start(flow, redo="look", redo_rows="detoured")[0] == ["found", "found"]
    assert sorted(looked) == ["a", "b", "b"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"redo": "nope"}, "is no stage of this pipeline. Give one of: chain, first"),
        ({"redo": 3}, "Give a stage's name"),
        ({"redo_rows": "1"}, "no stage to run again"),
        ({"redo": "first", "redo_rows": "3"}, "the rows are 1 to 2"),
        *(({"redo": "first", "redo_rows": rows}, "Give numbers from 1") for rows in ("0", "2-1", "", "x", [1.5])),
    ],
)
def test_a_redo_that_makes_no_sense_is_refused(start, options, message):
    start(flow := Agent.chain(noisy("first"), str.strip))
    with pytest.raises(UsageError, match=message):
        start(flow, **options)


def test_an_estimate_keeps_to_max_tokens_and_admits_what_it_cannot_know(key):
    def cost(**options):
        return Agent(LLMEngine("gpt-4o-mini", price=(0, 1000), **options)).dry_run([key], name=key).cost_usd

    assert (cost(), cost(max_tokens=10)) == (0.5, 0.01)
    inner = MockAgent("reply")
    assert "cannot know what would come of lambda" in Agent(lambda text: inner(text)).dry_run(["a"], name=key).basis


def test_a_dry_run_does_not_take_a_type_for_a_function(key):
    typed = Agent(ScriptedModel("1"), output=int, name="count")
    assert "function" not in typed.dry_run(["a"], name=key).basis
    checked = Agent(ScriptedModel("1"), output=int, output_validator=abs, name="count")
    assert "cannot know what would come of" in checked.dry_run(["a"], name=key).basis
