"""Rate limits, with real workers against the stand-in. Speed is tested in virtual time."""

from lazybridge_worker import Agent, LLMEngine
from tests.support.waiting import wait_until

ROWS = [f"q{number}" for number in range(150)]
SLOW_DOWN = {"error": {"message": "Slow down"}}


def ask(**options):
    return Agent(LLMEngine("gpt-4o-mini", retry_delay=0.1, **options))


def test_a_batch_finishes_after_a_spell_of_429s(standin):
    standin.refuse(429, SLOW_DOWN)
    batch = ask().batch(ROWS, concurrency=20)
    wait_until(lambda: standin.stats()["refused"][429] >= 25)
    standin.recover()
    assert (batch.wait(60).done, standin.stats()["calls"]) == (150, 150)


def test_a_batch_finishes_under_a_fixed_window(standin):
    standin.configure(rps=30, window=2)
    assert ask().batch(ROWS).wait(60).done == 150
    bill = standin.stats()
    assert (bill["calls"], bill["refused"][429] > 0) == (150, True)


def test_a_wait_of_hours_does_not_outlive_its_batch(standin):
    standin.refuse(429, SLOW_DOWN, headers={"retry-after": "36000"})
    assert ask().batch(ROWS[:10], name="first").wait(60).state == "paused"
    standin.recover()
    assert ask().batch(ROWS[10:20], name="second").wait(60).done == 10
    assert ask().batch(ROWS[:10], name="first").wait(60).done == 10


def test_a_huge_row_that_is_turned_down_leaves_no_debt_under_a_stated_limit(standin):
    huge = "[[400]]" + "x" * 4_000_000
    status = ask().batch([huge, huge + "y", *ROWS[:10]], tpm=200_000).wait(60)
    assert (status.done, status.failed) == (10, 2)
