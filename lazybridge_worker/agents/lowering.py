"""Turning whatever a user lists as a stage, a judge or a schema into nodes."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import PydanticUserError, SkipValidation, ValidationError

from lazybridge_worker.agents.foreign import is_foreign_agent
from lazybridge_worker.agents.functions import (
    function_stage,
    hints_of,
    is_envelope,
    name_of,
    outcome_of,
    refuse_uncalled,
    user_stage,
)
from lazybridge_worker.agents.parameters import Further
from lazybridge_worker.errors import PlanCompileError, Skip, StageError
from lazybridge_worker.flow.approval import Reviewed
from lazybridge_worker.flow.loops import INVALID, Validate, Verify
from lazybridge_worker.flow.node import Node, walk
from lazybridge_worker.flow.parsing import parse
from lazybridge_worker.flow.payloads import encode, kind_of, written
from lazybridge_worker.flow.schemas import adapter_of, is_plain
from lazybridge_worker.flow.shapes import Named
from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.flow.verdicts import APPROVED, REJECTED, value_approves
from lazybridge_worker.flow.wrappers import Deadline
from lazybridge_worker.models.base import Engine
from lazybridge_worker.runtime.stages import ExecutableStage, FunctionStage, ModelCall
from lazybridge_worker.runtime.threads import invoke
from lazybridge_worker.tracking.fingerprint import fingerprint

SHORT_REPLY = 20_000  # characters


class Checkpointing(NamedTuple):
    """Makes a plain call durable, as a Plan's `checkpoint_key` does."""

    key: str
    resume: bool
    fork: bool


class Lowerable:
    """Anything that has been built into a node."""

    name: str
    node: Node
    description: str | None = None
    checkpointing: Checkpointing | None = None
    has_own_name = False  # given by the user, so two that are equal are a mistake

    def _set_name(self, name: str | None, default: str) -> None:
        self.name, self.has_own_name = checked_name(default if name is None else name), name is not None

    @property
    def __fingerprint__(self) -> str:
        return self.node.signature

    def __tracked__(self) -> list[Any]:
        return [self.node.signature, *(node for node in walk(self.node) if isinstance(node, ExecutableStage))]


class Reviewer(Lowerable):
    """A judge who is a person."""

    rounds: int | None


class Member:
    """An agent under the name that a team knows it by."""

    name: str
    agent: Any

    @property
    def output(self) -> Any:
        """Its agent's output type, which later steps are checked against."""
        return getattr(self.agent, "output", None)


StageLike = SkipValidation[Lowerable | Member | Engine | Callable[..., Any]]  # `lower` checks it


class Lowered(NamedTuple):
    name: str
    node: Node
    has_own_name: bool


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or len(name) > 200:
        raise PlanCompileError(f"{name!r:.80} is not a name. Use printable text of up to 200 characters.")
    return name


def is_agent(target: Any) -> bool:
    """As against a plain function, whose return value is taken as it is."""
    return isinstance(target, Lowerable | Member | Engine) or is_foreign_agent(target)


def lower(target: Any, name: str | None = None) -> Lowered:
    if isinstance(target, Lowerable):
        if target.checkpointing:
            raise PlanCompileError(
                f"'{target.name}' has a checkpoint_key=, which cannot be used inside another composition. "
                "Remove it, and submit the outermost one with key=."
            )
        lowered = Lowered(target.name, target.node, target.has_own_name)
    elif isinstance(target, Member):
        lowered = lower(target.agent, target.name)
    elif isinstance(target, Engine):
        lowered = Lowered(target.model, ModelCall(target), False)
    elif callable(target):
        lowered = Lowered(name_of(target), function_stage(target), False)
    else:
        hint = " Pass the stages one by one, or with a *." if isinstance(target, list | tuple) else ""
        raise PlanCompileError(f"A stage must be an agent, a composition or a function, not {target!r:.80}.{hint}")
    return lowered if name is None else Lowered(checked_name(name), lowered.node, True)


def unique_names(stages: Iterable[tuple[str, bool]], parent: str) -> list[str]:
    """From (name, has_own_name) pairs. Default names that collide are numbered."""
    stages, taken, names = list(stages), set(), []
    for name, is_own in stages:
        if is_own and name in taken:
            raise PlanCompileError(
                f"Two stages of '{parent}' are named '{name}'. "
                "Checkpoints are found by name; give one a different name=."
            )
        taken |= {name} if is_own else set()
    numbers: dict[str, int] = {}
    for name, is_own in stages:
        unique = name
        while not is_own and unique in taken:
            numbers[name] = numbers.get(name, 1) + 1
            unique = f"{name}_{numbers[name]}"
        taken.add(unique)
        names.append(unique)
    return names


def named_steps(targets: Iterable[Any], parent: str, wrap: Callable[[Node], Node] = lambda node: node) -> list[Named]:
    lowered = [lower(target) for target in targets]
    names = unique_names(((each.name, each.has_own_name) for each in lowered), parent)
    return [Named(name, wrap(each.node)) for name, each in zip(names, lowered, strict=True)]


def limited(node: Node, seconds: float | None) -> Node:
    return node if seconds is None else Deadline(node, seconds)


def verified(node: Node, judge: Any, max_verify: int) -> Node:
    if judge is None:
        return node
    if isinstance(judge, Reviewer):
        return Reviewed(node, judge.node, judge.name, judge.rounds or max_verify)
    if is_agent(judge):
        return Verify(node, lower(judge).node, max_verify, judge_is_agent=True)
    if not callable(judge):
        raise PlanCompileError(f"verify= takes a function or an agent, not {judge!r:.80}.")
    refuse_uncalled(judge)
    further = Further(judge, name_of(judge), hints_of(judge))

    async def act(prompt: Prompt) -> Outcome:
        verdict = await invoke(judge, prompt.text, **further.values(prompt))
        if not is_envelope(verdict):
            return Outcome(_in_words(verdict))
        outcome = outcome_of(verdict)  # the function asked an agent, and any Envelope is a true value
        return replace(outcome, text=_in_words(verdict.payload), kind="")

    return Verify(node, further.around(user_stage("judge", act, judge)), max_verify, judge_is_agent=False)


def _in_words(verdict: Any) -> str:
    """What a function returned, as the plain approval or as feedback."""
    if isinstance(verdict, str):
        return "".join(verdict)  # the text itself, also of an enum's member
    if value_approves(verdict):
        return APPROVED
    if isinstance(verdict, Exception):
        return f"{REJECTED}: {verdict}"
    with suppress(StageError):
        return written(verdict)[0] if verdict else REJECTED
    return REJECTED


def problems_in(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return "; ".join(f"{'.'.join(map(str, each['loc'])) or 'the reply'}: {each['msg']}" for each in error.errors())
    return str(error) or type(error).__name__


def validated(node: Node, output: Any, validator: Callable[[Any], Any] | None = None, retries: int = 2) -> Node:
    """`output` is a type that the text must be JSON for, or str. The validator may raise, or return a replacement."""
    typed = output not in (str, None)
    if not typed and validator is None:
        return node
    try:
        kind = kind_of(output) if typed else ""
    except (PydanticUserError, TypeError):
        raise PlanCompileError(
            f"{output!r} cannot be an output type. Use a pydantic model, or a type it can read."
        ) from None

    async def read(text: str, kind: str) -> Any:
        if not kind and len(text) < SHORT_REPLY and is_plain(adapter_of(output)):
            return parse(text, kind, output)  # it cannot block, and a thread would take longer
        return await invoke(parse, text, kind, output)

    async def act(prompt: Prompt) -> Outcome:
        try:
            value = await read(prompt.text, prompt.kind) if typed else prompt.text
            replacement = await invoke(validator, value) if validator else None
        except Skip:
            raise
        except Exception as error:
            raise StageError(INVALID, problems_in(error)) from None
        return Outcome(*encode(value if replacement is None else replacement, kind))

    schema = json.dumps(adapter_of(output).json_schema()) if typed else ""
    check = FunctionStage(act, ["validate", kind, fingerprint((output, validator))], reaches=(output, validator))
    check.only_validates = validator is None
    check.kind = kind
    return Validate(node, check, retries + 1, schema)
