"""Plan: declared steps with parallel bands, routes and typed hand-offs. It lowers to a graph."""

import inspect
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import InstanceOf

from lazybridge_worker.agents.boundary import source_parts
from lazybridge_worker.agents.functions import envelope_of, function_stage, name_of, user_stage
from lazybridge_worker.agents.lowering import (
    Checkpointing,
    Lowerable,
    Member,
    checked_name,
    lower,
    unique_names,
    validated,
)
from lazybridge_worker.agents.running import Awaited
from lazybridge_worker.agents.state import OUTPUT, VALUE, Memory, Store, history_of, may_hold_output, reading, writing
from lazybridge_worker.agents.steps import Sentinel, Step, from_prev
from lazybridge_worker.errors import PlanCompileError
from lazybridge_worker.flow.node import Node
from lazybridge_worker.flow.shapes import Graph, GraphStep, Named, ReadField
from lazybridge_worker.flow.shapes import Sequence as Chain
from lazybridge_worker.flow.templates import Bind, Frame, Part, Ref, StepOr
from lazybridge_worker.flow.tool_loop import Tool
from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.flow.wrappers import Band, Then
from lazybridge_worker.options import Count, Frozen, Must, checked
from lazybridge_worker.runtime.threads import invoke


class Plan(Frozen, Awaited):
    """Steps that run in order, with parallel bands and routes. Its mistakes are raised when it is built.

    Args:
        steps: Each a Step.
        max_iterations: The most steps run, a band counting as one. By default 100, or the number of steps if more.
        store: Where its steps' `writes` go.
        checkpoint_key: Makes a plain call durable, under this key.
        resume: Return the result of a finished run with that key, in place of starting anew.
        on_concurrent: "fork" gives each task a run of its own under the key.
        name: Names it in results and checkpoints.
    """

    @checked(PlanCompileError)
    def __init__(
        self,
        *steps: Annotated[InstanceOf[Step], Must("a Step. Wrap it in Step(...)")],
        max_iterations: Count | None = None,
        store: Store | None = None,
        checkpoint_key: str | None = None,
        resume: bool = False,
        on_concurrent: Literal["fail", "fork"] = "fail",
        name: str | None = None,
    ) -> None:
        if checkpoint_key is None and (resume or on_concurrent == "fork"):
            raise PlanCompileError("resume= and on_concurrent= need a checkpoint_key= to find the run by.")
        self._set_name(name, "plan")
        self.steps, self.store, self._has_own_store = steps, store or Store(), store is not None
        self.max_iterations = max_iterations or max(100, len(steps))
        self.checkpointing = (
            None if checkpoint_key is None else Checkpointing(checkpoint_key, resume, on_concurrent == "fork")
        )
        self._named = dict(zip(unique_names(map(_name_of, steps), self.name), steps, strict=True))
        self._bands: list[list[str]] = []
        for parallel, names in groupby(self._named, lambda name: self._named[name].parallel):
            band = list(names)
            self._bands += [band] if parallel else [[name] for name in band]
        self._indexes = {name: index for index, band in enumerate(self._bands) for name in band}
        if not any(isinstance(step.target, str) for step in steps):
            _ = self.node  # so that its mistakes are raised now
        self._freeze()

    @cached_property
    def node(self) -> Node:  # type: ignore[override]
        """What it lowers to. A plan that names tools has one only as an agent's engine."""
        return self._lower({}, self.store)

    def build(self, tools: Sequence[Any], store: Store | None) -> Node:
        """As the engine of an agent with these tools and this store."""
        by_name = {getattr(tool, "name", None) or name_of(tool): tool for tool in tools}
        if unused := by_name.keys() - {step.target for step in self.steps if isinstance(step.target, str)}:
            raise PlanCompileError(
                f"tools= has '{min(unused)}', which no Step targets. A plan calls tools only by name."
            )
        return (
            self._lower(by_name, store if store and not self._has_own_store else self.store)
            if tools or store
            else self.node
        )

    def _lower(self, tools: dict[str, Any], store: Store) -> Node:
        lowering, moves = _Lowering(self, tools, store), []
        for band in self._bands:
            steps = [Named(name, lowering.step(name)) for name in band]
            routes = [lowering.route(name) for name in band]
            first = self._named[band[0]]
            sees_errors = any(map(_sees_errors, (first.routes or {}).values()))
            moves.append(
                GraphStep(
                    band[0], Band(*steps) if first.parallel else steps[0], routes[0], first.after_branches, sees_errors
                )
            )
        if len(moves) <= self.max_iterations and not any(move.route for move in moves):
            return Frame(Chain(*(move.node for move in moves)))
        return Frame(Graph(moves, self.max_iterations))


def _name_of(step: Step) -> tuple[str, bool]:
    if step.name is not None or isinstance(step.target, str):
        return checked_name(step.target if step.name is None else step.name), True
    if isinstance(step.target, Lowerable):
        return step.target.name, step.target.has_own_name
    if isinstance(step.target, Member):
        return step.target.name, True
    return name_of(step.target), False


def _sees_errors(predicate: Any) -> bool:
    return bool(getattr(predicate, "sees_errors", False))


class _Lowering:
    def __init__(self, plan: Plan, tools: dict[str, Any], store: Store) -> None:
        self.steps, self.bands, self.indexes = plan._named, plan._bands, plan._indexes
        self.tools, self.store = tools, store
        self.jumps = any(step.routes or step.routes_by for step in plan.steps)

    def step(self, name: str) -> Node:
        step, target = self.steps[name], self._target(name)
        if isinstance(target, Tool):
            node = target.node
        else:
            plain = callable(target) and not isinstance(target, Lowerable)
            node = function_stage(target, takes=step.input) if plain else lower(target).node
        self._check_types(name)
        if step.output not in (None, str, getattr(target, "output", None)):
            node = validated(node, step.output)
        items = [step.context] if isinstance(step.context, str | Sentinel) else step.context or []
        if step.task != from_prev or items or step.sources:
            context = [self._part(name, item) for item in items]
            node = Bind(node, [self._part(name, step.task)], context, source_parts(step.sources))
        return Then(node, "writes", writing(self.store, VALUE + step.writes), step.parallel) if step.writes else node

    def route(self, name: str) -> Node | None:
        step = self.steps[name]
        if step.routes and step.routes_by:
            raise PlanCompileError(f"Step '{name}' has both routes= and routes_by=. Keep one.")
        if not (step.routes or step.routes_by):
            if step.after_branches:
                raise PlanCompileError(f"Step '{name}' has after_branches= but no routes= or routes_by=.")
            return None
        if step.parallel:
            raise PlanCompileError(f"Step '{name}' is parallel, so it cannot route. Route from a step after the band.")
        for target in step.routes or self._choices(name):
            if self.steps[self._known(name, target)].parallel:
                raise PlanCompileError(
                    f"Step '{name}' routes to '{target}', which is parallel. Route to a step before it."
                )
        if after := step.after_branches:
            if self.indexes[self._known(name, after)] <= self.indexes[name]:
                raise PlanCompileError(f"after_branches= of step '{name}' must name a later step, not '{after}'.")
            if self.bands[self.indexes[after]][0] != after:
                raise PlanCompileError(f"after_branches= of step '{name}' names '{after}', in the middle of a band.")
        if step.routes_by:
            field = self._output(name).model_fields[step.routes_by]
            return ReadField(field.serialization_alias or step.routes_by)
        routes = dict(step.routes or {})

        async def act(prompt: Prompt) -> Outcome:
            envelope = envelope_of(prompt)
            for target, predicate in routes.items():
                if (envelope.ok or _sees_errors(predicate)) and await invoke(predicate, envelope):
                    return Outcome(target)
            return Outcome()

        return user_stage("routes", act, routes)

    def _target(self, name: str) -> Any:
        target = self.steps[name].target
        if isinstance(target, str) and target not in self.tools:
            raise PlanCompileError(f"Step '{name}' targets '{target}', which is not in the enclosing agent's tools=.")
        return self.tools[target] if isinstance(target, str) else target

    def _known(self, name: str, other: str) -> str:
        if other not in self.steps:
            raise PlanCompileError(f"Step '{name}' refers to {other!r}. The steps are: {', '.join(self.steps)}.")
        return other

    def _output(self, name: str) -> Any:
        return self.steps[name].output or getattr(self._target(name), "output", None)

    def _choices(self, name: str) -> list[str]:
        field_name = self.steps[name].routes_by
        field = getattr(self._output(name), "model_fields", {}).get(field_name)
        if choices := list(_literals(field.annotation)) if field else []:
            return choices
        raise PlanCompileError(
            f"routes_by={field_name!r} of step '{name}' must name a Literal field of its output= model."
        )

    def _part(self, name: str, item: Sentinel | str) -> Part:
        if isinstance(item, str):
            return item
        if item.source in ("prev", "start"):
            return Ref(item.source)
        if item.source in ("agent", "memory"):
            return self._state(name, item)
        band = self.bands[self.indexes[self._known(name, item.name)]]
        if self.indexes[item.name] >= self.indexes[name]:
            raise PlanCompileError(f"Step '{name}' refers to '{item.name}', which has not run by then. Reorder them.")
        if item.source == "step":
            return Ref("step", (item.name,))
        if band[0] != item.name or not self.steps[item.name].parallel:
            raise PlanCompileError(f"from_parallel_all({item.name!r}) in step '{name}' must name a band's first step.")
        return Ref("band", tuple(band))

    def _state(self, name: str, item: Sentinel) -> Part:
        found = next((each for each in self.steps if getattr(self._target(each), "name", None) == item.name), None)
        agent = found and self._target(found)
        if item.source == "agent":
            own = getattr(agent, "store", None)
            store = own if isinstance(own, Store) else self.store
            stored = reading(lambda: (store.key_values.get(OUTPUT + item.name) or [""])[0], ["agent", item.name], store)
            if not (found and (self.jumps or self.indexes[found] < self.indexes[name])):
                stored.preflight = partial(self._check_agent, name, item.name, store)
            return StepOr(found, stored) if found else stored  # this run's own output first, never another row's
        if not isinstance(memory := getattr(agent, "memory", None), Memory):
            raise PlanCompileError(f"Step '{name}' reads the memory of {item.name!r}, but no such agent here has one.")
        return history_of(memory)

    def _check_agent(self, name: str, agent: str, store: Store) -> None:
        """Not when the plan is built, since the agent may be built or run after that."""
        if not may_hold_output(store, agent):
            hint = f"from_step({agent!r})" if agent in self.steps else f"one of {', '.join(self.steps)} with from_step"
            raise PlanCompileError(
                f"Step '{name}' reads from_agent({agent!r}), but no agent of that name runs before it or uses the "
                f"plan's store. Check the spelling, give both the same store=, or name an earlier step: {hint}."
            )

    def _check_types(self, name: str) -> None:
        step, index, source = self.steps[name], self.indexes[name], None
        if isinstance(step.task, Sentinel) and step.task.source == "step":
            source = self._known(name, step.task.name)
        elif step.task == from_prev and index and not self.jumps and not self.steps[self.bands[index - 1][0]].parallel:
            source = self.bands[index - 1][0]
        made = source and self._output(source)
        if (
            inspect.isclass(made)
            and inspect.isclass(step.input)
            and str not in (made, step.input)
            and not issubclass(made, step.input)
        ):
            raise PlanCompileError(f"Step '{name}' takes {step.input.__name__}, but '{source}' gives {made.__name__}.")


def _literals(annotation: Any) -> Iterator[str]:
    """Those of Literal["a", "b"], and of Literal["a", "b"] | None."""
    for argument in get_args(annotation):
        if get_origin(annotation) is Literal and argument is not None:
            yield argument
        elif get_origin(argument) is Literal and type(None) in get_args(annotation):
            yield from _literals(argument)
