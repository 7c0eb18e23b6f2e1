"""The rows that a comparison runs on."""

import heapq
import json
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lazybridge_worker.client.intake import Intake, Source
from lazybridge_worker.codec import digest
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.columns import PROMPT, matching
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.options import Count, CountOrZero, check_values
from lazybridge_worker.runtime.rows import INPUT_ROW, value_at

COUNTERS = 2**20

Numbered = tuple[int, Mapping[str, Any]]


@dataclass(frozen=True)
class Choice:
    sample: Count | None = None
    seed: CountOrZero = 0
    limit: Count | None = None

    def __post_init__(self) -> None:
        check_values("The comparison", vars(self), Choice)
        if self.sample and self.limit:
            raise UsageError("Give a sample, which is random, or a limit, which takes the first rows. Both were given.")


class Lots:
    """A random number for each row in turn. It follows from the row's prompt, so other rows may come and go."""

    def __init__(self, seed: int, column: str | None) -> None:
        self._seed, self._column = seed, column
        # Equal prompts need a lot each, so they are counted. A few others share a counter, which keeps memory flat.
        self._counters = array("I", [0]) * COUNTERS

    def next(self, row: Mapping[str, Any]) -> str:
        """With no column for the prompt, it goes by the first, which no edit of a variant can change."""
        if self._column is None:
            self._column = next(iter(matching(row, PROMPT) or row), "")
        cell = value_at(row, self._column)
        prompt = digest(cell if isinstance(cell, str) else json.dumps(cell, skipkeys=True, default=lambda _: None))
        counter = int(prompt, 16) % COUNTERS
        self._counters[counter] += 1
        return digest(self._seed, prompt, self._counters[counter])


class ChosenRows(Intake):
    """The whole input is counted, and only the chosen rows are kept."""

    def __init__(self, flow: Flow, source: Source, column: str | None, attach: str | None, choice: Choice) -> None:
        self._choice, self._count, self._first_texts = choice, 0, list[str]()
        super().__init__(flow, source, column, None, attach)
        self.drawn = {"input_rows": self._count, "is_random": bool(choice.sample)}

    @property
    def mark(self) -> str:
        """Tells an input that has no path from most others."""
        return digest(self._count, self._first_texts)[:10]

    def _numbered(self, rows: Iterable[Mapping[str, Any]]) -> Iterator[Numbered]:
        """A sample is the rows with the lowest lots, so a larger one starts with the smaller."""
        counted, choice = self._counted(rows), self._choice
        if choice.sample:
            copies = ((number, {**row, INPUT_ROW: number}) for number, row in counted)
            lots = Lots(choice.seed, self.column)
            yield from heapq.nsmallest(choice.sample, copies, key=lambda each: lots.next(each[1]))
        else:
            yield from islice(counted, choice.limit)
            for _ in counted:
                pass

    def _counted(self, rows: Iterable[Mapping[str, Any]]) -> Iterator[Numbered]:
        for self._count, row in enumerate(rows, 1):
            if self._count == 1:
                self._first_texts = [cell for cell in row.values() if isinstance(cell, str)]
            yield self._count, row
