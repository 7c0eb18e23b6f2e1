"""The first tables, and the id that tells this store from any other."""

import secrets

import sqlalchemy as sa
from alembic.operations import Operations

revision = "0001"
down_revision = None

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade(op: Operations) -> None:
    op.create_table(
        "lazybridge_batch",
        sa.Column("id", ID, nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("submitted", sa.Boolean(), nullable=False),
        sa.Column("pipeline", sa.String(), nullable=False),
        sa.Column("flow", sa.String(), nullable=False),
        sa.Column("sample", sa.String(), nullable=False),
        sa.Column("spec", sa.Text(), nullable=False),
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("load", sa.Integer(), nullable=False),
        sa.Column("total", sa.Integer(), nullable=False),
        sa.Column("loaded", sa.Integer(), nullable=False),
        sa.Column("reuse_below", ID, nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("reason", sa.String(), nullable=False),
        sa.Column("concurrency", sa.Integer(), nullable=False),
        sa.Column("rpm", sa.Double(), nullable=True),
        sa.Column("tpm", sa.Double(), nullable=True),
        sa.Column("max_cost", sa.Double(), nullable=True),
        sa.Column("spent", sa.Double(), nullable=False),
        sa.Column("dearest", sa.Double(), nullable=False),
        sa.Column("paid_calls", sa.Integer(), nullable=False),
        sa.Column("finished", sa.Integer(), nullable=False),
        sa.Column("watched", sa.Boolean(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.CheckConstraint("state = 'active' OR state = 'paused' OR state = 'cancelled' OR state = 'finished'"),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("name"),
        sqlite_autoincrement=True,
    )
    op.create_index("lazybridge_batch_state", "lazybridge_batch", ["state"])
    op.create_table(
        "lazybridge_checkpoint",
        sa.Column("id", ID, nullable=False),
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("run_id", ID, nullable=False),
        sa.Column("parent", sa.String(), nullable=True),
        sa.Column("label", sa.String(), nullable=False),
        sa.Column("attempt", sa.String(), nullable=False),
        sa.Column("tries", sa.Integer(), nullable=False),
        sa.Column("paid", sa.String(), nullable=True),
        sa.Column("input", sa.Text(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("key"),
        sqlite_autoincrement=True,
    )
    op.create_index("lazybridge_checkpoint_run", "lazybridge_checkpoint", ["run_id", "id"])
    op.create_table(
        "lazybridge_entry",
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_table("lazybridge_identity", sa.Column("id", sa.String(), nullable=False), sa.PrimaryKeyConstraint("id"))
    op.create_table(
        "lazybridge_run",
        sa.Column("id", ID, nullable=False),
        sa.Column("identity", sa.String(), nullable=False),
        sa.Column("batch_id", ID, nullable=False),
        sa.Column("load", sa.Integer(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("generation", sa.Integer(), nullable=False),
        sa.Column("tallied", sa.Boolean(), nullable=False),
        sa.Column("cause", sa.String(), nullable=True),
        sa.Column("result", sa.Text(), nullable=True),
        sa.Column("cells", sa.Text(), nullable=False),
        sa.CheckConstraint("state = 'waiting' OR state = 'running' OR state = 'done' OR state = 'failed'"),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("identity"),
        sqlite_autoincrement=True,
    )
    op.create_index("lazybridge_run_position", "lazybridge_run", ["batch_id", "load", "position"])
    op.create_index("lazybridge_run_state", "lazybridge_run", ["batch_id", "load", "state", "position"])
    op.create_table(
        "lazybridge_tally",
        sa.Column("batch_id", ID, nullable=False),
        sa.Column("label", sa.String(), nullable=False),
        sa.Column("made", sa.Integer(), nullable=False),
        sa.Column("reused", sa.Integer(), nullable=False),
        sa.Column("calls_used", sa.Integer(), nullable=False),
        sa.Column("rejections", sa.Integer(), nullable=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("calls", sa.Integer(), nullable=False),
        sa.Column("unpriced", sa.Integer(), nullable=False),
        sa.Column("input_tokens", ID, nullable=False),
        sa.Column("output_tokens", ID, nullable=False),
        sa.Column("cost_usd", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("batch_id", "label"),
    )
    op.create_table(
        "lazybridge_ticket",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("batch_id", ID, nullable=False),
        sa.Column("run_id", ID, nullable=False),
        sa.Column("label", sa.String(), nullable=False),
        sa.Column("queue", sa.String(), nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("worker", sa.String(), nullable=True),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.Column("tries", sa.Integer(), nullable=False),
        sa.Column("deaths", sa.Integer(), nullable=False),
        sa.Column("alone", sa.Boolean(), nullable=False),
        sa.CheckConstraint("state = 'held' OR state = 'queued' OR state = 'claimed' OR state = 'stale'"),
        sa.PrimaryKeyConstraint("id"),
        sqlite_with_rowid=False,
    )
    op.create_index("lazybridge_ticket_batch", "lazybridge_ticket", ["batch_id"])
    op.create_table(
        "lazybridge_worker",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("serves", sa.Text(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.bulk_insert(sa.table("lazybridge_identity", sa.column("id")), [{"id": secrets.token_hex(6)}])
