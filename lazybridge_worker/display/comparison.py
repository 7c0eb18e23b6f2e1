"""A comparison's figures in words and tables, for a terminal, a notebook and a report."""

from __future__ import annotations

from collections.abc import Iterator
from math import floor, log10
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.table import Table

from lazybridge_worker.display.progress import duration, error_line, plain, unwrapped
from lazybridge_worker.flow.display import counted, dollars

if TYPE_CHECKING:
    from lazybridge_worker.client.comparing.comparison import Comparison
    from lazybridge_worker.client.comparing.figures import VariantFigures
    from lazybridge_worker.client.comparing.intervals import Interval

MOST_FIELDS, MOST_ERRORS = 20, 3
VERDICT_STYLES = {"better": "bold green", "worse": "bold red", "unfinished": "yellow"}


def interval_text(found: Interval | None, is_share: bool, signed: bool = False) -> str:
    """As in "62.0% (51.7 to 71.5)". A difference of shares is in points."""
    if found is None:
        return ""
    scale, sign = 100 if is_share else 1, "+" if signed else ""
    spread = found.high - found.low
    digits = 1 if is_share else max(0, 2 - floor(log10(spread or 1)))
    value, low, high = (f"{each * scale:{sign}z,.{digits}f}" for each in (found.value, found.low, found.high))
    unit = "" if not is_share else " points" if signed else "%"
    return f"{value}{unit} ({low} to {high})"


def small_dollars(cost: float | None) -> str:
    """A row's cost is often under a hundredth of a cent."""
    return f"${cost:.{1 - floor(log10(cost))}f}" if cost and 0 < cost < 0.001 else dollars(cost)


def heading_of(comparison: Comparison) -> str:
    names, rows = ", ".join(batch.name for batch in comparison.batches), counted(comparison.input_rows, "row")
    share = "" if comparison.finished_rows == comparison.input_rows else f"{comparison.finished_rows:,} of "
    return f"{names}: {share}{rows}"


def table_of(comparison: Comparison) -> list[list[str]]:
    """A line for each figure that some variant has: its name, and its text for each variant."""
    columns = [dict(_figures(comparison, variant)) for variant in comparison.variants]
    names = dict.fromkeys(name for column in (*columns[1:], columns[0]) for name in column)
    lines = ([name, *(column.get(name, "") for column in columns)] for name in names)
    return [line for line in lines if any(line[1:])] if comparison.finished_rows else []


def _figures(comparison: Comparison, variant: VariantFigures) -> Iterator[tuple[str, str]]:
    first, is_share = comparison.variants[0].name, comparison.is_pass_or_fail
    yield "failed", f"{variant.failed:,}"
    yield "skipped", f"{variant.skipped:,}" if any(each.skipped for each in comparison.variants) else ""
    yield "score", interval_text(variant.score, is_share)
    yield f"against {first}", interval_text(variant.difference, is_share, signed=True)
    yield "verdict", variant.verdict or ""
    yield "rows", "" if variant.better is None else f"{variant.better:,} better, {variant.worse:,} worse"
    yield "outputs changed", "" if variant.changed is None else f"{variant.changed:,}"
    if not comparison.has_scorer:
        yield f"agrees with {first}", interval_text(variant.agreement, True)
        for name, share in sorted(variant.field_agreement.items(), key=lambda each: each[1].value)[:MOST_FIELDS]:
            yield f"  on {name}", interval_text(share, True)
    yield "cost a row", small_dollars(variant.cost_per_row)
    yield "time a row", "unknown" if variant.seconds_per_row is None else duration(variant.seconds_per_row)
    yield f"cost of {counted(comparison.input_rows, 'row')}", dollars(variant.projected_cost)


def notes_of(comparison: Comparison) -> list[str]:
    notes = [
        f"{variant.name}: {error_line(group, comparison.input_row_of.get(group.first_row))}"
        for variant in comparison.variants
        for group in (*variant.errors[:MOST_ERRORS], *variant.score_errors[:MOST_ERRORS])
    ]
    paid = (
        f"Really paid, in all its runs: {dollars(comparison.paid_usd)}, for {counted(comparison.paid_calls, 'call')}."
    )
    alone = "Costs and times are each variant's if it ran alone."
    return [*notes, f"{alone} {paid}", comparison.methods] if comparison.finished_rows else [paid]


def comparison_view(comparison: Comparison) -> RenderableType:
    figures = Table(box=None, pad_edge=False, header_style="bold")
    for heading in "", *(variant.name for variant in comparison.variants):
        figures.add_column(plain(heading), overflow="fold")
    for name, *texts in (lines := table_of(comparison)):
        figures.add_row(plain(name, "dim"), *(plain(text, VERDICT_STYLES.get(text, "")) for text in texts))
    warnings = (plain(warning, "yellow") for warning in comparison.warnings)
    middle: list[RenderableType] = ["", figures, ""] if lines else []
    return Group(plain(heading_of(comparison), "bold"), *warnings, *middle, *map(plain, notes_of(comparison)))


def comparison_text(comparison: Comparison) -> str:
    return "\n".join(unwrapped(comparison_view(comparison)))
