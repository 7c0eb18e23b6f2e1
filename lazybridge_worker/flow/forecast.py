"""Which stage follows which if all goes well, so that they can be sent as one chain before their inputs exist.

A forecast decides nothing. Its links have no path, and so no key: the run's planner gives each its key and its input
when the one before has ended, and ends the chain if it wants another call.
"""

from collections.abc import Iterator

from lazybridge_worker.flow.approval import Approval
from lazybridge_worker.flow.arguments import AfterSteps, Arguments
from lazybridge_worker.flow.history import Conversation, Recall, Transcript, Turn
from lazybridge_worker.flow.loops import Redraft
from lazybridge_worker.flow.mapping import Keep, Map
from lazybridge_worker.flow.node import Link, Node, Stage
from lazybridge_worker.flow.scope import PlanSetting, Scope
from lazybridge_worker.flow.shapes import Branch, Fan, Graph, Named, Sequence
from lazybridge_worker.flow.team import Team
from lazybridge_worker.flow.templates import ROLES, Bind, Frame, StepOr
from lazybridge_worker.flow.wrappers import Band, Fallback, Guarded, OnQueue, Then, Unsigned

# These run their children in order, under their own label. Any node that is not known here ends a chain.
IN_ORDER = (Sequence, Unsigned, Frame, AfterSteps, Arguments, Keep, Turn, Recall, Transcript)


class Forecast:
    def __init__(self, root: Node) -> None:
        self._next: dict[Link, Link | None] = {}
        self._first(root, Scope(PlanSetting()), None)

    def after(self, link: Link) -> Iterator[Link]:
        """It may never end, if a stage is used twice under one label."""
        following = self._next.get(link.pathless())
        while following:
            yield following
            following = self._next[following]

    def _first(self, node: Node, scope: Scope, then: Link | None) -> Link | None:
        """The node's first link, if it has just one. Notes what follows each of its stages, the last being `then`."""
        steps: list[tuple[Node | None, Scope]] = []  # that run one after another
        match node:
            case Stage():
                self._next[link := Link(node, "", scope.label, scope.setting.queue)] = then
                return link
            case Named():
                steps = [(node.body, scope.enter(node.name) if node.nest else scope)]
            case OnQueue():
                steps = [(node.body, scope.having(queue=node.queue))]
            case Band():
                writes = [(write.helper, scope.enter(name).aside(write.role)) for name, write in node.writes.items()]
                steps = [(node.body, scope), *writes]
            case _ if isinstance(node, IN_ORDER):
                steps = [(child, scope) for child in node.children]
            case Bind():
                parts = ((part, role) for role, parts in zip(ROLES, node.templates, strict=True) for part in parts)
                steps = [(part, scope.aside(role)) for part, role in parts if isinstance(part, Node)]
                steps.append((node.body, scope))
            case Guarded():
                steps = [(node.before, scope.aside("input_guard")), (node.body, scope)]
                steps.append((node.after, scope.aside("output_guard")))
            case Redraft():
                steps = [(node.body, scope), (node.check, scope.aside(node.role))]
            case Then():
                steps = [(node.body, scope), (None if node.in_band else node.helper, scope.aside(node.role))]
            case Fallback():
                self._first(node.other, scope.aside("fallback"), then)
                steps = [(node.body, scope)]
            case StepOr():
                self._first(node.other, scope, then)
            case Conversation() if node.unkeyed and node.key is None:
                steps = [(node.unkeyed, scope)]
            case Conversation():
                aside = scope.aside(node.role)
                steps = [(node.recall, aside), (node.body, scope), (node.write, aside)]
            case Branch():
                for branch in node.branches.values():
                    self._first(branch, scope, then)
                return self._first(node.router, scope.aside(node.role), None)
            case Approval():
                asking = self._first(node.ask, scope, then)
                return self._first(node.when, scope.aside("when"), None) if node.when else asking
            case Graph():
                return self._first_move(node, scope, then)
            case Team():
                deciding = self._first(node.coordinator, scope.aside("coordinator"), None)
                for member in node.members.values():
                    self._first(member, scope, deciding)
                return deciding
            case Fan() | Map():
                for lane in node.children:
                    self._first(lane, scope, None)
                return None
            case _:
                return None
        for step, place in reversed(steps):
            then = self._first(step, place, then) if step else then
        return then

    def _first_move(self, graph: Graph, scope: Scope, then: Link | None) -> Link | None:
        """A move between a route and its `after` may be one that was jumped to, and then the next is passed by."""
        moves = list(enumerate(graph.moves))
        rejoins = [range(index + 1, graph.indexes[move.after] - 1) for index, move in moves if move.after]
        for index, move in reversed(moves):
            if move.route:
                then = self._first(move.route, scope.aside(f"{move.name}.route"), None)
            elif any(index in passed for passed in rejoins):
                then = None
            then = self._first(move.node, scope, then)
        return then
