"""What is read once may be used many times. So reads are remembered for the stage, and for each function that could
keep what it read, whichever stage calls it."""

import gc
import inspect
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from lazybridge_worker.tracking.contents import Encounters
from lazybridge_worker.tracking.objects import UNKNOWN, follow_chain
from lazybridge_worker.tracking.outside import FILE, Dependency, has_changed, look_at_file, name_when_written, portable
from lazybridge_worker.tracking.source import nested, read

_WORD = re.compile(r"[^\W_]+")
Words = tuple[str, ...]


def words_in(text: str) -> Words:
    return tuple(_WORD.findall(text))


def words_naming(dependency: Dependency) -> Words:
    """How a row would name it: a file by its name without the extension, and anything else by its last part."""
    last = dependency.name.partition(" ")[2].rpartition(os.sep)[2]
    is_file = name_when_written(dependency.name).startswith(f"{FILE} ")
    return words_in(os.path.splitext(last)[0] if is_file else last.rpartition(" ")[2])


class Reads:
    """Calls add to it from their threads. It only grows, so a reader needs to remember just how far it has come."""

    def __init__(self) -> None:
        self.latest: dict[str, Dependency] = {}
        self.log: list[str] = []  # a name each time that `latest` changes
        self.by_row: dict[Words, dict[str, Dependency]] = {}  # those that a row named
        self._lengths: set[int] = set()

    def add(self, dependency: Dependency) -> None:
        known = self.latest.get(dependency.name)
        if not known or known.seen != dependency.seen:
            self.latest[dependency.name] = dependency
            self.log.append(dependency.name)

    def add_for_row(self, dependency: Dependency) -> None:
        words = words_naming(dependency)
        self.by_row.setdefault(words, {})[dependency.name] = dependency
        self._lengths = self._lengths | {len(words)}

    def named_by(self, words: Words) -> Iterator[Dependency]:
        for length in self._lengths:
            for start in range(len(words)):
                yield from list(self.by_row.get(words[start : start + length], {}).values())

    def share(self) -> None:
        """Count what rows named as read for every row."""
        by_row, self.by_row = self.by_row, {}
        for group in list(by_row.values()):
            for dependency in list(group.values()):
                self.add(dependency)

    def forget_changed(self) -> bool:
        """Whether anything had changed."""
        groups = [self.latest, *list(self.by_row.values())]
        changed = [(group, each.name) for group in groups for each in list(group.values()) if has_changed(each)]
        for group, name in changed:
            group.pop(name, None)
        return bool(changed)


_kept_by: WeakKeyDictionary[FunctionType, Reads] = WeakKeyDictionary()


class KeepingFunction:
    """A function that is cached, or that stores something beyond its call."""

    def __init__(self, function: FunctionType, wrapper: Any, is_helper: bool) -> None:
        self.function, self._wrapper = function, wrapper
        is_new = function not in _kept_by
        self.reads = _kept_by.setdefault(function, Reads())
        if is_new and (is_helper or wrapper):  # it may have been called before anything listened
            for path in filter(os.path.isfile, self._texts()):
                self.reads.add(look_at_file(portable(path)))

    def renew(self) -> None:
        """Empty a cache that is out of date. One that cannot be emptied goes on counting by what it once read."""
        if hasattr(self._wrapper, "cache_clear") and self.reads.forget_changed():
            self._wrapper.cache_clear()

    def _texts(self) -> set[str]:
        code = self.function.__code__
        values = [constant for each in nested(code) for constant in each.co_consts]
        values += [follow_chain(self.function, chain)[1] for chain in read(code, code.co_filename).reads]
        values += self.function.__defaults__ or ()
        with suppress(AttributeError):
            if not self._wrapper.cache_info().currsize:
                return set()
        for held in gc.get_referents(self._wrapper):  # among them, the arguments that the cache has answers for
            keys = list(held) if type(held) is dict else [held]
            values += [each for key in keys for each in (key if type(key) is tuple else [key])]
        return {str(value) for value in values if isinstance(value, str | PurePath)}


def keepers_in(findings: Encounters) -> list[KeepingFunction]:
    wrappers = {id(inspect.unwrap(each)): each for each in findings.wrappers}
    return [
        KeepingFunction(function, wrappers.get(id(function)), number > 0)
        for number, function in enumerate(findings.functions)
        if id(function) in wrappers or function in findings.cached or _stores(function)
    ]


def _stores(function: FunctionType) -> bool:
    code = function.__code__
    facts = read(code, code.co_filename)
    stored = [*facts.writes, *(chain for chain in facts.reads if chain[-1] == "setdefault")]
    if any(chain[0] in ("self", "cls") or follow_chain(function, chain[:1])[1] is not UNKNOWN for chain in stored):
        return True
    return not (facts.assigned - facts.imports.keys()).isdisjoint((*facts.globals, *code.co_freevars))
