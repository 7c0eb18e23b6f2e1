"""What goes into a stage and what comes out. Both travel as JSON that leaves defaults out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from lazybridge_worker.codec import from_fields
from lazybridge_worker.flow.attachments import File, going_with
from lazybridge_worker.flow.conversations import has_form

ROW = "row"  # the `origin` of a prompt that is the run's own task


class Usage(NamedTuple):
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0  # None where a price is unknown
    calls: int = 0  # replies from a model

    @staticmethod
    def total(usages: Iterable[Usage]) -> Usage:
        paid = [usage for usage in usages if usage is not FREE]
        if not paid:
            return FREE
        inputs, outputs, costs, calls = zip(*paid, strict=True)
        return Usage(sum(inputs), sum(outputs), None if None in costs else round(sum(costs), 12), sum(calls))

    @staticmethod
    def unpack(fields: dict[str, Any] | list[Any]) -> Usage:
        return Usage(*fields) if isinstance(fields, list) else from_fields(Usage, fields)  # format 0001 has lists


FREE = Usage()


def total_cost(costs: Iterable[float | None]) -> float | None:
    """None if any price is unknown."""
    listed = list(costs)
    return None if None in listed else sum(filter(None, listed), 0.0)


class Failure(NamedTuple):
    type: str
    message: str
    retryable: bool = False
    stage: str = ""
    redo: tuple[str, ...] = ()  # the checkpoints that a retry sets aside; "KEY/" takes those inside it too
    where: str = ""  # the line of the user's code that raised it
    outage: bool = False  # of a server, an account or the store, so nothing that a model could work round
    skipped: bool = False  # it ends its item or row as a failure would, but nothing is to make up for it

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"

    @staticmethod
    def unpack(fields: dict[str, Any] | list[Any]) -> Failure:
        failure = Failure(*fields) if isinstance(fields, list) else from_fields(Failure, fields)
        return failure._replace(redo=tuple(failure.redo))


class InnerCall(NamedTuple):
    """A call by an agent that a function called. Planning cannot find it, so the function's outcome lists it."""

    key: str
    stage: str
    model: str
    usage: Usage
    failed: bool = False  # a retry of the row sets it aside

    def pack(self) -> dict[str, Any]:
        return {**self._asdict(), "usage": self.usage._asdict()}

    @staticmethod
    def unpack(fields: dict[str, Any]) -> InnerCall:
        return from_fields(InnerCall, {**fields, "usage": Usage.unpack(fields["usage"])})


@dataclass(slots=True)
class Prompt:
    text: str
    origin: str = ""  # the checkpoint whose text this is, so that the store keeps a reference and no copy
    kind: str = ""  # the type that the text spells, as in Outcome
    context: str = ""  # for the first stage that reads context
    sources: str = ""  # for every stage
    schema: str = ""  # for the last stage
    history: list[list[str]] = field(default_factory=list)  # earlier turns, each [user, assistant]
    data: Any = None  # JSON for one stage, of a type in flow/data.py
    files: list[File] = field(default_factory=list)  # for the first stage that reads context
    form: str = ""  # set if the text is JSON for a conversation, or for a request to the API of this name

    def after(self, outcome: Outcome, context_was_read: bool = True) -> Prompt:
        """The hand-off: the next stage's prompt, given what the last one made of this one."""
        if context_was_read:
            return Prompt(outcome.text, outcome.key, outcome.kind, sources=self.sources)
        prompt = Prompt(outcome.text, outcome.key, outcome.kind, self.context, self.sources, history=self.history)
        prompt.files = self.files
        if self.form and has_form(outcome.text, self.form):
            prompt.files, prompt.form = going_with(self.files, outcome.text, self.text), self.form
        return prompt

    def saying(self, text: str, origin: str, kind: str) -> Prompt:
        """The same, with another text."""
        rest = self.context, self.sources, self.schema, self.history, self.data, self.files, self.form
        return Prompt(text, origin, kind, *rest)

    def extras(self) -> dict[str, Any]:
        """All that shapes an answer, besides the text."""
        if not (self.context or self.sources or self.schema or self.history or self.data or self.files or self.form):
            return {}
        return {
            name: value
            for name in ("context", "sources", "schema", "history", "data", "files", "form")
            if (value := getattr(self, name))
        }

    def pack(self) -> dict[str, Any]:
        return {"text": self.text, "origin": self.origin, "kind": self.kind, **self.extras()}


@dataclass(slots=True)
class Outcome:
    text: str = ""
    kind: str = ""  # names the type that the text is JSON for; empty for plain text
    error: Failure | None = None
    usage: Usage = FREE  # with that of the calls inside it
    seconds: float = 0.0
    model: str = ""
    provider: str = ""
    data: Any = None  # JSON for the node that asked, of a type in flow/data.py
    key: str = ""  # the checkpoint that holds this text, if one does
    guessed: bool = False  # stands in for a call that a dry run does not make
    detours: tuple[str, ...] = ()  # of a whole run or tool loop: the faults that it went past, as "tool lookup failed"
    traceback: str = ""  # of the user's exception. Only its checkpoint keeps it, so `pack` leaves it out.
    inner: tuple[InnerCall, ...] = ()
    own_usage: Usage | None = None  # not stored. Set if `usage` has inner calls', which were billed as they were made.
    items: Sequence[Item] | None = None  # of a map, dropped ones too. Only a run's result keeps them.
    batched: bool = False  # it came through a provider's batch API, so at that price, and was not timed
    is_older: bool = False  # not stored. An inner call from before the last edit, which may no longer be made.

    def copy(self) -> Outcome:
        """Several times as fast as `dataclasses.replace`."""
        return Outcome(*_outcome_fields(self))

    @property
    def paid(self) -> Usage:
        return self.usage if self.own_usage is None else self.own_usage

    @staticmethod
    def skipped(reason: str, stage: str = "") -> Outcome:
        return Outcome(error=Failure("Skip", reason, stage=stage, skipped=True))

    @property
    def skip_reason(self) -> str | None:
        return self.error.message if self.error and self.error.skipped else None

    @property
    def status(self) -> str:
        return "skipped" if self.skip_reason else "failed" if self.error else "done"

    @property
    def failure(self) -> Failure | None:
        """Its error, unless that is a skip."""
        return None if self.error and self.error.skipped else self.error

    @staticmethod
    def failed(kind: str, message: str, stage: str = "", redo: Iterable[str] = (), text: str = "") -> Outcome:
        return Outcome(text, error=Failure(kind, message, False, stage, tuple(redo)))

    def pack(self) -> dict[str, Any]:
        packed: dict[str, Any] = {"text": self.text, "seconds": self.seconds}
        if self.kind:
            packed["kind"] = self.kind
        if self.error:
            packed["error"] = self.error._asdict()
        if self.usage is not FREE:
            packed["usage"] = self.usage._asdict()
        if self.model:
            packed["model"], packed["provider"] = self.model, self.provider
        if self.data is not None:
            packed["data"] = self.data
        if self.batched:
            packed["batched"] = True
        if self.detours:
            packed["detours"] = self.detours
        if self.inner:
            packed["inner"] = [call.pack() for call in self.inner]
        return packed

    @staticmethod
    def unpack(packed: dict[str, Any], key: str = "") -> Outcome:
        outcome = from_fields(Outcome, packed)
        outcome.key = key
        if outcome.error:
            outcome.error = Failure.unpack(packed["error"])
        if outcome.usage is not FREE:
            outcome.usage = Usage.unpack(packed["usage"])
        if outcome.detours:
            outcome.detours = tuple(outcome.detours)
        if outcome.inner:
            outcome.inner = tuple(map(InnerCall.unpack, packed["inner"]))
        return outcome


_outcome_fields = attrgetter(*Outcome.__annotations__)


class Item(NamedTuple):
    """One item of a map, or one sample."""

    given: Outcome
    outcome: Outcome
    steps: dict[str, Outcome]  # by their labels below the map's
    calls: Sequence[str]  # their keys, or in a stored result the ends of those
