"""What runs again, and what is said of it: on the command line, in a notebook and on a fleet."""

import runpy
from pathlib import Path

import pytest

from lazybridge_worker import Agent
from lazybridge_worker.testing.standin import StandIn
from tests.support.cli import column, write_prompts
from tests.support.fleet import PATIENCE_SECONDS, Fleet
from tests.workers.test_interrupts import notebook  # noqa: F401

pytest_plugins = ["tests.support.cli"]

PROGRAM = """
import os
from pathlib import Path
import jinja2, pandas
from lazybridge_worker import Agent, LLMEngine

TEMPLATE = jinja2.Template("{{ tone }} {{ text }}")
FRAME = pandas.DataFrame({"k": ["a", None], "v": [1.5, None]})

def prompt(text):
    return TEMPLATE.render(tone=Path("lookup.csv").read_text() + os.getenv("TONE", ""), text=text * len(FRAME))

flow = Agent.chain(prompt, Agent(LLMEngine("gpt-4o-mini", price=(1, 1)), name="write"), name="flow")
"""


@pytest.fixture
def program(isolation):
    Path("program.py").write_text(PROGRAM)
    Path("lookup.csv").write_text("old")


def test_a_command_says_why_it_runs_a_stage_again_and_redoes_chosen_rows(cli, program, standin):
    run, cause = "run program.py:flow in.txt -o out.jsonl --name b", "'prompt' runs again: lookup.csv changed"
    write_prompts("a", "b", "c")
    cli(run)
    Path("lookup.csv").write_text("new")
    assert [line for line in cli(f"{run} --dry-run").stdout.splitlines() if "again:" in line] == [cause]
    assert cli(run).stderr.splitlines()[0] == cause
    assert all("new" in text for text in column("output")) and standin.stats()["calls"] == 6
    said = cli("resume b --redo write --rows 1,3").stderr
    assert [line for line in said.splitlines() if "again" in line] == [
        "'write' runs again for 2 rows: redo was asked for"
    ]
    assert standin.stats()["calls"] == 8


def test_a_notebook_sees_a_helper_or_a_client_that_a_later_cell_defines_again(notebook):  # noqa: F811
    run = "print([each.text() for each in flow.batch(['a'], name='n', progress=False).results()])"
    notebook.run("import io, random\nfrom lazybridge_worker import Agent\nbuffer = io.StringIO('old')")
    notebook.run("def helper(text): return 'old' + text")
    notebook.run("def build(text): return f'{helper(text)} {buffer.getvalue()} {random.random()}'")
    first = notebook.run(f"flow = Agent(build)\n{run}")
    notebook.run("def helper(text): return 'old' + text\nbuffer = io.StringIO('old')")
    assert "olda old" in first and notebook.run(run) == first
    notebook.run("def helper(text): return 'new' + text")
    said = notebook.run(run)
    assert "newa old" in said and "'build' runs again: the code of helper changed" in said
    notebook.run("buffer = io.StringIO('new')")
    assert "newa new" in notebook.run(run)


def test_a_fleet_goes_by_its_own_server_and_variables(program, tmp_path, standin, redis_server, monkeypatch, caplog):
    monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", redis_server.url)
    monkeypatch.setenv("LAZYBRIDGE_LOCAL_WORKER", "off")
    monkeypatch.setenv("TONE", "the submitter's")
    flow = runpy.run_path("program.py")["flow"]

    def result():
        (only,) = flow.batch(["a"], name="b").results()
        return only.text()

    with Fleet(tmp_path) as fleet, StandIn() as other:
        worker = fleet.worker("program.py:flow", TONE=" dry", **other.env).ready()
        assert "old dry" in result() and "old dry" in result() and not caplog.messages
        assert "cannot know" in flow.dry_run(["a"], name="b").basis
        worker.kill()
        fleet.worker("program.py:flow", TONE=" warm").ready()
        assert "old warm" in result() and flow.resume("b").wait(PATIENCE_SECONDS).done == 1
        assert sorted(caplog.messages) == [
            "'prompt' runs again: $TONE changed",
            "'write' runs again: its server changed",
        ]
        assert (other.stats()["calls"], standin.stats()["calls"]) == (1, 1)


def test_both_stores_set_aside_a_stage_a_row_and_what_is_to_be_redone(store_url, monkeypatch):
    def read(path):
        seen.append(path)
        return Path("tone.txt").read_text() + Path(path).read_text()

    def run(**options):
        seen.clear()
        Agent(read).batch(["a.txt", "b.txt"], name="b", progress=False, **options).wait()
        return sorted(seen)

    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", store_url)
    seen = []
    for name in "tone.txt", "a.txt", "b.txt":
        Path(name).write_text("old")
    assert (run(), run()) == (["a.txt", "b.txt"], [])
    Path("b.txt").write_text("new")
    assert (run(), run(), run(redo="read", redo_rows=1)) == (["b.txt"], [], ["a.txt"])
    Path("tone.txt").write_text("new")
    assert (run(), run(redo="read", redo_rows="detoured")) == (["a.txt", "b.txt"], [])
