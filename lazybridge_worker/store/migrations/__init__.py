"""Alembic migrations: numbered, one to a file, and never edited after release."""

from pathlib import Path

from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

scripts = ScriptDirectory(Path(__file__).parent)


def upgrade(connection: Connection, version_table: str) -> None:
    """Apply what is missing, inside the caller's transaction and lock."""
    context = MigrationContext.configure(connection, opts={"version_table": version_table})
    for script in reversed(list(scripts.iterate_revisions("head", context.get_current_revision()))):
        script.module.upgrade(Operations(context))
    context.stamp(scripts, "head")
