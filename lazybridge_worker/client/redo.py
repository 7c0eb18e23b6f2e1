"""Which stages and rows the user wants run again."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.display import counted
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.variants import Variants
from lazybridge_worker.runtime.setting_aside import Redo
from lazybridge_worker.store import dependencies, runs, tallies
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.spool import Spool
from lazybridge_worker.store.sql import Transaction

DETOURED = "detoured"
MOST_LISTED = 20

Stages = str | Sequence[str]
RowChoice = str | int | Iterable[int]  # numbers from 1, text such as "3,10-20", or "detoured"


class RedoRequest(NamedTuple):
    stages: Sequence[str]
    positions: list[range] | None  # from 0; None for every row
    only_detoured: bool

    @classmethod
    def of(cls, stages: Stages | None, rows: RowChoice | None) -> "RedoRequest | None":
        if stages is None or (isinstance(stages, list | tuple) and not stages):
            if rows is not None:
                raise UsageError("Rows were chosen, but no stage to run again. Name one with --redo (redo= in Python).")
            return None
        names = [stages] if isinstance(stages, str) else stages
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) and name for name in names):
            raise UsageError(f"redo is {stages!r:.80}. Give a stage's name, or a list of names.")
        only_detoured = isinstance(rows, str) and rows.strip() == DETOURED
        return cls(names, None if rows is None or only_detoured else _positions(rows), only_detoured)

    def resolve(
        self, tx: Transaction, flow: Flow, batch: BatchRow | None, spool: Spool | None, limit: int | None
    ) -> Redo:
        """Rows are counted in the spool, if a new input is about to replace the stored one."""
        if batch is None:
            raise UsageError("There is nothing to redo: no batch has that name yet. Check it, or leave redo out.")
        known = dict.fromkeys([flow.name, *flow.labels, *(tally.label for tally in tallies.get(tx, batch.id))])
        if self.stages:
            known |= dict.fromkeys(row.dependency.name for row in dependencies.page(tx, batch.id, dependencies.STAGES))
        labels = [_label(name, flow, [each for each in known if each]) for name in self.stages]
        variants = list(flow.node.variants) if isinstance(flow.node, Variants) else []
        total = spool.total if spool else batch.total
        end = min(limit or total, total)
        if beyond := [each.stop for each in self.positions or () if each.stop > end]:
            raise UsageError(f"Row {beyond[0]:,} cannot be redone: the rows are 1 to {end:,}.")
        if self.positions is None and end == total and not self.only_detoured:
            return Redo(labels, dependencies.every_run(tx, batch.id), variants)
        positions = [range(end)] if self.positions is None else self.positions
        if spool and spool.digest != batch.digest:
            run_ids = _in_new_input(tx, batch, spool, positions)
        else:
            run_ids = [*chain(*(dependencies.runs_at(tx, batch.id, batch.input_version, each) for each in positions))]
        if self.only_detoured:
            run_ids = [*{*run_ids} & {*dependencies.detoured_runs(tx, batch.id, batch.input_version, batch.total)}]
        return Redo(labels, sorted(set(run_ids)), variants)

    def causes(self, redo: Redo) -> list[str]:
        count = len(redo.run_ids)
        which = f" for {counted(count, 'row')}" if self.positions is not None or self.only_detoured else ""
        return [f"{name!r} runs again{which}: redo was asked for" for name in self.stages]


def _label(name: str, flow: Flow, known: Sequence[str]) -> str:
    """A step's last name will do, if no other has it."""
    if name == flow.name and name not in flow.labels:
        return ""
    ending = [name] if name in known else [label for label in known if label.endswith(f".{name}")]
    if len(ending) != 1:
        problem = "names several stages" if ending else "is no stage of this pipeline"
        raise UsageError(
            f"Cannot redo {name!r}: it {problem}. Give one of: {', '.join((ending or known)[:MOST_LISTED])}."
        )
    return ending[0]


def _positions(rows: RowChoice) -> list[range]:
    bad = UsageError(f"The rows to redo are {rows!r:.80}. Give numbers from 1, as in 3,10-20, or {DETOURED!r}.")
    spans = []
    for part in rows.split(",") if isinstance(rows, str) else rows if isinstance(rows, Iterable) else [rows]:
        match = re.fullmatch(r"\s*([0-9]{1,12})\s*(?:-\s*([0-9]{1,12})\s*)?", str(part))
        if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
            raise bad
        spans.append(range(int(match[1]) - 1, int(match[2] or match[1])))
    merged: list[range] = []
    for span in sorted(spans, key=lambda each: each.start):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged


def _in_new_input(tx: Transaction, batch: BatchRow, spool: Spool, positions: list[range]) -> list[int]:
    run_ids, start = list[int](), 0
    for chunk in spool.chunks(batch.sample):
        parts = (chunk[max(0, each.start - start) : each.stop - start] for each in positions if each.stop > start)
        run_ids += [run.id for run in runs.identified(tx, (identity for part in parts for identity, _ in part))]
        start += len(chunk)
    return run_ids
