"""Pipeline: named steps whose prompts are templates over the inputs and earlier steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import InstanceOf

from lazybridge_worker.agents.functions import function_stage, user_stage
from lazybridge_worker.agents.lowering import Lowerable, StageLike, checked_name, lower, unique_names, validated
from lazybridge_worker.agents.narration import narrate_steps
from lazybridge_worker.agents.prompts import Earlier, Prompts
from lazybridge_worker.agents.running import Blocking
from lazybridge_worker.errors import PlanCompileError
from lazybridge_worker.flow.checks import reads_task
from lazybridge_worker.flow.data import NamedValues
from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.flow.events import Event
from lazybridge_worker.flow.node import Node
from lazybridge_worker.flow.shapes import Branch, Fan, Named, Sequence
from lazybridge_worker.flow.templates import Bind, Frame
from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.options import Frozen, Must, check_values, checked
from lazybridge_worker.runtime.threads import invoke


@dataclass
class PipelineStep:
    """Runs its router's choice of `branches`, else `fn`, else `agent`. With no prompt it takes the last output."""

    name: str
    agent: StageLike | None = None
    fn: Callable[..., Any] | None = None
    prompt: str = ""
    router: Callable[[Mapping[str, Envelope]], Any] | None = None
    branches: Annotated[Mapping[Any, InstanceOf[PipelineStep]], Must("a dict whose values are step(...)")] | None = None
    output_schema: Any = None

    def __post_init__(self) -> None:
        check_values("step", vars(self), PipelineStep, PlanCompileError)


@dataclass
class ParallelGroup:
    steps: tuple[PipelineStep, ...]


step = PipelineStep
OneStep = Annotated[InstanceOf[PipelineStep], Must("step(...)")]
StepOrGroup = Annotated[OneStep | InstanceOf[ParallelGroup], Must("step(...), or parallel(...) of steps")]


@checked(PlanCompileError)
def parallel(*steps: OneStep) -> ParallelGroup:
    """Steps that run side by side and cannot see each other. What follows takes the last one's output."""
    if not steps:
        raise PlanCompileError("parallel() has no steps.")
    return ParallelGroup(steps)


class Pipeline(Frozen, Blocking):
    """Named steps, whose prompts are templates over the inputs and earlier steps: `{topic}`, `{research.output}`."""

    @checked(PlanCompileError)
    def __init__(self, *stages: StepOrGroup, name: str | None = None, description: str | None = None) -> None:
        self._set_name(name, "pipeline")
        self.description = description
        groups = [stage.steps if isinstance(stage, ParallelGroup) else (stage,) for stage in stages]
        family = [(top, each) for group in groups for top in group for each in _with_branches(top)]
        self._names = set(unique_names(((checked_name(each.name), True) for _, each in family), self.name))
        self._stages = [[top.name for top in group] for group in groups]
        self._owners = {label: top.name for top, each in family for label in (each.name, f"{each.name}.router")}
        self._prompts, self._lowered = Prompts(self._names), dict[str, Earlier]()
        earlier, nodes = dict[str, Earlier](), list[Node]()
        for group in groups:
            steps = [self._lower(each, earlier) for each in group]
            nodes.append(steps[0] if len(steps) == 1 else Fan(*steps, fold=False))
            earlier |= {each.name: self._lowered[each.name] for top in group for each in _with_branches(top)}
        body = Sequence(*nodes)
        self.node = Frame(body, self._prompts.inputs(reads_task(body)), self._prompts.of_every_row)
        self._freeze()

    @classmethod
    @checked(PlanCompileError)
    def sequential(cls, *stages: StepOrGroup, name: str | None = None, description: str | None = None) -> Pipeline:
        """The same as `Pipeline(...)`."""
        return cls(*stages, name=name, description=description)

    @property
    def _takes_inputs(self) -> bool:
        return True

    def _narrate(self, events: Iterable[Event]) -> Iterator[Event]:
        return narrate_steps(events, self.name, self._stages, self._owners)

    def _lower(self, step: PipelineStep, earlier: Mapping[str, Earlier], always_runs: bool = True) -> Named:
        node: Node
        if bool(step.router) != bool(step.branches):
            raise PlanCompileError(f"Step '{step.name}' needs router= and branches= together.")
        if step.router and step.branches:
            self._prompts.want_every_input()
            branches = {str(key): self._lower(branch, earlier, False) for key, branch in step.branches.items()}
            node = Branch(step.name, _router_stage(step.router), branches)
        elif step.fn and not isinstance(step.fn, Lowerable):
            node = function_stage(step.fn, as_str=step.output_schema is None)
        elif (target := step.fn or step.agent) is not None:
            node = lower(target).node
        else:
            raise PlanCompileError(f"Step '{step.name}' has nothing to run. Give it agent=, fn= or router=.")
        node = validated(node, step.output_schema)
        self._lowered[step.name] = Earlier(node, step.output_schema or getattr(step.fn or step.agent, "output", None))
        if step.prompt:
            node = Bind(node, self._prompts.compile(step.name, step.prompt, earlier, always_runs))
        return Named(step.name, node, nest=not step.router)


def _with_branches(step: PipelineStep) -> Iterator[PipelineStep]:
    yield step
    for branch in (step.branches or {}).values():
        yield from _with_branches(branch)


def _router_stage(router: Callable[[Mapping[str, Envelope]], Any]) -> Node:
    async def act(prompt: Prompt) -> Outcome:
        values: NamedValues = prompt.data
        seen = {name: Envelope.of(Outcome(text, kind), name=name) for name, (text, kind) in values.items()}
        return Outcome(str(await invoke(router, seen)))

    return user_stage("router", act, router)
