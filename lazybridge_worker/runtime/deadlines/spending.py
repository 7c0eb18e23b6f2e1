"""Keeping to a budget in few rounds. It is pure.

A round may take hours, so what calls cost is learned from a few live rows, and not from small rounds. A budget that
cannot finish every row is spent on finishing some.
"""

import math
from collections.abc import Iterable
from statistics import fmean

from lazybridge_worker.flow.display import dollars
from lazybridge_worker.runtime import budget
from lazybridge_worker.runtime.evidence import Evidence
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.lines import GatheredLine, NewLine

FEWEST_SAMPLES, MOST_SAMPLES, ROWS_A_SAMPLE = 4, 50, 100
CALLS_COUNTED = 100  # more do not lessen the doubt, since later rows may differ from all the earlier ones
REMNANT = 0.1  # of a budget that is too small. Spending that would take round after round of a few lines.


def dollars_left(batch: BatchRow) -> float:
    return math.inf if batch.max_cost is None else batch.max_cost - batch.spent - batch.reserved - batch.promised


def reserve(line: GatheredLine | NewLine, evidence: Evidence, discount: float) -> float:
    """`discount` is the batch price as a share of the live one."""
    if evidence.calls < FEWEST_SAMPLES:
        likely = budget.with_margin(budget.Quote(line.input_cost, line.usual_cost), evidence)
    else:
        margin = 1 + 2 / math.sqrt(min(evidence.calls, CALLS_COUNTED))
        likely = max(evidence.dearest * discount, line.input_cost) * margin
    return likely if line.most_cost is None else min(likely, line.most_cost)


def is_sample(batch: BatchRow, row_number: int, line: NewLine, evidence: Evidence, calls_a_row: float) -> bool:
    """Whether the call is to be live. The samples are from all over the input, which may be sorted."""
    samples = min(MOST_SAMPLES, max(FEWEST_SAMPLES, batch.selected // ROWS_A_SAMPLE))
    if batch.max_cost is None or evidence.calls >= samples or row_number * samples % batch.selected >= samples:
        return False
    return reserve(line, Evidence(), 1) * batch.selected * max(1, calls_a_row) > batch.max_cost - batch.spent


def mean_call(stages: Iterable[Evidence], discount: float) -> float:
    """Over the stages whose costs are known, or 0."""
    return discount * fmean([stage.mean for stage in stages if stage.mean] or [0])


def why_paused(batch: BatchRow, shortfall: float) -> str:
    in_all = dollars((batch.max_cost or 0) + shortfall)
    return (
        f"Its budget of ${batch.max_cost:g} is nearly spent, and it is likely to need {in_all} in all. "
        "Raise --max-cost (max_cost= in Python) to continue."
    )
