"""Finding which of a batch's checkpoints depended on something that has changed, and why."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from lazybridge_worker.codec import loads
from lazybridge_worker.flow.display import counted
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.runtime.trackers import CODE, IN_KEYS, SERVER, Outline, Trackers, survey
from lazybridge_worker.store import dependencies
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.dependencies import OUTLINE, STAGES, DependencyRow
from lazybridge_worker.tracking.outside import (
    FILE,
    FILES,
    PRESENCE,
    WRITTEN,
    Holder,
    has_changed,
    in_words,
    matches_of,
    name_when_written,
)

UNFORESEEN = "unforeseen"  # marks the stage of an agent that a function built as it ran
AGAIN = "again"  # marks a part of the outline that had changed at the last start
MOST_NAMED = 3


@dataclass
class Staleness:
    bases: set[str] = field(default_factory=set)  # all their checkpoints are stale
    of_runs: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))  # bases that are so in one run
    sound: set[str] = field(default_factory=set)  # bases that the flow has now
    causes: list[str] = field(default_factory=list)
    outline: Outline | None = None  # to be stored, if it is not what was
    changed_parts: set[tuple[str, str]] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.bases or self.of_runs)

    def has(self, run_id: int, basis: str | None) -> bool:
        return basis in self.bases or basis in self.of_runs.get(run_id, ())


class _Stage(NamedTuple):
    label: str
    holders: list[Holder]


def find_staleness(database: Database, flow: Flow, batch_id: int | None) -> Staleness:
    """It only reads. Call it where the flow's calls would be made."""
    trackers = survey(flow)
    if batch_id is None:
        return Staleness(outline=trackers.outline())
    search = _Search(database, flow.name, batch_id)
    search.values(trackers)
    search.reads()
    if search.found or search.found.changed_parts:
        search.handed_on()
    return search.found


class _Search:
    def __init__(self, database: Database, name: str, batch_id: int) -> None:
        self.found, self._database, self._name, self._batch_id = Staleness(), database, name, batch_id
        self._stages: dict[str, _Stage] = {}  # by basis, those that are still to be believed
        self._bases: list[str] = []

    def values(self, trackers: Trackers) -> None:
        stale_labels = set()
        for page in self._pages(STAGES):
            for row in page:
                label, signature, mark = row.dependency
                self._bases.append(row.id)
                candidates = trackers.at(label, signature)
                if same := [each for each in candidates if each.basis_at(label) == row.id]:
                    self._stages[row.id] = _Stage(label, same[0].reach.findings.holders)
                    self.found.sound.add(row.id)
                elif mark == UNFORESEEN:
                    self._stages[row.id] = _Stage(label, [])
                elif candidates:
                    self.found.bases.add(row.id)
                    stale_labels.add(label)
        self._compare_outlines(trackers.outline(), stale_labels)

    def _compare_outlines(self, now: Outline, stale_labels: set[str]) -> None:
        before, again = defaultdict[str, dict[str, str]](dict), set()
        for row in (row for page in self._pages(OUTLINE) for row in page):
            label, name = loads(row.dependency.name)
            before[label][name] = row.seen
            again |= {(label, name)} if row.stamp == AGAIN else set()
        self.found.outline = now if now != before or again else None
        for label, parts in now.items() if before else ():
            if label not in before:
                self.found.causes.append(f"{label or self._name!r} runs: it is new, or has been renamed or moved")
                self.found.changed_parts.add((label, ""))
                continue
            changed = [name for name, part in parts.items() if before[label].get(name, part) != part]
            specific = [name for name in changed if name != CODE] or changed
            if stale_labels or any(name in IN_KEYS for name in changed):  # or no call was made with the old values
                for name in specific:
                    is_value = name not in (*IN_KEYS, SERVER) and not name.startswith("the code of")
                    self._say(label, f"{name} changed{_EVERY_START if is_value and (label, name) in again else ''}")
                    self.found.changed_parts.add((label, name))
        if not self.found.changed_parts:
            for label in sorted(stale_labels):
                self._say(label, "a value that it uses, or its server, changed")

    def reads(self) -> None:
        for basis, stage in self._stages.items():
            shared, of_rows, rows = dict[str, None](), dict[str, None](), 0
            for page in self._pages(basis):
                changed = [row for row in page if row.seen != WRITTEN and has_changed(row.dependency, stage.holders)]
                for row in self._not_its_own_doing(changed):
                    if not row.run_id:
                        self.found.bases.add(basis)
                        shared[in_words(row.dependency.name)] = None
                    elif basis not in self.found.bases:
                        rows += basis not in self.found.of_runs[row.run_id]
                        self.found.of_runs[row.run_id].add(basis)
                        of_rows |= {in_words(row.dependency.name): None} if len(of_rows) <= MOST_NAMED else {}
            for names, count in ((shared, 0), (of_rows, rows)):
                if names:
                    more = " and more" if len(names) > MOST_NAMED else ""
                    self._say(stage.label, f"{', '.join(list(names)[:MOST_NAMED])}{more} changed", count)

    def _not_its_own_doing(self, changed: list[DependencyRow]) -> Iterator[DependencyRow]:
        """What a stage writes is its state. So is what another writes, unless a row names it, as in a hand-off."""
        for row in changed:
            kind, _, which = (name := row.dependency.name).partition(" ")
            names = [f"{FILE} {path}" for path in matches_of(which)] if kind == FILES else [name_when_written(name)]
            bases = [row.basis] if row.run_id and kind != PRESENCE else self._bases
            with self._database.reading() as tx:
                if not dependencies.writers(tx, self._batch_id, bases, names):
                    yield row

    def handed_on(self) -> None:
        """A file that a row hands from one stage to the next will be written again if its writer runs again."""
        for basis, stage in self._stages.items():
            rows = 0
            for page in self._pages(basis) if basis not in self.found.bases else ():
                named = [row for row in page if row.run_id and not self.found.has(row.run_id, basis)]
                with self._database.reading() as tx:
                    names = (row.dependency.name for row in named)
                    writers = dependencies.writers(tx, self._batch_id, self._bases, names)
                for row in named:
                    theirs = writers.get(row.dependency.name, {basis})
                    if all(each not in self._stages or self.found.has(row.run_id, each) for each in theirs):
                        self.found.of_runs[row.run_id].add(basis)
                        rows += 1
            if rows:
                self._say(stage.label, "a file that it reads is to be written again", rows)

    def _say(self, label: str, why: str, rows: int = 0) -> None:
        which = f" for {counted(rows, 'row')}" if rows else ""
        if (line := f"{label or self._name!r} runs again{which}: {why}") not in self.found.causes:
            self.found.causes.append(line)

    def _pages(self, basis: str) -> Iterator[list[DependencyRow]]:
        after = ""
        while True:
            with self._database.reading() as tx:
                page = dependencies.page(tx, self._batch_id, basis, after)
            yield page
            if len(page) < dependencies.PAGE:
                return
            after = page[-1].id


_EVERY_START = (
    ", as it did at the last start. If it differs on every start, work it out inside the function, "
    "or give the function a @version"
)
