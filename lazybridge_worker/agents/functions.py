"""Python functions, and other libraries' agents, as stages."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import is_dataclass, replace
from types import SimpleNamespace
from typing import Any, TypeVar, get_origin, get_type_hints

from pydantic import BaseModel

from lazybridge_worker.agents.foreign import foreign_settings, is_foreign_agent
from lazybridge_worker.agents.parameters import Further, checkable
from lazybridge_worker.annotations import annotations_of, signature_of
from lazybridge_worker.errors import PlanCompileError, StageError
from lazybridge_worker.flow.data import SeenFailure
from lazybridge_worker.flow.declared_types import Declared
from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.flow.lists import list_for
from lazybridge_worker.flow.node import Node
from lazybridge_worker.flow.payloads import already_valid, encode, kind_of
from lazybridge_worker.flow.schemas import adapter_of
from lazybridge_worker.flow.templates import joined
from lazybridge_worker.flow.values import Failure, Outcome, Prompt, Usage
from lazybridge_worker.runtime.stages import FunctionStage
from lazybridge_worker.runtime.threads import awaitable_form
from lazybridge_worker.settings import redact
from lazybridge_worker.tracking.fingerprint import fingerprint

F = TypeVar("F", bound=Callable[..., Any])
_NEED_NO_KIND = (None, str, Any, dict, list, int, float, bool, type(None), Envelope)


def version(label: str) -> Callable[[F], F]:
    """A decorator: the function counts as changed when this label does, whatever happens to its code."""

    def mark(function: F) -> F:
        function.__fingerprint__ = f"version {label}"  # type: ignore[attr-defined]
        return function

    return mark


def picks_an_item(function: F) -> F:
    """Marks a function that answers with an item of its list, so that its columns are those of the items."""
    function.picks_an_item = True  # type: ignore[attr-defined]
    return function


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    name = getattr(function, "__name__", None) or getattr(function, "name", None)
    return name.strip("<>") if isinstance(name, str) and name else type(function).__name__


def user_stage(role: str, act: Callable[[Prompt], Awaitable[Outcome]], *code: Any) -> FunctionStage:
    """A stage that changes when that code does."""
    return FunctionStage(act, [role, fingerprint(code)], reaches=code)


def envelope_of(prompt: Prompt) -> Envelope:
    """What a predicate or a transform is shown."""
    failure: SeenFailure | None = prompt.data
    return Envelope.of(Outcome(prompt.text, prompt.kind, Failure(*failure) if failure else None))


def hints_of(function: Any) -> dict[str, Any]:
    function = getattr(function, "func", function)
    with suppress(Exception):  # a name that is imported only for type checkers, say
        return get_type_hints(function if inspect.isroutine(function) else function.__call__, include_extras=True)
    annotations = annotations_of(function) if callable(function) else {}
    return {name: hint for name, hint in annotations.items() if not isinstance(hint, str)}


def declared_kind(function: Any) -> str:
    """The kind of its return annotation, if that is a type worth restoring from a checkpoint."""
    returns = hints_of(function).get("return")
    if get_origin(returns) is not Envelope and returns not in _NEED_NO_KIND:
        with suppress(Exception):
            return kind_of(returns)
    return ""


def refuse_uncalled(function: Any) -> None:
    """As a judge, the function `approval` itself would approve everything."""
    if getattr(function, "makes_a_stage", False) is True:
        raise PlanCompileError(f"{function.__name__} needs its brackets: write {function.__name__}().")


def function_stage(
    function: Any, takes: Any = None, label: str | None = None, as_str: bool = False, as_truth: bool = False
) -> Node:
    """It is given the text, or the value that it `takes`; and `context=`, columns and steps by name."""
    refuse_uncalled(function)
    is_agent = is_foreign_agent(function)
    code = foreign_settings(function) if is_agent else function
    identity = f"version {label}" if label else fingerprint(code)
    reaches = [SimpleNamespace(__fingerprint__=identity, __qualname__=name_of(function)) if label else code]
    if is_agent:
        return FunctionStage(lambda prompt: _ask_foreign(function, prompt), identity, True, reaches=reaches)
    further = Further(function, name_of(function), hints_of(function), reserved="context")
    parameters = _parameters(function, further.hints)
    wants_context, declared = "context" in parameters[1:], declared_kind(function)
    picks = getattr(function, "picks_an_item", False) is True
    as_str = as_str and not (picks or (declared and Declared.of(declared).has_fields()))  # text would lose the fields
    first = hints_of(function).get(parameters[0]) if parameters else None
    takes_list = not takes and (get_origin(first) or first) in (list, Sequence)
    takes = takes or (first if takes_list or _is_not_text(first) else None)
    parser = adapter_of(takes) if takes not in (None, str) else None
    call = awaitable_form(function)

    async def act(prompt: Prompt) -> Outcome:
        given: Any = prompt.text
        if takes_list:
            given = list_for(prompt.text, prompt.kind, takes)
        elif parser and (given := already_valid(prompt.text, prompt.kind, takes)) is None:
            given = parser.validate_json(prompt.text, by_alias=True, by_name=True)
        keywords = further.values(prompt) if further.hints else {}
        if wants_context:
            keywords["context"] = joined(prompt.sources, prompt.context)
        value = await call(given, **keywords)
        if as_truth:
            return _truth_of(value)
        if type(value) is str:
            return Outcome(value)
        return Outcome(str(value)) if as_str and not is_envelope(value) else outcome_of(value, declared)

    stage = FunctionStage(
        act, [identity, parser and kind_of(takes), "truth" if as_truth else as_str], wants_context, reaches=reaches
    )
    stage.kind = "" if as_str or as_truth else declared
    stage.picks_an_item = picks
    return further.around(stage)


def _is_not_text(hint: Any) -> bool:
    """A parameter of such a type is given a value: `n * 2` must not repeat an item's digits."""
    if inspect.isclass(hint) and issubclass(hint, BaseModel):
        return True
    is_value = (
        hint in (int, float, bool) or is_dataclass(hint) or dict in getattr(get_origin(hint) or hint, "__mro__", ())
    )
    return is_value and checkable(hint) is not None


def _truth_of(value: Any) -> Outcome:
    if not is_envelope(value):
        return outcome_of(bool(value))
    outcome = outcome_of(value)  # the function asked an agent, and any Envelope is a true value
    if not outcome.error and type(value.payload) is not bool:
        raise StageError("TypeError", "The Envelope holds neither True nor False. Give its agent output=bool.")
    return outcome


def outcome_of(value: Any, declared: str = "") -> Outcome:
    """An Envelope, of this package or of lazybridge, brings its error with it, and its cost unless that is billed."""
    if not is_envelope(value):
        return Outcome(*encode(value, declared))
    spent, error = value.metadata, value.error
    inputs, outputs = spent.input_tokens + spent.nested_input_tokens, spent.output_tokens + spent.nested_output_tokens
    outcome = Outcome(
        *encode(value.payload),
        error=error
        and Failure(error.type, redact(error.message), error.retryable, outage=getattr(error, "outage", False)),
    )
    if isinstance(value, Envelope) and value.skip_reason:
        outcome = Outcome.skipped(value.skip_reason)
    if not (inputs or outputs or spent.cost_usd) or (isinstance(value, Envelope) and value.is_billed):
        return outcome
    cost = (spent.cost_usd or 0) + spent.nested_cost_usd
    unpriced = spent.cost_usd is None or not (cost or isinstance(value, Envelope))  # lazybridge says 0 for unknown
    return replace(outcome, usage=Usage(inputs, outputs, None if unpriced else cost, 1))


def is_envelope(value: Any) -> bool:
    return type(value).__name__ == "Envelope" and hasattr(value, "metadata")


def _parameters(function: Any, further: Iterable[str]) -> list[str]:
    try:
        signature = signature_of(function)
    except (ValueError, TypeError):  # some builtins have none
        return []
    names = list(signature.parameters)
    try:
        signature.bind("", **dict.fromkeys(further), **({"context": ""} if "context" in names[1:] else {}))
    except TypeError:
        raise PlanCompileError(
            f"{name_of(function)}{signature} cannot be a stage. It must take one argument, and any others by name."
        ) from None
    return names


async def _ask_foreign(agent: Any, prompt: Prompt) -> Outcome:
    return outcome_of(await agent.run(joined(prompt.text, prompt.sources, prompt.context)))
