"""Guards and sources: what stands round an agent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from lazybridge_worker.agents.functions import user_stage
from lazybridge_worker.agents.state import Memory, Store, history_of, reading
from lazybridge_worker.errors import PlanCompileError, StageError
from lazybridge_worker.flow.node import Node
from lazybridge_worker.flow.templates import Part
from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.options import Must, checked
from lazybridge_worker.runtime.threads import invoke
from lazybridge_worker.tracking.fingerprint import fingerprint

Check = Callable[[str], Any]  # returns a GuardAction, and may be async


@dataclass(frozen=True)
class GuardAction:
    """What a guard decides about a text. Make one with `allow`, `block` or `modify`."""

    allowed: bool = True
    message: str | None = None
    modified_text: str | None = None

    @classmethod
    def allow(cls, message: str | None = None) -> "GuardAction":
        """Let the text through as it is."""
        return cls(True, message)

    @classmethod
    def block(cls, message: str) -> "GuardAction":
        """Fail the run with a GuardBlocked error that has this message."""
        return cls(False, message)

    @classmethod
    def modify(cls, text: str, message: str | None = None) -> "GuardAction":
        """Let this text through in its place."""
        return cls(True, message, text)


class Guard:
    """Subclass it, and define `check_input(text)`, `check_output(text)` or both."""

    def checks(self, side: str) -> list[Check]:
        """The functions that check one side, "input" or "output"."""
        check = getattr(self, f"check_{side}", None) or getattr(self, f"acheck_{side}", None)
        return [check] if check else []


class ContentGuard(Guard):
    """A guard made of functions. Each is given the text and returns a GuardAction, and may be async."""

    @checked(PlanCompileError)
    def __init__(self, input_fn: Check | None = None, output_fn: Check | None = None) -> None:
        self.check_input, self.check_output = input_fn, output_fn


class GuardChain(Guard):
    """Each guard sees the text as the one before left it. The first to block decides."""

    @checked(PlanCompileError)
    def __init__(self, *guards: Annotated[Guard, Must("a guard. Wrap a function in ContentGuard(...)")]) -> None:
        self.guards = guards

    def checks(self, side: str) -> list[Check]:
        """Those of each guard, in order."""
        return [check for guard in self.guards for check in guard.checks(side)]


def guard_stages(guard: Guard | None) -> tuple[Node | None, Node | None]:
    if guard is None:
        return None, None
    if not (guard.checks("input") or guard.checks("output")):
        raise PlanCompileError(f"guard= is {guard!r:.80}, which checks nothing. Use ContentGuard(input_fn, output_fn).")
    return _guard_stage(guard.checks("input")), _guard_stage(guard.checks("output"))


def _guard_stage(checks: list[Check]) -> Node | None:
    async def act(prompt: Prompt) -> Outcome:
        text = prompt.text
        for check in checks:
            action = await invoke(check, text)
            if not isinstance(action, GuardAction):
                raise TypeError(f"A guard returned a {type(action).__name__}. It must return a GuardAction.")
            if not action.allowed:
                raise StageError("GuardBlocked", action.message or "A guard blocked it.")
            text = text if action.modified_text is None else action.modified_text
        return Outcome(text)

    return user_stage("guard", act, *checks) if checks else None


def source_parts(sources: Sequence[Any] | None) -> list[Part]:
    return [_source(source) for source in sources or ()]


def _source(source: Any) -> Part:
    if isinstance(source, str):
        return source
    if isinstance(source, Path):
        try:
            return source.read_text(encoding="utf-8-sig")  # now, so that editing it reruns what depends on it
        except (OSError, UnicodeError) as error:
            raise PlanCompileError(f"Cannot read the source {source}: {error}") from None
    if isinstance(source, Memory):
        return history_of(source)
    if isinstance(source, Store):
        return reading(source.text, "Store", source)
    read = getattr(source, "text", source)
    if not callable(read):
        raise PlanCompileError(
            f"A source must be text, a path, a function or have a text() method, not {source!r:.80}."
        )
    return reading(read, fingerprint(read))
