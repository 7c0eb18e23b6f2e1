"""Following a batch's files when its project has been copied or moved, store and all."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lazybridge_worker.client.deployment import DEFAULT_FOLDER
from lazybridge_worker.errors import UsageError
from lazybridge_worker.store.twins import identity_of


def whereabouts(store: Path | None, input_path: str | None) -> dict[str, str | None]:
    """What a command notes with its batch, for `Project` to read. `store` is None unless it is a file."""
    noted = {"input": input_path and os.path.abspath(input_path)}
    return noted | ({"store": str(store.resolve()), "project": str(_project_of(store))} if store else {})


class Project:
    """Where the files that a batch's command noted are now."""

    def __init__(self, store: Path | None, command: Mapping[str, Any], input_path: str | None) -> None:
        self._command, self._input = command, command.get("input", input_path)
        self._source = str(command.get("target") or "").rpartition(":")[0]
        self._here = self._origin = None  # with no origin, the folder that the batch was started in is unknown
        if store and command.get("store") != str(store.resolve()):
            self._here = _project_of(store)
            self._origin = Path(command["project"]) if "project" in command else self._find_origin(store, self._here)

    def input(self) -> str | None:
        return self._input and (self._follow(self._input) or self._input)

    def output(self) -> str | None:
        output = self._command.get("output")
        return output and (self._follow(output) or self._refuse("output", output, "-o FILE"))

    def target(self, part: str | None = None) -> str:
        """The stored one, or one of those that a comparison's is made of."""
        stored = part or str(self._command.get("target") or "")
        source, _, name = stored.rpartition(":")
        if not os.path.isabs(source):  # a module is imported from the working directory
            return stored
        return f"{self._follow(source) or self._refuse('pipeline', source, '--target file.py:name')}:{name}"

    def _follow(self, stored: str) -> str | None:
        """None for a file that is, or may be, the original project's."""
        if self._here is None or self._origin == self._here:
            return stored
        path = Path(stored).parent.resolve() / Path(stored).name
        if self._origin and path.is_relative_to(self._origin):
            path = self._here / path.relative_to(self._origin)
        # A store may be kept apart from its project. A copied link may still lead to the original.
        folders = [self._here] if self._here.is_relative_to(Path.cwd()) else [self._here, Path.cwd()]
        if self._origin and Path.cwd().is_relative_to(self._origin):
            folders = [self._here]
        return str(path) if any(map(path.resolve().is_relative_to, folders)) else None

    def _refuse(self, what: str, path: str, option: str) -> str:
        moved = f"was copied or moved from {str(self._origin)!r}" if self._origin else "may be a copy"
        raise UsageError(
            f"This project {moved}, and the batch's {what}, {path!r}, leads outside it. "
            f"Say which {what} to use here, with {option}."
        )

    def _find_origin(self, store: Path, here: Path) -> Path | None:
        """For a batch that noted no project: the folder above its files that has the same store, or that is gone."""
        stored = (self._source, self._input, self._command.get("output"))
        paths = [Path(path).parent.resolve() / Path(path).name for path in stored if path and os.path.isabs(path)]
        place, identity = os.path.relpath(store.parent.resolve() / store.name, here), identity_of(store)
        for path in paths:
            for folder in path.parents:
                if folder == here or identity_of(folder / place) == identity:
                    return folder
        for path in paths:
            for folder in reversed(path.parents):
                if not os.path.exists(folder) and os.path.exists(here / path.relative_to(folder)):
                    return folder
        return None


def _project_of(store: Path) -> Path:
    if store.parent.name == DEFAULT_FOLDER:
        return store.parent.parent.resolve()
    folder = store.parent.resolve()
    return Path.cwd() if folder.is_relative_to(Path.cwd()) else folder
