"""`--by` through real processes. `make chaos` kills a worker at every other step of a submission."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lazybridge_worker import UsageError, open_batch
from tests.support.cli import column, open_gate, write_prompts
from tests.support.servers import free_port
from tests.support.steering import LOGIN, ask_flower
from tests.support.waiting import wait_until

pytest_plugins = ["tests.support.cli"]

MORE = """
def hold(text):
    gate("wait")
    return text


pair = Agent.chain(model("a", "claude-haiku-4-5"), model("b"), hold, name="pair")
keyed = Agent(LLMEngine("gpt-4o-mini", system="a", api_key="key-in-the-code"), name="keyed")
"""


def with_more_pipelines():
    Path("pipeline.py").write_text(Path("pipeline.py").read_text() + MORE)


def test_a_batch_that_the_provider_took_just_before_a_kill_is_adopted_and_flower_shows_the_next(
    cli, standin, monkeypatch
):
    def second_stages(state):
        tasks = json.loads(ask_flower(port, "/api/tasks")[1]).values()
        found = [task for task in tasks if (task["name"], task["state"]) == ("pair.b", state)]
        return len(found) == 2 and found

    monkeypatch.setenv("LAZYBRIDGE_FLOWER_AUTH", LOGIN)
    with_more_pipelines()
    write_prompts("x", "y")
    standin.hold("created")
    killed = cli.start(run := "run pipeline.py:pair in.txt -o out.jsonl --name b --by 3d").says("To finish by")
    standin.wait_until_held()
    killed.signal_group(signal.SIGKILL)
    killed.ends(-signal.SIGKILL)
    standin.release()
    standin.hold("creating")

    again = cli.start(f"{run} --flower --flower-port {(port := free_port())}").says("Flower is at")
    assert "handed over" in wait_until(lambda: second_stages("RETRY"))[0]["exception"]
    standin.release()
    wait_until(lambda: second_stages("SUCCESS"))
    open_gate()
    assert "4 calls went through batch APIs, which saved $0.0040 (50% of the batch's bill)" in again.ends(0).stderr
    assert again.stderr.splitlines()[1] == killed.stderr.splitlines()[0]
    assert column("output") == ["b(a(x))", "b(a(y))"]
    assert (standin.stats()["calls"], len(standin.batches()), standin.stats()["files"]) == (4, 2, 0)


def test_cancel_needs_no_worker_and_the_key_is_never_stored(cli, standin):
    with_more_pipelines()
    write_prompts("w", "x", "y", "z")
    standin.configure_batches(finishes=0.5)
    running = cli.start("run pipeline.py:keyed in.txt --name b --by 3d").until(lambda: standin.stats()["batched"])
    running.signal_group(signal.SIGINT)
    assert "At the provider: 4 calls to gpt-4o-mini since" in running.ends(130).stderr
    assert not any(
        b"key-in-the-code" in path.read_bytes() for path in Path(".lazybridge").glob("store.db*") if path.is_file()
    )

    cli("cancel b")
    assert (standin.batches()[0]["state"], standin.stats()["files"]) == ("cancelled", 0)
    cli("export b -o out.jsonl")
    assert sorted(column("status")) == ["cancelled", "cancelled", "done", "done"]


def test_a_script_hands_its_calls_over_before_it_exits_and_only_the_key_can_delete_them(cli, standin, monkeypatch):
    script = "from lazybridge_worker import Agent; Agent('gpt-4o-mini').batch(['x', 'y'], name='b', by='8h')"
    standin.configure_batches(finishes=0)
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    assert [each["lines"] for each in standin.batches()] == [2]

    with monkeypatch.context() as without_key:
        without_key.delenv("OPENAI_API_KEY")
        with pytest.raises(UsageError, match=f"may still be running {standin.batches()[0]['id']}"):
            open_batch("b").delete()
    assert [each.state for each in open_batch("b").status().at_provider] == ["running"]
    open_batch("b").delete()
    assert (standin.batches()[0]["state"], standin.stats()["files"]) == ("cancelled", 0)
