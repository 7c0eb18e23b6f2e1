"""What a function can read outside its own values, and how each such thing looks now."""

import glob
import hashlib
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from time import time_ns
from typing import Any, NamedTuple

from dotenv import dotenv_values

from lazybridge_worker.codec import digest
from lazybridge_worker.settings import SECRET_NAME, redact

FILE, FILES, PRESENCE, VARIABLE, HELD = "file", "files", "presence", "variable", "held"
ABSENT = "absent"
WRITTEN = "written"  # in place of how it looked: the batch changes it, so it is the batch's own state
CLOCK_TICK_NS = 50_000_000  # two writes this close may leave a file the same times

defaults: dict[str, str] = {}  # variables that a function set only because they were missing

_CREDENTIAL = re.compile(
    r"(?i)(^|[_-])(key|token|secret|pass|passwd|passphrase|pw|pwd|pat|credentials?|auth|authorization|cookie)s?(_\d+)?$"
)
_MAY_NAME_A_SETTING = re.compile(r"(?i)(^|[_-])(key|token)s?$")
_WORD = r"([A-Z]?[a-z]{1,15}|[A-Z]{1,15}|v?\d{1,4})"
_PLAIN_WORDS = re.compile(rf"{_WORD}([_./, -]{_WORD})*")
_PROSE = re.compile(rb"\w \w+ \w|[\x80-\xff]{9}")


class Dependency(NamedTuple):
    name: str  # its kind, a space, and which one
    seen: str  # a digest of how it looked
    stamp: str = ""  # a file's size and times. While they last, it need not be read again.


class Holder(ABC):
    """Holds things by key somewhere outside the program, as a Store or an MCP server does."""

    place: str  # the same in every process, with no space in it

    @abstractmethod
    def look(self, key: str) -> str | None:
        """A digest of what it holds there, or None if it cannot say now."""

    def __tracked__(self) -> list[Any]:
        """What a function that refers to it depends on, besides what it reads."""
        return []

    def name_of(self, key: str) -> str:
        return f"{HELD} {self.place} {key}"


def names_a_credential(name: str) -> bool:
    return bool(SECRET_NAME.search(name) or _CREDENTIAL.search(name)) and not name.lower().endswith("tokens")


def is_credential(name: str, value: str) -> bool:
    """SORT_KEY=date is a setting. A key that was issued is never plain words."""
    is_setting = _MAY_NAME_A_SETTING.search(name) and not SECRET_NAME.search(name) and _PLAIN_WORDS.fullmatch(value)
    return names_a_credential(name) and not is_setting


def holds_a_credential(path: str) -> bool:
    """reset_password.txt may be a prompt."""
    if not SECRET_NAME.search(os.path.basename(path).partition(".")[0]):
        return False
    if _status(path):
        with suppress(OSError), open(path, "rb") as file:
            return not _PROSE.search(file.read(4096))
    return True


def portable(path: str) -> str:
    """Relative to the working directory if it is under it, so that a copied project looks at its own files."""
    return os.path.normpath(path).removeprefix(os.getcwd() + os.sep)


def look_at_file(path: str) -> Dependency:
    stamp = stamp_of(path)
    if stamp == ABSENT:
        return Dependency(f"{FILE} {path}", ABSENT)
    if time_ns() - int(stamp.partition(" ")[0]) < CLOCK_TICK_NS:
        return Dependency(f"{FILE} {path}", _content(path))
    return Dependency(f"{FILE} {path}", _settled_content(path, stamp), stamp)


def stamp_of(path: str) -> str:
    """SQLite keeps its latest writes in a second file, which counts with the first."""
    own, log = _status(path), _status(f"{path}-wal")
    if not own:
        return ABSENT
    found = [own, log] if log and log.st_size else [own]
    facts = [f"{each.st_ino} {each.st_size} {each.st_mtime_ns}" for each in found]
    return " ".join([str(max(own.st_ctime_ns, found[-1].st_mtime_ns)), *facts])


def _status(path: str) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _content(path: str) -> str:
    if os.path.basename(path) == ".env" and os.access(path, os.R_OK):
        settings = dotenv_values(path, interpolate=False, encoding="latin-1").items()
        return digest([_short_digest(name, text) for name, text in settings if text and not is_credential(name, text)])
    hashes = []
    for part in (path, f"{path}-wal"):
        try:
            with open(part, "rb") as file:
                hashes += [hashlib.file_digest(file, "sha256").hexdigest()] if file.peek(1) else []
        except OSError:
            continue
    return digest(hashes)


@lru_cache(maxsize=1024)
def _settled_content(path: str, _stamp: str) -> str:
    return _content(path)


def matches_of(pattern: str) -> list[str]:
    return sorted(glob.iglob(pattern, recursive=True))


def look_at_files(pattern: str) -> Dependency:
    return Dependency(f"{FILES} {pattern}", digest(matches_of(pattern)))


def look_for(path: str) -> Dependency:
    """Only whether it is there, so an edit to a file that is never opened costs nothing."""
    seen = "file" if os.path.isfile(path) else "folder" if os.path.isdir(path) else ABSENT
    return Dependency(f"{PRESENCE} {path}", seen)


def name_when_written(name: str) -> str:
    """What a write that changes it is noted under."""
    kind, _, which = name.partition(" ")
    return f"{FILE} {which}" if kind == PRESENCE else name


def look_at_variable(name: str) -> Dependency:
    """Too little of a digest to give a value back, and nothing of the keys or passwords in it."""
    value = os.environ.get(name)
    if value is None or value == defaults.get(name) or is_credential(name, value):
        return Dependency(f"{VARIABLE} {name}", ABSENT)
    return Dependency(f"{VARIABLE} {name}", _short_digest(name, value))


@lru_cache(maxsize=256)
def _short_digest(name: str, value: str) -> str:
    return digest(name, redact(value, only_secrets=True))[:6]


def has_changed(dependency: Dependency, holders: Iterable[Holder] = ()) -> bool:
    kind, _, which = dependency.name.partition(" ")
    if kind == FILE:
        return dependency.stamp != stamp_of(which) and dependency.seen != look_at_file(which).seen
    if kind == HELD:
        place, _, key = which.partition(" ")
        answers = {holder.look(key) for holder in holders if holder.place == place}
        return bool(answers) and answers.isdisjoint((None, dependency.seen))
    looks: dict[str, Callable[[str], Dependency]] = {
        FILES: look_at_files,
        PRESENCE: look_for,
        VARIABLE: look_at_variable,
    }
    return kind in looks and looks[kind](which).seen != dependency.seen  # any other kind is a later release's


def in_words(name: str) -> str:
    kind, _, which = name.partition(" ")
    if kind == HELD:
        return "its MCP server's list of tools" if which.startswith("mcp") else "what it reads from a Store"
    return {FILES: f"the list of files {which}", VARIABLE: f"${which}"}.get(kind, which)
