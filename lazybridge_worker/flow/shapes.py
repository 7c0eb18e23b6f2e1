"""The shapes of control: a named step, a sequence, a fan-out, a branch, and a graph with jumps."""

import json
from collections import Counter
from collections.abc import Generator, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from lazybridge_worker.flow.arguments import in_order
from lazybridge_worker.flow.data import NamedValues, SeenFailure
from lazybridge_worker.flow.node import MAX_LINKS, Fork, GivenUp, Link, Node, Planning, Stage
from lazybridge_worker.flow.revising import StepTaken, revised
from lazybridge_worker.flow.scope import Scope, label_under
from lazybridge_worker.flow.values import Failure, Outcome, Prompt

END = "\tend"  # a route's answer that ends its graph


def announced(node: Node, scope: Scope, given: Prompt, name: str, outermost: bool = False) -> Planning:
    """Plan the node as the agent of that name, and tell the watchers when it starts and ends."""
    mark = scope.trail.mark()
    scope.emit("agent_start", name, agent=name, outermost=outermost, task=given.text, inputs=list(scope.setting.inputs))
    try:
        outcome = scope.trail.totalled((yield from node.plan(scope, given)), mark)
    except GivenUp as end:
        _announce_end(scope, name, outermost, end.outcome)
        raise
    _announce_end(scope, name, outermost, outcome)
    return outcome


def _announce_end(scope: Scope, name: str, outermost: bool, outcome: Outcome) -> None:
    error = outcome.failure and str(outcome.failure)
    skipped = {"skip_reason": outcome.skip_reason} if outcome.skip_reason else {}
    scope.emit(
        "agent_finish",
        name,
        agent=name,
        outermost=outermost,
        output=outcome.text,
        error=error,
        **outcome.usage._asdict(),
        **skipped,
    )


def passed_on(given: Prompt) -> Outcome:
    return Outcome(given.text, given.kind)


class Named(Node):
    """A step: its result is kept under its label. One that does not `nest` leaves its children's labels alone."""

    def __init__(self, name: str, body: Node, nest: bool = True) -> None:
        super().__init__(body, shape=[name, nest])
        self.name, self.body, self.nest = name, body, nest

    def plan(self, scope: Scope, given: Prompt, then: tuple[Link, ...] = ()) -> Planning:
        inner, mark = scope.enter(self.name), scope.trail.mark()
        label = inner.label
        if not self.nest:
            inner.names = scope.names
        if scope.setting.watchers:
            outcome = yield from announced(self.body, inner, given, self.name)
        elif then and isinstance(self.body, Stage):
            outcome = yield from self.body.plan(inner, given, then)
        else:
            outcome = scope.trail.totalled((yield from self.body.plan(inner, given)), mark)
        scope.trail.steps[label] = outcome
        return outcome

    def labels(self) -> list[str]:
        inner = self.body.labels()
        return [*(label_under(self.name, label) if self.nest else label for label in inner), self.name]


class Sequence(Node):
    """Each node is given the text of the one before. The first error ends it."""

    def __init__(self, *children: Node) -> None:
        super().__init__(*in_order(children))
        self._handed_on: tuple[object, list[tuple[Link, ...]]] = None, []  # where it was last planned

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        outcome, prompt, last = None, given, len(self.children) - 1
        stretches = self._stretches(scope, bool(given.schema))
        taken: list[StepTaken] = []
        for index, node in enumerate(self.children):
            if given.schema:
                prompt = replace(prompt, schema=given.schema if index == last else "")
            here = scope if index == last else scope.muted()
            if stretches[index] and isinstance(node, Named):
                outcome = yield from node.plan(here, prompt, stretches[index])
            else:
                outcome = yield from node.plan(here, prompt)
            if self.review_rounds:
                taken.append(StepTaken(node, prompt))
                outcome = yield from revised(taken, index, here, outcome)
            if outcome.error or index == last:
                break
            prompt = prompt.after(outcome, node.reads_context)
        return outcome or passed_on(given)

    def _stretches(self, scope: Scope, last_differs: bool) -> list[tuple[Link, ...]]:
        """For each step that is one stage, those like it that follow: their prompts need no planning."""
        place = scope.path, scope.names, scope.setting.queue, scope.setting.inside, last_differs
        known, stretches = self._handed_on
        if known != place:
            stretches, then = [()] * len(self.children), tuple[Link, ...]()
            for index in () if scope.setting.inside else reversed(range(len(stretches) - last_differs)):
                if isinstance(node := self.children[index], Named) and isinstance(node.body, Stage):
                    inner, stretches[index] = scope.enter(node.name), then
                    then = (Link(node.body, inner.path, inner.label, scope.setting.queue), *then[: MAX_LINKS - 2])
                else:
                    then = ()
            self._handed_on = place, stretches
        return stretches


def side_by_side(
    scope: Scope, work: Iterable[tuple[Node, Scope, Prompt]], limit: int | None
) -> Generator[Fork, Any, list[Outcome]]:
    """Plan each node on a lane of its own, and wait for them all."""
    lanes = [(node, lane.branch(), prompt) for node, lane, prompt in work]
    outcomes: list[Outcome] = yield Fork([node.plan(lane, prompt) for node, lane, prompt in lanes], limit)
    for _, lane, _ in lanes:
        scope.trail.merge(lane.trail)
    return outcomes


class Fan(Node):
    """Every branch is given the same prompt, and all finish even if one fails."""

    def __init__(self, *branches: Named, limit: int | None = None, fold: bool = True) -> None:
        super().__init__(*branches, shape=fold)
        self.branches, self.limit, self.fold = branches, limit, fold
        self.inputs = tuple(dict.fromkeys(name for branch in branches for name in branch.inputs))

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        muted = scope.muted()
        outcomes = yield from side_by_side(scope, ((branch, muted, given) for branch in self.branches), self.limit)
        error = first_of([outcome.error for outcome in outcomes if outcome.error])
        if not self.fold:
            return replace(outcomes[-1], error=error)
        return Outcome(folded(zip((branch.name for branch in self.branches), outcomes, strict=True)), error=error)


def first_of(errors: list[Failure]) -> Failure | None:
    """The first, standing for them all. A skip comes before any failure, since nothing of the row is wanted."""
    if not errors:
        return None
    if skip := next((error for error in errors if error.skipped), None):
        return skip
    redo = tuple(key for error in errors for key in error.redo)
    return errors[0]._replace(redo=redo, outage=any(error.outage for error in errors))


def folded(results: Iterable[tuple[str, Outcome]]) -> str:
    return "\n\n".join(
        f"[{name}]\n" + (f"(error) {outcome.error.message}" if outcome.error else outcome.text)
        for name, outcome in results
    )


class Branch(Node):
    """The router sees the inputs and the steps so far, and names the one branch that runs."""

    def __init__(self, name: str, router: Node, branches: Mapping[str, Node]) -> None:
        super().__init__(router, *branches.values(), shape=[name, list(branches)])
        self.role, self.router, self.branches = f"{name}.router", router, branches

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        prefix = label_under(scope.setting.frame, "")
        seen: NamedValues = {name: (text, "") for name, text in scope.setting.inputs.items()}
        for trail in reversed(list(scope.trail.lineage())):
            for label, step in trail.steps.items():
                if label.startswith(prefix):
                    seen[label.removeprefix(prefix)] = step.text, step.kind
        choice = yield from self.router.plan(scope.aside(self.role), Prompt("", data=seen))
        if choice.error:
            return choice
        if choice.guessed:
            choice = Outcome(next(iter(self.branches)))
        if choice.text not in self.branches:
            message = f"The router chose {choice.text!r}, but its branches are {', '.join(map(repr, self.branches))}."
            return Outcome.failed("UnknownBranch", message, label_under(scope.label, self.role), [choice.key])
        return (yield from self.branches[choice.text].plan(scope, given))


class ReadField(Node):
    """A route that makes no call: it answers with one field of the JSON that it is given."""

    def __init__(self, field: str) -> None:
        super().__init__(shape=field)
        self.field = field

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        yield from ()
        with suppress(ValueError, AttributeError):
            return Outcome(str(json.loads(given.text).get(self.field) or ""))
        return Outcome()


class GraphStep(NamedTuple):
    """One place in a graph."""

    name: str
    node: Node
    route: Node | None = None  # sees the node's outcome, and answers with a move's name, END, or nothing
    after: str | None = None  # where control goes once the chosen move has run, or if none is chosen
    routes_errors: bool = False


class Graph(Node):
    """Moves run in order, except where a route jumps."""

    def __init__(self, moves: list[GraphStep], max_iterations: int) -> None:
        nodes = in_order([move.node for move in moves])
        moves = [move._replace(node=node) for move, node in zip(moves, nodes, strict=True)]
        shape = [max_iterations, [[move.name, move.after, move.routes_errors, bool(move.route)] for move in moves]]
        super().__init__(*(node for move in moves for node in (move.node, move.route) if node), shape=shape)
        self.moves, self.max_iterations = moves, max_iterations
        self.indexes = {move.name: index for index, move in enumerate(moves)} | {END: len(moves)}

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        outcome, prompt, mark = passed_on(given), given, scope.trail.mark()
        visits: Counter[int] = Counter()
        taken: list[StepTaken] = []
        index, rejoin, done, last = 0, None, 0, len(self.moves) - 1
        while index <= last:
            if done == self.max_iterations:
                message = f"The plan ran {done} steps without ending. Check its routes, or raise max_iterations."
                redo = scope.trail.everything_since(mark)
                return replace(outcome, error=Outcome.failed("MaxIterationsExceeded", message, scope.label, redo).error)
            move = self.moves[index]
            done += 1
            visits[index] += 1
            here = (scope if index == last and not move.route else scope.muted()).again("visit", visits[index])
            outcome = yield from move.node.plan(here, replace(prompt, schema=given.schema if index == last else ""))
            if self.review_rounds:
                taken.append(StepTaken(move.node, prompt))
                outcome = yield from revised(taken, done - 1, here, outcome)
            if outcome.skip_reason:
                break
            target = ""
            if move.route and (move.routes_errors or not outcome.error):
                failure: SeenFailure | None = outcome.error[:3] if outcome.error else None
                seen = Prompt(outcome.text, outcome.key, outcome.kind, data=failure)
                choice = yield from move.route.plan(here.aside(f"{move.name}.route"), seen)
                if choice.error:
                    return choice
                target = choice.text if choice.text in self.indexes else ""
            if outcome.error and not target:
                break
            if outcome.error:
                scope.trail.went_past(f"step {move.name} failed")
            handed = Outcome(str(outcome.error)) if outcome.error else outcome
            prompt = prompt.after(handed, move.node.reads_context)
            following = target or move.after or rejoin
            index = self.indexes[following] if following else index + 1
            rejoin = move.after if target and target != move.after else None
        return outcome
