"""Waits, batches' owners and selections, reservations of the budget, and counts of tickets kept with their batch."""

import json
import time
from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations

from lazybridge_worker.errors import UsageError

revision = "0002"
down_revision = "0001"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
LEASE_SECONDS = 10


def upgrade(op: Operations) -> None:
    _refuse_beside_old_workers(op)
    _change_batches(op)
    _change_runs(op)
    _replace_tickets(op)
    _add_dependencies(op)
    _index_replies(op)
    _add_files(op)
    op.create_table(
        "lazybridge_wait",
        sa.Column("key", sa.String(), primary_key=True),
        sa.Column("batch_id", ID, nullable=False),
        sa.Column("run_id", ID, nullable=False),
        sa.Column("label", sa.String(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
    )
    op.create_index("lazybridge_wait_run", "lazybridge_wait", ["batch_id", "run_id"])


def _refuse_beside_old_workers(op: Operations) -> None:
    """They could not save the replies that they are waiting for."""
    connection = op.get_bind()
    on_sqlite = connection.dialect.name == "sqlite"
    now = time.time() if on_sqlite else connection.scalar(sa.text("SELECT extract(epoch FROM clock_timestamp())"))
    seen_at = connection.scalar(sa.text("SELECT max(seen_at) FROM lazybridge_worker"))
    if seen_at and seen_at > float(now) - LEASE_SECONDS:
        raise UsageError(
            f"This store is to be upgraded, but a worker of the earlier release used it in the last {LEASE_SECONDS} s. "
            "Stop every such worker, command and program, then try again."
        )
    op.execute("DELETE FROM lazybridge_worker")


def _add_files(op: Operations) -> None:
    op.create_table(
        "lazybridge_file", sa.Column("digest", sa.String(), primary_key=True), sa.Column("content", sa.LargeBinary())
    )
    op.create_table(
        "lazybridge_file_use",
        sa.Column("batch_id", ID, primary_key=True),
        sa.Column("digest", sa.String(), primary_key=True),
    )
    op.create_index("lazybridge_file_use_digest", "lazybridge_file_use", ["digest"])


def _change_batches(op: Operations) -> None:
    op.execute("ALTER TABLE lazybridge_batch RENAME COLUMN load TO input_version")
    op.drop_column("lazybridge_batch", "dearest")
    op.drop_column("lazybridge_batch", "paid_calls")
    counts = ("tickets_out", "tickets_held", "tickets_parked", "tickets_stale", "waits")
    added: list[sa.Column[Any]] = [
        sa.Column("owner", sa.String(), nullable=False, server_default=""),
        sa.Column("row_limit", sa.Integer()),
        sa.Column("replies_after", ID, nullable=False, server_default="0"),
        sa.Column("reserved", sa.Double(), nullable=False, server_default="0"),
        sa.Column("evidence", sa.Text(), nullable=False, server_default="{}"),
        *(sa.Column(name, sa.Integer(), nullable=False, server_default="0") for name in counts),
    ]
    for column in added:
        op.add_column("lazybridge_batch", column)


def _add_dependencies(op: Operations) -> None:
    op.add_column("lazybridge_batch", sa.Column("set_aside_at", sa.Double(), nullable=False, server_default="0"))
    op.add_column("lazybridge_batch", sa.Column("unchecked", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("lazybridge_checkpoint", sa.Column("basis", sa.String()))
    op.create_table(
        "lazybridge_dependency",
        sa.Column("batch_id", ID, primary_key=True),
        sa.Column("basis", sa.String(), primary_key=True),
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("run_id", ID, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("seen", sa.String(), nullable=False),
        sa.Column("stamp", sa.String(), nullable=False),
        sqlite_with_rowid=False,
    )


def _change_runs(op: Operations) -> None:
    """What was "waiting" is now "pending". SQLite changes a constraint only with its table, so both copy the table."""
    for index in ("lazybridge_run_position", "lazybridge_run_state"):
        op.drop_index(index)
    states = ("pending", "running", "waiting", "done", "failed", "skipped")
    op.create_table(
        "lazybridge_run_2",
        sa.Column("id", ID, primary_key=True),
        sa.Column("identity", sa.String(), nullable=False, unique=True),
        sa.Column("batch_id", ID, nullable=False),
        sa.Column("input_version", sa.Integer(), nullable=False),
        sa.Column("sample", sa.String()),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("generation", sa.Integer(), nullable=False),
        sa.Column("tallied", sa.Boolean(), nullable=False),
        sa.Column("cause", sa.String()),
        sa.Column("detours", sa.String()),
        sa.Column("result", sa.Text()),
        sa.Column("cells", sa.Text(), nullable=False),
        sa.CheckConstraint(" OR ".join(f"state = '{state}'" for state in states)),
        sqlite_autoincrement=True,
    )
    kept = "id, identity, batch_id, position, generation, tallied, cause, result, cells"
    # No worker is left, so a run that was running starts again from its checkpoints, and needs none of its tickets.
    op.execute(
        f"INSERT INTO lazybridge_run_2 ({kept}, input_version, state) SELECT {kept}, load, "
        "CASE WHEN state IN ('waiting', 'running') THEN 'pending' ELSE state END FROM lazybridge_run"
    )
    if op.get_bind().dialect.name == "postgresql":
        op.execute("SELECT setval('lazybridge_run_2_id_seq', nextval('lazybridge_run_id_seq'))")
    op.drop_table("lazybridge_run")
    op.rename_table("lazybridge_run_2", "lazybridge_run")
    _name_causes(op)
    by_input, detoured = ["batch_id", "input_version"], sa.text("detours IS NOT NULL")
    op.create_index("lazybridge_run_position", "lazybridge_run", [*by_input, "position"])
    op.create_index("lazybridge_run_state", "lazybridge_run", [*by_input, "state", "position"])
    op.create_index(
        "lazybridge_run_detours",
        "lazybridge_run",
        [*by_input, "position"],
        sqlite_where=detoured,
        postgresql_where=detoured,
    )


def _name_causes(op: Operations) -> None:
    connection = op.get_bind()
    failed = connection.execute(sa.text("SELECT id, cause FROM lazybridge_run WHERE cause IS NOT NULL")).all()
    for start in range(0, len(failed), 10_000):
        named = [{"id": id_, "cause": _named_cause(cause)} for id_, cause in failed[start : start + 10_000]]
        connection.execute(sa.text("UPDATE lazybridge_run SET cause = :cause WHERE id = :id"), named)


def _named_cause(listed: str) -> str:
    fields = dict(zip(("stage", "type", "words"), json.loads(listed), strict=True))
    return json.dumps(fields, separators=(",", ":"), ensure_ascii=listed.isascii())


def _replace_tickets(op: Operations) -> None:
    op.drop_table("lazybridge_ticket")
    states = ("held", "parked", "queued", "claimed", "stale")
    op.create_table(
        "lazybridge_ticket",
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("batch_id", ID, nullable=False),
        sa.Column("run_id", ID, nullable=False),
        sa.Column("label", sa.String(), nullable=False),
        sa.Column("queue", sa.String(), nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("worker", sa.String()),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.Column("tries", sa.Text()),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("reserved", sa.Double(), nullable=False),
        sa.Column("deaths", sa.Integer(), nullable=False),
        sa.Column("alone", sa.Boolean(), nullable=False),
        sa.CheckConstraint(" OR ".join(f"state = '{state}'" for state in states)),
        sqlite_with_rowid=False,
    )
    held = sa.text("state = 'held'")
    op.create_index("lazybridge_ticket_batch", "lazybridge_ticket", ["batch_id"])
    op.create_index(
        "lazybridge_ticket_due", "lazybridge_ticket", ["batch_id", "due_at"], sqlite_where=held, postgresql_where=held
    )
    for state in ("parked", "stale"):
        only = sa.text(f"state = '{state}'")
        op.create_index(
            f"lazybridge_ticket_{state}", "lazybridge_ticket", ["batch_id"], sqlite_where=only, postgresql_where=only
        )


def _index_replies(op: Operations) -> None:
    op.add_column("lazybridge_tally", sa.Column("borrowed", sa.Integer(), nullable=False, server_default="0"))
    kinds: dict[str, Any] = {
        "batch_id": ID,
        "request": sa.String(),
        "reply": ID,
        "reply_tokens": sa.Integer(),
        "displaced": sa.String(),
    }
    for name, kind in kinds.items():
        op.add_column("lazybridge_checkpoint", sa.Column(name, kind))
    is_reply = sa.text("request IS NOT NULL")
    for index, columns in (
        ("lazybridge_reply", ["request", "reply"]),
        ("lazybridge_reply_batch", ["batch_id", "request", "reply"]),
        ("lazybridge_reply_run", ["run_id", "request", "id"]),
    ):
        op.create_index(index, "lazybridge_checkpoint", columns, sqlite_where=is_reply, postgresql_where=is_reply)
