"""Where a node stands in a run: its path, what surrounds it, and what has happened on its lane."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from lazybridge_worker.flow.attachments import Enclosure
from lazybridge_worker.flow.events import Event, Watcher
from lazybridge_worker.flow.values import Outcome, Prompt, Usage

if TYPE_CHECKING:
    from lazybridge_worker.flow.node import Node
    from lazybridge_worker.flow.sharing import VariantTurn

DEFAULT_QUEUE = "default"


@dataclass(slots=True)
class Trail:
    """One lane's past. Each branch of a fan-out has its own, merged in declared order at the join."""

    parent: Trail | None = None
    seconds: float = 0.0  # spent inside calls; waiting in a queue does not count
    calls: list[Outcome] = field(default_factory=list)
    steps: dict[str, Outcome] = field(default_factory=dict)  # the latest result under each label
    rejections: list[str] = field(default_factory=list)  # a label for each draft that its judge turned down
    review_rounds: dict[str, int] = field(default_factory=dict)  # of each approval that has rejected a draft
    detours: tuple[str, ...] = ()  # a label for each kind of fault that the lane went past
    unsaved_turns: list[tuple[object, str, list[str]]] = field(default_factory=list)  # hidden from the other rows
    validated: dict[str, Node] = field(default_factory=dict)  # each value's check, by its key, for a correction of it

    def lineage(self) -> Iterator[Trail]:
        trail: Trail | None = self
        while trail:
            yield trail
            trail = trail.parent

    def step(self, label: str) -> Outcome | None:
        trail: Trail | None = self
        while trail and label not in trail.steps:
            trail = trail.parent
        return trail.steps[label] if trail else None

    def merge(self, branch: Trail) -> None:
        self.seconds = max(self.seconds, branch.seconds)
        self.calls += branch.calls
        self.steps |= branch.steps
        self.rejections += branch.rejections
        self.review_rounds |= branch.review_rounds
        self.unsaved_turns += branch.unsaved_turns
        self.validated |= branch.validated
        if branch.detours:
            self.went_past(*branch.detours)

    def went_past(self, *detours: str) -> None:
        self.detours = tuple(dict.fromkeys((*self.detours, *detours)))

    def mark(self) -> tuple[int, float]:
        return len(self.calls), self.seconds

    def totalled(self, outcome: Outcome, mark: tuple[int, float]) -> Outcome:
        """The outcome with the cost and time of every call since the mark."""
        calls = self.calls[mark[0] :]
        if len(calls) == 1 and calls[0] is outcome:
            return outcome
        total = outcome.copy()
        total.usage, total.seconds = Usage.total([call.usage for call in calls]), self.seconds - mark[1]
        return total

    def everything_since(self, mark: tuple[int, float]) -> list[str]:
        """What a retry must set aside to give an exhausted loop a new try."""
        calls = self.calls[mark[0] :]
        return [*(f"{call.key}/" for call in calls), *(each.key for call in calls for each in call.inner)]

    def inner_failures(self) -> list[str]:
        """The calls that failed inside functions, with those functions, which may have gone on regardless."""
        return [key for call in self.calls for each in call.inner if each.failed for key in (call.key, each.key)]


class PlanSetting(NamedTuple):
    """What the nodes above have set for all those below."""

    seed: str = ""  # starts every checkpoint key of the run
    inputs: Mapping[str, str] = {}  # named inputs, for templates
    arguments: Mapping[str, Outcome | None] = {}  # for functions' further parameters; None if a route passed it by
    enclosed: Mapping[str, Enclosure] = {}  # the row's files and conversations
    read_file: Callable[[str], bytes] | None = None  # by digest, for a call's files. Otherwise the store has them.
    inside: bool = False  # already inside one task or one process, so nothing needs wrapping as a stage
    observed: bool = False  # planned in the caller's process, where sessions and `verbose` can listen
    streaming: bool = False
    last: bool = True  # text written here is the run's answer, with nobody left to judge or change it
    watchers: tuple[Watcher, ...] = ()
    deadline: float | None = None  # on the trail's clock
    has_fallback: bool = False  # one above would answer if a call here failed
    queue: str = DEFAULT_QUEUE
    frame: str = ""  # the label that references to steps start from
    start: Prompt = Prompt("")  # what that frame was given
    turns: list[list[str]] | None = None  # the conversation so far
    item: tuple[int, ...] = ()  # its place in each list around it, from 1
    window: int = 0  # its share of the items that the list around it may have under way
    variant: VariantTurn | None = None  # in a comparison, it chooses each call's path


@dataclass(slots=True)
class Scope:
    setting: PlanSetting
    trail: Trail = field(default_factory=Trail)
    path: str = ""  # unique to one call of a run. Its separators cannot be in a name, which is printable.
    names: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return ".".join(self.names)

    def enter(self, name: str) -> Scope:
        """Into a step that the user named."""
        return Scope(self.setting, self.trail, f"{self.path}\n{name}", (*self.names, name))

    def aside(self, role: str) -> Scope:
        """Into a helper, such as a judge or a guard."""
        return Scope(self.muted().setting, self.trail, f"{self.path}\t{role}", (*self.names, role))

    def again(self, loop: str, number: int) -> Scope:
        """Into a round of a loop. The first keeps the path, so that adding a judge reuses the first draft."""
        return self if number == 1 else Scope(self.setting, self.trail, f"{self.path}\t{loop}#{number}", self.names)

    def branch(self) -> Scope:
        return Scope(self.setting, Trail(self.trail, self.trail.seconds), self.path, self.names)

    def having(self, **changes: Any) -> Scope:
        return Scope(self.setting._replace(**changes), self.trail, self.path, self.names)

    def muted(self) -> Scope:
        return self.having(last=False) if self.setting.streaming and self.setting.last else self

    def emit(self, kind: str, message: str = "", /, **payload: Any) -> None:
        if self.setting.item:
            payload["item"] = self.setting.item
        for watcher in self.setting.watchers:
            watcher(Event(kind, message, {"stage": self.label, "path": self.names, **payload}))


def label_under(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def is_within(step: str, label: str) -> bool:
    return label == step or label.startswith(f"{step}.")
