"""The fault policy, on a simulated clock."""

import pytest

from lazybridge_worker.errors import AccountFault, PassingFault, RateLimited, Refusal
from lazybridge_worker.models import Usage
from lazybridge_worker.runtime.evidence import Evidence
from lazybridge_worker.runtime.faults import NO_TRIES, Circumstances, Fail, Park, Pause, Retry, decide

DOWN, BUSY = PassingFault("InternalServerError", "500"), RateLimited("429")
SILENT = PassingFault("APITimeoutError", "no answer", may_be_billed=True)
BROKEN_OFF = PassingFault("InternalServerError", "abort", usage=Usage(100, 50, 0.01, 1))


def keep_failing(fault, seconds_a_try=0.1, rows=1, others_succeed=False, **around):
    """The first decision other than to retry, and at which try, when that many of a thousand rows always fail."""
    now, evidence, tries = 1000.0, Evidence(), [NO_TRIES] * rows
    for count in range(1, 1000):
        began, now = now, now + seconds_a_try
        if others_succeed:
            evidence.note_answer(began)
        for row, earlier in enumerate(tries):
            tries[row] = earlier.after(fault, began, now, evidence.answered_at)
            evidence.note_fault(began, now, earlier.last_ended)
            given = Circumstances(**{"can_wait": True, "now": now, "evidence": evidence, "rows": 1000, **around})
            if not isinstance(decision := decide(fault, tries[row], given), Retry):
                return type(decision), count
        now += decision.seconds
    return Retry, count


@pytest.mark.parametrize(("seconds_a_try", "most_tries"), [(0.1, 18), (70, 3), (600, 2)])
def test_an_outage_is_noticed_however_slowly_its_faults_arrive(seconds_a_try, most_tries):
    for rows, ending in ((200, Pause), (2, Park)):
        ended, tries = keep_failing(DOWN, seconds_a_try, rows)
        assert ended is ending
        assert tries <= most_tries


@pytest.mark.parametrize(("fault", "tries"), [(DOWN, 21), (BUSY, 21), (SILENT, 3), (BROKEN_OFF, 3)])
def test_a_row_fails_after_its_retries_while_others_succeed(fault, tries):
    assert keep_failing(fault, rows=50, others_succeed=True) == (Fail, tries)


def test_a_stated_number_of_retries_holds_in_an_outage_but_not_for_429s():
    assert keep_failing(DOWN, rows=200, max_retries=1) == (Fail, 2)
    assert keep_failing(BUSY, rows=200, max_retries=1)[0] is Pause


@pytest.mark.parametrize(
    ("fault", "tries"),
    [
        (DOWN, 4),
        (BUSY, 4),
        (SILENT, 3),
        (RateLimited("daily", 86_400), 1),
        (Refusal("BadRequestError", "no"), 1),
        (AccountFault("AuthenticationError", "no", certain=True), 1),
    ],
)
def test_a_call_that_cannot_wait_is_never_parked_and_pauses_nothing(fault, tries):
    assert keep_failing(fault, rows=200, can_wait=False) == (Fail, tries)


def test_a_fallback_is_not_set_off_by_429s_while_the_server_answers():
    assert keep_failing(BUSY, others_succeed=True, can_wait=False) == (Fail, 21)
