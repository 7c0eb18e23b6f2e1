"""`review`, and rows that wait for a person across processes."""

import os
import signal
import sys
from contextlib import closing
from pathlib import Path

from lazybridge_worker import Agent, approval, open_batch
from lazybridge_worker.cli.review_command import _decide
from lazybridge_worker.client.status import read_status
from lazybridge_worker.runtime.faults import NO_TRIES
from lazybridge_worker.runtime.writes import Release, Wait
from lazybridge_worker.store import batches
from lazybridge_worker.store.database import Database
from tests.support.cli import calls, column, open_gate, write_prompts
from tests.support.crowd import Crowd
from tests.support.waiting import wait_until

pytest_plugins = ["tests.support.cli"]

ASKING = """
from lazybridge_worker import Agent, approval

def write(text, context):
    return f"\\x1b[2J{text}" + "!" * ("Louder" in context)

flow = Agent.chain(write, approval(), str.upper)
"""


def test_rows_wait_through_a_restart_and_go_on_by_themselves_under_a_worker(cli, monkeypatch):
    Path("asking.py").write_text(ASKING)
    Path("editor.py").write_text("import sys\nopen(sys.argv[1], 'w').write('mine\\n')")
    monkeypatch.setenv("VISUAL", f"{sys.executable} editor.py")
    write_prompts("a", "b", "c", "d")
    said = cli("run asking.py:flow in.txt -o out.jsonl --name b", status=4).stderr
    assert "4 rows at approval" in said and "lazybridge-worker review b" in said
    assert column("status") == ["waiting"] * 4

    worker = cli.start("worker asking.py:flow --processes 0")
    review = cli("review b", stdin="what\na\nr\nLouder\ne\ny\nq\n")
    assert "| \\x1b[2Ja" in review.stdout and "\x1b" not in review.stdout
    batch = open_batch("b")
    worker.until(lambda: [item.text[4:] for item in batch.waiting()] == ["b!", "d"])
    for item in batch.waiting():
        item.approve()
    wait_until(lambda: batch.status().state == "finished")
    assert [record["output"] for record in batch.records()] == ["\x1b[2JA", "\x1b[2JB!", "MINE", "\x1b[2JD"]


def test_a_pasted_note_is_kept_whole_and_decides_no_other_draft(monkeypatch):
    batch = Agent.chain(approval()).batch(["a"], progress=False)
    batch.wait(30)
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb", buffering=0) as typed:
        monkeypatch.setattr(sys, "stdin", typed)
        monkeypatch.setattr("builtins.input", lambda _: typed.readline().decode().rstrip("\n"))
        keys.write(b"r\nFix these:\na\nb")
        _decide(next(batch.waiting()))
    assert next(batch.results()).skip_reason == "A reviewer rejected it: Fix these:\na\nb"


KILLED = """
import os
import signal
from lazybridge_worker import open_batch
from lazybridge_worker.runtime import waiting

def resolve_and_die(*arguments, resolve=waiting.resolve):
    resolve(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)

batch = open_batch("b")
next(batch.waiting()).approve("mine")
waiting.resolve = resolve_and_die
next(batch.waiting()).reject("Never recorded.")
"""


def test_kills_of_the_run_and_of_a_reviewer_lose_no_decision_and_invent_none(cli):
    Path("asking.py").write_text(
        "from lazybridge_worker import Agent, approval\nfrom pipeline import gate\n"
        "flow = Agent.chain(gate, approval(), str.swapcase)"
    )
    write_prompts("a", "b", "wait")
    run = cli.start(line := "run asking.py:flow in.txt -o out.jsonl --name b").until(lambda: len(calls()) == 3)
    run.until(lambda: len(list(open_batch("b").waiting())) == 2).signal_group(signal.SIGKILL)
    run.ends(-signal.SIGKILL)
    cli.python("-c", KILLED).ends(-signal.SIGKILL)
    assert [item.text for item in open_batch("b").waiting()] == ["B"]
    open_gate()
    cli(line, status=4)
    assert (column("status"), column("output")[0]) == (["done", "waiting", "waiting"], "MINE")
    assert sorted(calls()) == ["a", "b", "wait", "wait"]


def test_status_reads_no_more_for_many_waiting_rows_than_for_few(tmp_path):
    """In SQLite's steps. PostgreSQL's count has the old versions of rows too, until it has cleared them away."""

    def steps(size):
        crowd = Crowd(database, size)
        for last in False, True:
            calls = crowd.claimed(size) if last else crowd.calls
            crowd.write(*(Release(*about, Wait("Ask first."), NO_TRIES, 0) for about in calls))
        with database.reading() as tx, crowd.counting(tx, "status"):
            status = read_status(database, tx, batches.get(tx, crowd.id))
        assert (status.only_waits_left, status.waits[0].rows) == (True, 3 * size)
        return crowd.work["status"][1]

    with closing(Database(str(tmp_path / "store.db"))) as database:
        assert steps(10) + 50 > steps(500)
