"""Telling whether one SQLite store is a copy of another."""

import sqlite3
from contextlib import closing
from pathlib import Path

from lazybridge_worker.store.tables import identities


def identity_of(path: Path) -> str | None:
    """The id that a store shares with its copies. It only reads: opening another project's store would upgrade it."""
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
            return next((str(found) for (found,) in connection.execute(f"SELECT id FROM {identities.name}")), None)
    except sqlite3.Error:
        return None
