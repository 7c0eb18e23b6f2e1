"""A comparison's intervals hold the truth as often as they say, also on few rows and with no difference."""

import random
from functools import cache

import pytest

from lazybridge_worker.client.comparing import intervals
from lazybridge_worker.client.comparing.figures import Tally
from lazybridge_worker.client.comparing.intervals import Moments
from lazybridge_worker.client.comparing.rows import PairedRow, VariantRow
from lazybridge_worker.flow.values import Outcome

TRIALS = 400
LEAST_COVERAGE = 0.925  # 95%, less what so few trials leave to chance


@pytest.fixture(autouse=True)
def remembered_quantiles(monkeypatch):
    monkeypatch.setattr(intervals, "_beta_quantile", cache(intervals._beta_quantile))


def moments(values):
    return sum(map(Moments.of, values), Moments())


def coverage(interval_of, truth):
    draws = random.Random(1)
    found = (interval_of(draws) for _ in range(TRIALS))
    return sum(each.low <= truth <= each.high for each in found) / TRIALS


def figures(rows):
    tally = Tally(len(rows[0]), has_scorer=True)
    for scores in rows:
        tally.add(PairedRow({}, [VariantRow(1, "done", Outcome(), {}, score=score) for score in scores]))
    return [tally.figures(index, "", "", len(rows)) for index in range(1, len(rows[0]))]


def test_the_methods_give_their_textbook_values():
    exact = intervals.proportion(5, 20)
    assert (exact.low, exact.high) == pytest.approx((0.0866, 0.4910), abs=1e-4)
    assert intervals.proportion(0, 10).high == pytest.approx(1 - 0.025**0.1)
    assert intervals.proportion(500_000, 1_000_000).high == pytest.approx(0.5 + 1.96 * 0.0005, abs=1e-5)
    assert intervals.mcnemar(2, 10) == pytest.approx(2 * (1 + 12 + 66) / 2**12)
    # With its two added rows it has 11, whose squares add up to 92. Student's t for 8 degrees of freedom is 2.306.
    assert intervals.mean(moments(range(-4, 5)), 8).high == pytest.approx(2.306 * (92 / 8 / 11) ** 0.5, abs=1e-3)


@pytest.mark.parametrize("rows", [5, 20, 100])
def test_a_share_is_covered(rows):
    for share in 0.01, 0.3, 0.5, 0.95:

        def interval_of(draws, share=share):
            return intervals.proportion(sum(draws.random() < share for _ in range(rows)), rows)

        assert coverage(interval_of, share) >= LEAST_COVERAGE


@pytest.mark.parametrize("rows", [5, 20, 100])
def test_a_paired_difference_is_covered_however_few_rows_differ(rows):
    for gain, loss in (0, 0), (0.02, 0), (0.1, 0), (0.1, 0.1), (0.3, 0.1), (0.5, 0.4):

        def draw(draws, weights=(gain, loss, 1 - gain - loss)):
            return draws.choices([1, -1, 0], weights, k=rows)

        def of_shares(draws):
            drawn = draw(draws)
            return intervals.paired_proportions(drawn.count(1), drawn.count(-1), rows)

        def of_numbers(draws):
            return intervals.paired_mean(moments(each * draws.randint(1, 3) for each in draw(draws)), span=4)

        assert coverage(of_shares, gain - loss) >= LEAST_COVERAGE
        assert coverage(of_numbers, 2 * (gain - loss)) >= LEAST_COVERAGE


@pytest.mark.parametrize("rows", [5, 20, 60])
def test_a_mean_is_covered(rows):
    def grade(draws):
        return draws.choices([1, 4, 5], [0.1, 0.3, 0.6])[0]

    for draw, truth in (lambda draws: draws.gauss(0, 1), 0), (random.Random.random, 0.5), (grade, 4.3):

        def interval_of(draws, draw=draw):
            return intervals.mean(moments(draw(draws) for _ in range(rows)), 1)

        assert coverage(interval_of, truth) >= LEAST_COVERAGE


@pytest.mark.parametrize("score", [lambda draws: draws.random() < 0.5, lambda draws: draws.gauss(3, 1)])
@pytest.mark.parametrize(("rows", "variants"), [(4, 2), (12, 5)])
def test_of_variants_that_are_alike_one_is_seldom_called_better_or_worse(score, rows, variants):
    draws = random.Random(2)
    trials = (figures([[score(draws) for _ in range(variants)] for _ in range(rows)]) for _ in range(200))
    assert sum(any(each.verdict != "could be noise" for each in trial) for trial in trials) <= 0.05 * 200


@pytest.mark.parametrize("rows", [10, 20])
def test_a_rare_large_loss_is_allowed_for_beside_many_small_gains(rows):
    def interval_of(draws):
        return intervals.paired_mean(moments(draws.choices([-4, 0, 1], [0.1, 0.5, 0.4], k=rows)), span=4)

    assert coverage(interval_of, 0) >= LEAST_COVERAGE


def test_a_small_gain_on_every_row_is_no_noise_however_much_the_rows_differ():
    [gain] = figures([[1000.0 + 10 * row, 1005.0 + 10 * row] for row in range(30)])
    [loss] = figures([[-98.0 - row, -100.0 - row] for row in range(30)])
    assert (gain.verdict, loss.verdict) == ("more often better", "more often worse")


def test_a_variant_that_scores_nothing_has_bounds_too():
    [nothing] = figures([[0.5, 0.0]] * 10)
    assert nothing.score.low < nothing.score.value == 0 < nothing.score.high


def test_a_steady_gain_is_found_and_equal_scores_leave_room_for_doubt():
    [gain] = figures([[row % 4 + 1.0, row % 4 + 2.0] for row in range(20)])
    [none] = figures([[float(row), float(row)] for row in range(10)])
    assert (gain.verdict, none.verdict) == ("better", "could be noise")
    assert none.difference.low < 0 < none.difference.high
