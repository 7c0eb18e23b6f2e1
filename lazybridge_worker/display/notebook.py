"""A batch, a status and a trace as HTML for a notebook. Every text passes through `_text`, which escapes it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from lazybridge_worker.display.comparison import heading_of, notes_of, table_of
from lazybridge_worker.display.progress import STAGE_FIGURES, error_lines, figures_of, notice_of, pace_of, rows_of
from lazybridge_worker.display.traces import ending_of, facts_of, texts_of, title_of
from lazybridge_worker.flow.display import printable, shortened
from lazybridge_worker.flow.fields import as_text

if TYPE_CHECKING:
    from lazybridge_worker.client.comparing.comparison import Comparison
    from lazybridge_worker.client.records import Trace
    from lazybridge_worker.client.status import Status

PREVIEW_ROWS = 5
MOST_CALLS = 200
LONGEST_CELL, LONGEST_TEXT = 120, 5000
_CELL = 'style="text-align:left;vertical-align:top;white-space:pre-wrap"'
_NO_MATHS = 'class="tex2jax_ignore mathjax_ignore"'  # or the text between two prices is set as a formula


def status_html(status: Status) -> str:
    stages = [[stage.name, *figures_of(stage)] for stage in status.stages]
    notes = filter(None, [*error_lines(status), notice_of(status)])
    return _block(
        f"<p><b>{_text(status.name)}</b> {_text(status.state)}<br>",
        f'<progress max="{status.total:d}" value="{status.total - status.running - status.waiting:d}"></progress> ',
        f"{_text(rows_of(status))}<br>{_text(pace_of(status))}</p>",
        _table(["stage", *STAGE_FIGURES], stages),
        *(f"<p>{_text(note)}</p>" for note in notes),
    )


def batch_html(status: Status, columns: Sequence[str], records: Sequence[Mapping[str, Any]]) -> str:
    rows = [[number, *map(record.get, columns)] for number, record in enumerate(records, 1)]
    more = f"<p>The first {len(rows)} of {status.total:,} rows.</p>" if len(rows) < status.total else ""
    return status_html(status) + _block(_table(["", *columns], rows), more)


def trace_html(trace: Trace) -> str:
    parts = [f"<p><b>{_text(title_of(trace))}</b></p>", _fields(trace.cells)]
    for call in trace.calls[:MOST_CALLS]:
        parts.append(
            f'<details{" open" if call.current else ""} style="margin-left:{2 * call.inside:d}em">'
            f"<summary><b>{_text(call.stage)}</b> {_text(facts_of(call))}</summary>{_fields(texts_of(call))}</details>"
        )
    if len(trace.calls) > MOST_CALLS:
        parts.append(f"<p>{len(trace.calls) - MOST_CALLS:,} more calls are in <code>.calls</code>.</p>")
    if any(ending_of(trace).values()):
        parts += ["<p><b>result</b></p>", _fields(ending_of(trace))]
    return _block(*parts)


def comparison_html(comparison: Comparison) -> str:
    lines, names = table_of(comparison), [variant.name for variant in comparison.variants]
    return _block(
        *(f"<p><b>{_text(said)}</b></p>" for said in (heading_of(comparison), *comparison.warnings)),
        _table(["", *names], lines) if lines else "",
        *(f"<p>{_text(note)}</p>" for note in notes_of(comparison)),
    )


def _block(*parts: str) -> str:
    return f"<div {_NO_MATHS}>{''.join(parts)}</div>"


def _table(headings: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    head = "".join(f"<th {_CELL}>{_text(heading)}</th>" for heading in headings)
    body = ("".join(f"<td {_CELL}>{_text(cell, LONGEST_CELL)}</td>" for cell in row) for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(f'<tr>{row}</tr>' for row in body)}</tbody></table>"


def _fields(values: Mapping[str, Any]) -> str:
    shown = ((name, value) for name, value in values.items() if value not in (None, ""))
    rows = (f"<tr><th {_CELL}>{_text(name)}</th><td {_CELL}>{_text(value)}</td></tr>" for name, value in shown)
    return f"<table>{''.join(rows)}</table>"


def _text(value: Any, longest: int = LONGEST_TEXT) -> str:
    text = as_text(value)
    return escape(printable(shortened(text, longest)))
