import time
from functools import cache
from random import Random

import pytest

from lazybridge_worker.display.report.chart import Axis, Chart, Point
from lazybridge_worker.display.report.differences import excerpts


def marked(*texts, longest=1000):
    return [
        "".join(f"[{text}]" if differs else text for text, differs in each.pieces) for each in excerpts(texts, longest)
    ]


@pytest.mark.parametrize(
    "expected",
    [
        ["It is [18] dollars.", "It is [20] dollars."],
        ["18", "[It is] 18 [dollars]"],
        ["a[ ]b", "a[\n\n]b"],
        ["a b", "[ ]a b"],
        ["a b", "a b[\n]"],
        ["[one] two [three]", "[1] two three", "one two [3]"],
        ["same", "same"],
    ],
)
def test_only_what_differs_is_marked(expected):
    assert marked(*(text.replace("[", "").replace("]", "") for text in expected)) == expected


def test_as_many_words_as_can_be_are_left_unmarked():
    @cache
    def most(old, new):
        if not (old and new):
            return 0
        return 1 + most(old[1:], new[1:]) if old[0] == new[0] else max(most(old[1:], new), most(old, new[1:]))

    random = Random(1)
    for _ in range(300):
        old, new = ("".join(random.choices("abc", k=random.randint(1, 12))) for _ in range(2))
        shown = excerpts([" ".join(old), " ".join(new)], 100)
        kept = ["".join(text for text, differs in each.pieces if not differs).replace(" ", "") for each in shown]
        assert kept[0] == kept[1] and len(kept[0]) == most(old, new)


def test_long_texts_are_shown_where_they_part_and_their_cut_is_not_marked():
    start, end = "word " * 5000, " ".join(map(str, range(5000)))
    old, new = excerpts([f"{start}yes {end}", f"{start}not at all {end}"], 200)
    assert [text for each in (old, new) for text, differs in each.pieces if differs] == ["yes", "not at all"]
    assert old.before + sum(len(text) for text, _ in old.pieces) + old.after == len(f"{start}yes {end}")


def test_long_and_repetitive_texts_are_compared_quickly():
    began = time.process_time()
    for old, new in ("a b " * 10**6, "b a a " * 10**6), (" " * 10**6, "." * 10**6), (".," * 10**6, ",,." * 10**6):
        assert all(sum(len(text) for text, _ in each.pieces) == 4000 for each in excerpts([old, new], 4000))
    assert time.process_time() - began < 2


@pytest.mark.parametrize("span", [(0, 0), (1, 1), (-3, -3), (0.517, 0.715), (-2e9, 5e9), (0, 3e-7), (0.3, 0.1 + 0.2)])
def test_an_axis_covers_its_values(span):
    axis = Axis(*span, 0, 100)
    assert 2 <= len(axis.ticks) <= 7 and all(0 <= axis.at(value) <= 100 for value in span)


def test_the_labels_of_equal_points_do_not_cover_each_other():
    labels = Chart([Point(index, "name", 1, 0.5, 0.4, 0.6) for index in range(3)]).labels
    assert labels[0].y + 12 < labels[1].y < labels[2].y - 12
