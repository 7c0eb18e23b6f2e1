"""Giving the calls that a row's variants have in common one key, so that they are one call with one checkpoint."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from lazybridge_worker.flow.node import Link, Node, Stage, walk
from lazybridge_worker.flow.scope import Scope
from lazybridge_worker.flow.values import Outcome, Prompt

_NAMES = re.compile(r"\n[^\n\t]*")  # of the steps in a path. What is left says which round or item it is.

Circumstances = tuple[float | None, bool]  # the deadline, and whether there is a fallback


@dataclass
class Made:
    """The calls of one variant, or of all that have had their turn."""

    circumstances: dict[str, Circumstances] = field(default_factory=dict)  # by key
    paths: dict[str, str] = field(default_factory=dict)  # by what the call's key would be with no names
    outcomes: dict[str, Outcome] = field(default_factory=dict)


def used_once(root: Node) -> set[str]:
    counts = Counter(node.signature for node in walk(root) if isinstance(node, Stage))
    return {signature for signature, count in counts.items() if count == 1}


class VariantTurn:
    """One variant's calls on one row. The variants before it have ended, so its keys never depend on timing."""

    def __init__(self, name: str, earlier: Made, marks: Mapping[Stage, str], once: set[str]) -> None:
        """Only a stage that it uses `once` can be known under another name."""
        self.name, self.labels = name, dict[str, str]()  # of its calls, by key
        self._earlier, self._own, self._marks, self._once = earlier, Made(), marks, once

    def link(self, stage: Stage, scope: Scope, given: Prompt) -> Link:
        setting, earlier = scope.setting, self._earlier
        own = Link(stage, scope.path + self._marks.get(stage, ""), scope.label, setting.queue)
        nameless = own._replace(path=_NAMES.sub("", own.path)).key("", given)
        link, key, circumstances = own, own.key(setting.seed, given), (setting.deadline, setting.has_fallback)
        if key not in earlier.circumstances and stage.signature in self._once and nameless in earlier.paths:
            link = own._replace(path=earlier.paths[nameless])
            key = link.key(setting.seed, given)
        if key in self.labels or (key in earlier.circumstances and not self._may_share(key, circumstances, scope)):
            link = own._replace(path=f"{own.path}\tfor {self.name}")
            key = link.key(setting.seed, given)
        self.labels[key], self._own.circumstances[key] = link.label, circumstances
        self._own.paths[nameless] = min(link.path, self._own.paths.get(nameless, link.path))
        return link

    def end(self, outcomes: list[Outcome]) -> None:
        earlier, own = self._earlier, self._own
        earlier.circumstances, earlier.paths = own.circumstances | earlier.circumstances, own.paths | earlier.paths
        earlier.outcomes |= {outcome.key: outcome for outcome in outcomes}

    def _may_share(self, key: str, circumstances: Circumstances, scope: Scope) -> bool:
        outcome = self._earlier.outcomes.get(key)
        if outcome and outcome.failure:  # a shorter timeout, or a fallback's haste, may be to blame
            return self._earlier.circumstances[key] == circumstances
        last = next((trail.calls[-1] for trail in scope.trail.lineage() if trail.calls), None)
        return not (last and last.guessed and last.key not in self._earlier.outcomes)  # a dry run's guesses are alike
