"""One row as each variant did it. None of this needs the pipelines' code."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from lazybridge_worker.codec import loads
from lazybridge_worker.flow.scores import KEY_END
from lazybridge_worker.flow.values import Failure, Outcome, total_cost
from lazybridge_worker.store import checkpoints
from lazybridge_worker.store.checkpoints import CheckpointRow

Rank = Literal["better", "worse", "same"]


class Expense(NamedTuple):
    """What a call, with those inside it, cost when it was first made."""

    stage: str
    cost_usd: float | None
    seconds: float
    is_batched: bool  # through a provider's batch API, and so not timed


@dataclass
class VariantRow:
    number: int  # in the variant's batch, from 1
    status: str  # as in an export: done, failed, skipped, waiting, pending or cancelled
    outcome: Outcome
    steps: dict[str, Outcome]  # under the variant's own labels
    expenses: Sequence[Expense] = ()
    score: float | None = None  # None without an answer, or a scorer
    score_error: Failure | None = None  # why an answer has no score

    @property
    def is_finished(self) -> bool:
        return self.status in ("done", "failed", "skipped")

    @property
    def has_answer(self) -> bool:
        return self.status == "done"

    @property
    def cost_usd(self) -> float | None:
        """What the variant would have paid for the row alone."""
        return total_cost(each.cost_usd for each in self.expenses)

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.expenses)

    @cached_property
    def answer(self) -> Any:
        """The text, or the JSON value if it is typed. The order of fields then makes no difference."""
        return loads(self.outcome.text) if self.outcome.kind and self.outcome.text else self.outcome.text

    def gives_the_answer_of(self, other: "VariantRow") -> bool:
        if not (self.has_answer and other.has_answer):
            return False
        return bool(self.outcome.text == other.outcome.text or self.answer == other.answer)


@dataclass
class PairedRow:
    cells: dict[str, Any]
    variants: list[VariantRow]  # in the comparison's order

    @property
    def is_finished(self) -> bool:
        return all(each.is_finished for each in self.variants)

    @property
    def is_unscored(self) -> bool:
        """The scorer failed on some variant's answer, so the row is in no variant's score."""
        return any(each.score_error for each in self.variants)

    def changed(self, index: int) -> bool:
        """Whether that variant's output or status differs from the first's."""
        first, other = self.variants[0], self.variants[index]
        differs = first.status != other.status or (first.has_answer and not other.gives_the_answer_of(first))
        return self.is_finished and differs

    def rank(self, index: int) -> Rank | None:
        """Its score against the first variant's, if either has one. No answer equals False, and is below all else."""
        first, other = self.variants[0].score, self.variants[index].score
        if not self.is_finished or self.is_unscored or (first is None and other is None):
            return None
        if first == other or all(score is None or score is False for score in (first, other)):
            return "same"
        return "better" if first is None or (other is not None and other > first) else "worse"


def expenses_of(rows: Iterable[CheckpointRow]) -> dict[str, Expense]:
    """Of one run's stages, by the ends of their keys. A reply that was taken from the store counts as if paid for."""
    costs, seconds, labels = defaultdict[str, list[float | None]](list), defaultdict[str, float](float), {}
    batched = set[str]()
    for row in rows:
        if checkpoints.VOID in row.key:
            continue
        mark, packed = (row.parent or row.key)[-KEY_END:], loads(row.outcome)
        outcome = Outcome.unpack(packed)
        if outcome.batched:
            batched.add(mark)
        if row.parent is None:  # its usage and time cover those of the calls inside it
            labels[mark] = row.label
            costs[mark].append(outcome.usage.cost_usd)
            seconds[mark] += outcome.seconds
        if original := packed.get(checkpoints.ORIGINAL):
            costs[mark] += [original["cost_usd"], -(outcome.usage.cost_usd or 0)]
            seconds[mark] += original["seconds"]
    return {
        mark: Expense(label, total_cost(costs[mark]), seconds[mark], mark in batched) for mark, label in labels.items()
    }
