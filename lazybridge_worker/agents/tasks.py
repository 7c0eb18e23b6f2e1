"""What the arguments of a call become: a text, named inputs, and the files that come with them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lazybridge_worker.agents.attaching import CallEnclosing, needs_enclosing
from lazybridge_worker.agents.parameters import arguments_in
from lazybridge_worker.client.held_files import HeldFiles
from lazybridge_worker.errors import StageError, UsageError
from lazybridge_worker.flow.attachments import Enclosure
from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.flow.fields import as_text
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.payloads import written


class Task(NamedTuple):
    text: str
    inputs: Mapping[str, str] = {}
    enclosed: Mapping[str, Enclosure] = {}
    files: HeldFiles | None = None


def task_for(flow: Flow, task: Any, inputs: Mapping[str, Any], takes_inputs: bool) -> Task:
    if not needs_enclosing(flow, task, inputs):
        return _task_of_text(flow, task, inputs, takes_inputs)
    enclosing = CallEnclosing(flow)
    text, named, *_ = _task_of_text(flow, *enclosing.take_apart(task, inputs, takes_inputs), takes_inputs)
    return Task(text, named, enclosing.enclosed(text, named), enclosing.held)


def _task_of_text(flow: Flow, task: Any, inputs: Mapping[str, Any], takes_inputs: bool) -> Task:
    wanted, arguments = flow.node.required_inputs, dict[str, str]()
    if flow.arguments:
        task, inputs, arguments = arguments_in(flow, task, inputs, takes_inputs)
    if isinstance(task, Mapping) and takes_inputs:
        task, inputs = None, {**task, **inputs}
    if task is None and list(inputs) == ["task"] and not takes_inputs:
        task, inputs = inputs["task"], {}
    if inputs and not takes_inputs:
        raise UsageError(f"'{flow.name}' takes one task, not the keywords {', '.join(inputs)}.")
    keys = task if isinstance(task, Mapping) else inputs
    flow.checks.inputs(map(str, keys), inputs)
    named = {name: as_text(value) for name, value in inputs.items()}
    text = next(reversed(named.values())) if task is None and named else "" if task is None else _text_of(task)
    if task is not None and len(wanted) == 1:
        named.setdefault(wanted[0], text)
    if missing := [name for name in wanted if name not in named]:
        raise UsageError(
            f"A prompt of '{flow.name}' uses {{{missing[0]}}}, which is neither an input nor an earlier step. "
            f"The inputs given are: {', '.join(named) or 'none'}."
        )
    if task is None and not takes_inputs:
        raise UsageError(f"'{flow.name}' was given None. Give it a task: text, JSON values or a pydantic model.")
    return Task(text, named | arguments)


def _text_of(task: Any) -> str:
    if isinstance(task, Envelope):
        if task.skipped:
            raise UsageError(f"The task is an Envelope that was skipped ({task.skip_reason}). Check `.ok` first.")
        if task.error:
            raise UsageError(f"The task is an Envelope that failed ({task.error}). Check `.ok` first.")
        return task.text()
    try:
        return written(task)[0]
    except StageError:
        raise UsageError(
            f"A task must be text, JSON values or a pydantic model, not a {type(task).__name__}."
        ) from None
