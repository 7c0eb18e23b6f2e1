"""Finding the pipeline that `file.py:name` or `package.module:name` names."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import cache, reduce
from importlib import import_module, machinery, util
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from lazybridge_worker.errors import UsageError
from lazybridge_worker.tracking.ownership import is_own_file, users_line_of

if TYPE_CHECKING:
    from lazybridge_worker.flow.flow import Flow

VERSUS, SCORED_BY = " vs ", " scored by "
_BETWEEN = re.compile(rf"(:[\w.]+)({VERSUS}|{SCORED_BY})")


class Target(NamedTuple):
    source: str  # a file's absolute path, or a module's name
    name: str
    others: tuple[Target, ...] = ()  # it is compared with these, and written "A vs B scored by C"
    scorer: Target | None = None

    @classmethod
    def parse(cls, text: str) -> Target:
        if len(parts := _split(text)) > 1:
            first, *others = map(cls.parse, parts[::2])
            scorer = others.pop() if parts[-2] == SCORED_BY else None
            return first._replace(others=tuple(others), scorer=scorer)
        source, _, name = text.rpartition(":")
        if not source or not name:
            raise UsageError(f"The target is {text!r}. Give file.py:name or package.module:name.")
        return cls(os.path.abspath(source) if source.endswith(".py") else source, name)

    def __str__(self) -> str:
        variants = VERSUS.join([f"{self.source}:{self.name}", *map(str, self.others)])
        return f"{variants}{SCORED_BY}{self.scorer}" if self.scorer else variants

    @property
    def label(self) -> str:
        """The same however the target is spelled, and wherever its folder is moved."""
        return f"{Path(self.source.removesuffix('.py')).name.rpartition('.')[2]}.{self.name}"

    def load(self) -> Flow:
        if not (self.others or self.scorer):
            return self._load_alone()
        from lazybridge_worker.client.comparing.building import comparison_flow

        targets = self, *self.others
        names = [each.name for each in targets]
        names = names if len(set(names)) == len(names) else [each.label for each in targets]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"Two of the variants are {twice[0]}. Name each once, or rename a file.")
        nodes = {name: each._load_alone().node for name, each in zip(names, targets, strict=True)}
        return comparison_flow(nodes, self.scorer.load().node if self.scorer else None)

    def _load_alone(self) -> Flow:
        from lazybridge_worker.agents.agent import flow_if_runnable
        from lazybridge_worker.agents.composable import Composable

        module = self._import()
        try:
            found = reduce(getattr, self.name.split("."), module)
        except AttributeError:
            others = ", ".join(name for name, value in vars(module).items() if isinstance(value, Composable))
            raise UsageError(f"{self._shown} has no {self.name!r}. Its pipelines are: {others or 'none'}.") from None
        if flow := flow_if_runnable(found):
            return flow
        raise UsageError(
            f"{self._shown}:{self.name} is a {type(found).__name__}. Name an Agent, Plan, Pipeline, team or function."
        )

    @property
    def _is_file(self) -> bool:
        return self.source.endswith(".py")

    @property
    def _shown(self) -> str:
        return os.path.relpath(self.source) if self._is_file else self.source

    def _import(self) -> ModuleType:
        from lazybridge_worker.runtime.stage_context import importing_target

        if self._is_file and not os.path.isfile(self.source):
            raise UsageError(f"Cannot import {self._shown}: there is no such file. Check the path.")
        importing = importing_target.set(True)
        try:
            _import_from(os.getcwd())
            return _import_file(Path(self.source)) if self._is_file else import_module(self.source)
        except (Exception, SystemExit) as error:
            cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
            place = users_line_of(error)
            raise UsageError(f"Cannot import {self._shown}{place and f' ({place})'}: {cause}") from None
        finally:
            importing_target.reset(importing)


def followed(stored: str | None, follow: Callable[[str], str]) -> str:
    """With each pipeline's file where it is now."""
    return "".join(part if index % 2 else follow(part) for index, part in enumerate(_split(stored or "")))


def _split(text: str) -> list[str]:
    """Targets, with the words between them."""
    return _BETWEEN.sub("\\1\0\\2\0", text).split("\0")


def _import_file(path: Path) -> ModuleType:
    if module := sys.modules.get(path.stem):
        if getattr(module, "__file__", None) != str(path):
            raise UsageError(f"another module is already called {path.stem!r}. Rename the file.")
        return module
    _import_from(str(path.parent))
    loader = _SourceLoader(path.stem, str(path))
    spec = util.spec_from_file_location(path.stem, path, loader=loader)
    assert spec
    module = sys.modules[path.stem] = util.module_from_spec(spec)
    loader.exec_module(module)
    return module


class _SourceLoader(machinery.SourceFileLoader):
    """Python takes a .pyc for current if its source has the same size and second, and so would miss a quick edit."""

    def path_stats(self, path: str) -> Mapping[str, Any]:
        raise OSError  # which makes the import system neither read nor write bytecode


@cache
def _import_from(folder: str) -> None:
    """Put the folder first on the path, and have the user's modules under it compiled afresh."""
    make_finder = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES), (_SourceLoader, machinery.SOURCE_SUFFIXES)
    )

    def hook(entry: str) -> Any:
        if not Path(entry).is_relative_to(folder) or not is_own_file(entry):
            raise ImportError
        return make_finder(entry)

    sys.path_hooks.insert(0, hook)
    sys.path_importer_cache.clear()
    sys.path.insert(0, folder)
