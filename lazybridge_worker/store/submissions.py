"""Submissions, which are the providers' batches as we know them, and the routes that they go by."""

from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import bindparam, func, select

from lazybridge_worker.store.sql import Among, Query, Transaction
from lazybridge_worker.store.states import BatchState, SubmissionState
from lazybridge_worker.store.tables import batches, routes, submissions


@dataclass
class Submission:
    """`SubmissionTable` explains the columns."""

    id: int
    batch_id: int
    route: str
    token: str
    lines: int
    tokens: int
    rounds: int
    promised: float
    sealed_at: float
    moved_at: float
    due_at: float | None
    state: SubmissionState = SubmissionState.SEALED
    worker: str | None = None
    provider_id: str | None = None
    stopped_at: float | None = None
    troubled_at: float | None = None
    answered: int = 0
    saved: float = 0

    @property
    def has_ended(self) -> bool:
        return self.state in (SubmissionState.COLLECTED, SubmissionState.RETURNED)


@dataclass
class RouteRow:
    batch_id: int
    name: str
    destination: str
    room: str = "{}"


@dataclass(slots=True)
class Saving:
    calls: int | None
    dollars: float | None


_c = submissions.c
_ALL, _OF_BATCH, _IS_OPEN = select(submissions), _c.batch_id == bindparam("batch"), _c.due_at.is_not(None)
_GET = Query(Submission, _ALL.where(_c.id == bindparam("submission")))
_OPEN = Query(Submission, _ALL.where(_OF_BATCH, _IS_OPEN).order_by(_c.id))
_ID_OF_TOKEN = select(_c.id).where(_OF_BATCH, _IS_OPEN, _c.token == bindparam("of_token"))
_PROVIDER_IDS = select(_c.provider_id).where(_c.route == bindparam("of_route"), _c.provider_id.is_not(None))
_SUMS = func.sum(_c.answered).label("calls"), func.sum(_c.saved).label("dollars")
_SAVING = Query(Saving, select(*_SUMS).where(_OF_BATCH))
_HURRY = submissions.update().where(_OF_BATCH, _IS_OPEN).values(due_at=bindparam("now"))
_TO_TEND = select(batches.c.id, batches.c.owner).where(
    batches.c.deadline.is_not(None),
    Among(batches.c.flow, "flows"),
    (batches.c.state == BatchState.ACTIVE) | batches.c.id.in_(select(_c.batch_id).where(_IS_OPEN)),
)
_ROUTES = Query(RouteRow, select(routes).where(routes.c.batch_id == bindparam("batch")))
_SET_ROOM = routes.update().where(routes.c.batch_id == bindparam("batch"), routes.c.name == bindparam("of_route"))
_SET_ROOM = _SET_ROOM.values(room=bindparam("new"))


def add(tx: Transaction, new: Submission) -> None:
    """It is given its id."""
    tx.insert(submissions, [{name: value for name, value in vars(new).items() if name != "id"}])
    new.id = tx.value(_ID_OF_TOKEN, batch=new.batch_id, of_token=new.token)


def get(tx: Transaction, submission_id: int) -> Submission | None:
    return tx.row(_GET, submission=submission_id)


def save(tx: Transaction, changed: Iterable[Submission]) -> None:
    tx.update(submissions, [vars(each) for each in changed])


def still_open(tx: Transaction, batch_id: int) -> list[Submission]:
    """Those with anything left to do, if only deleting their files."""
    return tx.rows(_OPEN, batch=batch_id)


def provider_ids(tx: Transaction, route: str) -> list[str]:
    """Of any batch's submissions by that route. Another server's ids could be the same as this one's."""
    return tx.column(_PROVIDER_IDS, of_route=route)


def saving(tx: Transaction, batch_id: int) -> Saving:
    return tx.rows(_SAVING, batch=batch_id)[0]


def hurry(tx: Transaction, batch_id: int) -> None:
    tx.run(_HURRY, batch=batch_id, now=tx.now)


def batches_to_tend(tx: Transaction, flows: Iterable[str]) -> dict[int, str]:
    """With their owners."""
    return tx.mapping(_TO_TEND, flows=list(flows))


def add_routes(tx: Transaction, added: Iterable[RouteRow]) -> None:
    tx.insert(routes, [vars(route) for route in added], "batch_id name")


def routes_of(tx: Transaction, batch_id: int) -> dict[str, RouteRow]:
    return {route.name: route for route in tx.rows(_ROUTES, batch=batch_id)}


def set_room(tx: Transaction, route: RouteRow) -> None:
    tx.run(_SET_ROOM, batch=route.batch_id, of_route=route.name, new=route.room)
