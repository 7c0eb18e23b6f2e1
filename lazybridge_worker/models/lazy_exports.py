"""Importing a library's names only as they are used.

`import openai` makes the classes of all its APIs, in over 500 modules, and a call needs none of them.
"""

import ast
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class LazyExports:
    """A finder for `sys.meta_path`. It covers one package and those inside it."""

    def __init__(self, package: str) -> None:
        self._prefix = f"{package}."

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if f"{name}.".startswith(self._prefix) else None
        if spec and spec.submodule_search_locations and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, package: ModuleType) -> None:
        exports = _exports(self.get_data(self.path))
        if exports is None:
            return super().exec_module(package)

        def look_up(name: str) -> Any:
            if name in exports:
                setattr(package, name, getattr(import_module(exports[name], self.name), name))
            elif name.isidentifier() and not name.startswith("_") and find_spec(f"{self.name}.{name}"):
                return import_module(f".{name}", self.name)
            else:
                raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
            return vars(package)[name]

        vars(package).update(__getattr__=look_up, __all__=list(exports), __dir__=lambda: [*vars(package) | exports])


def _exports(source: bytes) -> dict[str, str] | None:
    """The module that each name is from. None if the package does more than pass on its modules' names."""
    exports = {}
    for statement in ast.parse(source).body:
        if not isinstance(statement, ast.ImportFrom) or not statement.module:
            return None
        for each in statement.names:
            if each.name == "*" or each.asname not in (None, each.name):
                return None
            exports[each.name] = "." * statement.level + statement.module
    return exports
