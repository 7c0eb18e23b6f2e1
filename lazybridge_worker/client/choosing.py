"""Which rows a report includes: the first of each error, and then a share of each kind and of all the rest."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice, zip_longest
from random import Random
from typing import NamedTuple, TypeVar

from lazybridge_worker.client.comparing.rows import PairedRow

MOST_ROWS = 1000

T = TypeVar("T")


class Candidate(NamedTuple):
    """All that is kept of a variant's row."""

    number: int
    score: float | None
    kinds: tuple[str, ...]


class Candidates:
    """Takes a comparison's rows as its figures are worked out, and keeps only as many as a report could include."""

    def __init__(self) -> None:
        self.totals = Counter[str]()  # of all the rows, by kind
        self._with_new_errors: list[tuple[Candidate, ...]] = []
        self._samples = defaultdict[str, list[tuple[Candidate, ...]]](list)
        self._random = Random(0)

    def add(self, paired: PairedRow, has_new_error: bool) -> None:
        places = tuple(Candidate(row.number, row.score, _kinds(paired, at)) for at, row in enumerate(paired.variants))
        if has_new_error:
            self._with_new_errors.append(places)
        for kind in dict.fromkeys(chain(*(place.kinds for place in places), ["all"])):
            self.totals[kind] += 1
            sample = self._samples[kind]
            sample.insert(self._random.randrange(self.totals[kind]), places)  # a random order, whose start is kept
            del sample[MOST_ROWS:]

    def chosen(self, errors: Collection[tuple[int, int]]) -> Iterator[tuple[Candidate, ...]]:
        """`errors` has the variant and the first row of each that is listed."""
        first = (
            row for row in self._with_new_errors if any((at, each.number) in errors for at, each in enumerate(row))
        )
        return in_turn(first, self._samples.values())


def kind_of(status: str) -> str:
    return "unfinished" if status in ("pending", "cancelled") else status


def _kinds(paired: PairedRow, index: int) -> tuple[str, ...]:
    row, rank = paired.variants[index], paired.rank(index)
    found = {"unscored": row.score_error, "changed": paired.changed(index), rank: rank != "same"}
    return tuple(kind for kind, is_so in ({kind_of(row.status): not row.has_answer} | found).items() if kind and is_so)


def in_turn(first: Iterable[T], groups: Iterable[Iterable[T]]) -> Iterator[T]:
    """Those, and then one of each group in turn, so that every group has its share wherever the page is full."""
    return islice((each for each in dict.fromkeys(chain(first, *zip_longest(*groups))) if each is not None), MOST_ROWS)
