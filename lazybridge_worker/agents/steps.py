"""What a Plan is written with: Step, and the sentinels that say where a step's task comes from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import SkipValidation

from lazybridge_worker.agents.keywords import Sources
from lazybridge_worker.agents.lowering import StageLike
from lazybridge_worker.errors import PlanCompileError
from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.flow.tool_loop import Tool
from lazybridge_worker.options import Must, check_values


@dataclass(frozen=True)
class Sentinel:
    """Stands for text that a run supplies, as a Step's `task` or `context`."""

    source: Literal["prev", "start", "step", "band", "agent", "memory"]
    name: str = ""


Text = Annotated[Sentinel | str, Must("text or a sentinel such as from_prev")]
Texts = Annotated[Text | Sequence[Text], Must("text or a sentinel such as from_prev, or a list of them")]
Routes = Annotated[Mapping[str, Callable[[Envelope], Any]], Must("a dict from steps' names to functions")]

from_prev = Sentinel("prev")
"""The result of the step that ran last."""
from_start = Sentinel("start")
"""The plan's own task."""


def from_step(name: str) -> Sentinel:
    """That step's latest result."""
    return Sentinel("step", name)


from_parallel = from_step


def from_parallel_all(first_of_band: str) -> Sentinel:
    """All of a band's results, each under its name."""
    return Sentinel("band", first_of_band)


def from_agent(name: str) -> Sentinel:
    """That agent's last output: in this run, or else in its Store. Empty if there is none."""
    return Sentinel("agent", name)


def from_memory(name: str) -> Sentinel:
    """That agent's history."""
    return Sentinel("memory", name)


@dataclass
class Step:
    """One step of a Plan.

    Args:
        target: An agent, a function, or the name of one of the enclosing agent's tools.
        task: What it is given: text, or a sentinel such as `from_step("name")`.
        context: Shown beside the task.
        sources: As for an Agent.
        writes: The key in the plan's Store that its result is written to.
        input: The type that it takes, which is checked against the step that feeds it.
        output: The type of its result.
        parallel: Run beside the parallel steps next to it, as one band.
        name: By default its target's.
        routes: Steps' names, each with a predicate. The first that holds names the next step.
        routes_by: A Literal field of its output, whose value names the next step.
        after_branches: The step at which the plan goes on, after the one that was routed to.
    """

    target: SkipValidation[StageLike | Tool | str]
    task: Text = from_prev
    context: Texts | None = None
    sources: Sources | None = None
    writes: str | None = None
    input: Any = None
    output: Any = None
    parallel: bool = False
    name: str | None = None
    routes: Routes | None = None
    routes_by: str | None = None
    after_branches: str | None = None

    def __post_init__(self) -> None:
        check_values("Step", vars(self), Step, PlanCompileError)
