"""Showing a batch's status: once, live on a terminal or in a notebook, or as occasional lines in a log."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from time import monotonic, time
from typing import TYPE_CHECKING

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from lazybridge_worker.errors import LazyBridgeError
from lazybridge_worker.flow.display import counted, dollars, printable, shortened, shown_time

if TYPE_CHECKING:
    from lazybridge_worker.client.status import ErrorGroup, StageStatus, Status

POLL_SECONDS = 0.25
POLLING_SHARE = 0.04  # of the time: a huge batch's status is slow to read
LINE_SECONDS = 10
UNSERVED_SECONDS = 3  # for less than this, a worker may only be starting
LONGEST_ERROR = 200
MOST_SPANS = 20
MOST_PROVIDER_BATCHES = 5
STAGE_FIGURES = ("done", "running", "waiting", "failed", "rejected", "latency", "tokens", "cost")
STATE_STYLES = {"active": "cyan", "finished": "green", "paused": "yellow", "cancelled": "red"}

Show = Callable[["Status"], object]


@contextmanager
def showing_progress(read_status: Callable[[], Status], forced: bool | None, transient: bool = False) -> Iterator[None]:
    """With `forced` None it shows only on a terminal or in a notebook. A `transient` one leaves no final status."""
    console = Console(stderr=True)
    if console.is_jupyter and forced is not False:
        display = _in_notebook()
    elif console.is_terminal and not console.is_dumb_terminal and forced is not False:
        display = _on_terminal(console, transient)
    elif forced:
        display = _in_lines(console, transient)
    else:
        yield
        return
    ending = threading.Event()
    with display as show:
        poller = threading.Thread(target=_poll, args=(read_status, show, ending), daemon=True)
        poller.start()
        try:
            yield
        finally:
            ending.set()
            poller.join()
        if not transient:
            with suppress(LazyBridgeError):
                show(read_status())


def _poll(read_status: Callable[[], Status], show: Show, ending: threading.Event) -> None:
    served_at, pause = monotonic(), 0.0
    while not ending.wait(pause):
        began = monotonic()
        with suppress(LazyBridgeError):  # whoever waits for the batch meets the same fault, and reports it
            status = read_status()
            if not status.unserved:
                served_at = began
            elif began - served_at < UNSERVED_SECONDS:
                status.unserved = []
            show(status)
        pause = max(POLL_SECONDS, (monotonic() - began) / POLLING_SHARE)


@contextmanager
def _on_terminal(console: Console, transient: bool) -> Iterator[Show]:
    with Live(console=console, auto_refresh=False, transient=transient, redirect_stdout=sys.stdout.isatty()) as live:
        yield lambda status: live.update(status_view(status), refresh=True)


@contextmanager
def _in_notebook() -> Iterator[Show]:
    console = Console(force_jupyter=False, force_terminal=True, width=100)
    handle = import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)

    def show(status: Status) -> None:
        with console.capture() as drawn:
            console.print(status_view(status))
        handle.update({"text/plain": drawn.get()}, raw=True)

    yield show


@contextmanager
def _in_lines(console: Console, transient: bool) -> Iterator[Show]:
    said_at, said = monotonic(), ("active", "")

    def show(status: Status) -> None:
        nonlocal said_at, said
        news = status.state, notice_of(status)
        is_due = news != said or monotonic() - said_at > LINE_SECONDS
        if is_due and (status.state == "active" or not transient):
            said_at, said = monotonic(), news
            line = f"{status.name} is {status.state}: {rows_of(status)}; {pace_of(status)}. {news[1]}"
            print(printable(line.rstrip()), file=console.file, flush=True)

    yield show


def status_view(status: Status) -> RenderableType:
    title = Text.assemble(plain(status.name, "bold"), "  ", (status.state, STATE_STYLES[status.state]))
    bar = Table.grid(padding=(0, 1))
    ended = status.done + status.failed + status.skipped
    bar.add_row(
        ProgressBar(status.total, ended, 60, complete_style="cyan"), f"{ended * 100 // max(1, status.total):3}%"
    )
    stages = table(["stage"], STAGE_FIGURES)
    for stage in status.stages:
        stages.add_row(plain(stage.name), *figures_of(stage))
    notes = [*map(plain, deadline_lines(status)), *(plain(line, "red") for line in error_lines(status))]
    if notice := notice_of(status):
        notes.append(plain(notice, "yellow"))
    return Group(title, bar, Text(rows_of(status)), Text(pace_of(status)), "", stages, *([""] if notes else []), *notes)


def figures_of(stage: StageStatus) -> list[str]:
    counts = (f"{count:,}" for count in (stage.done, stage.running, stage.waiting, stage.failed, stage.rejections))
    latency = "" if stage.latency_ms is None else duration(stage.latency_ms / 1000)
    paid = (_rounded(stage.input_tokens + stage.output_tokens), dollars(stage.cost_usd)) if stage.calls else ("", "")
    return [*counts, latency, *paid]


def unwrapped(view: RenderableType) -> list[str]:
    """Its lines with no styles, each whole however long it is."""
    lines = Console(width=100_000).render_lines(view, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def plain(text: str, style: str = "") -> Text:
    """Somebody else's text, which must not be taken for markup or terminal codes."""
    return Text(printable(text), style)


def table(names: Sequence[str], figures: Sequence[str]) -> Table:
    """When space is short, names fold and figures stay whole."""
    made = Table(box=None, pad_edge=False, collapse_padding=True, header_style="dim")
    for heading in names:
        made.add_column(heading, overflow="fold")
    for heading in figures:
        made.add_column(heading, justify="right", no_wrap=True)
    return made


def rows_of(status: Status) -> str:
    others = {"skipped": status.skipped, "failed": status.failed}
    if status.state == "active" and not status.unserved:
        others |= {"running": status.running, "waiting": status.waiting}
    else:
        word = "cancelled" if status.state == "cancelled" else "waiting" if status.only_waits_left else "pending"
        others[word] = status.running + status.waiting
    counts = (f"{count:,} {word}" for word, count in others.items() if count)
    return ", ".join([f"{status.done:,} of {counted(status.total, 'row')} done", *counts])


def deadline_lines(status: Status) -> list[str]:
    lines = []
    if status.batched_calls:
        saved = f", which saved {dollars(status.saved_usd)}" if status.saved_usd else ""
        share = (
            f" ({status.saved_usd / (status.saved_usd + status.cost_usd):.0%} of the batch's bill)"
            if saved and status.cost_usd
            else ""
        )
        lines.append(f"{counted(status.batched_calls, 'call')} went through batch APIs{saved}{share}.")
    is_due = status.state in ("active", "paused") and not status.only_waits_left
    if is_due and status.deadline and status.deadline <= time():
        lines.append(f"Its deadline, {shown_time(status.deadline)}, has passed. What is left goes live when it runs.")
    elif is_due and status.deadline and status.live_from:
        lines.append(
            f"To finish by {shown_time(status.deadline)}. What is left at {shown_time(status.live_from)} goes live."
        )
    away = [each for each in status.at_provider if each.state != "ended"]
    for each in away[:MOST_PROVIDER_BATCHES]:
        since = f"{shown_time(each.since)}, {duration(max(1, time() - each.since))} ago"
        state = f"{each.id} was {each.state} when last asked" if each.id else each.state
        lines.append(f"At the provider: {counted(each.calls, 'call')} to {each.model} since {since} ({state}).")
    if others := away[MOST_PROVIDER_BATCHES:]:
        lines.append(f"And {sum(each.calls for each in others):,} more, in {len(others):,} other batches.")
    return [*lines, *(f"A batch API turned calls down. {note}" for note in status.provider_notes)]


def error_lines(status: Status) -> list[str]:
    """Each cause names its first row, so the numbers follow only if there are others."""
    lines = list(map(error_line, status.errors))
    return [*lines, _failed_rows(status)] if status.failed_rows and status.failed > len(lines) else lines


def _failed_rows(status: Status) -> str:
    spans: list[list[int]] = []
    for row in status.failed_rows:
        if spans and spans[-1][-1] == row - 1:
            spans[-1].append(row)
        else:
            spans.append([row])
    shown = ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans[:MOST_SPANS])
    more = status.failed - sum(map(len, spans[:MOST_SPANS]))
    return f"Failed rows: {shown}{f' and {more:,} more' if more > 0 else ''}"


def error_line(group: ErrorGroup, input_row: int | None = None) -> str:
    message = shortened(" ".join(group.message.split()), LONGEST_ERROR)
    of_sample = f" of the sample, which is row {input_row} of the input" if input_row else ""
    where = f"at {group.stage} (first: row {group.first_row}{of_sample})"
    return f"{counted(group.rows, 'row')} failed {where}. {group.type}: {message}{group.where and f' ({group.where})'}"


def duration(seconds: float) -> str:
    for unit, length in ("d", 86400), ("h", 3600), ("min", 60), ("s", 1):
        if seconds >= length:
            return f"{seconds / length:.{int(seconds < 10 * length)}f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def pace_of(status: Status) -> str:
    budget = f" of {dollars(status.max_cost)}" if status.max_cost else ""
    parts = [counted(status.calls, "call"), f"cost {dollars(status.cost_usd)}{budget}"]
    if away := sum(each.calls for each in status.at_provider if each.state != "ended"):
        parts.append(f"{away:,} at the provider")
    elif status.rows_per_second:
        parts.append(f"{status.rows_per_second:,.1f} rows/s")
    if status.seconds_left:
        parts.append(f"{duration(max(1, status.seconds_left))} left")
    return ", ".join(parts)


def notice_of(status: Status) -> str:
    if not status.unserved:
        return status.reason
    return (
        f"No live worker can run this version of '{status.pipeline}' (queue {', '.join(status.unserved)}). "
        "Start one with `lazybridge-worker worker TARGET`, or resume the batch."
    )


def _rounded(count: int) -> str:
    for unit, size in ("G", 10**9), ("M", 10**6), ("k", 10**3):
        if count >= 10 * size:
            return f"{count // size}{unit}"
    return f"{count:,}"
