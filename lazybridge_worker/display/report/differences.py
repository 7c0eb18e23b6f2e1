"""Marking the words in which texts differ. Only a window of each is compared, so no text can make it slow."""

import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

_WORD = re.compile(r"(\s*)(\w+|\S)")  # with the space before it
_LAST_WORD = re.compile(r"\w{0,20}\Z")


class Piece(NamedTuple):
    text: str
    differs: bool


class Excerpt(NamedTuple):
    pieces: list[Piece]
    before: int = 0  # characters left out
    after: int = 0


def excerpts(texts: Sequence[str], longest: int) -> list[Excerpt]:
    """Each text, marked against the first, and the first against all. Long ones are shown from where they part."""
    start = _start(texts, longest)
    first, *others = (text[start : start + 2 * longest] for text in texts)  # so that the cut itself is no difference
    marks = [bytearray(len(window)) for window in (first, *others)]  # 1 for each character that differs
    for other, own in zip(others, marks[1:], strict=True):
        if first and other and other != first:
            _mark(first, other, marks[0], own)
    return [
        Excerpt(list(_pieces(window[:longest], own)), start, max(0, len(text) - start - longest))
        for text, window, own in zip(texts, (first, *others), marks, strict=True)
    ]


def _start(texts: Sequence[str], longest: int) -> int:
    if len(set(texts)) == 1 or max(map(len, texts)) <= longest:
        return 0
    alike = bisect(range(min(map(len, texts))), 1, key=lambda end: len({text[: end + 1] for text in texts}))
    if alike < longest // 2:
        return 0
    start = min(alike - longest // 4, max(map(len, texts)) - longest * 3 // 4)
    word = _LAST_WORD.search(texts[0], max(0, start - 20), start)
    return word.start() if word else start


def _mark(old: str, new: str, old_marks: bytearray, new_marks: bytearray) -> None:
    olds, news = list(_WORD.finditer(f"{old}.")), list(_WORD.finditer(f"{new}."))  # so the last space has a word
    pairs = {-1: -1} | dict(_in_common([word[2] for word in olds], [word[2] for word in news]))
    _mark_side(olds, news, pairs, old_marks)
    _mark_side(news, olds, {there: here for here, there in pairs.items()}, new_marks)


def _mark_side(
    words: list[re.Match[str]], others: list[re.Match[str]], pairs: dict[int, int], marks: bytearray
) -> None:
    for place, word in enumerate(words):
        if place not in pairs:
            start, end = word.span(2 if place - 1 in pairs else 0)
        elif word[1] != others[pairs[place]][1] and pairs.get(place - 1) == pairs[place] - 1:
            start, end = word.span(1)  # only the space between two words has changed
        else:
            continue
        marks[start:end] = b"\1" * (end - start)


def _in_common(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The places of a longest common subsequence, last first.

    It is the usual table, with each row held as the bits of one number: a 0 where the length rises. That takes a step
    for each word, where difflib takes cubic time on repetitive text.
    """
    places: dict[str, int] = {}
    for place, word in enumerate(old):
        places[word] = places.get(word, 0) | 1 << place
    rows = [ones := (1 << len(old)) - 1]
    for word in new:
        matched = rows[-1] & places.get(word, 0)
        rows.append((rows[-1] + matched | rows[-1] - matched) & ones)
    here, there = len(old), len(new)
    while here and there:
        if old[here - 1] == new[there - 1]:
            here, there = here - 1, there - 1
            yield here, there
        elif rows[there] >> here - 1 & 1:
            here -= 1
        else:
            there -= 1


def _pieces(text: str, marks: bytearray) -> Iterator[Piece]:
    start = 0
    for differs, run in groupby(marks[: len(text)]):
        end = start + len(list(run))
        yield Piece(text[start:end], bool(differs))
        start = end
