"""What Agent.map and Agent.sample repeat, and the stages that go with them: keep and majority."""

import json
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from lazybridge_worker.agents.functions import function_stage, picks_an_item
from lazybridge_worker.agents.lowering import StageLike, is_agent, lower, validated
from lazybridge_worker.agents.running import Awaited
from lazybridge_worker.errors import PlanCompileError, Skip
from lazybridge_worker.flow.mapping import Keep
from lazybridge_worker.flow.node import Node
from lazybridge_worker.flow.payloads import written
from lazybridge_worker.flow.shapes import Named
from lazybridge_worker.options import Frozen


def repeated(stage: StageLike) -> Node:
    """The steps of a chain or a pipeline with no name of its own are the item's steps, with nothing between."""
    name, node, has_own_name = lower(stage)
    return node if name in ("chain", "pipeline") and not has_own_name and node.labels() else Named(name, node)


def truth_test(test: StageLike, asker: str) -> Node:
    """A node that answers `true` or `false`."""
    lowered = lower(test)
    if not is_agent(test):
        return function_stage(test, as_truth=True)
    if getattr(test, "output", str) in (str, None):
        return validated(lowered.node, bool)
    if getattr(test, "output", None) is bool:
        return lowered.node
    raise PlanCompileError(
        f"{asker} needs true or false, but '{lowered.name}' has another output type. "
        "Give it output=bool, or chain it to a function that decides."
    )


class Filter(Frozen, Awaited):
    """What `keep` returns."""

    def __init__(self, test: StageLike, name: str | None) -> None:
        self._set_name(name, lower(test).name)
        self.node = Keep(truth_test(test, "keep()"), self.name)
        self._freeze()


def keep(test: StageLike, *, name: str | None = None) -> Filter:
    """A stage that passes on what it is given if the test is true of it, and otherwise drops the item or the row.

    The test is a function, which takes what any stage's does, or an agent, which is asked for true or false.
    """
    return Filter(test, name)


@picks_an_item
def majority(answers: list[Any]) -> Any:
    """The commonest answer, or of several the one that came first. Typed answers count by value, text once stripped."""
    if not answers:
        raise Skip("There are no answers to vote on.")
    votes = defaultdict(list)
    for answer in answers:
        text, kind = written(answer)
        votes[_ballot(json.loads(text or "null")) if kind else text.strip()].append(answer)
    return max(votes.values(), key=len)[0]


def _ballot(value: Any) -> Hashable:
    """Equal for JSON values that are: the order of fields does not count, 1 is 1.0, and true is not 1."""
    if isinstance(value, dict):
        return frozenset((name, _ballot(each)) for name, each in value.items())
    if isinstance(value, list):
        return list, *map(_ballot, value)
    return (bool, value) if isinstance(value, bool) else value
