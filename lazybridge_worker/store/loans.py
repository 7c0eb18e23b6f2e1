"""Other batches' lines, and the watchers that wait for them.

A watcher is a gathered line with no route, whose submission is another batch's.
"""

from dataclasses import dataclass

from sqlalchemy import bindparam, exists, func, literal_column, null, select

from lazybridge_worker.store.lines import LineHead
from lazybridge_worker.store.sql import Among, Query, Transaction
from lazybridge_worker.store.states import LineState
from lazybridge_worker.store.tables import batches, lines, submissions


@dataclass(slots=True)
class Lent:
    id: int
    submission_id: int | None


@dataclass
class Place:
    """Of the call that borrows."""

    batch_id: int
    run_id: int
    stage: str
    key: str
    request: str


@dataclass(slots=True)
class Watched:
    submission_id: int | None  # None once it is out of reach
    since: float


_c = lines.c
_BATCH, _ASKED = bindparam("batch", type_=_c.batch_id.type), _c.request == bindparam("asked")
_WITH_SUBMISSIONS = select(submissions.c.batch_id)
_LENDERS = select(batches.c.id).where(
    batches.c.id.in_(_WITH_SUBMISSIONS),
    batches.c.id != _BATCH,
    exists().where(_c.batch_id == batches.c.id),
)
_ALIKE = Among(_c.batch_id, "lenders"), _ASKED, _c.max_tokens == bindparam("most"), _c.added_at > bindparam("after")
_LENT = Query(
    Lent, select(lines).where(*_ALIKE, _c.submission_id.is_not(None), _c.state == bindparam("in_state")).limit(1)
)
_IS_WATCHER = (_c.state == literal_column(f"'{LineState.GATHERED}'")) & (_c.route == "")
_WATCHED = select(_c.submission_id, func.min(_c.added_at).label("since")).where(_c.batch_id == _BATCH, _IS_WATCHER)
_ALL_WATCHED = Query(Watched, _WATCHED.group_by(_c.submission_id))
_WATCHERS = select(_c.id).where(_c.batch_id == _BATCH, _IS_WATCHER)
_OF_SUBMISSION = _c.submission_id == bindparam("submission")
_WATCHERS_OF, _TURNED_AWAY = _WATCHERS.where(_OF_SUBMISSION), _WATCHERS.where(_c.submission_id.is_(None))
_IN_USE = select(_c.id).where(_OF_SUBMISSION, _c.state == LineState.ANSWERED, _c.stage.is_not(None)).limit(1)
_TURN_AWAY = lines.update().where(_OF_SUBMISSION, _IS_WATCHER).values(submission_id=null())
_HEAD = Query(LineHead, select(lines).where(_c.stage == bindparam("of_stage"), _c.key == bindparam("of_key"), _ASKED))
_IS_PAID_FOR = (_c.state == LineState.SENT) | (_c.state == LineState.ANSWERED)
_PAID_FOR = select(func.count()).where(Among(_c.batch_id, "lenders"), _ASKED, _IS_PAID_FOR)
_BLANK = dict.fromkeys(["route", "recipe", "label", "evidence", "content"], "") | dict.fromkeys(
    ["max_tokens", "tries", "tokens", "size", "input_cost", "usual_cost", "most_cost"], 0
)


def lenders(tx: Transaction, batch_id: int) -> list[int]:
    """The other batches that have lines."""
    return tx.column(_LENDERS, batch=batch_id)


def alike(tx: Transaction, among: list[int], request: str, tokens: int, after: float, state: LineState) -> Lent | None:
    return tx.row(_LENT, lenders=among, asked=request, most=tokens, after=after, in_state=state.value)


def count_paid_for(tx: Transaction, among: list[int], request: str) -> int:
    return int(tx.value(_PAID_FOR, lenders=among, asked=request))


def take(tx: Transaction, lent: Lent, place: Place) -> LineHead | None:
    tx.update(lines, [{"id": lent.id, **vars(place), "submission_id": None}])
    return tx.row(_HEAD, of_stage=place.stage, of_key=place.key, asked=place.request)


def watch(tx: Transaction, lent: Lent, place: Place) -> LineHead | None:
    own = {"state": LineState.GATHERED.value, "submission_id": lent.submission_id, "added_at": tx.now}
    tx.insert(lines, [{**_BLANK, **vars(place), **own, "rounds": 1, "calls": 1}])
    return tx.row(_HEAD, of_stage=place.stage, of_key=place.key, asked=place.request)


def watched(tx: Transaction, batch_id: int) -> list[Watched]:
    return tx.rows(_ALL_WATCHED, batch=batch_id)


def watchers(tx: Transaction, batch_id: int, submission_id: int | None) -> list[int]:
    if submission_id is None:
        return tx.column(_TURNED_AWAY, batch=batch_id)
    return tx.column(_WATCHERS_OF, batch=batch_id, submission=submission_id)


def is_in_use(tx: Transaction, submission_id: int) -> bool:
    """Whether its sender has yet to take some of its answers."""
    return tx.value(_IN_USE, submission=submission_id) is not None


def turn_away(tx: Transaction, submission_id: int) -> None:
    tx.run(_TURN_AWAY, submission=submission_id)
