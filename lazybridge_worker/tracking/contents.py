"""Describes one value by all that it holds. A fingerprint leaves out libraries' objects, and this does not."""

import inspect
import io
import os
import re
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from pathlib import PurePath
from random import Random
from types import FunctionType
from typing import Any

from lazybridge_worker.codec import digest
from lazybridge_worker.tracking.facts import ANY_KEY, ITEM, literal
from lazybridge_worker.tracking.fingerprint import LITERALS, PRINTABLE, Description
from lazybridge_worker.tracking.objects import (
    CONTAINERS,
    declared_by,
    has,
    is_plain,
    is_secret,
    is_wrapper,
    name_of,
    place_of,
)
from lazybridge_worker.tracking.outside import Holder, is_credential
from lazybridge_worker.tracking.ownership import is_own
from lazybridge_worker.tracking.state import Mutations

MOST_WORDS, LONGEST_WORD = 10_000, 300
SHORTEST_KEY = 16
_PACKAGE = __name__.partition(".")[0]
_REPORTERS = {"logging", "loguru", "structlog", "rich", "tqdm"}  # their objects are written to, and shape no result
_VARIABLE_IN_TEMPLATE = re.compile(r"\{([A-Z][A-Z\d_]*)\}")  # as for `format(**os.environ)`
_LIVE = ("close", "aclose", "__enter__", "__aenter__", "__next__", "assert_called")


@dataclass
class Encounters:
    """What is met on the way through all the values that one stage reaches."""

    functions: list[FunctionType] = field(default_factory=list)  # the user's, in the order of meeting them
    versioned: list[Any] = field(default_factory=list)
    wrappers: list[Any] = field(default_factory=list)  # libraries' decorators, such as caches
    cached: list[Any] = field(default_factory=list)  # the functions of cached properties
    holders: list[Holder] = field(default_factory=list)
    stand_ins: list[Any] = field(default_factory=list)  # this package's objects that have `__tracked__`
    open_files: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    docs: list[str | None] = field(default_factory=list)
    numbers: dict[FunctionType, int] = field(default_factory=dict)
    hide: Callable[[str], str] = str  # takes keys and passwords out of a text

    def number(self, function: FunctionType) -> int:
        if function not in self.numbers:
            self.numbers[function] = len(self.functions)
            self.functions.append(function)
        return self.numbers[function]

    def note_word(self, word: str) -> None:
        if len(word) <= LONGEST_WORD and len(self.words) < MOST_WORDS:
            self.words.add(word)
        if "{" in word and len(self.words) < MOST_WORDS:
            self.words.update(_VARIABLE_IN_TEMPLATE.findall(word))


class _Live(Exception):
    """The object is, or holds, something that changes by being used."""


class Contents(Description):
    """Functions are only numbered here, to be described one by one."""

    def __init__(self, state: Mutations, findings: Encounters, being_sorted: frozenset[int] = frozenset()) -> None:
        super().__init__(state, being_sorted)
        self.findings = findings
        self.met_live = self.met_state = self.inside_library = False

    def apart(self, value: object) -> "Contents":
        return Contents(self.state, Encounters(hide=self.findings.hide), self.being_sorted | {id(value)})

    def hides(self, name: object, value: object) -> bool:
        """Under a credential's name, prose and containers still count."""
        if not isinstance(name, str) or isinstance(value, CONTAINERS):
            return False
        if not isinstance(value, str):
            return is_secret(name, value)
        is_long = len(value) >= SHORTEST_KEY and is_credential(name, value)
        return (is_long or is_secret(name, value)) and len(value.removeprefix("Bearer ").split()) <= 1

    def refer(self, value: Any) -> Any:
        if type(value) is str or isinstance(value, PurePath):
            self.findings.note_word(str(value))
            return literal(self.findings.hide(str(value)))
        if type(value) is bytes:
            return sha256(value).hexdigest()
        if type(value) in LITERALS:
            return literal(value)
        if id(value) in self.state.changed:
            self.met_state = True
            if type(value) is not dict or ANY_KEY in self.state.changed_keys[id(value)]:
                return None
        elif isinstance(value, FunctionType) and is_own(value) and not _has_own_version(value):
            return name_of(value) if self.being_sorted else ["function", self.findings.number(value)]
        elif _has_own_version(value):
            self.findings.versioned.append(value)
            return [declared_by(value), getattr(value, "__qualname__", type(value).__qualname__)]
        elif isinstance(value, type) and not is_own(value):
            return name_of(value)
        elif not (type(value) in CONTAINERS or has(value, "__tracked__") or has(value, "__fingerprint__")):
            return super().refer(value)
        return self.number(value) if type(value) not in (tuple, frozenset) else self.describe(value)

    def describe(self, value: Any) -> Any:
        if type(value) in (list, tuple) and len(value) > MOST_WORDS and set(map(type, value)) <= set(LITERALS):
            return digest(repr(value))
        if isinstance(value, Holder):
            self.findings.holders.append(value)
        if not isinstance(value, type) and has(value, "__tracked__"):
            self.findings.stand_ins.append(value)
            return self.each(value.__tracked__())
        if isinstance(value, type):
            self.findings.docs.append(vars(value).get("__doc__"))
        elif is_wrapper(value):
            self.findings.wrappers.append(value)
        elif isinstance(value, cached_property):
            self.findings.cached.append(value.func)
        elif is_own(type(value)) and self._has_loaded(value):  # perhaps from a file that it names
            named = (str(each) for each in vars(value).copy().values() if isinstance(each, str | PurePath))
            self.findings.open_files.update(filter(os.path.isfile, named))
        return super().describe(value)

    def _has_loaded(self, value: object) -> bool:
        """Whether its methods have put more in it than counts and flags."""
        return any(
            place_of(value, name) in self.state.changed
            or isinstance(inspect.getattr_static(type(value), name, None), cached_property)
            for name, each in dict(getattr(value, "__dict__", {})).items()
            if not isinstance(each, int | float | None)
        )

    def content(self, value: Any) -> Any:
        cls = type(value)
        if cls is dict and id(value) in self.state.changed:
            value = {key: each for key, each in value.items() if key not in self.state.changed_keys[id(value)]}
        if (known := super().content(value)) is not None or isinstance(value, PRINTABLE):
            return known
        if is_plain(cls) and not isinstance(value, Random):
            return None  # its attributes say it all
        package = str(cls.__module__).partition(".")[0]
        if package in (*_REPORTERS, _PACKAGE, "os") or cls.__name__.startswith("Secret"):
            return None
        if place_of(value, ITEM) in self.state.changed:  # the code stores items in it, as in a cache
            self.met_state = True
            return None
        self.findings.open_files.update(filter(os.path.isfile, _files_behind(value)))
        if self.inside_library:
            return self.each(_parts_of(value))
        inside = Contents(self.state, self.findings, self.being_sorted)
        inside.inside_library = True
        try:
            return inside.digest(value)
        except (_Live, RecursionError):
            self.met_live = True
            return None


def _has_own_version(value: Any) -> bool:
    """Not one that a decorator copied from the function inside it, nor one that a class inherited."""
    if type(value) in CONTAINERS or declared_by(value) is None or has(value, "__tracked__"):
        return False
    if is_wrapper(value):
        return declared_by(value.__wrapped__) != declared_by(value)
    owners = [value] if isinstance(value, type) else [value, type(value)]
    return any("__fingerprint__" in getattr(owner, "__dict__", ()) for owner in owners)


def _parts_of(value: Any) -> list[Any]:
    """What pickling would save of a library's object, less its caches. Nothing is pickled."""
    cls = type(value)
    is_random = isinstance(value, Random) or "random" in str(cls.__module__).split(".")
    if is_random or any(hasattr(cls, name) for name in _LIVE):
        raise _Live
    if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, value.tobytes()]  # the same however it lies in memory
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame | pandas.Series):
        columns = [column for _, column in value.items()] if value.ndim == 2 else [value]  # its insides shift with use
        return [list(value.index.names), *map(_cells_of, (value.index, *columns))]
    try:
        saved = value.__reduce_ex__(4)
        if isinstance(saved, str):
            return [saved]
        _, arguments, state, items, pairs = (*saved, None, None, None)[:5]
        items, pairs = list(items or ()), dict(pairs or ())
    except Exception:
        raise _Live from None
    if type(state) is dict:
        state = {name: each for name, each in state.items() if not _is_cache(cls, str(name))}
    return [arguments, state, items, pairs]


def _cells_of(column: Any) -> tuple[Any, ...]:
    cells = column.to_numpy()
    return column.name, repr(column.dtype), cells.tolist() if cells.dtype.hasobject else cells


def _is_cache(cls: type, name: str) -> bool:
    return "cache" in name.lower() or isinstance(getattr(cls, name, None), cached_property)


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _files_behind(value: Any) -> Iterator[str]:
    """Those that it may have opened before anything listened, and will not open again."""
    with suppress(sqlite3.Error, ValueError):  # closed, or another thread's
        if isinstance(value, sqlite3.Connection):
            yield from filter(None, (row[2] for row in sqlite3.Cursor(value).execute("PRAGMA database_list")))
        elif _is_a(value, "sqlalchemy", "Engine") and value.name == "sqlite":
            yield value.url.database or ""
        elif _is_a(value, "jinja2", "Environment") and value.cache:
            yield from (template.filename or "" for template in list(value.cache.values()))
        elif isinstance(value, io.IOBase) and not value.writable() and type(name := getattr(value, "name", 0)) is str:
            yield name
