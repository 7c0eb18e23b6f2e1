"""Column names, which match whatever their case and outer spaces, or else as a template spells them."""

import re
from collections.abc import Collection, Iterable, Sequence

from lazybridge_worker.errors import UsageError

PROMPT = "prompt"
NO_HEADER = "no-header"  # asked for as the column: the file's first line is a row like the others


def is_frame(rows: object) -> bool:
    """Iterating over one would give its columns, or their names, and not its rows."""
    return any(hasattr(type(rows), name) for name in ("columns", "features", "read_next_batch"))


def folded(name: str) -> str:
    return name.strip().casefold()


def as_key(column: str) -> str:
    """How a template spells a column: `Due date` is `due_date`."""
    return re.sub(r"\W+", "_", column).strip("_").lower()


def matching(columns: Collection[str], name: str) -> list[str]:
    alike = [column for column in columns if folded(column) == folded(name)]
    key = as_key(name)
    return alike or [column for column in columns if key and as_key(column) == key]


def listed(names: Iterable[str]) -> str:
    """Names for a one-line message. A misread header can hold whole prompts, so long ones are shortened."""
    return ", ".join(repr(name if len(name) <= 60 else name[:57] + "...") for name in names)


def find_column(columns: Sequence[str], name: str) -> str:
    matches = matching(columns, name)
    if not matches:
        raise UsageError(f"No column is called {name!r}. The columns are {listed(columns)}.")
    if len(matches) > 1:
        raise UsageError(f"Several columns match {name!r}: {listed(matches)}. Rename all but one.")
    return matches[0]


def nested(columns: Collection[str], name: str) -> tuple[str, list[str]] | None:
    """For `body.input`, if no column is called that: the column `body`, and the path into it."""
    parts = name.replace("]", "").replace("[", ".").split(".")
    for length in () if matching(columns, name) else range(len(parts) - 1, 0, -1):
        if len(matches := matching(columns, ".".join(parts[:length]))) == 1:
            return matches[0], parts[length:]
    return None


def prompt_column(columns: Sequence[str], asked: str | None) -> str:
    """The column that was asked for, else the only one, else the one called prompt."""
    if asked is not None:
        return asked if nested(columns, asked) else find_column(columns, asked)
    if len(columns) == 1:
        return columns[0]
    if PROMPT not in map(folded, columns):
        raise UsageError(
            f"Which column holds the prompt? The columns are {listed(columns)}. "
            f"Choose one with --column (column= in Python), or give --column {NO_HEADER} if each line is a prompt. "
            'To use several, name them in the prompts of a Pipeline: step(..., prompt="{one} {another}").'
        )
    return find_column(columns, PROMPT)
