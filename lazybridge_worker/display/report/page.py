"""The page. Its figures cover every row, but it lists only as many rows as open quickly."""

from __future__ import annotations

from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from hashlib import sha256
from importlib.resources import files
from typing import TYPE_CHECKING, Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from lazybridge_worker.display.comparison import heading_of, small_dollars, table_of
from lazybridge_worker.display.progress import duration
from lazybridge_worker.display.report.chart import chart_of
from lazybridge_worker.display.report.hiding import Hide, hiding
from lazybridge_worker.display.report.rows import Row, VariantRun, row_of
from lazybridge_worker.display.traces import facts_of
from lazybridge_worker.flow.display import counted, printable
from lazybridge_worker.settings import redactor

if TYPE_CHECKING:
    from lazybridge_worker.client.comparing.comparison import Comparison
    from lazybridge_worker.client.status import Status
    from lazybridge_worker.runtime.rows import Reading

MOST_LINES = 1500  # of the table, where a row has one for each variant
MOST_BYTES = 5_000_000  # of the rows and their traces

Rows = Iterable[Sequence[VariantRun]]  # the most useful first


class TableLine(NamedTuple):
    """One variant's part of a row in the table."""

    variant: int
    number: int  # in that variant's batch
    cells: dict[str, Markup]  # by stage
    ending: Markup  # the cells after those


class ListedRow(NamedTuple):
    """A row that is on the page."""

    kinds: list[str]
    task: Markup
    lines: list[TableLine]
    trace: Markup
    secrets: list[str]

    @property
    def number(self) -> int:
        return self.lines[0].number

    @property
    def id(self) -> str:
        """Batches that are not compared each have a row of that number."""
        variant = self.lines[0].variant
        return f"{self.number}-{variant}" if variant else str(self.number)

    @property
    def size(self) -> int:
        cells = (cell for line in self.lines for cell in (line.ending, *line.cells.values()))
        return sum(len(part.encode()) for part in (self.task, self.trace, *cells))


class InlineCode(NamedTuple):
    """Our own style or script. The page's policy allows it by its hash, and nothing else."""

    code: Markup
    hash: Markup

    @staticmethod
    def read(name: str) -> InlineCode:
        code = files(__package__).joinpath("templates", name).read_text("utf-8")
        return InlineCode(Markup(code), Markup(f"'sha256-{b64encode(sha256(code.encode()).digest()).decode()}'"))


def batches_page(
    statuses: Sequence[Status], totals: Sequence[Counter[str]], rows: Rows, readings: Sequence[Reading]
) -> str:
    """For each batch, `totals` counts all the rows of each kind, and `readings` says which columns are the input."""
    errors = [(at, group) for at, status in enumerate(statuses) for group in status.errors]
    subject = {
        "batches": list(zip(statuses, totals, strict=True)),
        "comparison": None,
        "names": [status.name for status in statuses] if len(statuses) > 1 else [],
        "errors": errors,
        "rarer": sum(status.failed for status in statuses) - sum(group.rows for _, group in errors),
    }
    return _page("batches.html", sum(totals, Counter()), rows, readings, subject)


def comparison_page(comparison: Comparison, totals: Mapping[str, int], rows: Rows, readings: Sequence[Reading]) -> str:
    variants = comparison.variants
    subject = {
        "comparison": comparison,
        "chart": chart_of(comparison),
        "names": [each.name for each in variants],
        "errors": [(at, group) for at, each in enumerate(variants) for group in (*each.errors, *each.score_errors)],
        "rarer": sum(each.failed - sum(group.rows for group in each.errors) for each in variants),
    }
    return _page("comparison.html", totals, rows, readings, subject)


def _page(
    template: str, totals: Mapping[str, int], rows: Rows, readings: Sequence[Reading], subject: dict[str, Any]
) -> str:
    redact = redactor()
    templates = _templates(hiding(redact), subject)
    listed, stages = _listed(templates, (row_of(runs, readings[runs[0].variant], redact) for runs in rows))
    return templates.get_template(template).render(
        rows=sorted(listed, key=lambda row: (row.lines[0].variant, row.number)),
        stages=stages,
        totals=totals,
        included=Counter(kind for row in listed for kind in row.kinds),
        links={(line.variant, line.number): row for row in listed for line in row.lines},
        hide=hiding(redact, (secret for row in listed for secret in row.secrets)),  # an error may quote its row
        written=datetime.now(UTC),
        style=InlineCode.read("style.css"),
        script=InlineCode.read("script.js"),
    )


def _templates(hide: Hide, subject: Mapping[str, Any]) -> Environment:
    """Whatever a template prints is escaped, has its secrets hidden and its control characters spelled out."""

    def finalize(value: object) -> object:
        return printable(hide(value)) if isinstance(value, str) and not isinstance(value, Markup) else value

    def brief(text: str, longest: int = 80) -> str:
        return text if len(text := hide(text)) <= longest else f"{text[:longest]}…"

    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=finalize,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(commas="{:,}".format, counted=counted, dollars=small_dollars, duration=duration)
    templates.filters["brief"] = brief
    templates.globals.update(subject, facts_of=facts_of, heading_of=heading_of, table_of=table_of)
    return templates


def _listed(templates: Environment, rows: Iterable[Row]) -> tuple[list[ListedRow], list[str]]:
    """The rows that there is room for, and the stages that are worth a column."""
    parts: Any = templates.get_template("row.html").module
    listed: list[ListedRow] = []
    stages, room = dict[str, None](), MOST_BYTES
    for row in rows:
        lines = [
            TableLine(
                side.run.variant,
                side.run.trace.row,
                {stage: parts.stage(side, stage) for stage in side.cells if stage},
                parts.ending(side),
            )
            for side in row.sides
        ]
        kinds = list(dict.fromkeys(["all", *(kind for side in row.sides for kind in side.run.kinds)]))
        listed.append(ListedRow(kinds, parts.task(row), lines, parts.trace(row), row.secrets))
        stages |= dict.fromkeys(stage for side in row.sides for stage in side.stages)
        room -= listed[-1].size
        if room <= 0 or len(listed) >= MOST_LINES / len(lines):
            break
    return listed, list(stages)
