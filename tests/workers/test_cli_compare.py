"""`compare` as a command."""

import json
import signal
from pathlib import Path

import pytest

from lazybridge_worker import UsageError
from lazybridge_worker.cli.target import Target, followed
from tests.support.cli import CALL_COST, PATIENCE_SECONDS, PIPELINE, calls, open_gate, write_prompts
from tests.support.waiting import wait_until

pytest_plugins = ["tests.support.cli"]

VARIANTS = """
old = Agent.chain(model("work"), gate, model("careful"))
new = Agent.chain(model("work"), gate, model("quick"))


def is_quick(text):
    return text.startswith("quick")
"""


def test_a_killed_comparison_resumes_and_the_winner_repays_nothing(cli, standin):
    gate = PIPELINE.replace('text.startswith("wait")', '"wait" in text')
    Path("pipeline.py").write_text(gate + VARIANTS)
    write_prompts(*(f"wait {number}" for number in range(30)))
    line = "compare pipeline.py:old pipeline.py:new in.txt --score pipeline.py:is_quick --sample 10"
    killed = cli.start(line).until(lambda: len(calls()) == 10)
    for process in cli.left_behind():
        process.kill()
    killed.signal_group(signal.SIGKILL)
    open_gate()

    cli(f"{line} --detach -o report.html")
    wait_until(Path("report.html").exists, PATIENCE_SECONDS)
    found = json.loads(cli(f"{line} --json").stdout)
    new = found["variants"][1]
    assert (new["verdict"], new["better"], found["paid_calls"], standin.stats()["calls"]) == ("better", 10, 30, 30)
    assert new["projected_cost"] == pytest.approx(30 * 2 * CALL_COST)
    assert "WORK(WAIT" in Path("report.html").read_text()

    cli("run pipeline.py:new in.txt")
    assert (standin.stats()["calls"], standin.stats()["repeated"]) == (30 + 2 * 20, 0)


def test_a_comparison_is_one_target_that_can_be_stored_and_followed():
    text = "/cats vs dogs/p.py:old vs pkg.p:new scored by /cats vs dogs/s.py:right"
    target = Target.parse(text)
    assert (str(target), target.others, target.scorer.name) == (text, (Target("pkg.p", "new"),), "right")
    assert followed(text, lambda part: part.replace("/cats", "/birds")) == text.replace("/cats", "/birds")
    with pytest.raises(UsageError, match="Name each once"):
        Target.parse("p.py:old vs p.py:old").load()
