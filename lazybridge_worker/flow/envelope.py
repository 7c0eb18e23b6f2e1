"""The one result type."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, cast

from typing_extensions import TypeVar

from lazybridge_worker.flow.data import TeamRound
from lazybridge_worker.flow.payloads import decode, encode
from lazybridge_worker.flow.values import Failure, Outcome

Payload = TypeVar("Payload", covariant=True, default=Any)


class Round(NamedTuple):
    """One member's turn in a team."""

    number: int
    agent: str
    prompt: str
    output: str


@dataclass
class Metadata:
    """Totals for everything that went into a result. `cost_usd` is None if any price is unknown."""

    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    latency_ms: float
    model: str | None
    provider: str | None
    run_id: str | None
    parsed: Any = None  # the typed output, if there is one
    nested_input_tokens: int = 0  # always 0: the totals above hold it all, and adding these counts nothing twice
    nested_output_tokens: int = 0
    nested_cost_usd: float = 0.0

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __contains__(self, name: str) -> bool:
        return vars(self).get(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)


class Envelope(Generic[Payload]):
    """The result of a run or a step: its answer, its totals and its steps, or the error that ended it.

    Build one to return from a function, as in `Envelope(payload=value)`. `str(envelope)` is its text.
    """

    def __init__(
        self,
        task: str | None = None,
        payload: Payload | None = None,
        error: Failure | None = None,
        context: str | None = None,
    ) -> None:
        self.task, self.context, self.name = task, context, ""
        self._outcome = Outcome(*encode(payload), error=error)
        self._steps: Mapping[str, Outcome] = {}
        self._run_id: str | None = None
        self.is_billed = False  # its cost is on record with the stage that called for it

    @classmethod
    def of(
        cls,
        outcome: Outcome,
        task: str | None = None,
        steps: Mapping[str, Outcome] | None = None,
        name: str = "",
        run_id: str | None = None,
        is_billed: bool = False,
    ) -> Envelope:
        """The Envelope for an outcome of the planner. A function of your own returns `Envelope(payload=...)`."""
        envelope = cls(task)
        envelope._outcome, envelope._steps, envelope.name, envelope._run_id = outcome, steps or {}, name, run_id
        envelope.is_billed = is_billed
        return envelope

    @property
    def error(self) -> Failure | None:
        """What failed, with its `type`, `message` and `stage`; or None."""
        return self._outcome.failure

    @property
    def ok(self) -> bool:
        """Whether it has an answer: it neither failed nor was skipped."""
        return self._outcome.error is None

    @property
    def skipped(self) -> bool:
        """Whether `keep` or `Skip` dropped it. It then has no answer and no error."""
        return self.skip_reason is not None

    @property
    def skip_reason(self) -> str | None:
        """Why it was dropped, if it was."""
        return self._outcome.skip_reason

    @cached_property
    def items(self) -> list[Envelope]:
        """For a map or a sample: each item's result with its own steps, in order. Dropped ones are there too."""
        items = self._outcome.items or ()
        return [Envelope.of(item.outcome, item.given.text, item.steps, self.name) for item in items]

    def text(self) -> str:
        """The answer as text. A typed answer is JSON."""
        return self._outcome.text

    @property
    def output(self) -> str:
        """The same as `text()`."""
        return self._outcome.text

    @cached_property
    def payload(self) -> Payload:
        """The text, or the typed value that it spells. Check `ok` first: a failure with no text has None."""
        return cast(Payload, None if not (self.ok or self.output) else decode(self.output, self._outcome.kind))

    @cached_property
    def metadata(self) -> Metadata:
        """Tokens, cost and time, for everything that went into it."""
        outcome = self._outcome
        parsed = self.payload if outcome.kind else None
        model, provider = outcome.model or None, outcome.provider or None
        return Metadata(*outcome.usage[:3], outcome.seconds * 1000, model, provider, self._run_id, parsed)

    @property
    def steps(self) -> Steps:
        """The result of each step that ran, by name."""
        return Steps(self._steps, self.is_billed)

    @property
    def detours(self) -> tuple[str, ...]:
        """The faults that this answer was reached past: a tool's error, or a failure that a fallback made good."""
        return self._outcome.detours

    @property
    def rounds(self) -> list[Round]:
        """A team's turns, in order. Empty for anything else."""
        data = self._outcome.data
        rounds: list[TeamRound] = data.get("rounds", []) if isinstance(data, dict) else []
        return [Round(*fields) for fields in rounds]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values: the output, each step or round, the totals, and the error if there is one."""
        totals = {
            name: value for name, value in asdict(self.metadata).items() if not name.startswith(("nested", "parsed"))
        }
        result: dict[str, Any] = {**_described(self._outcome), "metadata": totals}
        result["steps"] = {name: {"name": name, **_described(step)} for name, step in self._steps.items()}
        if rounds := self.rounds:
            result["rounds"] = [turn._asdict() for turn in rounds]
        if self.items:
            result["items"] = [{"input": item.task, **item.to_dict()} for item in self.items]
        if self.detours:
            result["detours"] = list(self.detours)
        return result

    def __str__(self) -> str:
        return self.output

    def __repr__(self) -> str:
        if self.skipped:
            return f"Envelope(skip_reason={self.skip_reason!r})"
        return f"Envelope(error={str(self.error)!r})" if self.error else f"Envelope(output={self.output!r})"


def _described(outcome: Outcome) -> dict[str, Any]:
    described: dict[str, Any] = {"output": outcome.text}
    if outcome.kind:
        described["parsed"] = decode(outcome.text, "json")
    if outcome.skip_reason:
        described["skip_reason"] = outcome.skip_reason
    if error := outcome.failure:
        described["error"] = {"type": error.type, "message": error.message, "retryable": error.retryable}
    return described


class Steps(Mapping[str, Envelope]):
    """Results by label. A nested step is `outer.inner`, and also just `inner` if no other has that name."""

    def __init__(self, outcomes: Mapping[str, Outcome], are_billed: bool = False) -> None:
        self._outcomes, self._are_billed = outcomes, are_billed

    def __getitem__(self, name: str) -> Envelope:
        found = [name] if name in self._outcomes else [label for label in self if label.endswith(f".{name}")]
        if len(found) != 1:
            raise KeyError(f"{name!r} does not name one step. The steps are: {', '.join(found or self)}")
        inside = _Under(self._outcomes, f"{found[0]}.")
        return Envelope.of(self._outcomes[found[0]], steps=inside, name=name, is_billed=self._are_billed)

    def __iter__(self) -> Iterator[str]:
        return iter(self._outcomes)

    def __len__(self) -> int:
        return len(self._outcomes)

    def __repr__(self) -> str:
        return repr(dict(self))


class _Under(Mapping[str, Outcome]):
    """The steps inside one step, found only when asked for."""

    def __init__(self, outcomes: Mapping[str, Outcome], prefix: str) -> None:
        self._outcomes, self._prefix = outcomes, prefix

    def __getitem__(self, label: str) -> Outcome:
        return self._outcomes[self._prefix + label]

    def __iter__(self) -> Iterator[str]:
        return (label.removeprefix(self._prefix) for label in self._outcomes if label.startswith(self._prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)
