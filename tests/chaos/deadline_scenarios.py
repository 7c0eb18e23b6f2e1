"""Workers that die while their batch has calls at a provider. Whichever comes next must go on from there."""

from functools import partial

from lazybridge_worker import Agent, LLMEngine
from tests.chaos.rig import Findings, Scenario
from tests.support.fleet import PATIENCE_SECONDS
from tests.support.fleet_pipelines import numbered
from tests.support.waiting import wait_until

ROWS = 20
MOVES = ["creating", "created", "listing", "polling", "cancelling", "cancelled", "downloading", "deleting", "deleted"]

openai = Agent(LLMEngine("gpt-5-mini", system="a"), name="openai")
anthropic = Agent(LLMEngine("claude-haiku-4-5", system="a"), name="anthropic")


def add_worker(rig, pipeline, lag=1):
    rig.workers.append(rig.fleet.worker(f"{__name__}:{pipeline.name}", LAZYBRIDGE_BATCH_LAG=str(lag)))


def check(rig, batch, rows):
    status = batch.wait(PATIENCE_SECONDS)
    bill = rig.standin.stats()
    assert [result.output for result in batch.results()] == [f"a({row})" for row in rows]
    assert (bill["calls"], bill["repeated"], bill["files"], status.calls) == (len(rows), 0, 0, len(rows)), bill
    assert abs(status.cost_usd - bill["dollars"]) < 1e-9, (status.cost_usd, bill)
    return bill["batched"]


def kill_at_each_move(pipeline, moves, rig):
    add_worker(rig, pipeline)
    for move in moves:
        rows, is_slow = numbered(ROWS, move), move.startswith("cancel")
        rig.standin.reset()
        rig.standin.configure_batches(finishes=0.5 if is_slow else 1, lost_creates=int(move == "listing"))
        rig.standin.hold(move)
        batch = pipeline.batch(rows, name=move, by="3d", progress=False)
        if is_slow:
            wait_until(lambda: rig.billed, PATIENCE_SECONDS)
            batch.finish_by(None)
        rig.standin.wait_until_held(PATIENCE_SECONDS)
        rig.workers.pop().kill()
        rig.standin.release(drop=move.endswith("ing"))
        add_worker(rig, pipeline)
        assert check(rig, batch, rows) == (ROWS // 2 if is_slow else ROWS), move
    return Findings(0, 0, None)


def kill_while_collecting(rig):
    """Three workers share many submissions, and one is killed whenever another third has been booked."""
    rows = numbered(3000, "row " * 100)
    rig.standin.configure_batches(enqueued_tokens=70_000, cut_downloads=2, not_found=3)
    for _ in range(3):
        add_worker(rig, openai, lag=10)  # or the 404s would last long enough to pause it
    batch = openai.batch(rows, name="collected", by="3d", progress=False)
    for booked in 1, 1000:
        wait_until(lambda least=booked: batch.status().batched_calls >= least, PATIENCE_SECONDS)
        rig.workers.pop().kill()
    assert check(rig, batch, rows) == len(rows)
    return Findings(0, 0, None)


def share_lines(rig):
    """A second batch asks what the first has at the provider, and two workers serve both."""
    rows = numbered(600, "shared")
    rig.standin.configure_batches(finishes=0)
    for _ in range(2):
        add_worker(rig, openai)
    first = openai.batch(rows, name="first", by="3d", progress=False)
    wait_until(lambda: sum(each.calls for each in first.status().at_provider) == len(rows), PATIENCE_SECONDS)
    second = openai.batch(rows[::-1], name="second", by="3d", progress=False)
    wait_until(lambda: second.status().running == len(rows), PATIENCE_SECONDS)
    rig.standin.configure_batches(finishes=1)
    second.wait(PATIENCE_SECONDS)
    assert [result.output for result in second.results()] == [f"a({row})" for row in rows[::-1]]
    check(rig, first, rows)
    return Findings(0, 0, None)


DEADLINE_SCENARIOS = (
    Scenario("Two batches with the same lines", share_lines, is_quick=False),
    Scenario(
        "SIGKILL at each step of OpenAI batches",
        partial(kill_at_each_move, openai, ["uploading", "uploaded", *MOVES]),
        is_quick=False,
    ),
    Scenario("SIGKILL at each step of Claude batches", partial(kill_at_each_move, anthropic, MOVES), is_quick=False),
    Scenario("SIGKILL while collecting batches", kill_while_collecting, is_quick=False),
)
