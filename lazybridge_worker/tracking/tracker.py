"""One stage's dependencies: the values that it reaches, and what its calls read."""

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lazybridge_worker.codec import digest
from lazybridge_worker.tracking.caches import Reads, Words, keepers_in, words_in, words_naming
from lazybridge_worker.tracking.outside import FILE, WRITTEN, Dependency, name_when_written
from lazybridge_worker.tracking.reach import ReachedValues, reach_of
from lazybridge_worker.tracking.state import Mutations
from lazybridge_worker.tracking.watch import Watch, install_hooks, watching

OCCASIONS_KEPT = 256


class News(NamedTuple):
    """What the store has not been told of a stage."""

    label: str
    signature: str
    is_foreseen: bool
    of_stage: Sequence[Dependency]
    of_row: Sequence[Dependency]
    told: Callable[[], None]


class CallReport(NamedTuple):
    """What one call depended on."""

    basis: str  # names the stage with the values that it reached
    occasion: object
    is_watched: bool
    news: News | None = None


@dataclass(slots=True)
class _Told:
    """How much one batch has been told of the stage at one label."""

    label: str
    report: CallReport
    lengths: list[int]  # of each log of reads
    state: set[str] = field(default_factory=set)  # files that its calls share, and both read and write


def reaches_of(stages: Iterable[Sequence[Any]], state: Mutations) -> list[ReachedValues]:
    """For each stage's targets. What one stage changes is state for the others too."""
    stages, known = list(stages), len(state.changed)
    reaches = [reach_of(targets, state) for targets in stages]
    return reaches if len(state.changed) == known else [reach_of(targets, state) for targets in stages]


class Tracker:
    def __init__(self, signature: str, reach: ReachedValues, reads: Reads | None) -> None:
        """`reads` outlives it, as a library's caches do. It is None for a stage that runs none of the user's code."""
        findings = reach.findings
        is_versioned = findings.versioned and not (findings.functions or findings.stand_ins)
        self.signature, self.reach, self.reads = signature, reach, reads or Reads()
        self.is_watched = reads is not None and not is_versioned
        self.is_foreseen = True  # or a function built its agent as it ran
        self.keepers = {id(keeper.function.__code__): keeper for keeper in keepers_in(findings)}
        self.sources = [self.reads, *(keeper.reads for keeper in self.keepers.values())]
        self.versioned = {id(code) for each in findings.versioned for code in _codes_of(each)}
        self.file_names = {os.path.basename(word) for word in findings.words}
        self._told: dict[tuple[object, str], _Told] = {}

    def basis_at(self, label: str) -> str:
        return digest(label, self.signature, self.reach.digest)

    def begin(self, occasion: object, label: str, row_text: Callable[[], str]) -> "TrackedCall":
        """The occasion is another whenever the store may lack what it was told."""
        if (told := self._told.get((occasion, label))) is None:
            if self.is_watched:
                install_hooks()
            self.reads.forget_changed()
            for keeper in self.keepers.values():
                keeper.renew()
            if len(self._told) >= OCCASIONS_KEPT:
                self._told.clear()
            report = CallReport(self.basis_at(label), occasion, self.is_watched)
            told = self._told[occasion, label] = _Told(label, report, [-1] * len(self.sources))
        return TrackedCall(self, told, row_text)


class TrackedCall:
    """A context in which the stage is called once."""

    __slots__ = ("_read", "_row_text", "_row_words", "_token", "_told", "_tracker", "watch")

    def __init__(self, tracker: Tracker, told: _Told, row_text: Callable[[], str]) -> None:
        self._tracker, self._told, self._row_text = tracker, told, row_text
        self._read: dict[tuple[str, str], tuple[Dependency, bool]] = {}  # with whether the row named it
        self._row_words: Words | None = None
        words = tracker.reach.findings.words
        self.watch = Watch(self._hear, words, tracker.versioned, told.state) if tracker.is_watched else None

    def __enter__(self) -> None:
        if self.watch and (paths := self._tracker.reach.findings.open_files):
            self.watch.touch_all(paths)
        self._token = watching.set(self.watch)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not GeneratorExit:  # a coroutine that is collected is closed in another context
            watching.reset(self._token)
        if self.watch:
            self.watch.close()
            for dependency, is_of_row in list(self._read.values()):
                if not is_of_row and name_when_written(dependency.name) not in self.watch.written:
                    self._tracker.reads.add(dependency)

    def report(self) -> CallReport:
        tracker, told, written = self._tracker, self._told, self.watch.written if self.watch else ()
        of_row = [each for each, is_of_row in list(self._read.values()) if is_of_row] if self._read else []
        lengths = []
        for reads in tracker.sources:
            if reads.by_row:
                of_row += (named := list(reads.named_by(self._words())))
                if not named:  # it may have used what was kept for any other row
                    reads.share()
            lengths.append(len(reads.log))
        if lengths == told.lengths and not (of_row or written):
            return told.report
        untold = zip(tracker.sources, told.lengths, strict=True)
        latest = (reads.latest.get(name) for reads, start in untold for name in reads.log[max(start, 0) :])
        of_stage = [each for each in latest if each and name_when_written(each.name) not in written]
        lasting = set(filter(self._outlasts_the_call, list(written)))
        of_stage += [Dependency(name, WRITTEN) for name in lasting]
        state = lasting.intersection(each.name for each, is_of_row in list(self._read.values()) if not is_of_row)

        def note_told() -> None:
            told.lengths = list(map(max, told.lengths, lengths))
            told.state.update(state)

        of_row = [each for each in of_row if name_when_written(each.name) not in written]
        news = News(told.label, tracker.signature, tracker.is_foreseen, of_stage, of_row, note_told)
        return told.report._replace(news=news)

    def _outlasts_the_call(self, name: str) -> bool:
        kind, _, path = name.partition(" ")
        return kind != FILE or os.path.exists(path) or any(name in reads.latest for reads in self._tracker.sources)

    def _hear(self, dependency: Dependency, stack: list[int]) -> None:
        key = dependency.name, dependency.seen
        is_of_row = self._read[key][1] if key in self._read else self._is_named_by_row(dependency)
        self._read[key] = dependency, is_of_row
        if self.watch and name_when_written(dependency.name) not in self.watch.written:
            for keeper in filter(None, map(self._tracker.keepers.get, stack)):
                keeper.reads.add_for_row(dependency) if is_of_row else keeper.reads.add(dependency)

    def _is_named_by_row(self, dependency: Dependency) -> bool:
        if dependency.name.rpartition(" ")[2].rpartition(os.sep)[2] in self._tracker.file_names:
            return False  # the code names it, and the row has the same word by chance
        naming = " ".join(words_naming(dependency))
        return bool(naming) and f" {naming} " in f" {' '.join(self._words())} "

    def _words(self) -> Words:
        if self._row_words is None:
            self._row_words = words_in(self._row_text())
        return self._row_words


def _codes_of(versioned: Any) -> list[Any]:
    function = inspect.unwrap(getattr(versioned, "func", versioned))
    owner = function if isinstance(function, type) else type(function)
    members = [function] if hasattr(function, "__code__") else vars(owner).values()
    return [member.__code__ for member in members if hasattr(member, "__code__")]
