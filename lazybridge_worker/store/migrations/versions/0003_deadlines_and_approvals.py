"""Deadlines, with the calls that are handed to providers' batch APIs; and waits for a person's decision."""

import sqlalchemy as sa
from alembic.operations import Operations

revision = "0003"
down_revision = "0002"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade(op: Operations) -> None:
    _add_approvals(op)
    _add_deadlines(op)
    _add_lines(op)
    _add_submissions(op)


def _index(op: Operations, table: str, name: str, columns: str, only_where: str) -> None:
    where = sa.text(only_where)
    op.create_index(f"{table}_{name}", table, columns.split(), sqlite_where=where, postgresql_where=where)


def _add_deadlines(op: Operations) -> None:
    op.add_column("lazybridge_batch", sa.Column("deadline", sa.Text()))
    op.add_column("lazybridge_batch", sa.Column("handed_over", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("lazybridge_batch", sa.Column("promised", sa.Double(), nullable=False, server_default="0"))
    op.create_table(
        "lazybridge_handover",
        sa.Column("key", sa.String(), primary_key=True),
        *(sa.Column(name, ID, nullable=False) for name in ("batch_id", "run_id")),
        sa.Column("label", sa.String(), nullable=False),
        sa.Column("ticket", sa.Text(), nullable=False),
        sa.Column("ready", sa.Integer(), nullable=False),
    )
    op.create_index("lazybridge_handover_batch", "lazybridge_handover", ["batch_id", "label"])
    _index(op, "lazybridge_handover", "ready", "batch_id run_id", "ready = 1")


def _add_lines(op: Operations) -> None:
    states = ("gathered", "sent", "answered", "live", "refused")
    op.create_table(
        "lazybridge_line",
        sa.Column("id", ID, primary_key=True),
        *(sa.Column(name, ID, nullable=False) for name in ("batch_id", "run_id", "max_tokens", "tokens", "size")),
        *(sa.Column(name, sa.String(), nullable=False) for name in ("key", "request", "route", "recipe", "label")),
        *(sa.Column(name, sa.String(), nullable=False) for name in ("evidence", "state")),
        sa.Column("stage", sa.String()),
        sa.Column("submission_id", ID),
        *(sa.Column(name, sa.Integer(), nullable=False) for name in ("rounds", "tries")),
        *(sa.Column(name, sa.Double(), nullable=False) for name in ("calls", "input_cost", "usual_cost", "added_at")),
        sa.Column("most_cost", sa.Double()),
        sa.Column("content", sa.Text(), nullable=False),
        sa.CheckConstraint(" OR ".join(f"state = '{state}'" for state in states)),
        sqlite_autoincrement=True,
    )
    op.create_index("lazybridge_line_batch", "lazybridge_line", ["batch_id", "request", "state"])
    _index(op, "lazybridge_line", "stage", "stage", "stage IS NOT NULL")
    _index(op, "lazybridge_line", "spare", "batch_id request run_id", "stage IS NULL")
    _index(op, "lazybridge_line", "gathered", "batch_id route id", "state = 'gathered'")
    _index(op, "lazybridge_line", "submission", "submission_id id", "submission_id IS NOT NULL")


def _add_submissions(op: Operations) -> None:
    op.create_table(
        "lazybridge_route",
        sa.Column("batch_id", ID, primary_key=True),
        sa.Column("name", sa.String(), primary_key=True),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("destination", "room")),
    )
    states = ("sealed", "submitting", "submitted", "collected", "returned")
    op.create_table(
        "lazybridge_submission",
        sa.Column("id", ID, primary_key=True),
        *(sa.Column(name, ID, nullable=False) for name in ("batch_id", "tokens")),
        *(sa.Column(name, sa.String(), nullable=False) for name in ("route", "token", "state")),
        *(sa.Column(name, sa.Integer(), nullable=False) for name in ("lines", "rounds", "answered")),
        *(sa.Column(name, sa.Double(), nullable=False) for name in ("promised", "saved", "sealed_at", "moved_at")),
        *(sa.Column(name, sa.Double()) for name in ("due_at", "stopped_at", "troubled_at")),
        *(sa.Column(name, sa.String()) for name in ("provider_id", "worker")),
        sa.CheckConstraint(" OR ".join(f"state = '{state}'" for state in states)),
        sqlite_autoincrement=True,
    )
    op.create_index("lazybridge_submission_batch", "lazybridge_submission", ["batch_id"])
    _index(op, "lazybridge_submission", "open", "batch_id", "due_at IS NOT NULL")


def _add_approvals(op: Operations) -> None:
    for column in (
        sa.Column("parent", sa.String()),
        sa.Column("queue", sa.String(), nullable=False, server_default="default"),
        sa.Column("since", sa.Double(), nullable=False, server_default="0"),
        sa.Column("due_at", sa.Double()),
        sa.Column("for_person", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("draft", sa.Text(), nullable=False, server_default=""),
    ):
        op.add_column("lazybridge_wait", column)
    _index(op, "lazybridge_wait", "due", "batch_id due_at", "due_at IS NOT NULL")
    op.create_table(
        "lazybridge_wait_count",
        sa.Column("batch_id", ID, primary_key=True),
        sa.Column("label", sa.String(), primary_key=True),
        sa.Column("for_person", sa.Boolean(), primary_key=True),
        sa.Column("rows", sa.Integer(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
    )
    op.execute(
        "INSERT INTO lazybridge_wait_count SELECT batch_id, label, for_person, count(DISTINCT run_id), min(reason) "
        "FROM lazybridge_wait GROUP BY batch_id, label, for_person"
    )
