"""Tells the user's own code from libraries'."""

import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

_INSTALL_FOLDERS = ("site-packages", "dist-packages")
_LIBRARY_FOLDERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
_NEEDS_THIS_PACKAGE = re.compile(r"(?im)^Requires-Dist: lazybridge[-_]worker\b")

_project_only: ContextVar[bool] = ContextVar("project_only", default=False)


@contextmanager
def project_only() -> Iterator[None]:
    """Nothing that is installed counts as the user's. Stored keys were made so."""
    token = _project_only.set(True)
    try:
        yield
    finally:
        _project_only.reset(token)


def is_own(value: FunctionType | ModuleType | type) -> bool:
    if isinstance(value, FunctionType):
        return is_own_namespace(value.__globals__)
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    return is_own_namespace(getattr(module, "__dict__", {}))


def is_own_namespace(namespace: dict[str, Any]) -> bool:
    """What the user runs counts wherever it is, as does code that has no file."""
    name, filename = namespace.get("__name__", ""), namespace.get("__file__")
    if filename and name != "__main__":
        return is_own_file(filename)
    return name.partition(".")[0] not in sys.stdlib_module_names and not name.startswith("namedtuple_")


def is_own_file(filename: str) -> bool:
    return _is_own_file(filename, _project_only.get())


def users_line_of(error: BaseException) -> str:
    """The last line of the user's own code that led to it, if any did."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    own = ((path, line) for path, line in reversed(frames) if not path.startswith("<") and is_own_file(path))
    return next((f"{os.path.basename(path)}, line {line}" for path, line in own), "")


def users_traceback_of(error: BaseException) -> str:
    """From the first frame of the user's own code on, if there is one."""
    start = error.__traceback__
    while start and not is_own_namespace(start.tb_frame.f_globals):
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start)).rstrip() if start else ""


@lru_cache(maxsize=8192)
def _is_own_file(filename: str, project_only: bool) -> bool:
    path = Path(filename).resolve()
    if filename in ("built-in", "frozen") or path.is_relative_to(_LIBRARY_FOLDERS[1]):
        return False
    for inside in (path, *path.parents):
        if inside.name in _INSTALL_FOLDERS:
            return not project_only and inside != path and _is_own_package(inside, path.relative_to(inside).parts[0])
    return not path.is_relative_to(_LIBRARY_FOLDERS[0])


@cache
def _is_own_package(folder: Path, name: str) -> bool:
    """It is, if it was copied there, installed from a folder or a repository, or built on this package."""
    stem = name.partition(".")[0]
    if folder.name == "dist-packages" and "local" not in folder.parts:  # the system's, which may have no record
        return False
    listed = re.compile(rf"(?m)^{re.escape(stem)}([/.]|$)")
    for record in sorted(folder.glob("*-info"), key=lambda each: not each.name.lower().startswith(stem.lower())):
        if listed.search(_text(record / "top_level.txt")) or listed.search(_text(record / "RECORD")):
            is_direct = (record / "direct_url.json").exists() and _text(record / "INSTALLER").strip() != "conda"
            return stem != "lazybridge" and (is_direct or bool(_NEEDS_THIS_PACKAGE.search(_text(record / "METADATA"))))
    return True


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""
