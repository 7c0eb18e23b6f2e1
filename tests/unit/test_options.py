"""Annotations are the rules for options."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest

from lazybridge_worker.errors import PlanCompileError
from lazybridge_worker.options import Count, Positive, checked


@dataclass
class Part:
    size: int


@checked(PlanCompileError)
def build(tries: Count, *rest: object, timeout: Positive | None = None, part: Part | None = None, then: Callable = str):
    return tries, rest, timeout, part


def test_good_options_arrive_as_they_were_given():
    part = Part(1)
    built = build(1, "more", timeout=2, part=part)
    assert built == (1, ("more",), 2, part)
    assert (type(built[2]), built[3] is part) == (int, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tries": True}, "build's tries is True. It must be a whole number above 0."),
        ({"timeout": "1"}, "build's timeout is '1'. It must be a number above 0."),
        ({"part": {"size": 1}}, "build's part is {'size': 1}. It must be an instance of Part."),
        ({"then": 3}, "build's then is 3. It must be callable."),
        ({"timout": 1}, "timout= is not an option of build. Did you mean timeout=?"),
        ({"colour": 1}, "colour= is not an option of build. Its options are: tries, timeout, part, then."),
    ],
)
def test_a_bad_option_is_refused_by_name(options, message):
    with pytest.raises(PlanCompileError) as caught:
        build(**{"tries": 1} | options)
    assert str(caught.value) == message
