"""Where the parts of the chart of score against cost go."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from lazybridge_worker.client.comparing.comparison import Comparison

WIDTH, HEIGHT = 440, 250
LEFT, RIGHT, TOP, BOTTOM = 52, WIDTH - 28, 14, HEIGHT - 44
LINE = 15  # the height of a label
LETTER = 7  # and about the width of each of its characters
LONGEST_LABEL = 22


class Point(NamedTuple):
    variant: int
    name: str
    cost: float  # of a thousand rows
    score: float
    low: float
    high: float


class Axis:
    """Round ticks that cover some values, and where a value lies between two pixels."""

    def __init__(self, least: float, most: float, start: float, end: float) -> None:
        rough = (most - least if not math.isclose(least, most) else abs(most) or 1) / 5
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(each * power for each in (1, 2, 5, 10) if each * power >= rough * 0.999)
        first, last = math.floor(round(least / step, 9)), math.ceil(round(most / step, 9))
        self.ticks = [number * step for number in range(first - (first == last != 0), last + 1 + (first == last == 0))]
        self._start, self._end = start, end

    def at(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self._start + share * (self._end - self._start), 1)


class Label(NamedTuple):
    x: float  # of its left end
    y: float
    width: float


class Chart:
    width, height, left, right, top, bottom = WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM
    longest_label = LONGEST_LABEL

    def __init__(self, points: Sequence[Point]) -> None:
        self.points = points
        self.cost = Axis(0, max(point.cost for point in points) * 1.05, LEFT, RIGHT)
        self.score = Axis(min(point.low for point in points), max(point.high for point in points), BOTTOM, TOP)
        self.labels: list[Label] = []
        for point in points:
            self.labels.append(self._label(point))

    def _label(self, point: Point) -> Label:
        """Beside its point, and below any label that it would cover."""
        x, y, width = (
            self.cost.at(point.cost) + 10,
            self.score.at(point.score) + 4,
            LETTER * min(len(point.name), LONGEST_LABEL),
        )
        x = x if x + width < WIDTH else x - 20 - width
        for other in sorted(self.labels, key=lambda label: label.y):
            if abs(other.y - y) < LINE and other.x - width < x < other.x + other.width:
                y = other.y + LINE
        return Label(x, y, width)


def chart_of(comparison: Comparison) -> Chart | None:
    """With no scorer it shows agreement with the first variant. A variant whose price is unknown is left out."""
    points = []
    for index, variant in enumerate(comparison.variants):
        score = variant.score if comparison.has_scorer else variant.agreement
        if variant.cost_per_row is None:
            continue
        if score:
            points.append(Point(index, variant.name, 1000 * variant.cost_per_row, score.value, score.low, score.high))
        elif not (index or comparison.has_scorer):
            points.append(Point(index, variant.name, 1000 * variant.cost_per_row, 1, 1, 1))
    return Chart(points) if points else None
