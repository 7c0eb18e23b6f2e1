import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from lazybridge_worker import Agent, list_batches, open_batch
from tests.support.cli import calls, column, open_gate, write_prompts
from tests.support.waiting import wait_until

pytest_plugins = ["tests.support.cli"]

HOSTILE = "[red]x[/bold] \x1b]0;title\x07"


def on_a_terminal(*arguments):
    screen, terminal = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen([sys.executable, *arguments], stdout=terminal, stderr=terminal, env=env):
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as reader, suppress(OSError):  # which is how a terminal ends
            while piece := reader.read(4096):
                shown += piece
    return shown.decode()


def test_a_detached_batch_can_be_watched_and_exported_and_writes_its_output(cli):
    write_prompts("quick", "wait")
    said = cli("run pipeline.py:gated in.txt -o out.jsonl --name b --detach").stderr
    wait_until(lambda: open_batch("b").status().done == 1)
    exported = cli("export b -o -").stdout
    assert [json.loads(line)["status"] for line in exported.splitlines()] == ["done", "pending"]

    watching = cli.start("status b --watch --json")
    watching.until(lambda: watching.stdout)
    open_gate()
    states = [json.loads(line)["state"] for line in watching.ends().stdout.splitlines()]
    assert (states[0], states[-1]) == ("active", "finished")
    wait_until(lambda: not cli.left_behind())
    assert column("output") == ["QUICK", "WAIT"]
    assert "2 of 2 rows done" in Path(re.search("Its log is (.*)", said)[1]).read_text()


def test_pause_and_cancel_end_the_command_that_is_running_the_batch(cli):
    write_prompts("wait 1", "wait 2", "wait 3")
    running = cli.start("run pipeline.py:gate in.txt -o out.jsonl --name b --concurrency 1").until(calls)
    assert "b is paused" in cli("pause b").stderr
    open_gate()
    running.ends(3)
    assert column("status") == ["done", "pending", "pending"]

    Path("open").unlink()
    running = cli.start("resume b").until(lambda: len(calls()) == 2)
    assert "b is cancelled" in cli("cancel b").stderr
    open_gate()
    running.ends(1)
    assert column("status") == ["done", "cancelled", "cancelled"]


def echo(text):
    if text.startswith("bad"):
        raise ValueError(text)
    return text


def test_status_and_show_print_a_models_text_as_text_and_delete_removes_it(cli):
    chain = Agent.chain(echo, str.swapcase, name="chain")
    chain.batch([HOSTILE, f"bad {HOSTILE}"], name="[b]old").wait()
    chain.batch(["a"], name="other").wait()
    chain.submit("a").result()

    assert re.search(r"\[b]old +finished +2 +1 +1 .*\n.*\nSubmitted runs: 1 finished", cli("status").stdout)
    for command in ["status", "[b]old"], ["show", "[b]old", "1"]:
        shown = on_a_terminal("-m", "lazybridge_worker", *command)
        assert r"[red]x[/bold] \x1b]0;title\x07" in " ".join(re.sub("\x1b\\[.*?m", "", shown).split())
        assert "\x07" not in shown
    trace = json.loads(cli("show [b]old 1 --json").stdout)
    assert [(call["input"], call["output"]) for call in trace["calls"]] == [
        (HOSTILE, HOSTILE),
        (HOSTILE, HOSTILE.swapcase()),
    ]

    cli("delete other")
    cli("delete --older-than 30d")
    assert [batch.name for batch in list_batches()] == ["[b]old"]
    assert "deleted: 2" in cli("delete --older-than 0s").stderr
    assert not list_batches()


def test_waiting_in_python_shows_progress_on_a_terminal_and_nowhere_else(cli):
    program = "from pipeline import gated; gated.batch(['a', 'b']).wait()"
    assert "2 of 2 rows done" in on_a_terminal("-c", program)
    assert cli.python("-c", program).ends().stderr == ""
