"""The schema. Text from users and models is kept as JSON, which spells NUL and lone surrogates in any database."""

from enum import StrEnum
from typing import Any

from sqlalchemy import BigInteger, CheckConstraint, Double, Index, Integer, MetaData, Table, Text
from sqlalchemy.orm import registry
from sqlmodel import Field, SQLModel

metadata = MetaData()
Id: Any = BigInteger().with_variant(Integer, "sqlite")
NEVER_REUSE_IDS = {"sqlite_autoincrement": True}


class BatchState(StrEnum):
    ACTIVE = "active"  # → paused, cancelled, finished
    PAUSED = "paused"  # → active when started again; finished if the calls in flight were its last
    CANCELLED = "cancelled"  # → active when started again
    FINISHED = "finished"  # → active when started again with failed rows or with changes


class RunState(StrEnum):
    WAITING = "waiting"  # → running once there is room; done or failed at once if checkpoints settle it
    RUNNING = "running"  # → done, failed; waiting after an edit or a cancel
    DONE = "done"  # → waiting after an edit
    FAILED = "failed"  # → waiting when the batch is started again


class TicketState(StrEnum):
    HELD = "held"  # in the store only → queued, once it is due and there is room
    QUEUED = "queued"  # a message was sent → claimed; held if the message is lost or the batch paused
    CLAIMED = "claimed"  # → deleted by its commit; held after a fault or its worker's death; stale after an edit
    STALE = "stale"  # still running for a superseded run → deleted, advancing nothing


def one_of(states: type[StrEnum]) -> CheckConstraint:
    return CheckConstraint(" OR ".join(f"state = '{state}'" for state in states))


class Model(SQLModel, registry=registry(metadata=metadata)):
    """Keeps these tables out of the metadata that users' own SQLModel classes share."""


class Identity(Model, table=True):
    __tablename__ = "lazybridge_identity"

    id: str = Field(primary_key=True)


class Batch(Model, table=True):
    __tablename__ = "lazybridge_batch"
    __table_args__ = (Index("lazybridge_batch_state", "state"), one_of(BatchState), NEVER_REUSE_IDS)

    id: int = Field(primary_key=True, sa_type=Id)
    name: str = Field(unique=True)
    submitted: bool  # one task from `submit`, not rows
    pipeline: str
    flow: str  # the hash of the flow that its runs follow
    sample: str  # part of every row's identity; `fresh` draws another
    spec: str = Field(sa_type=Text)  # JSON: columns, step labels, and how the command line started it
    digest: str  # of the rows
    load: int  # raised when the rows change; runs of earlier loads are kept only for their checkpoints
    total: int
    loaded: int
    reuse_below: int = Field(sa_type=Id)  # checkpoints with lower ids were made before the last edit
    state: str
    reason: str  # JSON: why it is paused
    concurrency: int
    rpm: float | None = Field(sa_type=Double)
    tpm: float | None = Field(sa_type=Double)
    max_cost: float | None = Field(sa_type=Double)
    spent: float = Field(sa_type=Double)
    dearest: float = Field(sa_type=Double)  # the most that one call has cost since the last edit
    paid_calls: int  # since the last edit
    finished: int  # runs since `started_at`
    watched: bool  # someone is streaming it
    started_at: float = Field(sa_type=Double)
    updated_at: float = Field(sa_type=Double)


class Run(Model, table=True):
    __tablename__ = "lazybridge_run"
    __table_args__ = (
        Index("lazybridge_run_position", "batch_id", "load", "position"),
        Index("lazybridge_run_state", "batch_id", "load", "state", "position"),
        one_of(RunState),
        NEVER_REUSE_IDS,
    )

    id: int = Field(primary_key=True, sa_type=Id)
    identity: str = Field(unique=True)
    batch_id: int = Field(sa_type=Id)
    load: int
    position: int
    state: str
    generation: int  # raised each time it starts; part of each ticket's id, so old messages match nothing
    tallied: bool  # its reused calls and rejections are in the tallies
    cause: str | None  # JSON: what its error is grouped by
    result: str | None = Field(sa_type=Text)  # JSON that refers to checkpoints
    cells: str = Field(sa_type=Text)  # JSON: the row's own columns


class Ticket(Model, table=True):
    __tablename__ = "lazybridge_ticket"
    __table_args__ = (Index("lazybridge_ticket_batch", "batch_id"), one_of(TicketState), {"sqlite_with_rowid": False})

    id: str = Field(primary_key=True)  # KEY-GENERATION; also the Celery task's id
    batch_id: int = Field(sa_type=Id)
    run_id: int = Field(sa_type=Id)
    label: str
    queue: str
    state: str
    worker: str | None
    due_at: float = Field(sa_type=Double)  # held: not before this; queued: when it was sent
    tries: int  # passing faults in a row
    deaths: int  # of workers that had claimed it
    alone: bool  # no other user code is running beside it


class Checkpoint(Model, table=True):
    __tablename__ = "lazybridge_checkpoint"
    __table_args__ = (Index("lazybridge_checkpoint_run", "run_id", "id"), NEVER_REUSE_IDS)

    id: int = Field(primary_key=True, sa_type=Id)
    key: str = Field(unique=True)  # a void one, kept only for its cost, has "~" and more after its key
    run_id: int = Field(sa_type=Id)
    parent: str | None  # the key of the stage that this call was made inside
    label: str
    attempt: str  # tells a commit that is repeated from a call that was
    tries: int
    paid: str | None  # JSON: the usage of this call alone
    input: str = Field(sa_type=Text)  # JSON: a reference to earlier text, or an excerpt
    outcome: str = Field(sa_type=Text)


class Tally(Model, table=True):
    __tablename__ = "lazybridge_tally"

    batch_id: int = Field(primary_key=True, sa_type=Id)
    label: str = Field(primary_key=True)
    made: int  # this and the next four count from the last edit
    reused: int
    calls_used: int  # replies from models behind those
    rejections: int
    seconds: float = Field(sa_type=Double)
    calls: int  # this and the rest are the whole bill
    unpriced: int
    input_tokens: int = Field(sa_type=Id)
    output_tokens: int = Field(sa_type=Id)
    cost_usd: float = Field(sa_type=Double)


class Worker(Model, table=True):
    __tablename__ = "lazybridge_worker"

    id: str = Field(primary_key=True)
    serves: str = Field(sa_type=Text)  # JSON: [flow, queue] pairs, and the only batches that it tends
    seen_at: float = Field(sa_type=Double)


class Entry(Model, table=True):
    __tablename__ = "lazybridge_entry"

    key: str = Field(primary_key=True)
    value: str = Field(sa_type=Text)


def _table(model: Any) -> Table:
    return metadata.tables[str(model.__tablename__)]


identities, batches, runs, tickets, checkpoints = map(_table, (Identity, Batch, Run, Ticket, Checkpoint))
tallies, workers, entries = map(_table, (Tally, Worker, Entry))
