"""Rate limits, in virtual time. `make bench ARGS=limiter` runs more cases of each kind."""

import asyncio
import random
from bisect import bisect_left
from itertools import pairwise

import pytest

from lazybridge_worker import codec
from lazybridge_worker.runtime.rate_limiter import PlaceInLine, RateLimiter
from lazybridge_worker.runtime.rate_state import RateState, Report
from tests.support.virtual_limits import (
    EPOCH,
    KINDS,
    TOKENS,
    Bucket,
    FixedWindow,
    Unlimited,
    World,
    measure,
    with_random_refusals,
    with_slow_refusals,
)

HUGE = 1_000_000  # the tokens in a row of 4 MB


def huge_at(number):
    return lambda row: HUGE if row == number else TOKENS


def most_within(seconds, times):
    return max(bisect_left(times, time + seconds) - index for index, time in enumerate(times))


@pytest.mark.parametrize(("case", "processes"), [(2, 1), (3, 3)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_limit_that_is_not_stated_is_found_and_found_again_after_a_spell(kind, case, processes):
    use, refused, recovery_seconds = measure(KINDS[kind][case], processes, seed=case)
    assert use >= 0.9
    assert refused < 0.1
    assert recovery_seconds <= 10


def test_a_quota_of_600_a_minute_is_used_in_every_minute():
    world = World(FixedWindow(10, 60), processes=2).run(360)
    assert min(world.use(start, start + 60) for start in range(0, 360, 60)) >= 0.9


@pytest.mark.parametrize("seconds", [0.5, 12, 100])
@pytest.mark.parametrize(("concurrency", "latency"), [(30, 1), (500, 2), (40, 20)])
def test_a_spell_leaves_no_limit_behind(concurrency, latency, seconds):
    world = World(Unlimited(), latency, 2, concurrency, spell=(30, 30 + seconds)).run(seconds + 100)
    assert world.recovery_seconds <= 10
    assert world.use(seconds + 40) > 0.9


def test_probes_go_out_every_few_seconds_however_long_the_refusals_last():
    world = World(Bucket(20, 1), processes=3, spell=(10, 1000)).run(400)
    assert 2 < max(later - earlier for earlier, later in pairwise(world.refused) if earlier > 10) < 4
    assert len(world.refused) < 400


@pytest.mark.parametrize("idle_seconds", [1, 60, 3600])
def test_a_new_batch_is_not_held_up_by_the_refusals_of_the_last(idle_seconds):
    last = World(Unlimited(), spell=(0, 1000)).run(130)
    start = last.now + idle_seconds
    world = World(Unlimited(), stored=last.stored, now=start, spell=(0, start)).run(start + 20)
    assert world.taken[0] < start + 3.5
    assert world.recovery_seconds <= 10


def test_a_limit_that_moves_is_followed():
    world = World(Bucket(200, 1), processes=2, concurrency=400).run(30)
    world.server = Bucket(10, 1)
    assert world.run(90).use(40) > 0.9
    assert sum(time > 45 for time in world.refused) < 45
    world.server = Bucket(200, 1)
    assert world.run(160).use(140) > 0.9


@pytest.mark.parametrize("server", [Unlimited, lambda: Bucket(5, 1)])
@pytest.mark.parametrize(("concurrency", "latency"), [(100, 1), (4, 10)])
def test_a_row_that_is_always_refused_does_not_slow_the_others(server, concurrency, latency):
    plain = World(server(), latency, 2, concurrency).run(300)
    spoiled = World(server(), latency, 2, concurrency, refuses=lambda row: row == 7).run(300)
    assert len(spoiled.taken) > 0.95 * len(plain.taken)


@pytest.mark.parametrize("share", [0.03, 0.1, 0.3])
@pytest.mark.parametrize(("server", "latency", "concurrency"), [(Unlimited, 5, 50), (lambda: Bucket(10, 1), 1, 100)])
def test_refusals_that_come_at_any_pace_do_not_keep_it_slow(share, server, latency, concurrency):
    use, refused = with_random_refusals(share, server(), latency, concurrency)
    assert use >= 0.8
    assert refused < 1.5 * share + 0.1


def test_a_limit_is_found_after_random_refusals_end():
    chance = random.Random(1)
    world = World(Unlimited(), 2, concurrency=30, refuses=lambda row: chance.random() < 0.3).run(100)
    assert world.stored["chance"]["share"]
    world.server, world.refuses = Bucket(5, 1), lambda row: False
    world.run(250).refused.clear()
    assert world.run(350).use(250) > 0.9
    assert len(world.refused) < 50


@pytest.mark.parametrize("kind", ["Token bucket, a second deep", "Cap on calls in flight"])
def test_a_limit_is_found_when_refusals_are_slow_to_come(kind):
    use, refused = with_slow_refusals(KINDS[kind][3 if "Cap" in kind else 2])
    assert use >= 0.9
    assert refused < 0.1


def test_two_spells_are_not_taken_for_a_quota():
    world = World(Bucket(20, 1), spell=(40, 60)).run(70)
    world.spell = 75, 100
    assert world.run(130).recovery_seconds <= 10


@pytest.mark.parametrize("tpm", [None, 600_000, 6_000_000])
def test_a_huge_row_that_is_refused_holds_up_no_other(tpm):
    world = World(Bucket(10, 10, lambda tokens: tokens), processes=2, tpm=tpm, estimate=huge_at(300)).run(200)
    assert world.use(30) > 0.9


def test_others_overtake_a_huge_row_that_is_taken_and_pay_its_tokens_off():
    world = World(Unlimited(), processes=2, tpm=600_000, estimate=huge_at(150)).run(400)
    assert 150 in world.taken_rows
    assert max(later - earlier for earlier, later in pairwise(world.taken)) < 1.5
    assert HUGE + TOKENS * len(world.taken) == pytest.approx(4_000_000, rel=0.01)


@pytest.mark.parametrize("processes", [1, 4])
def test_stated_limits_are_used_and_hold_over_all_processes(processes):
    requests = World(Unlimited(), 0.5, processes, rpm=3000, spell=(70, 80)).run(200)
    assert most_within(60, requests.taken) == pytest.approx(3000, abs=10)
    tokens = World(Unlimited(), 0.5, processes, tpm=120_000).run(200)
    assert most_within(60, tokens.taken) == pytest.approx(120, abs=1)


@pytest.mark.parametrize("used", [200, 5000, 30_000])
def test_wrong_estimates_are_made_up_for(used):
    world = World(Unlimited(), processes=2, tpm=600_000, tokens=lambda row: used).run(300)
    assert used * sum(time > 100 for time in world.taken) == pytest.approx(2_000_000, rel=0.1)


def test_a_refused_calls_estimate_is_refunded():
    world = World(Unlimited(), tpm=60_000, estimate=lambda row: 50_000, refuses=lambda row: row == 0, concurrency=5)
    assert world.run(5).taken


def test_with_no_limit_stated_or_met_the_store_is_never_asked():
    world = World(Unlimited(), processes=2).run(20)
    assert (world.transactions, world.use() > 0.95) == (0, True)


def test_a_cap_is_not_filled_for_ever_by_calls_that_hang_or_a_process_that_died():
    state = RateState(needed_at=EPOCH, paced_at=EPOCH)
    state.cap.most = state.cap.known = 4
    assert not state.grant(EPOCH, Report("a", [0], in_flight=4), None, None).granted
    assert not state.grant(EPOCH + 1, Report("b", [0] * 9), None, None).granted
    assert len(state.grant(EPOCH + 6, Report("b", [0] * 9), None, None).granted) == 4
    assert len(state.grant(EPOCH + 17, Report("b", [0] * 9, in_flight=4), None, None).granted) == 1


def test_stored_state_is_json_and_survives_fields_of_other_releases():
    stored = codec.loads(codec.dumps(World(Bucket(5, 1)).run(20).stored))
    released = {"free_at": EPOCH + 9000, "learned": 1 / 60, "told_rpm": 20, "retry_at": 0, "sent": 3, "refused": 3}
    assert RateState.load(stored | released | {"pace": stored["pace"] | {"later": 1}}) == RateState.load(stored)
    assert RateState.load(stored).pace.is_limited
    assert RateState.load(released) == RateState()


def test_a_call_that_gives_up_while_the_store_is_asked_is_refunded():
    async def run():
        stored, permits = [None], [asyncio.Future(), asyncio.Future()]

        async def share(name, edit):
            permits[0].cancel()
            stored[0], answer = edit(stored[0], EPOCH)
            return answer

        limiter = RateLimiter("model", None, 60, share)
        limiter._wake = limiter._keep_asking  # this loop stands in for the shared one
        for permit in permits:
            limiter.join(PlaceInLine("key", TOKENS), permit)
        await asyncio.wait_for(permits[1], 5)
        return limiter.waiting

    assert asyncio.run(run()) == []
