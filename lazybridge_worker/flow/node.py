"""The two things that a node can ask of the planner, a call and a fork, and the leaf that makes calls.

A node's `plan` is a generator with no effects: given the same outcomes it asks for the same calls. That is all
that resuming needs.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from lazybridge_worker.codec import digest
from lazybridge_worker.errors import PlanCompileError
from lazybridge_worker.flow.scope import DEFAULT_QUEUE, Scope
from lazybridge_worker.flow.values import Outcome, Prompt

KEY_DIGITS = len(digest())
MAX_DEPTH = 400  # nodes; a plain chain or parallel inside another adds two
MAX_LINKS = 16  # each message carries the rest of its chain, so a long one goes in stretches
MOST_ITEMS = 250_000  # in one run, over all its lists: its planner holds every one in memory
EVERY_INPUT = "*"  # in Node.inputs: a router may look at any of them
OPTIONAL = "?"  # in Node.inputs: starts a name that is used only if the rows have it

Planning: TypeAlias = "Generator[Call | Fork, Any, Outcome]"


def seed_in(key: str) -> str:
    return key[:-KEY_DIGITS]


class Link(NamedTuple):
    """A stage at its place in a run. In a forecast it has no path."""

    stage: Stage
    path: str
    label: str
    queue: str = DEFAULT_QUEUE

    def pathless(self) -> Link:
        return Link(self.stage, "", self.label, self.queue)

    def key(self, seed: str, prompt: Prompt) -> str:
        extras = prompt.extras()
        if "\n" in prompt.kind and self.stage.runs_user_code:  # a function is given more than the text spells
            extras["kind"] = prompt.kind
        if prompt.files:  # by their content alone
            extras["files"] = [file["digest"] for file in prompt.files]
        return seed + digest(self.path, self.stage.signature, prompt.text, extras)


@dataclass(slots=True)
class Call:
    link: Link
    prompt: Prompt
    key: str
    seconds_left: float | None
    scope: Scope
    then: Sequence[Link] = ()  # the stages known to follow, each given the text of the one before
    streamed: int = 0
    only_looks: bool = False  # it is never made, and is answered with its checkpoint or None

    def hear(self, offset: int, text: str) -> None:
        """Pass on a piece of the reply as it is written, unless an earlier piece was missed."""
        if offset == self.streamed and text:
            self.streamed += len(text)
            self.scope.emit("text_delta", text, text=text, last=self.scope.setting.last)


class Fork(NamedTuple):
    """Run these side by side, `limit` at a time, and answer with their outcomes in order."""

    lanes: Sequence[Planning]
    limit: int | None
    items: int = 0  # how many of them count towards MOST_ITEMS


@dataclass
class GivenUp(Exception):
    """The planner throws this into a run that it ends early."""

    outcome: Outcome


def too_many_items(count: int) -> str:
    return f"It has {count:,} items, and the limit for one row is {MOST_ITEMS:,}. Spread them over several rows."


class Node:
    tag = ""  # stands for the class in signatures, if it has been renamed since keys were stored
    wants: tuple[str, ...] = ()  # its functions' further parameters, less those that its own steps supply
    verbatim: Sequence[str] = ()  # the user's text that it sends with no braces filled, such as a system prompt
    preflight: Callable[[], None] | None = None  # raises UsageError if a run should not start now
    needs_whole_rows = False  # a row that is part done tells nothing, so a budget starts only those it can finish

    def __init__(self, *children: Node, shape: Any = None) -> None:
        """`shape` is JSON for whatever, besides its children, decides what the node does."""
        self.children, self.shape = children, shape
        self.signature: str = digest(self.tag or type(self).__name__, shape, [child.signature for child in children])
        self.depth: int = 1 + max((child.depth for child in children), default=0)
        self.reads_context: bool = any(child.reads_context for child in children)
        self.review_rounds: int = max((child.review_rounds for child in children), default=0)  # 0 with no approval
        self.inputs: tuple[str, ...] = children[0].inputs if children else ()  # named inputs wanted from a row
        self.quoted: tuple[str, ...] = children[0].quoted if children else ()  # the steps that its prompt is made of
        self.wants = tuple(dict.fromkeys(name for child in children for name in child.wants))
        if self.depth > MAX_DEPTH:
            raise PlanCompileError(
                f"This composition is nested too deeply: the limit is {MAX_DEPTH // 2} levels of plain chains. "
                "List stages side by side in one chain, which can be of any length."
            )

    @cached_property
    def required_inputs(self) -> list[str]:
        return [name for name in self.inputs if not name.startswith((EVERY_INPUT, OPTIONAL))]

    @cached_property
    def optional_inputs(self) -> list[str]:
        names = (name.removeprefix(OPTIONAL) for name in self.inputs if name.startswith(OPTIONAL))
        return [name for name in names if name not in self.inputs]

    @cached_property
    def named_inputs(self) -> list[str]:
        return self.required_inputs + self.optional_inputs

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        raise NotImplementedError

    def spec(self) -> dict[str, Any]:
        """What a batch with this node as its root stores, for readers that do not have the pipeline."""
        return {}

    def labels(self) -> list[str]:
        """The steps whose results are kept, in declared order."""
        labels: list[str] = []
        for child in self.children:
            labels += child.labels()
        return labels


def walk(root: Node) -> Iterator[Node]:
    """Every use of every node, so that the numbering follows from the flow's shape alone."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        yield node
        waiting += node.children


class Stage(Node):
    """A leaf: one Celery task and one checkpoint. Its signature is its fingerprint."""

    model = ""  # set where the stage is a call to a model
    kind = ""  # the type that it is declared to give, as in Outcome
    picks_an_item = False  # of the list that it is given, and so has the items' type
    runs_user_code = True
    only_validates = False  # it reads a reply as a type, with no function of the user's
    writes_to_memory = False  # this process's, so a function that is run again must repeat it; it is safe to repeat
    location = ""  # the server or store that it uses. That shapes no checkpoint, but a worker must have the same.

    def plan(self, scope: Scope, given: Prompt, then: Sequence[Link] = ()) -> Planning:
        link, setting = Link(self, scope.path, scope.label, scope.setting.queue), scope.setting
        if setting.variant:
            link, then = setting.variant.link(self, scope, given), ()
        seconds_left = None if setting.deadline is None else setting.deadline - scope.trail.seconds
        call = Call(link, given, link.key(setting.seed, given), seconds_left, scope, then)
        watched = self.model and setting.watchers
        if watched:
            scope.emit("model_request", given.text, model=self.model, prompt=given.text, context=given.context)
        outcome: Outcome = yield call
        if error := outcome.error:
            error = error._replace(
                stage=error.stage or link.label, redo=() if error.skipped else (*error.redo, call.key)
            )
            outcome = replace(outcome, error=error)
        if outcome.detours:  # a tool loop's, which ran as one stage
            scope.trail.went_past(*outcome.detours)
            outcome = replace(outcome, detours=())
        scope.trail.calls.append(outcome)
        scope.trail.seconds += outcome.seconds
        if outcome.inner:
            for each in (each for each in outcome.inner if each.model and setting.watchers):
                scope.emit("inner_call", stage=each.stage, model=each.model, call=each.key, **each.usage._asdict())
            outcome = replace(outcome, inner=())
        if watched:
            if setting.streaming and not error:
                call.hear(call.streamed, outcome.text[call.streamed :])
            usage = outcome.usage._asdict()
            scope.emit("model_response", outcome.text, model=self.model, output=outcome.text, call=call.key, **usage)
        return outcome

    def labels(self) -> list[str]:
        return []


class Inline(Stage):
    """A whole flow inside one task, as a tool loop is. Each of its calls is still a checkpoint."""

    def __init__(self, inner: Node) -> None:
        super().__init__(inner)
        self.inner = inner

    def plan(self, scope: Scope, given: Prompt, then: Sequence[Link] = ()) -> Planning:
        if not scope.setting.inside:
            return super().plan(scope, given, then)
        link = Link(self, scope.path, "")
        if variant := scope.setting.variant:
            link, scope = variant.link(self, scope, given), scope.having(variant=None)
        return self.plan_inside(scope, given, link.key(scope.setting.seed, given))

    def plan_inside(self, scope: Scope, given: Prompt, key: str) -> Planning:
        inner = scope.branch()
        inner.path = key
        outcome = yield from self.inner.plan(inner, given)
        inner.trail.steps.clear()  # what a tool's agent did is not a step of the caller
        scope.trail.merge(inner.trail)
        return outcome
