"""What the commands print."""

from __future__ import annotations

import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from lazybridge_worker.cli.terminal import print_json
from lazybridge_worker.display.progress import (
    STATE_STYLES,
    deadline_lines,
    duration,
    error_lines,
    plain,
    rows_of,
    table,
    unwrapped,
)
from lazybridge_worker.display.traces import ending_of, facts_of, texts_of, title_of
from lazybridge_worker.flow.display import counted, dollars, shown_time

if TYPE_CHECKING:
    from lazybridge_worker.client.estimate import Estimate
    from lazybridge_worker.client.records import Trace, TracedCall
    from lazybridge_worker.client.status import Status


def show(view: RenderableType) -> None:
    console = Console()
    if console.is_terminal:
        console.print(view)
        return
    for line in unwrapped(view):
        print(line)
    console.file.flush()


def command(verb: str, name: str, *options: str) -> str:
    words = [*options, "--", name] if name.startswith("-") else [name, *options]
    return f"lazybridge-worker {verb} {shlex.join(words)}"


def listing(batches: Sequence[Status], submitted: Mapping[str, int]) -> RenderableType:
    endings = ["done", *(["skipped"] if any(batch.skipped for batch in batches) else []), "failed"]
    rows = table(["batch", "state"], ["rows", *endings, "cost", "updated"])
    for batch in batches:
        counts = (f"{getattr(batch, name):,}" for name in ("total", *endings))
        state = Text("no worker", "yellow") if batch.unserved else Text(batch.state, STATE_STYLES[batch.state])
        age = f"{duration(max(1, time.time() - batch.updated_at))} ago"
        rows.add_row(plain(batch.name), state, *counts, dollars(batch.cost_usd), age)
    runs = ", ".join(f"{count:,} {state}" for state, count in sorted(submitted.items()))
    return Group(rows if batches else "There are no batches.", *([f"Submitted runs: {runs}"] if runs else []))


def summary(status: Status, before: Status | None, output: str | None, has_own_workers: bool, is_limited: bool) -> str:
    """`before` is the batch as this command found it."""
    new = status.calls - (before.calls if before else 0)
    reused = max(0, status.calls_used - new)
    lines = [f"{status.name}: {rows_of(status)}."]
    if status.calls or status.calls_used:
        borrowed = f" ({status.borrowed:,} from other batches)" if status.borrowed else ""
        cost = f"Cost {dollars(status.cost_usd)}"
        if before and before.cost_usd and status.cost_usd is not None:
            cost = (
                f"Cost {dollars(round(status.cost_usd - before.cost_usd, 10))} now, {dollars(status.cost_usd)} in all"
            )
        has_other_rows = is_limited and before and before.total > status.total  # whose calls the tallies hold too
        reuse = "" if has_other_rows else f", {reused:,} reused{borrowed}"
        lines.append(f"{counted(new, 'new call')}{reuse}. {cost}.")
    lines += deadline_lines(status) + error_lines(status)
    if status.detoured:
        faults = ", ".join(f"{fault} ({rows:,})" for fault, rows in status.detours.items())
        lines.append(
            f"{counted(status.detoured, 'row')} answered past a fault, as the column `detours` shows: {faults}."
        )
    if output != "-":
        lines.append(f"Results are in {output}" if output else f"To save: {command('export', status.name)} -o FILE")
    asking = [group for group in status.waits if group.for_person]
    if status.state == "paused" and not (status.only_waits_left and asking == status.waits):
        lines.append(f"Paused. {status.reason}")
    if asking:
        lines.append(f"Waiting for a person: {waiting_for_a_person(status)}.")
        lines.append(f"To decide: {command('review', status.name)}  (with -o SHEET.xlsx, in a spreadsheet)")
    if status.state == "active" and not has_own_workers:
        lines.append(f"Running workers go on with it. To stop them: {command('pause', status.name)}")
    elif status.state != "finished" or status.failed:
        more = " --max-cost USD" if "--max-cost" in status.reason else ""
        again = "the same command again" if is_limited else command("resume", status.name)  # `resume` takes every row
        lines.append(f"To {'retry' if status.state == 'finished' else 'continue'}: {again}{more}")
    return "\n".join(lines)


def waiting_for_a_person(status: Status) -> str:
    return ", ".join(f"{counted(group.rows, 'row')} at {group.stage}" for group in status.waits if group.for_person)


def detached(name: str, process_id: int, log: Path) -> str:
    return (
        f"{name} is running in the background, as process {process_id}.\n"
        f"Its log is {log}\n"
        f"To follow it: {command('status --watch', name)}"
    )


def show_estimate(found: Estimate, as_json: bool, stdout: TextIO) -> None:
    with stdout, redirect_stdout(stdout):
        print_json(found.to_dict()) if as_json else show(_estimate(found))


def _estimate(found: Estimate) -> RenderableType:
    stages = table(["stage"], ["calls", "cost"])
    for stage in found.stages:
        stages.add_row(plain(stage.name), f"{stage.calls:,}", dollars(stage.cost_usd))
    cost = "an unknown cost" if found.cost_usd is None else f"about {dollars(found.cost_usd)}"
    saves = found.batch_cost_usd is not None and found.batch_cost_usd != found.cost_usd
    notes = [f"To finish by {shown_time(found.deadline)}."] if found.deadline else []
    if found.deadline and found.cost_usd and not saves:
        notes.append("--by saves nothing here: its models have no batch API, or their prompt cache is cheaper.")
    if found.at_provider:
        notes.append(f"Sent to a provider already, and not paid for again: {counted(found.at_provider, 'call')}.")
    return Group(
        plain(f"Dry run of {found.name}: {counted(found.rows, 'row')}. Nothing was spent."),
        *map(plain, found.causes),
        plain(f"It would reuse {counted(found.reused, 'call')} and make {found.calls:,}, at {cost}.", "bold"),
        *([plain(f"With --by, through batch APIs: about {dollars(found.batch_cost_usd)}.", "bold")] if saves else []),
        *map(plain, notes),
        *([Padding(stages, (1, 0), expand=False)] if found.stages else []),
        plain(found.basis),
    )


def trace(row: Trace) -> RenderableType:
    title = plain(title_of(row), "bold")
    parts: list[RenderableType] = [title, _fields({name: str(cell) for name, cell in row.cells.items()})]
    for call in row.calls:
        parts += ["", Padding.indent(Group(*_call(call)), 4 * call.inside)]
    if any(ending_of(row).values()):
        parts += ["", Text("result", "bold"), _fields(ending_of(row))]
    return Group(*parts)


def _call(call: TracedCall) -> Iterator[RenderableType]:
    yield Text.assemble(plain(call.stage, "bold cyan"), "  ", plain(facts_of(call), "dim"))
    yield _fields(texts_of(call))


def _fields(texts: Mapping[str, str | None]) -> RenderableType:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", min_width=7, max_width=20, overflow="fold")
    grid.add_column(overflow="fold")
    for name, text in texts.items():
        if text:
            grid.add_row(plain(name), plain(text))
    return Padding.indent(grid, 2)
