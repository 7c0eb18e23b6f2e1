"""Prompts built from a run's inputs and earlier steps. Inserted text is never scanned again."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from lazybridge_worker.flow.attachments import AS_FILE, TASK, files_of, going_with, mark, together
from lazybridge_worker.flow.fields import Field, Unfilled, as_text
from lazybridge_worker.flow.node import Node, Planning, walk
from lazybridge_worker.flow.scope import Scope, label_under
from lazybridge_worker.flow.shapes import folded
from lazybridge_worker.flow.values import ROW, Outcome, Prompt


class Ref(NamedTuple):
    source: Literal["prev", "start", "input", "file", "step", "band"]
    names: tuple[str, ...] = ()


class Pick(NamedTuple):
    """An input or a step, reached into or formatted."""

    ref: Ref
    field: Field
    otherwise: str = ""  # the text where there is no such input, or for `{step.name}`, no such field


Part = str | Ref | Pick | Node  # a node is run on the prompt, and its text is the part
Template = Sequence[Part]
ROLES = ("task", "context", "sources")  # of a Bind's templates


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


class Frame(Node):
    """The border of a plan or pipeline: where `start`, the inputs and the names of steps are counted from."""

    def __init__(self, body: Node, inputs: Sequence[str] = (), picks: Sequence[Pick] = ()) -> None:
        """`picks` are tried first, so that an input which cannot fill a late step pays for no early one."""
        super().__init__(body, shape=list(inputs))
        self.body, self.inputs, self.picks, self.quoted = body, tuple(inputs), picks, ()
        self._required = frozenset(self.required_inputs)
        self.supplies = [name for name in body.wants if name in self.required_inputs]
        self.wants = tuple(name for name in body.wants if name not in self.supplies)

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        inputs = scope.setting.inputs if given.origin == ROW else {}
        if not (is_row := inputs.keys() >= self._required):
            inputs = self._inputs_in(given.text)
            if missing := [name for name in self.required_inputs if name not in inputs]:
                message = f"The pipeline needs {', '.join(missing)}. Hand it a JSON object with those keys."
                return Outcome.failed("MissingInput", message, scope.label)
        scope = scope.having(frame=scope.label, start=given, inputs=inputs)
        if self.supplies:  # a parameter means what the prompts' braces do, and a row's column has kept its type
            outer = scope.setting.arguments
            own = {name: Outcome(inputs[name]) for name in self.supplies if not (is_row and name in outer)}
            scope = scope.having(arguments={**outer, **own})
        for pick in self.picks:
            if (tried := _pick(pick, scope, given)).error:
                return tried
        return (yield from self.body.plan(scope, given))

    def _inputs_in(self, text: str) -> dict[str, str]:
        required, optional, fields = self.required_inputs, self.optional_inputs, {}
        if len(required) > 1 or optional:
            with suppress(ValueError, AttributeError, RecursionError):
                fields = {name: as_text(value) for name, value in json.loads(text).items()}
        if len(required) == 1 and not (required[0] in fields and any(name in fields for name in optional)):
            return {required[0]: text}
        return fields


def whole_task(node: Node, scope: Scope, given: Prompt) -> Prompt:
    """All that the node is asked. A row's several inputs become the JSON object that a Frame also accepts."""
    inputs = scope.setting.inputs
    if given.origin == ROW and len(inputs) > 1 and len(inputs.keys() & node.named_inputs) > 1:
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
        self.verbatim = [part for part in (*self.templates[0], *context) if isinstance(part, str)]
        self._parts = [(role, *each) for role, parts in enumerate(self.templates) for each in enumerate(parts, 1)]
        self._is_whole = len(self.templates[0]) == 1  # then the prompt keeps its one part's type and origin
        self.quoted = tuple(name for part in self.templates[0] for name in _steps_in(part))

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        texts: tuple[list[str], ...] = [], [], []
        origin = kind = ""
        for role, index, part in self._parts:
            if isinstance(part, str):
                texts[role].append(part)
                continue
            if isinstance(part, Ref):
                value = _look_up(part, scope, given)
            elif isinstance(part, Pick):
                value = _pick(part, scope, given)
            else:
                seen = Prompt(given.text, given.origin, given.kind)
                value = yield from part.plan(scope.aside(ROLES[role]).again(ROLES[role], index), seen)
            if value.error:
                return value
            texts[role].append(value.text)
            if self._is_whole and not role:
                origin, kind = value.key, value.kind
        task, context, sources = texts
        prompt = given.saying("".join(task), origin, kind)
        if given.files or given.form or scope.setting.enclosed:
            _enclose(prompt, self.templates[0], scope, given)
        if context:
            prompt.context = joined(*context, given.context)
        if sources:
            prompt.sources = joined(given.sources, *sources)
        return (yield from self.body.plan(scope, prompt))

    def labels(self) -> list[str]:
        return self.body.labels()


def _steps_in(part: Part) -> tuple[str, ...]:
    if isinstance(part, StepOr):
        return (part.name,)
    ref = part.ref if isinstance(part, Pick) else part
    return ref.names if isinstance(ref, Ref) and ref.source in ("step", "band") else ()


def enclosure_name(ref: Ref) -> str | None:
    if ref.source == "file":
        return ref.names[0] + AS_FILE
    return ref.names[0] if ref.source == "input" else TASK if ref.source == "start" else None


def refs_in(root: Node) -> list[Ref]:
    binds = (node for node in walk(root) if isinstance(node, Bind))
    return list(dict.fromkeys(part for bind in binds for part in bind.templates[0] if isinstance(part, Ref)))


def quotes_input(root: Node) -> bool:
    """Whether some prompt holds an input among other words, and so as text."""
    tasks = (node.templates[0] for node in walk(root) if isinstance(node, Bind) and len(node.templates[0]) > 1)
    return any(isinstance(part, Ref) and part.source in ("input", "start") for task in tasks for part in task)


def file_inputs(root: Node) -> list[str]:
    """The names in `{name:file}`, at any depth. Each is the row's own, so that no reply can name a file."""
    return [ref.names[0] for ref in refs_in(root) if ref.source == "file"]


def _enclose(prompt: Prompt, task: Template, scope: Scope, given: Prompt) -> None:
    """Give the prompt the files of its parts. A conversation is one only as the whole prompt."""
    start, enclosed, refs = scope.setting.start, scope.setting.enclosed, [ref for ref in task if isinstance(ref, Ref)]
    of_row = [ref for ref in refs if ref.source == "file" or (ref.source == "input" and start.origin == ROW)]
    prompt.files = together(
        going_with(given.files, prompt.text, given.text),
        start.files if Ref("start") in refs else (),
        files_of(enclosed, filter(None, map(enclosure_name, of_row))),
    )
    forms = {Ref("prev"): given.form, Ref("start"): start.form}
    forms |= {ref: enclosed[name]["form"] for ref in of_row if (name := enclosure_name(ref)) and name in enclosed}
    prompt.form = forms.get(refs[0], "") if len(task) == len(refs) == 1 else ""


def _shape(part: Part) -> Any:
    if isinstance(part, Pick):
        is_name = part.ref.source == "step" and part.otherwise  # signed as the name that it nearly always gives
        return part.otherwise if is_name else [*part.ref, part.field.written]
    return list(part) if isinstance(part, Ref) else part if isinstance(part, str) else None


def _pick(pick: Pick, scope: Scope, given: Prompt) -> Outcome:
    ref, field, otherwise = pick
    if ref.source == "input" and field.key not in scope.setting.inputs:
        return Outcome(otherwise)
    whole, has_default = _look_up(ref, scope, given), ref.source == "step" and otherwise
    if whole.error or whole.guessed:
        return Outcome(otherwise) if has_default else whole
    try:
        return Outcome(field.of(whole.text))
    except Unfilled as reason:
        if has_default:
            return Outcome(otherwise)
        message = f"{field.written} cannot be filled: {reason}. Change the {ref.source} or the prompt."
        return Outcome.failed("UnfilledTemplate", message, scope.label, filter(None, [whole.key]))


def _look_up(part: Ref, scope: Scope, given: Prompt) -> Outcome:
    if part.source in ("prev", "start"):
        prompt = given if part.source == "prev" else scope.setting.start
        return Outcome(prompt.text, prompt.kind, key=prompt.origin)
    if part.source == "input":
        return Outcome(scope.setting.inputs[part.names[0]])
    if part.source == "file":
        if (enclosure := scope.setting.enclosed.get(part.names[0] + AS_FILE)) is None:
            message = f"{{{part.names[0]}:file}} has no file here. A tool is given only the text of its arguments."
            return Outcome.failed("MissingInput", message, scope.label)
        return Outcome(" ".join(map(mark, enclosure["files"])))
    steps = []
    for name in part.names:
        step = scope.trail.step(label_under(scope.setting.frame, name))
        if step is None:
            message = f"'{scope.label}' refers to '{name}', which did not run on this route."
            return Outcome.failed("PlanRuntimeError", message, scope.label)
        steps.append((name, Outcome(str(step.error)) if step.error else step))
    return Outcome(folded(steps)) if part.source == "band" else steps[0][1]
