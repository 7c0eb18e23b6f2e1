"""Rate limits, on a simulated clock."""

import pytest

from lazybridge_worker.runtime.meter import Meter, Report

TICK = 0.04


def simulate(allowed, seconds, burst=0, workers=3, rpm=None, tpm=None, tokens=100):
    """(accepted, refused), when workers that always have calls waiting share a meter.

    The provider allows `allowed(time)` requests a second, and saves up to one second's worth.
    """
    meter, allowance = Meter(), max(1, allowed(0))
    accepted = min(burst, allowance)
    refused, allowance = burst - accepted, allowance - accepted
    reports = [Report(sent=burst // workers, refused=refused // workers) for _ in range(workers)]
    for tick in range(round(seconds / TICK) * workers):
        now, worker = tick * TICK / workers, tick % workers
        allowance = min(max(1, allowed(now)), allowance + allowed(now) * TICK / workers)
        reports[worker].wanted = [tokens] * 300
        sent = meter.grant(1000 + now, reports[worker], rpm, tpm)
        through = min(sent, int(allowance))
        allowance, accepted, refused = allowance - through, accepted + through, refused + sent - through
        reports[worker] = Report(refused=sent - through, retry_after_seconds=1)
    return accepted, refused


def test_a_stated_limit_is_used_and_not_passed():
    assert simulate(lambda _: 200, 60, rpm=11_700) == (pytest.approx(11_700, abs=30), 0)
    assert simulate(lambda _: 200, 60, tpm=60_000, tokens=500) == (pytest.approx(120, abs=1), 0)


def test_tokens_beyond_the_estimate_are_made_up_for():
    meter = Meter()
    assert meter.grant(1000, Report(wanted=[100]), None, 6000) == 1
    assert meter.grant(1005, Report(extra_tokens=900, wanted=[100]), None, 6000) == 0
    assert meter.grant(1010, Report(wanted=[100]), None, 6000) == 1


@pytest.mark.parametrize(("rate", "burst"), [(200, 1000), (1000, 2000), (20, 60)])
def test_an_unstated_limit_is_found_from_refusals(rate, burst):
    accepted, refused = simulate(lambda _: rate, 60, burst)
    assert accepted > 0.9 * 60 * rate
    assert refused < 0.1 * (accepted + refused)


def test_a_very_low_limit_is_found_too():
    accepted, refused = simulate(lambda _: 0.5, 600, 30)
    assert accepted > 0.6 * 300
    assert refused < 0.3 * accepted


def test_a_limit_that_is_lifted_is_found_again():
    before, _ = simulate(lambda now: 10 if now < 20 else 1000, 90, 100)
    after, _ = simulate(lambda now: 10 if now < 20 else 1000, 100, 100)
    assert after - before > 0.9 * 10 * 1000


def test_a_limit_in_the_headers_is_taken_at_once():
    meter = Meter()
    meter.grant(1000, Report(sent=500, refused=20, rpm=600), None, None)
    assert sum(meter.grant(1001 + tick / 10, Report(wanted=[1] * 100), None, None) for tick in range(100)) <= 102
