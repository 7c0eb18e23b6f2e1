"""Prompts built from a run's inputs and earlier steps. Inserted text is never scanned again."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from lazybridge_worker.errors import PlanCompileError, UsageError
from lazybridge_worker.flow.node import Node, Planning
from lazybridge_worker.flow.scope import Scope, label_under
from lazybridge_worker.flow.shapes import folded
from lazybridge_worker.flow.values import ROW, Outcome, Prompt

PLACEHOLDER = re.compile(r"\{([^\W\d][\w-]*)(?:\.(\w+))?\}")


class Ref(NamedTuple):
    source: Literal["prev", "start", "input", "step", "band"]
    names: tuple[str, ...] = ()


Part = str | Ref | Node  # a node is run on the prompt, and its text is the part
Template = Sequence[Part]


def parse(template: str, steps: Collection[str]) -> list[Part]:
    """`{key}` and `{key.output}` are an earlier step or an input; `{key.name}` is the key. Other braces are text."""
    parts: list[Part] = []
    position = 0
    for match in PLACEHOLDER.finditer(template):
        key, attribute = match.groups()
        if attribute not in (None, "output", "name"):
            raise PlanCompileError(f"A prompt has {match[0]}. Write {{{key}.output}} or {{{key}.name}}.")
        parts.append(template[position : match.start()])
        parts.append(key if attribute == "name" else Ref("step" if key in steps else "input", (key,)))
        position = match.end()
    return [part for part in (*parts, template[position:]) if part]


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


class Frame(Node):
    """The border of a plan or pipeline: where `start`, the inputs and the names of steps are counted from."""

    def __init__(self, body: Node, inputs: Sequence[str] = (), braced: Collection[str] = ()) -> None:
        """`braced` is whatever its prompts have in braces that is not a key."""
        super().__init__(body, shape=list(inputs))
        self.body, self.inputs = body, tuple(inputs)
        self.braced = {text.lower() for text in braced}

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        inputs = scope.setting.inputs if given.origin == ROW else {}
        if not all(name in inputs for name in self.required_inputs):
            inputs = self._inputs_in(given.text)
        if missing := [name for name in self.required_inputs if name not in inputs]:
            message = f"The pipeline needs {', '.join(missing)}. Hand it a JSON object with those keys."
            return Outcome.failed("MissingInput", message, scope.label)
        return (yield from self.body.plan(scope.having(frame=scope.label, start=given, inputs=inputs), given))

    def _inputs_in(self, text: str) -> dict[str, str]:
        if len(self.required_inputs) == 1:
            return {self.required_inputs[0]: text}
        with suppress(ValueError, AttributeError):
            return {name: as_text(value) for name, value in json.loads(text).items()}
        return {}


def as_key(column: str) -> str:
    """How a template spells a column: `Due date` is `due_date`."""
    return re.sub(r"\W+", "_", column.strip()).strip("_").lower()


def check_braces(frames: Iterable[Node], columns: Iterable[str]) -> None:
    """Refuse `{due date}` where that is a column, since it would be sent as it stands."""
    braced = {text for frame in frames if isinstance(frame, Frame) for text in frame.braced}
    for column in columns if braced else ():
        if column.strip().lower() in braced:
            usable = PLACEHOLDER.fullmatch(key := f"{{{as_key(column)}}}")
            advice = f"Write {key}." if usable else "Start its name with a letter."
            raise UsageError(f"A prompt has {{{column}}}, which names an input but is not a key. {advice}")


def whole_task(node: Node, scope: Scope, given: Prompt) -> Prompt:
    """All that the node is asked. A row's several inputs become the JSON object that a Frame also accepts."""
    inputs = scope.setting.inputs
    if given.origin == ROW and len(inputs) > 1 and len(node.required_inputs) > 1:
        return Prompt(as_text(dict(inputs)))
    return Prompt(given.text, given.origin)


class StepOr(Node):
    """A part of a prompt: that step's result if it has run, or else what the other node answers."""

    def __init__(self, name: str, other: Node) -> None:
        super().__init__(other, shape=name)
        self.name, self.other = name, other

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        step = scope.trail.step(label_under(scope.setting.frame, self.name))
        return step if step and not step.error else (yield from self.other.plan(scope, given))


def as_text(value: Any) -> str:
    """A named input's value, as a template shows it."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


class Bind(Node):
    """Gives its body a prompt built from templates. `sources` reach every stage of the body, `context` the first."""

    def __init__(
        self, body: Node, task: Template | None = None, context: Sequence[Part] = (), sources: Sequence[Part] = ()
    ) -> None:
        self.body, self.templates = body, ([Ref("prev")] if task is None else task, context, sources)
        shape = [[_shape(part) for part in parts] for parts in self.templates]
        super().__init__(
            body, *(part for parts in self.templates for part in parts if isinstance(part, Node)), shape=shape
        )

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        rendered: list[list[Outcome]] = []
        for role, parts in zip(("task", "context", "sources"), self.templates, strict=True):
            rendered.append([])
            for place, part in enumerate(parts, 1):
                if isinstance(part, Node):
                    seen = Prompt(given.text, given.origin, given.kind)
                    value = yield from part.plan(scope.aside(role).again(role, place), seen)
                else:
                    value = _look_up(part, scope, given)
                if value.error:
                    return value
                rendered[-1].append(value)
        task, context, sources = rendered
        whole = task[0] if len(task) == 1 else Outcome("".join(part.text for part in task))
        prompt = replace(given, text=whole.text, origin=whole.key, kind=whole.kind)
        prompt.context = joined(*(part.text for part in context), given.context)
        prompt.sources = joined(given.sources, *(part.text for part in sources))
        return (yield from self.body.plan(scope, prompt))

    def labels(self) -> list[str]:
        return self.body.labels()


def _shape(part: Part) -> Any:
    return list(part) if isinstance(part, Ref) else part if isinstance(part, str) else None


def _look_up(part: str | Ref, scope: Scope, given: Prompt) -> Outcome:
    if isinstance(part, str):
        return Outcome(part)
    if part.source in ("prev", "start"):
        prompt = given if part.source == "prev" else scope.setting.start
        return Outcome(prompt.text, prompt.kind, key=prompt.origin)
    if part.source == "input":
        return Outcome(scope.setting.inputs[part.names[0]])
    steps = []
    for name in part.names:
        step = scope.trail.step(label_under(scope.setting.frame, name))
        if step is None:
            message = f"'{scope.label}' refers to '{name}', which did not run on this route."
            return Outcome.failed("PlanRuntimeError", message, scope.label)
        steps.append((name, Outcome(str(step.error)) if step.error else step))
    return Outcome(folded(steps)) if part.source == "band" else steps[0][1]
