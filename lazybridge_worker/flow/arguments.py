"""A function's further parameters. Each is the nearest earlier step of its name, or else a column of the row.

`Node.wants` holds the names that no step inside the node supplies, so those of a whole flow must be columns.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python

from lazybridge_worker.flow.columns import as_key
from lazybridge_worker.flow.data import NamedValues
from lazybridge_worker.flow.exact import without_numpy
from lazybridge_worker.flow.node import Node, Planning, Stage
from lazybridge_worker.flow.payloads import PLAIN
from lazybridge_worker.flow.scope import Scope
from lazybridge_worker.flow.values import Outcome, Prompt

AS_JSON = "json:"  # starts the name of a run's input that is a column in its own type, for a parameter


def as_inputs(values: Mapping[str, Any]) -> dict[str, str]:
    """Columns for parameters, in the form in which a run keeps its inputs."""
    return {AS_JSON + name: json.dumps(value, ensure_ascii=False, default=_plain) for name, value in values.items()}


def _plain(value: Any) -> Any:
    if (number := without_numpy(value)) is not value:
        return number
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)


def split_inputs(inputs: Mapping[str, str], names: Iterable[str]) -> tuple[dict[str, str], dict[str, Outcome]]:
    """A run's inputs for templates, and its columns for those parameters."""
    texts, arguments = dict(inputs), {}
    for name in names:
        if (spelled := texts.pop(AS_JSON + name, None)) is not None:
            value = json.loads(spelled)
            arguments[name] = (
                Outcome(value) if isinstance(value, str) else Outcome("" if value is None else spelled, PLAIN)
            )
    return texts, arguments


class Arguments(Node):
    """Gives its stage NamedValues as data, which makes the values part of the checkpoint's key."""

    def __init__(self, stage: Stage, function: str, names: Sequence[str]) -> None:
        super().__init__(stage, shape=list(names))
        self.stage, self.function, self.wants = stage, function, tuple(names)

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        data: NamedValues = {}
        for name in self.wants:
            if (value := scope.setting.arguments.get(name)) is None:
                message = f"{self.function}() takes '{name}', which did not run on this route."
                return Outcome.failed("PlanRuntimeError", message, scope.label)
            data[name] = (str(value.error), "") if value.error else (value.text, value.kind)
        return (yield from self.stage.plan(scope, replace(given, data=data)))


class AfterSteps(Node):
    """Supplies earlier steps to the functions in its body. It shapes no key, since their values do."""

    def __init__(self, body: Node, steps: Mapping[str, str], asides: int) -> None:
        """`steps` has each parameter's step. The body stands `asides` names below those steps' parent."""
        super().__init__(body)
        self.body, self.steps, self.asides, self.signature = body, steps, asides, body.signature
        self.wants = tuple(name for name in body.wants if name not in steps)

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        parent = scope.names[: len(scope.names) - self.asides]
        found = {name: scope.trail.step(".".join((*parent, step))) for name, step in self.steps.items()}
        return self.body.plan(scope.having(arguments={**scope.setting.arguments, **found}), given)


def in_order(nodes: Sequence[Node]) -> Iterator[Node]:
    """Nodes that run one after another, each able to take the steps of those before it."""
    earlier, is_wanted = dict[str, str](), any(node.wants for node in nodes)
    for node in nodes:
        yield _after(node, earlier, 0)
        if is_wanted:
            earlier |= steps_of(node)


def after_steps_of(body: Node, judge: Node) -> Node:
    """The judge, able to take the steps of what it judges."""
    return _after(judge, steps_of(body), 1) if judge.wants else judge


def steps_of(node: Node) -> dict[str, str]:
    """By the parameter that would name each: `due_date` may be the step `Due date`."""
    labels = node.labels()
    return {as_key(label): label for label in labels} | {label: label for label in labels}


def _after(node: Node, earlier: Mapping[str, str], asides: int) -> Node:
    steps = {name: earlier[name] for name in node.wants if name in earlier}
    return AfterSteps(node, steps, asides) if steps else node
