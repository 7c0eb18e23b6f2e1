"""The parameters that a function takes after its text, and their values in the types that it declares."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError, ValidationError

from lazybridge_worker.annotations import signature_of
from lazybridge_worker.errors import StageError
from lazybridge_worker.flow.arguments import Arguments, as_inputs
from lazybridge_worker.flow.checks import reads_task
from lazybridge_worker.flow.columns import find_column, listed, matching, prompt_column
from lazybridge_worker.flow.data import NamedValues
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.lists import value_in
from lazybridge_worker.flow.node import Node, Stage
from lazybridge_worker.flow.payloads import already_valid, decode
from lazybridge_worker.flow.schemas import adapter_of
from lazybridge_worker.flow.values import Prompt


class Further:
    """Those with no default, which are columns or earlier steps."""

    def __init__(self, function: Any, name: str, hints: Mapping[str, Any], reserved: str = "") -> None:
        self._function = name
        self.hints = {
            each.name: checkable(hints.get(each.name))
            for each in _declared(function)[1:]
            if each.default is each.empty
            and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
            and each.name != reserved
        }

    def around(self, stage: Stage) -> Node:
        return Arguments(stage, self._function, list(self.hints)) if self.hints else stage

    def values(self, prompt: Prompt) -> dict[str, Any]:
        given: NamedValues = prompt.data
        return {name: self._value(name, *given[name]) for name in self.hints}

    def _value(self, name: str, text: str, kind: str) -> Any:
        hint = self.hints[name]
        if hint is str:
            return text
        if hint is None:
            return decode(text, kind)
        if (value := already_valid(text, kind, hint)) is not None:
            return value
        problems = []
        for reading in _readings(text, kind):
            try:
                return adapter_of(hint).validate_python(reading, by_alias=True, by_name=True)
            except ValidationError as error:
                problems.append(error.errors()[0]["msg"])
        raise StageError(
            "TypeError",
            f"{self._function}() cannot take {listed([text])} as '{name}'. {problems[0]}. "
            "Change the value or the parameter's annotation.",
        )


def _readings(text: str, kind: str) -> list[Any]:
    """The value as it is, then as it might be meant: a CSV's cell is text whatever it holds."""
    readings = [decode(text, kind), text]
    if (value := value_in(text)) is not None or text.strip() in ("", "null"):
        readings.append(value)
    return readings


def _declared(function: Any) -> list[inspect.Parameter]:
    """A decorator with parameters of its own may be supplying those of the function that it wraps."""
    try:
        own = list(signature_of(function, follow_wrapped=False).parameters.values())
    except (ValueError, TypeError):  # some builtins have none
        own = []
    if not own or any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in own):
        with suppress(ValueError, TypeError):
            return list(signature_of(function).parameters.values())
    return own


def checkable(hint: Any) -> Any:
    """The annotation, if a value can be made to fit it."""
    if hint not in (None, Any, object):
        with suppress(PydanticUserError, TypeError):
            adapter_of(hint).json_schema()
            return hint
    return None


def arguments_in(
    flow: Flow, task: Any, inputs: Mapping[str, Any], takes_inputs: bool
) -> tuple[Any, Mapping[str, Any], dict[str, str]]:
    """A call's task and keywords, and apart from them those for parameters, which must not become the prompt."""
    is_row = isinstance(task, Mapping) and (takes_inputs or not inputs.keys() >= set(flow.node.wants))
    given = {str(name): value for name, value in ({**task, **inputs} if is_row else inputs).items()}
    flow.check_arguments(given, has_task=not (is_row or task is None))
    keys = {name: find_column(list(given), name) for name in flow.arguments if matching(given, name)}
    arguments = as_inputs({name: given[key] for name, key in keys.items()})
    if is_row and not flow.node.required_inputs:
        task = given[prompt_column(list(given), None)] if reads_task(flow.node) else ""
        return task, given if takes_inputs else {}, arguments
    only_theirs = {keys[name]: given[keys[name]] for name in flow.node.wants if name not in flow.node.named_inputs}
    others = {name: value for name, value in given.items() if name not in only_theirs}
    return None if is_row else task, only_theirs | others if takes_inputs else others, arguments  # the last is the task
