"""The schema. Text from users and models is kept as JSON, which spells NUL and lone surrogates in any database."""

from enum import StrEnum
from typing import Any

from sqlalchemy import (
    BigInteger,
    CheckConstraint,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    literal_column,
    text,
)
from sqlalchemy.orm import registry
from sqlmodel import Field, SQLModel

from lazybridge_worker.store.states import BatchState, LineState, RunState, SubmissionState, TicketState

metadata = MetaData()
Id: Any = BigInteger().with_variant(Integer, "sqlite")
NEVER_REUSE_IDS = {"sqlite_autoincrement": True}


def only_where(condition: str) -> dict[str, Any]:
    """postgres.py passes it on to its own dialect, which naming here would import in every process."""
    return {"sqlite_where": text(condition)}


def one_of(states: type[StrEnum]) -> CheckConstraint:
    return CheckConstraint(" OR ".join(f"state = '{state}'" for state in states))


class Model(SQLModel, registry=registry(metadata=metadata)):
    """Keeps these tables out of the metadata that users' own SQLModel classes share."""

    model_config = SQLModel.model_config | {"defer_build": True}  # no instance is ever made or validated


class IdentityTable(Model, table=True):
    __tablename__ = "lazybridge_identity"

    id: str = Field(primary_key=True)


class BatchTable(Model, table=True):
    __tablename__ = "lazybridge_batch"
    __table_args__ = (Index("lazybridge_batch_state", "state"), one_of(BatchState), NEVER_REUSE_IDS)

    id: int = Field(primary_key=True, sa_type=Id)
    name: str = Field(unique=True)
    submitted: bool  # one task from `submit`, not rows
    pipeline: str
    flow: str  # the hash of the flow that its runs follow
    owner: str  # names the command or program whose own workers do it; empty if it is left to a fleet
    sample: str  # part of every row's identity; `fresh` draws another
    spec: str = Field(sa_type=Text)  # JSON: columns, step labels, and how the command line started it
    digest: str  # of the rows
    input_version: int  # raised when the rows change; runs of earlier versions are kept only for their checkpoints
    total: int
    loaded: int  # rows stored so far
    row_limit: int | None  # only so many of its first rows are to run
    reuse_below: int = Field(sa_type=Id)  # checkpoints with lower ids were made before the last edit
    replies_after: int = Field(sa_type=Id)  # it was run afresh then, and takes no earlier reply from other batches
    set_aside_at: float = Field(sa_type=Double)  # when checkpoints were last found stale, or to be redone
    unchecked: bool  # it starts nothing until a fleet's worker has looked for stale checkpoints
    state: str
    reason: str  # JSON: why it is paused
    concurrency: int
    rpm: float | None = Field(sa_type=Double)
    tpm: float | None = Field(sa_type=Double)
    max_cost: float | None = Field(sa_type=Double)
    spent: float = Field(sa_type=Double)
    reserved: float = Field(sa_type=Double)  # for calls in flight; this and the next four sum up its tickets
    tickets_out: int  # queued, claimed or stale
    tickets_held: int
    tickets_parked: int
    tickets_stale: int
    waits: int
    deadline: str | None = Field(sa_type=Text)  # JSON; null unless it has ever had one
    handed_over: int  # stages that wait for a provider's batch API
    promised: float = Field(sa_type=Double)  # of the budget, to its submissions
    evidence: str = Field(sa_type=Text)  # JSON: what each stage's calls have cost, and how its server has answered
    finished: int  # runs since `started_at`
    watched: bool  # someone is streaming it
    started_at: float = Field(sa_type=Double)
    updated_at: float = Field(sa_type=Double)


class RunTable(Model, table=True):
    __tablename__ = "lazybridge_run"
    __table_args__ = (
        Index("lazybridge_run_position", "batch_id", "input_version", "position", **only_where("position != -1")),
        Index("lazybridge_run_state", "batch_id", "input_version", "state", "position"),
        Index("lazybridge_run_detours", "batch_id", "input_version", "position", **only_where("detours IS NOT NULL")),
        one_of(RunState),
        NEVER_REUSE_IDS,
    )

    id: int = Field(primary_key=True, sa_type=Id)
    identity: str = Field(unique=True)
    batch_id: int = Field(sa_type=Id)
    input_version: int
    sample: str | None  # in its checkpoints' keys, once this row alone has been run afresh
    position: int
    state: str
    generation: int  # raised each time it starts; part of each ticket's id, so old messages match nothing
    tallied: bool  # its reused calls and rejections are in the tallies
    cause: str | None  # JSON: what its latest error is grouped by
    detours: str | None  # JSON: the faults that its answer was reached past
    result: str | None = Field(sa_type=Text)  # JSON that refers to checkpoints
    cells: str = Field(sa_type=Text)  # JSON: the row's own columns


class TicketTable(Model, table=True):
    __tablename__ = "lazybridge_ticket"
    __table_args__ = (
        Index("lazybridge_ticket_batch", "batch_id"),
        Index("lazybridge_ticket_due", "batch_id", "due_at", **only_where("state = 'held'")),
        Index("lazybridge_ticket_parked", "batch_id", **only_where("state = 'parked'")),
        Index("lazybridge_ticket_stale", "batch_id", **only_where("state = 'stale'")),
        one_of(TicketState),
        {"sqlite_with_rowid": False},
    )

    id: str = Field(primary_key=True)  # KEY-GENERATION; also the Celery task's id
    batch_id: int = Field(sa_type=Id)
    run_id: int = Field(sa_type=Id)
    label: str
    queue: str
    state: str
    worker: str | None
    due_at: float = Field(sa_type=Double)  # held: not before this; queued: when it was sent
    tries: str | None = Field(sa_type=Text)  # JSON: its failed tries, and the refusal that it is parked for
    seconds: float = Field(sa_type=Double)  # of its timeout, used up by those tries
    reserved: float = Field(sa_type=Double)  # of the budget
    deaths: int  # of workers that had claimed it
    alone: bool  # no other user code is running beside it


class WaitTable(Model, table=True):
    __tablename__ = "lazybridge_wait"
    __table_args__ = (
        Index("lazybridge_wait_run", "batch_id", "run_id"),
        Index("lazybridge_wait_due", "batch_id", "due_at", **only_where("due_at IS NOT NULL")),
    )

    key: str = Field(primary_key=True)  # of the checkpoint that the call will have
    batch_id: int = Field(sa_type=Id)
    run_id: int = Field(sa_type=Id)
    label: str
    reason: str = Field(sa_type=Text)  # JSON
    parent: str | None  # the key of the stage that the call is inside
    queue: str  # that stage's
    since: float = Field(sa_type=Double)
    due_at: float | None = Field(sa_type=Double)  # when it times out
    for_person: bool  # otherwise a function raised PlanPaused
    draft: str = Field(sa_type=Text)  # JSON: what the person is to see


class WaitCountTable(Model, table=True):
    __tablename__ = "lazybridge_wait_count"

    batch_id: int = Field(primary_key=True, sa_type=Id)
    label: str = Field(primary_key=True)
    for_person: bool = Field(primary_key=True)
    rows: int
    reason: str = Field(sa_type=Text)  # JSON: one of theirs


class HandoverTable(Model, table=True):
    __tablename__ = "lazybridge_handover"
    __table_args__ = (
        Index("lazybridge_handover_batch", "batch_id", "label"),
        Index("lazybridge_handover_ready", "batch_id", "run_id", **only_where("ready = 1")),
    )

    key: str = Field(primary_key=True)  # of its stage's checkpoint
    batch_id: int = Field(sa_type=Id)
    run_id: int = Field(sa_type=Id)
    label: str
    ticket: str = Field(sa_type=Text)  # JSON: the one that it will have again
    ready: int  # 1 once a line of its stage has come back


class LineTable(Model, table=True):
    __tablename__ = "lazybridge_line"
    __table_args__ = (
        Index("lazybridge_line_batch", "batch_id", "request", "state"),
        Index("lazybridge_line_stage", "stage", **only_where("stage IS NOT NULL")),
        Index("lazybridge_line_spare", "batch_id", "request", "run_id", **only_where("stage IS NULL")),
        Index("lazybridge_line_gathered", "batch_id", "route", "id", **only_where("state = 'gathered'")),
        Index("lazybridge_line_submission", "submission_id", "id", **only_where("submission_id IS NOT NULL")),
        one_of(LineState),
        NEVER_REUSE_IDS,
    )

    id: int = Field(primary_key=True, sa_type=Id)
    batch_id: int = Field(sa_type=Id)
    run_id: int = Field(sa_type=Id)
    key: str  # of its call
    stage: str | None  # the key of the stage that wants it. After an edit it is spare, for any call that asks the same.
    request: str  # as in a checkpoint
    max_tokens: int = Field(sa_type=Id)
    route: str
    recipe: str  # names the stage that can spell its request
    label: str  # that it is billed to
    evidence: str  # the name of its stage's
    state: str
    submission_id: int | None = Field(sa_type=Id)
    tries: int  # submissions that ended without its answer
    rounds: int  # of calls that its row is likely to need, from this one on
    calls: float = Field(sa_type=Double)  # in those rounds
    tokens: int = Field(sa_type=Id)  # of input; this and the next four are estimates
    size: int = Field(sa_type=Id)
    input_cost: float = Field(sa_type=Double)
    usual_cost: float = Field(sa_type=Double)
    most_cost: float | None = Field(sa_type=Double)
    added_at: float = Field(sa_type=Double)
    content: str = Field(sa_type=Text)  # JSON: its prompt, and then the provider's result


class RouteTable(Model, table=True):
    __tablename__ = "lazybridge_route"

    batch_id: int = Field(primary_key=True, sa_type=Id)
    name: str = Field(primary_key=True)  # a digest of its destination
    destination: str = Field(sa_type=Text)  # JSON: a model on a server, with no secret
    room: str = Field(sa_type=Text)  # JSON: what has been learned of its limits


class SubmissionTable(Model, table=True):
    __tablename__ = "lazybridge_submission"
    __table_args__ = (
        Index("lazybridge_submission_batch", "batch_id"),
        Index("lazybridge_submission_open", "batch_id", **only_where("due_at IS NOT NULL")),
        one_of(SubmissionState),
        NEVER_REUSE_IDS,
    )

    id: int = Field(primary_key=True, sa_type=Id)
    batch_id: int = Field(sa_type=Id)
    route: str
    token: str  # what the provider's batch is recognised by
    state: str
    lines: int
    tokens: int = Field(sa_type=Id)
    rounds: int  # the most of its lines'
    promised: float = Field(sa_type=Double)  # of the budget
    sealed_at: float = Field(sa_type=Double)
    moved_at: float = Field(sa_type=Double)
    due_at: float | None = Field(sa_type=Double)  # its next step; null once its files are deleted
    worker: str | None  # that is taking that step
    provider_id: str | None
    stopped_at: float | None = Field(sa_type=Double)  # when it was first to be cancelled
    troubled_at: float | None = Field(sa_type=Double)  # since when it is in doubt, or its steps have failed
    answered: int
    saved: float = Field(sa_type=Double)  # against live prices


class CheckpointTable(Model, table=True):
    __tablename__ = "lazybridge_checkpoint"
    __table_args__ = (
        Index("lazybridge_checkpoint_run", "run_id", "id"),
        Index("lazybridge_reply", "request", "reply", **only_where("request IS NOT NULL")),
        Index("lazybridge_reply_batch", "batch_id", "request", "reply", **only_where("request IS NOT NULL")),
        Index("lazybridge_reply_run", "run_id", "request", "id", **only_where("request IS NOT NULL")),
        NEVER_REUSE_IDS,
    )

    id: int = Field(primary_key=True, sa_type=Id)
    key: str = Field(unique=True)  # a void one, kept only for its cost, has "~" and more after its key
    run_id: int = Field(sa_type=Id)
    parent: str | None  # the key of the stage that this call was made inside
    label: str
    attempt: str  # tells a commit that is repeated from a call that was
    tries: int
    basis: str | None  # what it depended on is kept under this
    paid: str | None  # JSON: the usage of this call alone
    input: str = Field(sa_type=Text)  # JSON: a reference to earlier text, or an excerpt
    outcome: str = Field(sa_type=Text)
    batch_id: int | None = Field(sa_type=Id)  # this and the next three are set for a model's reply to a batch's row
    request: str | None  # a digest of the server and of what the model saw
    reply: int | None = Field(sa_type=Id)  # the same in every copy of one reply, and higher for a later one
    reply_tokens: int | None  # the least max_tokens that it serves; null once it has been set aside
    displaced: str | None  # the key that it took its reply from, in the same run


class DependencyTable(Model, table=True):
    __tablename__ = "lazybridge_dependency"
    __table_args__ = ({"sqlite_with_rowid": False},)

    batch_id: int = Field(primary_key=True, sa_type=Id)
    basis: str = Field(primary_key=True)  # a digest of a stage, and of the values that it reached or its server
    id: str = Field(primary_key=True)  # its run, and a digest of the rest
    run_id: int = Field(sa_type=Id)  # 0 unless only that row depends on it
    name: str = Field(sa_type=Text)  # JSON: a file's path, a variable's name
    seen: str  # a digest of how it looked
    stamp: str


class TallyTable(Model, table=True):
    __tablename__ = "lazybridge_tally"

    batch_id: int = Field(primary_key=True, sa_type=Id)
    label: str = Field(primary_key=True)
    made: int  # this and the next five count from the last edit
    reused: int
    borrowed: int  # replies taken from other batches
    calls_used: int  # replies from models behind those
    rejections: int
    seconds: float = Field(sa_type=Double)
    calls: int  # this and the rest are the whole bill
    unpriced: int
    input_tokens: int = Field(sa_type=Id)
    output_tokens: int = Field(sa_type=Id)
    cost_usd: float = Field(sa_type=Double)


class WorkerTable(Model, table=True):
    __tablename__ = "lazybridge_worker"

    id: str = Field(primary_key=True)
    serves: str = Field(sa_type=Text)  # JSON: its flows' queues, and its owner
    seen_at: float = Field(sa_type=Double)


class EntryTable(Model, table=True):
    __tablename__ = "lazybridge_entry"

    key: str = Field(primary_key=True)
    value: str = Field(sa_type=Text)


class FileTable(Model, table=True):
    __tablename__ = "lazybridge_file"

    digest: str = Field(primary_key=True)  # SHA-256
    content: bytes | None = Field(sa_type=LargeBinary)  # null only inside the transaction that adds it


class FileUseTable(Model, table=True):
    __tablename__ = "lazybridge_file_use"
    __table_args__ = (Index("lazybridge_file_use_digest", "digest"),)

    batch_id: int = Field(primary_key=True, sa_type=Id)
    digest: str = Field(primary_key=True)


def _table(model: Any) -> Table:
    return metadata.tables[str(model.__tablename__)]


identities, batches, runs, tickets = map(_table, (IdentityTable, BatchTable, RunTable, TicketTable))
waits, checkpoints, tallies = map(_table, (WaitTable, CheckpointTable, TallyTable))
workers, entries, dependencies = map(_table, (WorkerTable, EntryTable, DependencyTable))
files, file_uses = map(_table, (FileTable, FileUseTable))
handovers, lines, routes, submissions = map(_table, (HandoverTable, LineTable, RouteTable, SubmissionTable))
wait_counts = _table(WaitCountTable)

# True of every run, but only a query that says so may use the index of positions. Otherwise PostgreSQL often takes it
# for those that ask for a state, and reads all the finished rows to find the next pending one.
BY_POSITION = runs.c.position != literal_column("-1")
