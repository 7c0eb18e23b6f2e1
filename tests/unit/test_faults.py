"""What a worker does about passing faults, on a simulated clock."""

from types import SimpleNamespace

import pytest

from lazybridge_worker import Agent, Memory, PassingFault
from lazybridge_worker.agents import state
from lazybridge_worker.runtime import faults
from lazybridge_worker.testing import ScriptedModel


def keep_failing(monkeypatch, seconds_a_try, rows, others_succeed=False):
    """How it ends for rows, of a thousand, whose every try fails: "paused" or "failed", and after how many tries."""
    clock, engine, policy = [1000.0], ScriptedModel("x").replace(retry_delay=1), faults.Faults()
    monkeypatch.setattr(faults, "monotonic", lambda: clock[0])
    for earlier in range(100):
        began, clock[0] = clock[0], clock[0] + seconds_a_try
        if others_succeed:
            policy.answered(engine)
        for row in range(rows):
            failed = faults.Try(row, earlier, began, SimpleNamespace(total=1000, concurrency=100))
            try:
                policy.postpone(PassingFault("InternalServerError", "500"), engine, failed)
                return "failed", earlier + 1
            except faults.Postponed as postponed:
                if postponed.pause:
                    return "paused", earlier + 1
                backoff = postponed.seconds
        clock[0] += backoff
    return "never", 100


@pytest.mark.parametrize(("seconds_a_try", "most_tries"), [(0.1, 18), (70, 3), (600, 2)])
def test_an_outage_pauses_however_slowly_its_faults_arrive(monkeypatch, seconds_a_try, most_tries):
    for rows, ending in ((200, "paused"), (2, "failed")):
        ended, tries = keep_failing(monkeypatch, seconds_a_try, rows)
        assert ended == ending
        assert tries <= most_tries


def test_a_row_fails_after_its_retries_while_others_succeed(monkeypatch):
    assert keep_failing(monkeypatch, 0.1, 50, others_succeed=True) == ("failed", 21)


def test_programs_with_their_own_memories_do_not_share_a_queue_but_do_share_checkpoints(monkeypatch):
    mine = Agent("gpt-4o-mini", memory=Memory())
    monkeypatch.setattr(state, "THIS_PROGRAM", "another")
    theirs = Agent("gpt-4o-mini", memory=Memory())
    assert mine.flow.hash != theirs.flow.hash
    assert mine.node.signature == theirs.node.signature
