"""The index of rows by position serves only the queries that ask for it."""

import sqlalchemy as sa
from alembic.operations import Operations

revision = "0004"
down_revision = "0003"


def upgrade(op: Operations) -> None:
    name, columns, where = (
        "lazybridge_run_position",
        ["batch_id", "input_version", "position"],
        sa.text("position != -1"),
    )
    op.drop_index(name, "lazybridge_run")
    op.create_index(name, "lazybridge_run", columns, sqlite_where=where, postgresql_where=where)
