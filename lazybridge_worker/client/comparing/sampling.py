"""The rows that a comparison runs on."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lazybridge_worker.client.intake import Intake, Source
from lazybridge_worker.codec import digest
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.options import Count, CountOrZero, check_values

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
        """A row's lot depends only on its place, so a larger sample starts with the smaller, whatever is edited."""
        counted, choice = self._counted(rows), self._choice
        if choice.sample:
            copies = ((number, dict(row)) for number, row in counted)
            yield from heapq.nsmallest(choice.sample, copies, key=lambda each: digest(choice.seed, each[0]))
        else:
            yield from islice(counted, choice.limit)
            for _ in counted:
                pass

    def _counted(self, rows: Iterable[Mapping[str, Any]]) -> Iterator[Numbered]:
        for self._count, row in enumerate(rows, 1):
            if self._count == 1:
                self._first_texts = [cell for cell in row.values() if isinstance(cell, str)]
            yield self._count, row
