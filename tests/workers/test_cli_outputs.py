"""Results survive a smaller export, signals and a lost terminal, and a copied project keeps to itself."""

import json
import os
import pty
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import chdir, closing, suppress
from pathlib import Path

import pytest

from lazybridge_worker import open_batch
from lazybridge_worker.client import deployment
from lazybridge_worker.client.project import Project, whereabouts
from lazybridge_worker.errors import UsageError
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.tables import batches
from tests.support.cli import PIPELINE, calls, column, open_gate, write_prompts
from tests.support.waiting import wait_until

pytest_plugins = ["tests.support.cli"]

RUN = "run pipeline.py:gate in.txt -o out.jsonl --name b --concurrency 1"
STORE = Path(".lazybridge/store.db")
SLOW_WRITING = """
from lazybridge_worker.files import output

def write_slowly(*arguments, write=output._WRITERS[".jsonl"]):
    gate("wait to write")
    write(*arguments)

output._WRITERS[".jsonl"] = write_slowly
"""


def start_and_block(cli):
    write_prompts("first", "wait", "wait more")
    return cli.start(RUN).until(lambda: "wait" in calls())


def test_every_way_of_exporting_keeps_a_fuller_file_and_says_so(cli, caplog):
    write_prompts("one")
    for number, line in enumerate([RUN, "resume b", "export b -o out.jsonl", None], 1):
        fuller = '{"status":"done"}\n' * (1 + number)
        Path("out.jsonl").write_text(fuller)
        said = cli(line).stderr if line else open_batch("b").export("out.jsonl") or caplog.text
        assert f"out.kept-{number}.jsonl" in said
        assert Path(f"out.kept-{number}.jsonl").read_text() == fuller
        assert column("output") == ["ONE"]


def test_a_second_ctrl_c_gives_up_the_calls_in_flight_and_writes_the_output(cli):
    running = start_and_block(cli)
    running.signal_group(signal.SIGINT)
    running.says("Ctrl-C again").signal_group(signal.SIGINT)
    assert "resume b" in running.ends(130).stderr
    assert column("status") == ["done", "pending", "pending"]


def test_a_lost_terminal_saves_the_calls_in_flight_and_writes_the_output(cli, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    Path("pipeline.py").write_text(
        PIPELINE.replace("    return text.upper()", "    print(text)\n    return text.upper()")
    )
    write_prompts("first", "wait")
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "lazybridge_worker", *RUN.split()]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, process_group=0) as running:
        try:
            os.close(terminal)
            while "wait" not in calls():
                os.read(screen, 65536)
            os.close(screen)
            for _ in range(3):
                os.killpg(running.pid, signal.SIGHUP)
                with suppress(subprocess.TimeoutExpired):
                    running.wait(0.2)
            open_gate()
            assert running.wait(30) == 0
        finally:
            running.kill()
    assert column("output") == calls_in_capitals() == ["FIRST", "WAIT"]


def calls_in_capitals():
    return [call.upper() for call in calls()]


def test_a_hang_up_stops_the_batch(cli):
    running = start_and_block(cli)
    running.signal_group(signal.SIGHUP)
    running.says("Saving the calls in flight").signal_group(signal.SIGINT)
    running.ends(130)
    assert column("status") == ["done", "pending", "pending"]


def test_under_nohup_a_hang_up_changes_nothing(cli):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        running = start_and_block(cli)
    finally:
        signal.signal(signal.SIGHUP, before)
    running.signal_group(signal.SIGHUP)
    open_gate()
    assert "Stopping" not in running.ends().stderr
    assert column("status") == ["done"] * 3


@pytest.mark.parametrize("presses", [2, 3])
def test_only_a_third_ctrl_c_stops_the_writing_and_none_leaves_a_partial_file(cli, presses):
    Path("pipeline.py").write_text(PIPELINE + SLOW_WRITING)
    write_prompts("one")
    running = cli.start(RUN).until(lambda: "wait to write" in calls())
    for press in 1, 2:
        running.signal_group(signal.SIGINT)
        running.until(lambda press=press: running.stderr.count("Writing the results first") == press)
    if presses == 3:
        running.signal_group(signal.SIGINT)
        running.ends(130)
        assert not Path("out.jsonl").exists()
    else:
        open_gate()
        running.ends()
        assert column("output") == ["ONE"]
    assert not list(Path().glob("*.partial"))


def forget_whereabouts():
    """Leave only what the first release noted."""
    with closing(sqlite3.connect(STORE)) as store, store:
        spec = json.loads(store.execute(f"SELECT spec FROM {batches.name}").fetchone()[0])
        spec["command"] = {key: spec["command"][key] for key in ("target", "output", "workers")}
        store.execute(f"UPDATE {batches.name} SET spec = ?", [json.dumps(spec)])


@pytest.fixture
def original(cli, tmp_path, monkeypatch):
    (folder := tmp_path / "original").mkdir()
    monkeypatch.chdir(folder)
    Path("pipeline.py").write_text(PIPELINE)
    return folder


@pytest.mark.parametrize("is_old", [False, True])
def test_resume_in_a_copy_uses_the_copys_pipeline_input_and_output(cli, original, is_old):
    Path("in.jsonl").write_text('"One"\n')
    cli(RUN.replace("in.txt", "in.jsonl"))
    if is_old:
        forget_whereabouts()
    with chdir(shutil.copytree(original, original.with_name("copy"))):
        Path("pipeline.py").write_text(PIPELINE.replace("text.upper()", "text.lower()"))
        cli("resume b")
        assert column("output") == ["one"]
        assert "it is the input" in cli("resume b -o in.jsonl", 2).stderr
        with pytest.raises(UsageError, match="it is the input"):
            open_batch("b").export("in.jsonl")
        deployment.shutdown()
    assert column("output") == ["ONE"]


@pytest.mark.parametrize("has_own_redis", [False, True])
def test_a_copy_and_its_original_run_side_by_side(cli, original, has_own_redis, request, monkeypatch):
    if has_own_redis:
        monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", request.getfixturevalue("redis_server").url)
    write_prompts("wait", *(f"row {number}" for number in range(30)))
    running = cli.start(RUN).until(calls)
    with chdir(shutil.copytree(original, original.with_name("copy"))):
        resumed = cli.start("resume b").until(lambda: calls() == ["wait", "wait"])  # it took the first worker for dead
        if not has_own_redis:
            address = Path(f"{STORE}-state/broker.url")
            assert address.read_text() != (original / address).read_text()
        open_gate()
        resumed.process.wait(15)
        assert column("status") == ["done"] * 31
    assert calls() == ["wait"]
    open_gate()
    running.ends()
    assert column("output") == calls_in_capitals()
    wait_until(lambda: not cli.left_behind())


def started_in(folder, is_old, output="results/out.csv", target="code/pipeline.py", store=STORE):
    """What a command notes, as a function that reads it from another folder."""
    for name in "code/pipeline.py", "results/out.csv", "in.txt":
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    with chdir(folder):
        Database(str(store)).close()
        command = {"target": f"{os.path.abspath(target)}:gate", "output": os.path.abspath(output)}
        command |= {} if is_old else whereabouts(store.absolute(), "in.txt")

    def seen_from(place):
        os.chdir(place)
        return Project(store.absolute(), command, str(folder / "in.txt"))

    return seen_from


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("store", [STORE, Path("data/my.db")])
@pytest.mark.parametrize(
    ("carry", "to"), [(shutil.copytree, "b/deep/a"), (shutil.copytree, "a/backup"), (shutil.move, "b")]
)
def test_the_files_are_followed_wherever_the_project_goes(tmp_path, is_old, store, carry, to):
    seen_from = started_in(tmp_path / "a", is_old, store=store)
    carry(tmp_path / "a", there := tmp_path / to)
    project = seen_from(there)
    assert project.target() == f"{there}/code/pipeline.py:gate"
    assert (project.input(), project.output()) == (f"{there}/in.txt", f"{there}/results/out.csv")


@pytest.mark.parametrize("is_old", [False, True])
def test_files_outside_the_project_are_the_originals_alone(tmp_path, is_old):
    seen_from = started_in(tmp_path / "a", is_old, "../out.csv", "../shared.py")
    project = seen_from(tmp_path / "a")
    assert (project.output(), project.target()) == (f"{tmp_path}/out.csv", f"{tmp_path}/shared.py:gate")
    project = seen_from(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    with pytest.raises(UsageError, match="with -o FILE"):
        project.output()
    with pytest.raises(UsageError, match="with --target"):
        project.target()


@pytest.mark.parametrize("is_old", [False, True])
def test_a_copied_link_does_not_lead_to_the_originals_output(tmp_path, is_old):
    seen_from = started_in(tmp_path / "a", is_old, "latest.csv")
    (tmp_path / "a/latest.csv").symlink_to(tmp_path / "a/results/out.csv")
    with pytest.raises(UsageError, match="with -o FILE"):
        seen_from(shutil.copytree(tmp_path / "a", tmp_path / "b", symlinks=True)).output()


def test_an_old_batch_whose_origin_cannot_be_told_asks_for_its_output(tmp_path):
    seen_from = started_in(tmp_path / "a", is_old=True)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    shutil.rmtree(tmp_path / "a" / STORE.parent)
    with pytest.raises(UsageError, match="may be a copy"):
        seen_from(tmp_path / "b").output()


def test_a_bare_scorer_takes_columns_and_its_failed_rows_are_found_without_a_script(cli):
    Path("score.py").write_text("def ratio(text, whole: int):\n    return int(text) / whole\n")
    Path("in.csv").write_text("part,whole\n1,2\n1,0\n2,0\n")
    assert "Failed rows: 2-3" in cli("run score.py:ratio in.csv --column part --name b -o out.jsonl", 1).stderr
    assert "return int(text) / whole" in cli("show b 2").stdout
    cli("export b -o out.jsonl --status failed")
    assert column("part") == ["1", "2"]
    assert column("output", "out.kept-1.jsonl") == ["0.5", None, None]
