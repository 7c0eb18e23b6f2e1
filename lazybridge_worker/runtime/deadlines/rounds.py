"""How many rounds of model calls a row is likely to need from a stage on, by the flow's shape alone.

A loop keeps one round spare, so each further turn gets a share of what is left and the time never runs out.
"""

from collections.abc import Iterable
from functools import cache
from weakref import WeakKeyDictionary

from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.loops import Redraft, Verify
from lazybridge_worker.flow.mapping import ASSUMED_ITEMS, Map, Sample
from lazybridge_worker.flow.node import Inline, Node, Stage
from lazybridge_worker.flow.shapes import Branch, Fan
from lazybridge_worker.flow.team import Team
from lazybridge_worker.flow.tool_loop import ToolLoop
from lazybridge_worker.flow.wrappers import Fallback
from lazybridge_worker.runtime.deadlines.pacing import Work
from lazybridge_worker.runtime.stages import ModelCall
from lazybridge_worker.runtime.trackers import trackers_of

ONE_CALL = Work(1, 1)


def in_turn(works: Iterable[Work]) -> Work:
    return Work(*map(sum, zip(Work(), *works, strict=True)))


class Rounds:
    def __init__(self, flow: Flow) -> None:
        self.inner_stages: dict[Stage, list[ModelCall]] = {}  # those of the agents that each function refers to
        for stage in flow.stages:
            if stage.runs_user_code and not isinstance(stage, Inline):
                found = trackers_of(flow).of(stage).reach.findings.stand_ins  # type: ignore[arg-type]
                self.inner_stages[stage] = [each for each in found if isinstance(each, ModelCall)]
        self._after: dict[Stage, Work] = {}
        self._work = cache(self._count)
        for node in reversed(flow.nodes):  # children first, so that no recursion is deep
            self._work(node)
        self.whole = self._work(flow.node)
        waiting = [(flow.node, Work())]
        while waiting:
            node, after = waiting.pop()
            if isinstance(node, Stage):
                self._after[node] = max(after, self._after.get(node, after))
            waiting += self._followed(node, after)
        del self._work

    def from_call(self, call: Stage, of_stage: Stage) -> Work:
        """`of_stage` is the tool loop or function that the call is inside, or else the call itself."""
        if call in self._after:
            return in_turn([ONE_CALL, self._after[call]])
        spare = Work(max(1, len(self.inner_stages.get(of_stage, ())) - 1), 1)
        return in_turn([ONE_CALL, spare, self._after.get(of_stage, Work())])

    def _count(self, node: Node) -> Work:
        if isinstance(node, Stage) and not node.children:
            calls = 1 if node.model else len(self.inner_stages.get(node, ()))
            return Work(calls, calls)
        parts = list(map(self._work, node.children))
        if isinstance(node, Map):
            return parts[0]._replace(
                calls=parts[0].calls * (node.copies if isinstance(node, Sample) else ASSUMED_ITEMS)
            )
        if isinstance(node, Fan):
            return Work(max(part.rounds for part in parts), sum(part.calls for part in parts))
        if isinstance(node, Branch | ToolLoop | Team):
            return in_turn([parts[0], max(parts[1:], default=Work()), self._spare(node)])
        return parts[0] if isinstance(node, Fallback) else in_turn([*parts, self._spare(node)])

    def _spare(self, node: Node) -> Work:
        if isinstance(node, ToolLoop | Team):
            return self._work(node.children[0])
        if isinstance(node, Redraft) and node.attempts > 1 and self._work(node.body).rounds:
            return Work(1, 1 if isinstance(node, Verify) else 0)
        return Work()

    def _followed(self, node: Node, after: Work) -> list[tuple[Node, Work]]:
        """Its children, each with what comes after it."""
        if isinstance(node, Fan | Fallback):
            return [(child, after) for child in node.children]
        after = in_turn([after, self._spare(node)])
        if isinstance(node, Branch | ToolLoop | Team):
            first, *others = node.children
            longest = max(map(self._work, others), default=Work())
            return [(first, in_turn([longest, after])), *((child, after) for child in others)]
        followed = []
        for child in reversed(node.children):
            followed.append((child, after))
            after = in_turn([after, self._work(child)])
        return followed


_of_flows: WeakKeyDictionary[Flow, Rounds] = WeakKeyDictionary()


def rounds_of(flow: Flow) -> Rounds:
    if flow not in _of_flows:
        _of_flows[flow] = Rounds(flow)
    return _of_flows[flow]


def model_calls_of(flow: Flow) -> list[ModelCall]:
    """With those of the agents that its functions are seen to refer to."""
    inner = (each for stages in rounds_of(flow).inner_stages.values() for each in stages)
    return list(dict.fromkeys([*(stage for stage in flow.stages if isinstance(stage, ModelCall)), *inner]))
