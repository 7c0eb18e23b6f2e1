"""Lines: model calls on their way through a provider's batch API. `LineTable` explains the columns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, func, literal_column, null, select

from lazybridge_worker.store.sql import Among, Query, Transaction
from lazybridge_worker.store.states import LineState
from lazybridge_worker.store.tables import lines


@dataclass
class NewLine:
    key: str
    request: str
    max_tokens: int
    route: str
    recipe: str
    label: str
    evidence: str
    rounds: int
    calls: float
    tokens: int
    size: int
    input_cost: float
    usual_cost: float
    most_cost: float | None
    content: str


@dataclass(slots=True)
class LineHead:
    id: int
    key: str
    stage: str | None
    request: str
    max_tokens: int
    state: LineState
    added_at: float

    @property
    def is_back(self) -> bool:
        return self.state not in (LineState.GATHERED, LineState.SENT)


@dataclass(slots=True)
class GatheredLine:
    id: int
    recipe: str
    evidence: str
    rounds: int
    calls: float
    tokens: int
    size: int
    input_cost: float
    usual_cost: float
    most_cost: float | None
    added_at: float


@dataclass(slots=True)
class SentLine:
    id: int
    stage: str | None
    recipe: str
    label: str
    evidence: str
    state: LineState
    tries: int
    size: int


@dataclass(slots=True)
class Outstanding:
    """Sums over the lines that are wanted. They are null if there are none."""

    rounds: int | None
    calls: float | None
    tokens: float | None


_c = lines.c
_ALL, _IDS, _OF_BATCH = select(lines), Among(_c.id, "ids"), _c.batch_id == bindparam("batch")
_LIMIT, _IS_WANTED = bindparam("limit", type_=_c.tries.type), _c.stage.is_not(None)
_IS_GATHERED = _c.state == literal_column(f"'{LineState.GATHERED}'")  # spelled out, for its partial index
_SPARE = _ALL.where(_OF_BATCH, _c.stage.is_(None))
_ALIKE = _SPARE.where(_c.request == bindparam("asked"))
_OF_STAGES = Query(LineHead, _ALL.where(Among(_c.stage, "stages"), _IS_WANTED))
_ANY_SPARE = Query(LineHead, _SPARE.limit(1))
_SPARE_OF_RUN = Query(LineHead, _ALIKE.where(_c.run_id == bindparam("run")).limit(1))
_SPARE_OF_ANY = Query(LineHead, _ALIKE.limit(1))
_IS_ANSWERED = _c.state == LineState.ANSWERED
_ANSWERED_OF_RUN = Query(LineHead, _SPARE_OF_RUN.statement.where(_IS_ANSWERED))
_RUNS_WITH_ANSWERS = select(_c.run_id).where(_OF_BATCH, _IS_ANSWERED).distinct()
_ON_ROUTE = _ALL.where(_OF_BATCH, _IS_GATHERED, _c.route == bindparam("of_route"))
_GATHERED = Query(GatheredLine, _ON_ROUTE.order_by(_c.id).limit(_LIMIT))
_FURTHEST = Query(GatheredLine, _GATHERED.statement.where(_c.calls <= bindparam("most")))
_FEWEST_CALLS = select(func.min(_c.calls)).where(_OF_BATCH, _IS_GATHERED, _c.route != "")
_GATHERED_BEYOND = _ON_ROUTE.with_only_columns(_c.id).order_by(_c.id).limit(1).offset(bindparam("count"))
_SUBMITTED = _ALL.where(_c.submission_id == bindparam("submission"))
_OF_SUBMISSION = Query(SentLine, _SUBMITTED.where(~_IS_GATHERED).order_by(_c.id))  # not its watchers
_WANTED_OF_SUBMISSION = Query(SentLine, _SUBMITTED.where(_IS_WANTED).limit(1))
_BY_IDS = Query(SentLine, _ALL.where(_IDS))
_CONTENTS = select(_c.id, _c.content).where(_IDS)
_SUMS = func.max(_c.rounds).label("rounds"), func.sum(_c.calls).label("calls")
_TOKENS = func.sum(_c.tokens * _c.calls).label("tokens")
_OUTSTANDING = Query(Outstanding, select(*_SUMS, _TOKENS).where(_OF_BATCH, _IS_WANTED))
_SEAL = lines.update().where(_IDS).values(state=LineState.SENT, submission_id=bindparam("submission"))
_LEAVE = lines.update().where(_IDS).values(state=bindparam("new"), submission_id=null())
_LEAVE_AFTER = _LEAVE.values(tries=_c.tries + bindparam("tried", type_=_c.tries.type))
_DELETE = lines.delete().where(_IDS)
_DROP_UNPAID = lines.delete().where(_OF_BATCH, _c.state != LineState.SENT, _c.state != LineState.ANSWERED)
_DISOWN = lines.update().where(_OF_BATCH, _IS_WANTED).values(stage=null())
_WITHDRAW = lines.update().where(_OF_BATCH).values(request="")


def add(tx: Transaction, added: Iterable[tuple[NewLine, int, int, str]]) -> None:
    """Each comes with its batch, its run and its stage."""
    fixed = {"state": LineState.GATHERED.value, "tries": 0, "added_at": tx.now}
    rows = [{**vars(line), **fixed, "batch_id": batch, "run_id": run, "stage": key} for line, batch, run, key in added]
    tx.insert(lines, rows)


def of_stages(tx: Transaction, stages: Iterable[str]) -> list[LineHead]:
    return tx.rows(_OF_STAGES, stages=list(stages))


def any_spare(tx: Transaction, batch_id: int) -> bool:
    return bool(tx.row(_ANY_SPARE, batch=batch_id))


def adopt_spare(tx: Transaction, batch_id: int, run_id: int, stage: str, key: str, request: str) -> LineHead | None:
    """A call prefers the line that its own row had."""
    asked: dict[str, Any] = {"batch": batch_id, "asked": request}
    if line := tx.row(_SPARE_OF_RUN, **asked, run=run_id) or tx.row(_SPARE_OF_ANY, **asked):
        line.stage, line.key = stage, key
        tx.update(lines, [{"id": line.id, "run_id": run_id, "stage": stage, "key": key}])
    return line


def runs_with_answers(tx: Transaction, batch_id: int) -> list[int]:
    return tx.column(_RUNS_WITH_ANSWERS, batch=batch_id)


def answered_of_run(tx: Transaction, batch_id: int, run_id: int, request: str) -> LineHead | None:
    """A spare one."""
    return tx.row(_ANSWERED_OF_RUN, batch=batch_id, run=run_id, asked=request)


def contents(tx: Transaction, ids: list[int]) -> dict[int, str]:
    return tx.mapping(_CONTENTS, ids=ids) if ids else {}


def gathered(
    tx: Transaction, batch_id: int, route: str, limit: int, most_calls: float | None = None
) -> list[GatheredLine]:
    """The oldest first."""
    if most_calls is None:
        return tx.rows(_GATHERED, batch=batch_id, of_route=route, limit=limit)
    return tx.rows(_FURTHEST, batch=batch_id, of_route=route, limit=limit, most=most_calls)


def fewest_calls(tx: Transaction, batch_id: int) -> float | None:
    """That a row with a gathered line is likely to need still."""
    fewest: float | None = tx.value(_FEWEST_CALLS, batch=batch_id)
    return fewest


def more_gathered_than(tx: Transaction, batch_id: int, route: str, count: int) -> bool:
    return tx.value(_GATHERED_BEYOND, batch=batch_id, of_route=route, count=count) is not None


def get(tx: Transaction, ids: list[int]) -> list[SentLine]:
    return tx.rows(_BY_IDS, ids=ids)


def of_submission(tx: Transaction, submission_id: int) -> list[SentLine]:
    return tx.rows(_OF_SUBMISSION, submission=submission_id)


def one_wanted(tx: Transaction, submission_id: int) -> SentLine | None:
    return tx.row(_WANTED_OF_SUBMISSION, submission=submission_id)


def outstanding(tx: Transaction, batch_id: int) -> Outstanding:
    return tx.rows(_OUTSTANDING, batch=batch_id)[0]


def seal(tx: Transaction, ids: list[int], submission_id: int) -> None:
    tx.run(_SEAL, ids=ids, submission=submission_id)


def answer(tx: Transaction, results: Mapping[int, str]) -> None:
    tx.update(lines, [{"id": id_, "state": LineState.ANSWERED.value, "content": data} for id_, data in results.items()])


def set_content(tx: Transaction, line_id: int, content: str) -> None:
    tx.update(lines, [{"id": line_id, "content": content}])


def move(tx: Transaction, ids: list[int], state: LineState, tried: bool = False) -> None:
    """They leave their submission, if they are in one."""
    if ids:
        tx.run(_LEAVE_AFTER, ids=ids, new=state.value, tried=int(tried))


def delete(tx: Transaction, ids: list[int]) -> None:
    if ids:
        tx.run(_DELETE, ids=ids)


def make_spare(tx: Transaction, batch_id: int) -> None:
    """Only those that are paid for, or may be, are kept."""
    tx.run(_DROP_UNPAID, batch=batch_id)
    tx.run(_DISOWN, batch=batch_id)


def withdraw(tx: Transaction, batch_id: int) -> None:
    """No call is to take them."""
    tx.run(_WITHDRAW, batch=batch_id)
