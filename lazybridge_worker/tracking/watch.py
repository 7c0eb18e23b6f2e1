"""Hears what a function reads and writes while it runs: files, folders and environment variables.

The hooks are put in when a batch first calls a function. Outside such a call each costs a look-up and no more.
"""

import glob
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, wraps
from importlib.util import source_from_cache
from pathlib import PurePath
from types import FrameType
from typing import Any
from urllib.parse import unquote, urlsplit

from lazybridge_worker.tracking import outside
from lazybridge_worker.tracking.outside import FILE, VARIABLE, Dependency, portable
from lazybridge_worker.tracking.ownership import is_own_file, is_own_namespace

_OURS = tuple(f"lazybridge_worker.{name}" for name in ("client", "models", "queue", "settings", "store", "tracking"))
_IMPORTING = ("importlib._bootstrap", "_frozen_importlib", "zipimport")
_HOUSEKEEPING = (*_OURS, *_IMPORTING, "importlib.metadata", "linecache", "logging", "tempfile")
_PASSING_ON = ("os", "posixpath", "string", "collections", "collections.abc", "_collections_abc")
_ASKING_IF_THERE = {"access", "exists", "lexists", "isfile", "isdir", "is_file", "is_dir"}
_ASKING_FOR_STATUS = {"stat", "lstat", "getsize", "getmtime"}
_LONGEST_PATH = 4096
_DEVICES = ("/dev/", "/proc/", "/sys/")
_WRITES = os.O_WRONLY | os.O_RDWR


def _unheard(dependency: Dependency, stack: list[int]) -> None:
    pass


class Watch:
    """One call's reads and writes."""

    __slots__ = (
        "is_over",
        "lists_variables",
        "on_read",
        "scratch",
        "state",
        "touched",
        "versioned",
        "words",
        "written",
    )

    def __init__(
        self,
        on_read: Callable[[Dependency, list[int]], None],
        words: Collection[str],
        versioned: Collection[int],
        state: Collection[str],
    ) -> None:
        """`on_read` is also given the ids of the code on the stack. Reads under `versioned` code are not heard."""
        self.on_read, self.words, self.versioned = on_read, words, versioned
        self.state = state  # what the stage is known to write. Hashing a growing database for each row is quadratic.
        self.written: set[str] = set()
        self.scratch: set[str] = set()  # the temporary folders that it made
        self.touched: dict[str, str] = {}  # the stamps of files given to native code, which may read or write them
        self.is_over = self.lists_variables = False

    def read(self, look: Callable[[str], Dependency], which: str) -> None:
        stack = [id(frame.f_code) for frame in _frames(sys._getframe())]
        if not (any(code in self.versioned for code in stack) or self._is_scratch(which)):
            self.on_read(look(which), stack)

    def touch(self, path: str) -> None:
        if _is_data(path) and (path := portable(path)) not in self.touched and not os.path.isdir(path):
            self.touched[path] = outside.stamp_of(path)
            if f"{FILE} {path}" not in self.state:
                self.read(outside.look_at_file, path)

    def touch_all(self, paths: Collection[str]) -> None:
        token = watching.set(None)
        for path in paths:
            self.touch(path)
        watching.reset(token)

    def close(self) -> None:
        self.is_over, self.on_read = True, _unheard  # a method of its owner would hold them both in a cycle
        for path, stamp in self.touched.copy().items():
            if outside.stamp_of(path) != stamp:
                self.written.add(f"{FILE} {path}")

    def _is_scratch(self, path: str) -> bool:
        return bool(self.scratch) and not self.scratch.isdisjoint(map(str, PurePath(path).parents))


watching: ContextVar[Watch | None] = ContextVar("watching", default=None)


def note_read(name: str, seen: Callable[[], str]) -> None:
    """For a Holder."""
    if (watch := watching.get()) and not watch.is_over:
        watch.read(lambda _: Dependency(name, seen()), name)


def note_written(*names: str) -> None:
    if watch := watching.get():
        watch.written.update(names)


@cache
def install_hooks() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _HEARD and watching.get():
            _hear(_HEARD[event], *arguments)

    expand = os.path.expanduser

    @wraps(expand)
    def expanduser(path: Any) -> Any:
        expanded = expand(path)
        if watching.get():
            _hear(_expanded, expanded)
        return expanded

    def heard(name: str) -> None:
        ask = getattr(os, name)

        @wraps(ask)
        def asking(path: Any, *others: Any, **options: Any) -> Any:
            if watching.get() and options.get("dir_fd") is None:
                _hear(_asked_about, path, name)
            return ask(path, *others, **options)

        setattr(os, name, asking)
        for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            able.update([asking] if ask in able else [])

    class WatchedEnviron(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            if watching.get():
                _hear(_variable_read, name)
            return super().__getitem__(name)

        def setdefault(self, name: str, value: str) -> Any:
            if watching.get() and name not in self:
                outside.defaults[name] = value
            return super().setdefault(name, value)

        def __iter__(self) -> Any:
            if watch := watching.get():
                watch.lists_variables = True
            return super().__iter__()

    sys.addaudithook(audit)
    os.path.expanduser = expanduser  # pyarrow and polars open files in native code, but expand each path first
    for name in "stat", "lstat", "access":  # these have no audit event
        heard(name)
    with suppress(TypeError):  # the program has put a dict in its place
        os.environ.__class__ = WatchedEnviron


def _hear(handler: Callable[..., None], *arguments: Any) -> None:
    watch = watching.get()
    if watch and not watch.is_over:
        token = watching.set(None)  # or looking at a file would be heard too
        try:
            with suppress(Exception):  # a descriptor, or a path that the call itself will refuse
                handler(watch, sys._getframe(2), *arguments)
        finally:
            watching.reset(token)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _libraries_above(caller: FrameType) -> list[str]:
    """The functions between the user's code and here, as "module:name"."""
    found = []
    for frame in _frames(caller):
        if is_own_namespace(frame.f_globals):
            break
        found.append(f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}")
    return found


def _is_housekeeping(libraries: list[str]) -> bool:
    return any(name.startswith(_HOUSEKEEPING) for name in libraries)


def _is_data(path: str) -> bool:
    if not path or path.startswith(_DEVICES) or outside.holds_a_credential(path):
        return False
    return is_own_file(os.path.abspath(path))


def _opened(watch: Watch, caller: FrameType, file: Any, _mode: Any, flags: int) -> None:
    path, libraries = os.fsdecode(file), _libraries_above(caller)
    if libraries and libraries[0].startswith(_IMPORTING):  # a module of the user's counts by its source
        if not flags & _WRITES and _is_data(path := source_from_cache(path) if path.endswith(".pyc") else path):
            watch.read(outside.look_at_file, portable(path))
    elif flags & _WRITES:
        if flags & os.O_RDWR and not flags & (os.O_CREAT | os.O_TRUNC):  # it may only read
            return watch.touch(path)
        _changed(watch, caller, path)
    elif not _is_housekeeping(libraries) and _is_data(path) and not os.path.isdir(path):
        watch.read(outside.look_at_file, portable(path))


def _changed(watch: Watch, _caller: FrameType, *paths: Any) -> None:
    if any(type(each) is int and each >= 0 for each in paths):
        return  # the names are within an open folder, as rmtree's are, and not within the working one
    named = (os.fsdecode(path) for path in paths if isinstance(path, str | bytes | os.PathLike))
    watch.written.update(f"{FILE} {portable(path)}" for path in named if _is_data(path))


def _asked_about(watch: Watch, caller: FrameType, path: Any, function: str) -> None:
    """Only what the user's code asks counts. Libraries look for many files that shape no result."""
    asker = next((each for each in _frames(caller) if not _is_about_paths(each)), caller)
    path = os.fsdecode(path)
    if is_own_namespace(asker.f_globals) and len(path) < _LONGEST_PATH and path.isprintable() and _is_data(path):
        called = (_libraries_above(caller) or [function])[-1].rpartition(":")[2]
        if called in _ASKING_IF_THERE:
            watch.read(outside.look_for, portable(path))
        elif called in _ASKING_FOR_STATUS:
            watch.touch(path)


def _is_about_paths(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("genericpath", "posixpath", "pathlib")


def _made_folder(watch: Watch, caller: FrameType, path: Any, _mode: int, within: int) -> None:
    if not os.path.isdir(path):
        _changed(watch, caller, path, within)


def _connected(watch: Watch, caller: FrameType, database: Any) -> None:
    path = os.fsdecode(database)
    path = unquote(urlsplit(path).path) if path.startswith("file:") else path
    if path != ":memory:" and not _is_housekeeping(_libraries_above(caller)):
        watch.touch(path)


def _expanded(watch: Watch, caller: FrameType, path: Any) -> None:
    path = os.fsdecode(path)
    if "://" not in path and not _is_housekeeping(_libraries_above(caller)):  # a URL is no file, and may hold a key
        is_dataset = os.path.isdir(path) and caller.f_globals.get("__name__", "").startswith(("pyarrow", "polars"))
        if is_dataset or glob.has_magic(path):
            pattern = os.path.join(glob.escape(path), "**") if is_dataset else path
            watch.read(outside.look_at_files, portable(pattern))
            for each in outside.matches_of(pattern):
                watch.touch(each)
        else:
            watch.touch(path)


def _spawned(watch: Watch, caller: FrameType, _program: Any, arguments: Any, folder: Any, _environment: Any) -> None:
    """Of what another program reads, only the files that its command names can be known."""
    if not _is_housekeeping(_libraries_above(caller)):
        words = [os.fsdecode(each) for each in arguments]
        for word in {*words, *(part.strip("'\"") for each in words for part in each.split())}:
            if os.path.isfile(path := os.path.join(folder or "", word)):
                watch.touch(path)


def _listed(watch: Watch, caller: FrameType, folder: Any) -> None:
    if not any("glob" in name or "rmtree" in name for name in _libraries_above(caller)):
        _matched(watch, caller, folder or ".", "*")


def _matched(watch: Watch, caller: FrameType, folder: Any, pattern: Any) -> None:
    folder = os.fsdecode(folder or "")
    if not _is_housekeeping(_libraries_above(caller)) and _is_data(whole := os.path.join(folder, os.fsdecode(pattern))):
        watch.read(outside.look_at_files, portable(os.path.join(glob.escape(folder), pattern) if folder else whole))


def _variable_read(watch: Watch, caller: FrameType, name: str) -> None:
    """Libraries read many that shape no result. Theirs count if the user's code names them, or they pick a server."""
    reader = next((each for each in _frames(caller) if each.f_globals.get("__name__") not in _PASSING_ON), caller)
    is_asked_for = is_own_namespace(reader.f_globals) and not watch.lists_variables
    is_named = name in watch.words or name.lower() in watch.words
    picks_server = name.endswith("_BASE_URL") and not watch.lists_variables
    if is_asked_for or is_named or picks_server:
        watch.read(outside.look_at_variable, name)


def _variable_set(watch: Watch, _caller: FrameType, name: Any, *value: Any) -> None:
    name = os.fsdecode(name)
    if not (value and os.fsdecode(value[0]) == outside.defaults.get(name)):
        watch.written.add(f"{VARIABLE} {name}")


_HEARD: dict[str, Callable[..., None]] = {
    "open": _opened,
    "os.remove": _changed,
    "os.rename": _changed,
    "os.mkdir": _made_folder,
    "os.rmdir": _changed,
    "sqlite3.connect": _connected,
    "subprocess.Popen": _spawned,
    "os.listdir": _listed,
    "os.scandir": _listed,
    "glob.glob/2": lambda watch, caller, pattern, _, folder, __: _matched(watch, caller, folder, pattern),
    "pathlib.Path.glob": _matched,
    "pathlib.Path.rglob": lambda watch, caller, folder, pattern: _matched(watch, caller, folder, f"**/{pattern}"),
    "tempfile.mkdtemp": lambda watch, _, folder: watch.scratch.add(portable(os.fsdecode(folder))),
    "os.putenv": _variable_set,
    "os.unsetenv": _variable_set,
}
