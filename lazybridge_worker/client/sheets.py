"""Deciding drafts in a spreadsheet. A sheet is checked to its end before anything in it is recorded."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile

from lazybridge_worker.client.corrections import check_correction
from lazybridge_worker.client.decisions import WHY_NOT, Decision, Fate, pages_of, record
from lazybridge_worker.client.waiting import Waiting
from lazybridge_worker.errors import UsageError
from lazybridge_worker.files import sheets
from lazybridge_worker.files.sheets import Likeness, SheetLine, Shown, Undecided
from lazybridge_worker.flow.node import seed_in
from lazybridge_worker.runtime.drafts import Draft
from lazybridge_worker.runtime.rows import run_id_in
from lazybridge_worker.runtime.waiting import draft_of
from lazybridge_worker.store import checkpoints, runs, waits
from lazybridge_worker.store.database import Database

MOST_NAMED = 10
LEAST_SEED = 18  # digits: a run's id, and its sample

SheetPath = str | os.PathLike[str]


@dataclass
class Applied:
    """What became of a sheet's decisions."""

    approved: int = 0
    corrected: int = 0  # and so approved
    rejected: int = 0
    repeated: int = 0  # had been recorded already, as when a sheet is applied twice
    undecided: int = 0  # have a note and no decision, and so still wait
    left_out: int = 0  # their drafts have changed, timed out or been decided otherwise
    reasons: list[str] = field(default_factory=list)  # for the first lines of those two kinds

    def note(self, decision: Decision, fate: Fate) -> None:
        if fate is Fate.RECORDED:
            self.approved += decision.approves and decision.correction is None
            self.corrected += decision.correction is not None
            self.rejected += not decision.approves
        elif fate is Fate.REPEATED:
            self.repeated += 1
        else:
            self.left_out += 1
            self._explain(decision.place, WHY_NOT[fate])

    def note_undecided(self, line: Undecided) -> None:
        self.undecided += 1
        self._explain(line.place, "it has a note but no decision, so it still waits")

    def _explain(self, place: str, why: str) -> None:
        if len(self.reasons) < MOST_NAMED:
            self.reasons.append(f"{place}: {why}.")


def write_sheet(database: Database, path: SheetPath, drafts: Iterable[Waiting]) -> int:
    sheets.check_format(path)
    if Path(path).is_file() and Path(path).stat().st_size and not _is_spent(database, path):
        raise UsageError(
            f"{os.fspath(path)!r} is no sheet of drafts, has other tabs, or has been filled in and not applied. "
            "It is left as it is: apply it, or choose another name."
        )
    shown = (Shown(each.row, each.stage, each.task, each.text, each.problem, each.key) for each in drafts)
    return sheets.write_sheet(path, shown)


def _is_spent(database: Database, path: SheetPath) -> bool:
    """Whether it is a sheet that can be replaced with nobody's work lost."""
    try:
        for page in pages_of(sheets.read_sheet(path)):
            keys = [line.key for line in page if isinstance(line, SheetLine)]
            with database.reading() as tx:
                if len(keys) < len(page) or not checkpoints.attempts(tx, keys).keys() >= set(keys):
                    return False
    except UsageError:
        return False
    return not sheets.has_other_tabs(path)


def apply_sheet(database: Database, batch_id: int, path: SheetPath) -> Applied:
    problems, count, applied = list[str](), 0, Applied()
    with TemporaryFile("w+", encoding="ascii") as spool:
        for each in _decisions(database, batch_id, path):
            if isinstance(each, Decision):
                print(json.dumps(each), file=spool)
            elif isinstance(each, Undecided):
                applied.note_undecided(each)
            elif (count := count + 1) <= MOST_NAMED:
                problems.append(each)
        if problems:
            more = f"\nAnd {count - len(problems):,} more." if count > len(problems) else ""
            raise UsageError(f"Nothing in {os.fspath(path)!r} was applied.\n" + "\n".join(problems) + more)
        spool.seek(0)
        record(database, batch_id, (Decision(*json.loads(line)) for line in spool), applied.note)
    return applied


def _decisions(database: Database, batch_id: int, path: SheetPath) -> Iterator[Decision | Undecided | str]:
    """Or what is wrong with a line, as `read_sheet` gives it."""
    for page in pages_of(sheets.read_sheet(path)):
        keys = [line.key for line in page if isinstance(line, SheetLine)]
        with database.reading() as tx:
            drafts = {key: draft_of(wait) for key, wait in waits.with_drafts(tx, batch_id, keys).items()}
            decided = checkpoints.outcomes(tx, set(keys) - drafts.keys())
            ours = {run.id for run in runs.heads(tx, list(map(_run_of, keys))) if run.batch_id == batch_id}
        for line in page:
            if not isinstance(line, SheetLine):
                yield line
            elif _run_of(line.key) not in ours:
                yield f"{line.place}: it is from another batch's sheet. Check the batch's name."
            elif draft := drafts.get(line.key):
                yield _checked(line, draft)
            else:
                made = decided.get(line.key)
                is_copy = made and line.correction and sheets.is_copy(line.correction, made.text)
                yield _decision(line, made.text if made and is_copy else line.correction)


def _run_of(key: str) -> int:
    """The key of a call inside a stage starts with the stage's."""
    while len(seed := seed_in(key)) >= LEAST_SEED:
        key = seed
    return run_id_in(key)


def _checked(line: SheetLine, draft: Draft) -> Decision | str:
    correction = None if line.correction is None or sheets.is_copy(line.correction, draft.text) else line.correction
    likeness = sheets.likeness(line, draft.text)
    if likeness is Likeness.CHANGED:
        return (
            f"{line.place}: its text is not the draft that its id names. To correct a draft, put the new text under "
            "'correction'. If the cell was changed by accident, clear it."
        )
    if likeness is Likeness.LOSSY and correction and "?" in correction:
        return f"{line.place}: saving turned characters into '?', perhaps in its correction. Save it as UTF-8 or .xlsx."
    try:
        check_correction(draft, correction)
    except UsageError as problem:
        return f"{line.place}: {problem}"
    return _decision(line, correction)


def _decision(line: SheetLine, correction: str | None) -> Decision:
    return Decision(line.key, line.approves, line.note, correction, line.place)
