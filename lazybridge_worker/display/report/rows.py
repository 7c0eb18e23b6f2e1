"""What the page shows of one row: its lines in the table, and its trace. Secrets go before any text is cut."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from lazybridge_worker.display.report.differences import Excerpt, excerpts
from lazybridge_worker.display.report.hiding import HIDDEN, Hide, hiding, is_secret, secrets_in
from lazybridge_worker.display.traces import ending_of, texts_of
from lazybridge_worker.flow.display import counted
from lazybridge_worker.flow.fields import as_text
from lazybridge_worker.runtime.rows import INPUT_ROW, Reading
from lazybridge_worker.store.checkpoints import EXCERPT

if TYPE_CHECKING:
    from lazybridge_worker.client.records import Trace, TracedCall

MOST_CALLS, MOST_COLUMNS, MOST_STAGES = 40, 30, 20
LONGEST_CELL = 100
LONGEST_TEXT, SHORTEST_TEXT = 4000, 300
CALLS_TEXT = 16_000  # characters that a run's calls share
COMPARED = ("input", "context", "tools", "output")

Texts = dict[str, str]
Shown = dict[str, Excerpt]


class VariantRun(NamedTuple):
    """A row as one variant did it."""

    variant: int  # its place among the variants, or among the batches
    trace: Trace
    kinds: Sequence[str]  # the filters that show it, as "failed" or "better"
    score: float | None = None


class ShownCall(NamedTuple):
    traced: TracedCall
    texts: Shown
    source: str  # where its input is shown, if it is not among its texts
    is_common: bool  # every variant has the same


class Side(NamedTuple):
    """A run as it is shown."""

    run: VariantRun
    cells: Shown  # by stage, with the result under ""
    ending: Shown
    calls: list[ShownCall]
    stages: list[str]  # those whose output is not simply the result
    repeated: list[str]  # and those whose output is the first variant's


class Row(NamedTuple):
    task: Excerpt
    columns: Shown
    sides: list[Side]
    secrets: list[str]  # in its columns
    input_row: int | None  # where a sample drew it from


def row_of(runs: Sequence[VariantRun], reading: Reading, redact: Hide) -> Row:
    cells, secrets = runs[0].trace.cells, list(secrets_in([run.trace.cells for run in runs]))
    hide = hiding(redact, secrets)
    columns = {name: HIDDEN if is_secret(name) else as_text(cells[name]) for name in list(cells)[:MOST_COLUMNS]}
    task, inputs = reading.of(cells | {name: HIDDEN for name in cells if is_secret(name)})
    endings = [_hidden(_ending(run.trace), hide) for run in runs]
    steps = [_hidden(_by_stage(run.trace.calls), hide) for run in runs]
    lines = [each | {"": _result(ending)} for each, ending in zip(steps, endings, strict=True)]
    stages = [[stage for stage, text in line.items() if text != line[""]] for line in lines]
    repeated = [[], *([stage for stage in each if each[stage] == steps[0].get(stage)] for each in steps[1:])]
    marked = _marked(lines, LONGEST_CELL), _marked(endings, LONGEST_TEXT)
    shown = zip(runs, *marked, _calls(runs, hide), stages, repeated, strict=True)
    return Row(
        excerpts([hide(task or " · ".join(inputs.values() or columns.values()))], LONGEST_CELL)[0],
        _marked([_hidden(columns, hide)], max(SHORTEST_TEXT, min(LONGEST_TEXT, CALLS_TEXT // max(1, len(columns)))))[0],
        [Side(*each) for each in shown],
        secrets,
        cells.get(INPUT_ROW),
    )


def _ending(trace: Trace) -> Mapping[str, str | None]:
    """A row that waits has its reason where others have an error."""
    return {"waits": trace.error} if trace.status == "waiting" else ending_of(trace)


def _result(ending: Texts) -> str:
    """Its output, unless something else ended it."""
    return next(reversed(ending.values()), "")


def _by_stage(calls: Sequence[TracedCall]) -> Texts:
    """What each stage made last, or how many items it did."""
    last = {(call.stage, call.item): call for call in calls if call.current and not call.inside}
    items = Counter(stage for stage, item in last if item)
    failed = Counter(call.stage for call in last.values() if call.error)
    made = {stage: call.output for (stage, _), call in last.items()}
    for stage, count in items.items():
        made[stage] = counted(count, "item") + (f", {failed[stage]:,} failed" if failed[stage] else "")
    return dict(list(made.items())[:MOST_STAGES])


def _hidden(texts: Mapping[str, str | None], hide: Hide) -> Texts:
    return {name: hide(text) for name, text in texts.items() if text}


def _marked(variants: Sequence[Texts], longest: int, names: Sequence[str] | None = None) -> list[Shown]:
    """Texts of the same name are compared: all of them, or those with these names."""
    shown: list[Shown] = [{} for _ in variants]
    for name in dict.fromkeys(name for texts in variants for name in texts):
        having = [place for place, texts in enumerate(variants) if texts.get(name)]
        compared = having[:1] == [0] and (names is None or name in names)
        for group in [having] if compared else [[place] for place in having]:
            for place, excerpt in zip(group, excerpts([variants[at][name] for at in group], longest), strict=True):
                shown[place][name] = excerpt
    return shown


def _calls(runs: Sequence[VariantRun], hide: Hide) -> list[list[ShownCall]]:
    chosen = [_chosen(run.trace.calls) for run in runs]
    keyed = [_by_counterpart(calls, chosen[0]) for calls in chosen]
    longest = max(SHORTEST_TEXT, min(LONGEST_TEXT, CALLS_TEXT // max(1, *map(len, chosen))))
    sources = [_sources(run.trace, calls) for run, calls in zip(runs, chosen, strict=True)]
    made: dict[int, ShownCall] = {}
    for key in dict.fromkeys(key for calls in keyed for key in calls):
        calls = [each.get(key) for each in keyed]
        texts = [_texts(call, known, hide) if call else {} for call, known in zip(calls, sources, strict=True)]
        is_common = len(runs) > 1 and all(call and calls[0] and texts_of(call) == texts_of(calls[0]) for call in calls)
        for call, shown, known in zip(calls, _marked(texts, longest, COMPARED), sources, strict=True):
            if call:
                made[id(call)] = ShownCall(call, shown, known.get(id(call), ""), is_common)
    return [[made[id(call)] for call in calls] for calls in chosen]


def _chosen(calls: Sequence[TracedCall]) -> list[TracedCall]:
    """Of too many, those that count, the failed before the rest, and then the first and the last."""

    def rank(place: int) -> tuple[bool, bool, int]:
        from_an_end = min(place, len(calls) - 1 - place)
        return not calls[place].current, not (calls[place].error or from_an_end == 0), from_an_end

    return [calls[place] for place in sorted(sorted(range(len(calls)), key=rank)[:MOST_CALLS])]


def _by_counterpart(calls: Sequence[TracedCall], first: Sequence[TracedCall]) -> dict[Hashable, TracedCall]:
    """Keys that match those of the first variant's calls. Stages that only one of the two has are paired in order."""
    own, theirs = (dict.fromkeys(call.stage for call in each if call.current) for each in (calls, first))
    renamed = dict(zip((s for s in own if s not in theirs), (s for s in theirs if s not in own), strict=False))
    seen, keyed = Counter[Hashable](), dict[Hashable, "TracedCall"]()
    for call in calls:
        place = (renamed.get(call.stage, call.stage), call.item, call.inside) if call.current else id(call)
        seen[place] += 1
        keyed[place, seen[place]] = call
    return keyed


def _sources(trace: Trace, calls: Sequence[TracedCall]) -> dict[int, str]:
    """For each call whose input is shown above it, by its id, where that is."""
    columns = list(trace.cells.items())[:MOST_COLUMNS]
    above, sources = {value: f"the row's {name}" for name, value in columns if isinstance(value, str)}, {}
    for call in calls:
        if call.input and call.input in above:
            sources[id(call)] = above[call.input]
        above[call.output] = f"the output of {call.stage}{call.item and f', item {call.item}'}"
    return sources


def _texts(call: TracedCall, sources: Mapping[int, str], hide: Hide) -> Texts:
    cut = {"input": "" if id(call) in sources else _whole_words(call.input), "context": _whole_words(call.context)}
    return _hidden(texts_of(call) | cut, hide)


def _whole_words(text: str) -> str:
    """The store keeps only the start of some texts, and half of a key would not be known for one."""
    return f"{text[: max(text.rfind(' '), text.rfind(chr(10)), EXCERPT - 200)]} …" if len(text) == EXCERPT else text
