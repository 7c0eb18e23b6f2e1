"""Confidence intervals that keep their coverage on few rows, and on rows that hardly differ."""

from dataclasses import dataclass
from math import exp, inf, lgamma, log, log1p, sqrt
from statistics import NormalDist

ALPHA = 0.05
MOST_TERMS = 10_000  # a continued fraction needs about the square root of the number of rows


@dataclass(frozen=True)
class Interval:
    """An estimate with its bounds."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


@dataclass(frozen=True)
class Moments:
    """All that an interval needs of some numbers. Two are added as Chan, Golub and LeVeque do."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # of the distances from the mean
    least: float = inf
    most: float = -inf

    @staticmethod
    def of(value: float, count: int = 1) -> "Moments":
        return Moments(count, value, 0.0, value, value) if count else Moments()

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.count and other.count):
            return self if self.count else other
        count, gap = self.count + other.count, other.mean - self.mean
        mean = self.mean + gap * other.count / count
        squares = self.squares + other.squares + gap * gap * self.count * other.count / count
        return Moments(count, mean, squares, min(self.least, other.least), max(self.most, other.most))

    def shifted(self, by: float) -> "Moments":
        return Moments(self.count, self.mean + by, self.squares, self.least + by, self.most + by)


def proportion(hits: int, rows: int) -> Interval:
    """Clopper and Pearson's exact interval."""
    low = _beta_quantile(ALPHA / 2, hits, rows - hits + 1) if hits else 0.0
    high = _beta_quantile(1 - ALPHA / 2, hits + 1, rows - hits) if hits < rows else 1.0
    return Interval(hits / rows, low, high)


def paired_proportions(gains: int, losses: int, rows: int, alpha: float = ALPHA) -> Interval:
    """Bonett and Price's adjusted Wald interval, which adds one gain and one loss."""
    up, down = (gains + 1) / (rows + 2), (losses + 1) / (rows + 2)
    half = NormalDist().inv_cdf(1 - alpha / 2) * sqrt((up + down - (up - down) ** 2) / (rows + 2))
    return Interval((gains - losses) / rows, max(-1.0, up - down - half), min(1.0, up - down + half))


def mcnemar(gains: int, losses: int) -> float:
    """The two-sided p-value of McNemar's exact test."""
    fewer, more = sorted((gains, losses))
    return min(1.0, 2 * _beta(0.5, more, fewer + 1)) if more else 1.0


def mean(values: Moments, span: float) -> Interval:
    """Student's t, with one more row at each end of the range, which takes in 0.

    Without those it is too narrow where most rows are equal, or where a few bad ones have not been drawn.
    If all are 0, the range is the `span` of the other variants' scores, on either side.
    """
    low, high = min(0.0, values.least), max(0.0, values.most)
    return _student(values, low, high, ALPHA) if low < high else _student(values, -span, span, ALPHA)


def paired_mean(differences: Moments, span: float, alpha: float = ALPHA) -> Interval:
    """The paired t interval, with Bonett and Price's added gain and loss, each as large as the scores' `span`."""
    largest = max(span, -differences.least, differences.most)
    return _student(differences, -largest, largest, alpha)


def _student(values: Moments, low: float, high: float, alpha: float) -> Interval:
    padded = values + Moments.of(low) + Moments.of(high)
    freedom = max(1, values.count - 1)  # the added rows bring none
    share = _beta_quantile(1 - alpha, 0.5, freedom / 2)  # t² / (t² + freedom) has this beta distribution
    half = sqrt(share / (1 - share) * padded.squares / padded.count)
    return Interval(values.mean, padded.mean - half, padded.mean + half)


def _beta_quantile(probability: float, a: float, b: float) -> float:
    low, high = 0.0, 1.0
    for _ in range(44):
        middle = (low + high) / 2
        low, high = (middle, high) if _beta(middle, a, b) < probability else (low, middle)
    return (low + high) / 2


def _beta(x: float, a: float, b: float) -> float:
    """The regularised incomplete beta function, by Lentz's method for its continued fraction."""
    if x > (a + 1) / (a + b + 2):
        return 1 - _beta(1 - x, b, a)
    fraction, c, d = 1.0, 1.0, 0.0
    for index in range(1, MOST_TERMS):
        m = index // 2
        term = (-(a + m) * (a + b + m) if index % 2 else m * (b - m)) * x / ((a + index - 1) * (a + index))
        c, d = (1 + term / c) or 1e-30, 1 / ((1 + term * d) or 1e-30)
        fraction *= c * d
        if abs(c * d - 1) < 1e-13:
            break
    return exp(lgamma(a + b) - lgamma(a) - lgamma(b) + a * log(x) + b * log1p(-x)) / a / fraction
