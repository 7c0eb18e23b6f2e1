"""The pure decisions behind `by=`, on a clock that the tests move."""

import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from pytest import approx

from lazybridge_worker import Agent, LLMEngine, UsageError
from lazybridge_worker.runtime.deadlines import pacing, spending
from lazybridge_worker.runtime.deadlines.deadline import BatchDeadline, moment_of
from lazybridge_worker.runtime.deadlines.pacing import Rate, Work
from lazybridge_worker.runtime.deadlines.rounds import model_calls_of, rounds_of
from lazybridge_worker.runtime.deadlines.splitting import Load, Room, count_fitting
from lazybridge_worker.runtime.evidence import Evidence

HOUR = 3600
NOON = datetime(2031, 3, 8, 17, tzinfo=UTC).timestamp()  # in New York, the day before its clocks go forward


@pytest.fixture
def new_york():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("by", "hours"),
    [
        ("12h", 12),
        (" 3D ", 72),
        ("1h 30m", 1.5),
        ("1800s", 0.5),
        ("13:30", 1.5),
        ("8:00", 19),
        ("12:00", 23),
        ("2031-03-08 18:00", 6),
        ("2031-03-08T18:00:00Z", 1),
        (timedelta(days=1), 24),
        (datetime(2031, 3, 8, 14), 2),
        (datetime(2031, 3, 8, 20, tzinfo=UTC), 3),
    ],
    ids=str,
)
def test_a_deadline_is_read_in_local_time(new_york, by, hours):
    assert moment_of(by, NOON) == NOON + hours * HOUR


@pytest.mark.parametrize(
    "by", ["", "12", "h", "-1h", "1y", "25:00", "8am", "2031-03-09", "2031-13-01 08:00", "9999w", 60, timedelta.max]
)
def test_anything_else_is_refused_with_the_forms_that_work(by):
    with pytest.raises(UsageError, match="such as 08:00"):
        moment_of(by, NOON)


def paced(seconds, work, rate):
    deadline = BatchDeadline(NOON + seconds, set_at=NOON)
    deadline.live_from = pacing.live_from(deadline, work, rate)
    return deadline


@pytest.mark.parametrize("seconds", [60, HOUR, 72 * HOUR])
@pytest.mark.parametrize(("rows", "rounds"), [(10, 1), (100, 4), (50_000, 3)])
@pytest.mark.parametrize("rate", [Rate(100, 2), Rate(1000, 8, rpm=5000)], ids=["concurrency", "rpm"])
def test_a_provider_that_never_finishes_makes_no_batch_late_that_live_calls_could_finish(seconds, rows, rounds, rate):
    now, cancelling = NOON, min(600, seconds / 6)
    for left in range(rounds, 0, -1):
        deadline, sealed_at = paced(seconds, Work(left, rows * left), rate), now
        if pacing.has_time(deadline, now, left):
            while not pacing.is_overdue(deadline, now, sealed_at, left):
                now += seconds / 5000
            now += cancelling
        now += pacing.live_seconds(Work(1, rows), rate)
    assert now - NOON <= max(seconds, pacing.live_seconds(Work(rounds, rows * rounds), rate) + 1e-3)


def test_rounds_share_the_time_and_a_quick_one_leaves_its_share_to_the_rest():
    deadline = paced(12 * HOUR, Work(3, 3000), Rate(100, 10))
    assert deadline.live_from == NOON + 12 * HOUR - 900 - 1.5 * 300
    assert pacing.share(deadline, NOON, 3) == approx(3.88 * HOUR, rel=0.01)
    assert pacing.share(deadline, NOON + 60, 2) == approx(5.8 * HOUR, rel=0.01)


def test_polling_starts_within_seconds_and_backs_off():
    polls = [0.0]
    while polls[-1] < 24 * HOUR:
        polls.append(polls[-1] + pacing.poll_seconds(polls[-1]))
    assert (polls[1], polls[-1] - polls[-2]) == (1, approx(60))
    assert len(polls) < 1500


@pytest.mark.parametrize(
    ("limits", "count"), [(Load(), 9), (Load(lines=4), 4), (Load(bytes=25, tokens=900), 2), (Load(dollars=0.4), 0)]
)
def test_a_submission_is_within_every_limit(limits, count):
    assert count_fitting([Load(1, 10, 100, 0.5)] * 9, limits) == count


def test_a_stated_limit_on_tokens_is_kept_to_at_once():
    room = Room().after_full_queue(NOON, 5000, 0, 1000, "full")
    assert (room.limits(50_000, 10**6, 0).tokens, room.closed_until) == (900, 0)
    assert room.after_success(900).tokens == 900


def test_a_queue_that_others_fill_is_waited_for_longer_each_time_and_its_room_comes_back():
    room, now, tokens = Room(), NOON, 800
    for _ in range(9):
        room = room.after_full_queue(now, tokens, 0, 1000, "full")
        wait, now, tokens = room.closed_until - now, room.closed_until, room.tokens
    assert (tokens, wait > 2) == (1, True)
    for _ in range(10):
        room = room.after_success(room.tokens)
    assert (room.tokens, room.trouble) == (900, "")


def test_rounds_follow_the_shape_of_the_flow():
    a, b, c, d = (Agent(LLMEngine("gpt-5-mini", system=name), name=name) for name in "abcd")

    def rounds(composition):
        flow = composition.flow
        return {each.engine.system: rounds_of(flow).from_call(each, each).rounds for each in model_calls_of(flow)}

    assert rounds(Agent.chain(a, str.strip, b, c)) == {"a": 3, "b": 2, "c": 1}
    assert rounds(Agent.chain(a, Agent.parallel(b, c), d)) == {"a": 3, "b": 2, "c": 2, "d": 1}
    assert rounds(Agent.chain(a, b, verify=c)) == {"a": 4, "b": 3, "c": 2}
    assert rounds_of(Agent.chain(Agent.sample(a, 5), b).flow).whole == Work(2, 6)


def test_a_budgets_live_rows_are_from_all_over_the_input_and_only_if_it_could_run_out():
    line = SimpleNamespace(input_cost=0.001, usual_cost=0.002, most_cost=0.01)

    def samples(max_cost):
        batch = SimpleNamespace(selected=1000, max_cost=max_cost, spent=0)
        return [row for row in range(1, 1001) if spending.is_sample(batch, row, line, Evidence(), 1)]

    assert samples(5) == list(range(100, 1001, 100))
    assert samples(11) == samples(None) == []


def test_a_line_reserves_more_than_the_dearest_call_however_many_were_cheap():
    line, evidence = SimpleNamespace(input_cost=0.001, usual_cost=0.002, most_cost=None), Evidence()
    for cost in [0.1] + [0.004] * 10_000:
        evidence.note_cost(cost)
    assert spending.reserve(line, evidence, discount=0.5) == approx(0.06)
