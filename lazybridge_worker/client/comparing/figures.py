"""A comparison's figures, worked out in one pass over its rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lazybridge_worker.client.comparing import intervals
from lazybridge_worker.client.comparing.intervals import ALPHA, Interval, Moments
from lazybridge_worker.client.comparing.rows import PairedRow, VariantRow
from lazybridge_worker.client.status import MOST_CAUSES, ErrorGroup
from lazybridge_worker.flow.values import Failure, total_cost
from lazybridge_worker.store.results import cause_of

MOST_KINDS = 200  # of fields, causes or stages. A dict's keys, say, may differ in every row.

Verdict = Literal["better", "worse", "more often better", "more often worse", "could be noise", "unfinished"]


@dataclass
class StageFigures:
    name: str
    cost_per_row: float | None
    seconds_per_row: float | None


@dataclass
class VariantFigures:
    """Of the rows that every variant has finished. What is measured against the first variant is None for that one."""

    name: str
    batch: str
    failed: int = 0
    skipped: int = 0
    score: Interval | None = None  # the mean; a row with no answer has the comparison's `failure_score`
    difference: Interval | None = None  # its score less the first variant's, row by row
    verdict: Verdict | None = None
    better: int | None = None  # rows, by their scores
    worse: int | None = None
    changed: int | None = None  # rows whose output or status differs
    agreement: Interval | None = None  # the share of rows in which both gave the same answer, or both skipped
    field_agreement: dict[str, Interval] = field(default_factory=dict)  # for typed outputs
    cost_per_row: float | None = None  # alone, with shared and stored replies at their first price; None if unknown
    seconds_per_row: float | None = None  # in its calls, likewise. Calls that run side by side are added up.
    batched_calls: int = 0  # through a provider's batch API. They are at its prices, and leave the time unknown.
    projected_cost: float | None = None  # for the whole input
    stages: list[StageFigures] = field(default_factory=list)
    errors: list[ErrorGroup] = field(default_factory=list)  # the commonest causes
    score_errors: list[ErrorGroup] = field(default_factory=list)  # the scorer's, on this variant's answers


class Errors:
    def __init__(self) -> None:
        self._groups: dict[str, ErrorGroup] = {}

    def add(self, error: Failure | None, number: int) -> None:
        if error and ((cause := cause_of(error)) in self._groups or len(self._groups) < MOST_KINDS):
            new = ErrorGroup(error.stage, error.type, 0, number, error.message, error.where)
            self._groups.setdefault(cause, new).rows += 1

    def __len__(self) -> int:
        return len(self._groups)

    def commonest(self) -> list[ErrorGroup]:
        return sorted(self._groups.values(), key=lambda group: -group.rows)[:MOST_CAUSES]


class Sums:
    """Numbers that may each hold the score of a failure, which is known only once all scores have been seen."""

    def __init__(self) -> None:
        self._by_failures = defaultdict[int, Moments](Moments)

    def add(self, score: float | None, less: float | None = 0.0) -> None:
        self._by_failures[(score is None) - (less is None)] += Moments.of((score or 0.0) - (less or 0.0))

    def given(self, failure_score: float) -> Moments:
        return sum((each.shifted(times * failure_score) for times, each in self._by_failures.items()), Moments())


class VariantTally:
    def __init__(self) -> None:
        self.counts, self.scores, self.differences = Counter[str | None](), Sums(), Sums()
        self.costs: dict[str, float | None] = defaultdict(float)
        self.seconds: dict[str, float] = defaultdict(float)
        self.batched = Counter[str]()  # by stage
        self.errors, self.score_errors = Errors(), Errors()
        self.field_misses = Counter[str]()  # among the rows that were compared by field

    def add(self, paired: PairedRow, index: int, is_scored: bool) -> None:
        first, row = paired.variants[0], paired.variants[index]
        self.counts.update([row.status, paired.rank(index), "changed" if paired.changed(index) else None])
        self.errors.add(row.outcome.failure, row.number)
        self.score_errors.add(row.score_error, row.number)
        for stage, cost, seconds, is_batched in row.expenses:
            stage = stage if stage in self.costs or len(self.costs) < MOST_KINDS else "others"
            self.costs[stage] = total_cost([self.costs[stage], cost])
            self.seconds[stage] += seconds
            self.batched[stage] += is_batched
        if is_scored:
            self.scores.add(row.score)
            self.differences.add(row.score, first.score)
            self.counts["gains"] += (row.score or 0) > (first.score or 0)
            self.counts["losses"] += (row.score or 0) < (first.score or 0)
        if index and first.status == row.status != "failed":
            self._compare_answers(first, row)

    def _compare_answers(self, first: VariantRow, row: VariantRow) -> None:
        """To drop a row is an answer too, with no fields."""
        agrees = not row.has_answer or row.gives_the_answer_of(first)
        theirs, ours = (dict(_fields(each.answer)) if each.has_answer else {} for each in (first, row))
        self.counts["agreed"] += agrees
        self.counts["compared by field"] += bool(theirs or ours or agrees)
        for name in theirs | ours:
            if name in self.field_misses or len(self.field_misses) < MOST_KINDS:
                self.field_misses[name] += theirs.get(name, ...) != ours.get(name, ...)


class Tally:
    """Takes the rows one at a time, and keeps none."""

    def __init__(self, variants: int, has_scorer: bool) -> None:
        self.rows = self.finished = self.scored = 0
        self._misscored = 0  # rows that the scorer failed on, and did not choose to skip
        self.is_pass_or_fail = True  # every score is 0 or 1
        self._variants, self._has_scorer = [VariantTally() for _ in range(variants)], has_scorer
        self._seen = Moments()  # the scores of all variants

    @property
    def causes(self) -> int:
        """How many different errors it has seen."""
        return sum(len(each.errors) + len(each.score_errors) for each in self._variants)

    @property
    def failure_score(self) -> float:
        """Where scores are negative it must be below them all, or failing on the hardest rows would cost nothing."""
        return min(0.0, 2 * self._seen.least)

    @property
    def _span(self) -> float:
        """How much two scores can differ, as far as the rows show."""
        return (self._seen.most - self._seen.least or abs(self._seen.most)) if self._seen.count else 0.0

    def add(self, paired: PairedRow) -> None:
        self.rows += 1
        if not paired.is_finished:
            return
        is_scored = self._has_scorer and not paired.is_unscored
        self.finished += 1
        self.scored += is_scored
        self._misscored += any(row.score_error and not row.score_error.skipped for row in paired.variants)
        for index, (tally, row) in enumerate(zip(self._variants, paired.variants, strict=True)):
            tally.add(paired, index, is_scored)
            if is_scored and row.score is not None:
                self._seen += Moments.of(float(row.score))
                self.is_pass_or_fail &= row.score in (0, 1)

    def figures(self, index: int, name: str, batch: str, input_rows: int) -> VariantFigures:
        tally, rows = self._variants[index], self.finished
        found = VariantFigures(name, batch, tally.counts["failed"], tally.counts["skipped"])
        found.errors, found.score_errors = tally.errors.commonest(), tally.score_errors.commonest()
        found.verdict = "unfinished" if index and self._has_scorer else None
        if not rows:
            return found
        for stage, cost in tally.costs.items():
            seconds = None if tally.batched[stage] else tally.seconds[stage] / rows
            found.stages.append(StageFigures(stage or name, cost and cost / rows, seconds))
        found.batched_calls = tally.batched.total()
        found.cost_per_row = total_cost(stage.cost_per_row for stage in found.stages)
        found.seconds_per_row = None if found.batched_calls else sum(tally.seconds.values()) / rows
        found.projected_cost = found.cost_per_row and found.cost_per_row * input_rows
        if self.scored:
            scores = tally.scores.given(self.failure_score)
            if self.is_pass_or_fail:
                found.score = intervals.proportion(round(scores.mean * scores.count), scores.count)
            else:
                found.score = intervals.mean(scores, self._span)
        if index:
            found.changed, found.agreement = tally.counts["changed"], intervals.proportion(tally.counts["agreed"], rows)
            for each, misses in tally.field_misses.items():
                found.field_agreement[each] = intervals.proportion(tally.counts["compared by field"] - misses, rows)
        return self._against_the_first(tally, found) if index and self.scored else found

    def _against_the_first(self, tally: VariantTally, found: VariantFigures) -> VariantFigures:
        """Where the scorer failed, a verdict must hold even if each of those rows went as far the other way."""
        better, worse, doubtful = tally.counts["better"], tally.counts["worse"], self._misscored
        gains, losses = (tally.counts["gains"], tally.counts["losses"]) if self.is_pass_or_fail else (better, worse)
        differences, span = tally.differences.given(self.failure_score), self._span
        difference, verdict = self._judge(differences, gains, losses)
        if doubtful:
            up, down = (0, doubtful) if verdict.endswith("better") else (doubtful, 0)
            extremes = Moments.of(span, up) + Moments.of(-span, down)
            at_worst = self._judge(differences + extremes, gains + up, losses + down)[1]
            verdict = verdict if verdict == at_worst != "could be noise" else "unfinished"
        verdict = verdict if self.finished == self.rows else "unfinished"
        return replace(found, difference=difference, verdict=verdict, better=better, worse=worse)

    def _judge(self, differences: Moments, gains: int, losses: int) -> tuple[Interval, Verdict]:
        alpha = ALPHA / (len(self._variants) - 1)  # Bonferroni's correction, so that more variants win no more by luck
        if self.is_pass_or_fail:
            difference = intervals.paired_proportions(gains, losses, differences.count, alpha)
            is_clear = difference.excludes_zero and intervals.mcnemar(gains, losses) <= alpha
        else:
            difference = intervals.paired_mean(differences, self._span, alpha)
            is_clear = difference.excludes_zero
        if is_clear:
            return difference, "better" if difference.value > 0 else "worse"
        if intervals.mcnemar(gains, losses) <= alpha / 5:  # as the sign test; strict, since it is a second chance
            return difference, "more often better" if gains > losses else "more often worse"
        return difference, "could be noise"


def _fields(answer: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(answer, dict) and (answer or not path):
        for name, value in answer.items():
            yield from _fields(value, f"{path}.{name}" if path else name)
    elif path:
        yield path, answer
