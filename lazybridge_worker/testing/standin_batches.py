"""The life of a batch at the stand-in provider, whichever vendor's it is."""

import asyncio
import random
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from email.utils import formatdate
from typing import Any, Literal, NamedTuple, get_args

from lazybridge_worker.errors import UsageError
from lazybridge_worker.testing.standin_dialects import Json
from lazybridge_worker.testing.standin_http import Response, error

Cut = Literal["connection", "inside a line", "between lines"]

TICK_SECONDS = 0.01
LINES_AT_A_TIME = 500  # between which other requests are answered
MOVES = {  # before the provider acts on a request, and after it has but before it says so
    "upload": ("uploading", "uploaded"),
    "create": ("creating", "created"),
    "list": ("listing", "listed"),
    "poll": ("polling", "polled"),
    "cancel": ("cancelling", "cancelled"),
    "download": ("downloading", "downloaded"),
    "delete": ("deleting", "deleted"),
}


@dataclass(frozen=True)
class BatchBehaviour:
    """A change applies to the batches that are running too. A number of "next" requests counts down."""

    offered: bool = True  # False is a gateway that has no such paths
    seconds: float = 0  # before a batch's lines are run, and billed
    finishes: float = 1  # the share of them that is run. Below 1, a batch ends only when cancelled or expired.
    expires_after: float = 86_400  # seconds
    cancel_seconds: float = 0  # that a cancellation takes
    max_lines: int | None = None  # by default, the vendor's
    max_bytes: int | None = None
    enqueued_tokens: int | None = None  # OpenAI's limit for a model, at 100 a line
    queue: int = 200_000  # Anthropic's limit on waiting requests
    errored: int = 0  # the next lines, which get a 500, unbilled
    missing: int = 0  # the next lines, which get no result at all, unbilled
    credit: int | None = None  # the lines that are run before the account is empty
    shuffled: bool = True  # results come out of order
    cut_downloads: int = 0  # the next downloads, which stop half way
    cut: Cut = "connection"  # the other two claim to be whole
    not_found: int = 0  # the next polls, cancellations and downloads, which get a 404
    listing_lag: float = 0  # seconds before a new batch is listed
    failed_creates: int = 0  # the next creates, which get a 500 and make no batch
    lost_creates: int = 0  # the next creates, which make a batch and then get a 500
    rejected_files: int = 0  # the next of OpenAI's batches, which fail as a whole
    clock_ahead: float = 0  # seconds by which the provider's clock differs from this machine's

    def __post_init__(self) -> None:
        if self.cut not in get_args(Cut):
            raise UsageError(f"cut is {self.cut!r}. Use one of: {', '.join(get_args(Cut))}.")


class InputLine(NamedTuple):
    id: str
    body: bytes


@dataclass
class HostedBatch:
    id: str
    api: str
    lines: list[InputLine]
    created_at: float
    details: Json = field(default_factory=dict)  # the vendor's own
    answers: list[Response | None] = field(default_factory=list)  # of the lines run so far. None has gone missing.
    cancelled_at: float | None = None
    ending: str = ""  # completed, cancelled, expired or failed
    ended_at: float | None = None
    deleted: bool = False

    @property
    def succeeded(self) -> int:
        return sum(answer is None or answer.status == 200 for answer in self.answers)

    def summary(self) -> Json:
        state = self.ending or ("cancelling" if self.cancelled_at else "running")
        counts = {"lines": len(self.lines), "run": len(self.answers)}
        return {"id": self.id, "api": self.api, "state": state, "deleted": self.deleted, **counts}


class Endpoint(NamedTuple):
    move: str
    act: Callable[[], Response]


class Hold:
    """Keeps back the requests that reach one move, so that a test can kill their sender just there."""

    def __init__(self, move: str = "", skip: int = 0) -> None:
        self.move, self.skip = move, skip
        self.held, self.drops = 0, False
        self.released = asyncio.Event()

    async def passes(self, move: str) -> bool:
        if move != self.move or self.released.is_set():
            return True
        self.skip -= 1
        if self.skip >= 0:
            return True
        self.held += 1
        await self.released.wait()
        return not self.drops


class Batches:
    """`answer` bills one line, or refuses it. `refusal` is what the state of the account makes of any request."""

    def __init__(self, answer: Callable[[str, bytes, bool], Response], refusal: Callable[[str], Response | None]):
        self.behaviour, self.hold = BatchBehaviour(), Hold()
        self.all: dict[str, HostedBatch] = {}
        self.refusal, self._answer = refusal, answer
        self._tasks: set[asyncio.Task[None]] = set()

    def now(self) -> float:
        return time.time() + self.behaviour.clock_ahead

    def configure(self, **changes: Any) -> None:
        self.behaviour = replace(self.behaviour, **changes)

    def is_due(self, fault: str) -> bool:
        """Use up one of a fault that is counted."""
        if left := getattr(self.behaviour, fault):
            self.configure(**{fault: left - 1})
        return bool(left)

    def stop(self) -> None:
        self.release(drop=True)
        for task in self._tasks:
            task.cancel()

    def release(self, drop: bool) -> None:
        self.hold.drops = drop
        self.hold.released.set()

    async def serve(self, route: Endpoint) -> Response:
        before, after = MOVES[route.move]
        if await self.hold.passes(before):
            response = self._act(route)
            if await self.hold.passes(after):
                return response._replace(headers=response.headers + b"date: %b\r\n" % self._date())
        return Response(200, b"", cut_at=0)

    def _date(self) -> bytes:
        return formatdate(self.now(), usegmt=True).encode()

    def _act(self, route: Endpoint) -> Response:
        if route.move in ("poll", "cancel", "download") and self.is_due("not_found"):
            return not_found()
        if route.move == "create" and self.is_due("failed_creates"):
            return failure()
        response = route.act()
        if response.status == 200 and route.move == "create" and self.is_due("lost_creates"):
            return failure()
        if response.status == 200 and route.move == "download" and self.is_due("cut_downloads"):
            return _cut(response.body, self.behaviour.cut)
        return response

    def add(self, prefix: str, api: str, lines: list[InputLine], **details: Any) -> HostedBatch:
        batch = HostedBatch(f"{prefix}_{secrets.token_hex(8)}", api, lines, self.now(), details)
        self.all[batch.id] = batch
        return batch

    def start(self, batch: HostedBatch, when_ended: Callable[[HostedBatch], None] | None = None) -> None:
        async def live() -> None:
            self.end(batch, await self._run(batch))
            if when_ended:
                when_ended(batch)

        self._tasks.add(task := asyncio.create_task(live()))
        task.add_done_callback(self._tasks.discard)

    def end(self, batch: HostedBatch, ending: str) -> None:
        batch.ending, batch.ended_at = ending, self.now()

    async def _run(self, batch: HostedBatch) -> str:
        while len(batch.answers) < len(batch.lines):
            now, behaviour, done = self.now(), self.behaviour, len(batch.answers)
            if batch.cancelled_at and now >= batch.cancelled_at + behaviour.cancel_seconds:
                return "cancelled"
            is_their_turn = now >= batch.created_at + behaviour.seconds and not batch.cancelled_at
            due = min(int(len(batch.lines) * behaviour.finishes), done + LINES_AT_A_TIME) if is_their_turn else 0
            if due <= done and now >= batch.created_at + behaviour.expires_after:
                return "expired"
            batch.answers += [self._run_line(batch.api, line) for line in batch.lines[done:due]]
            await asyncio.sleep(0 if due > done else TICK_SECONDS)
        return "completed"

    def _run_line(self, api: str, line: InputLine) -> Response | None:
        if self.is_due("missing"):
            return None
        if self.is_due("errored"):
            return failure()
        return self._answer(api, line.body, self.behaviour.credit is None or self.is_due("credit"))

    def in_order(self, batch: HostedBatch) -> list[tuple[str, Response | None]]:
        """Each line's id and answer, as its results have them. None is for a line whose turn never came."""
        run = [(line.id, answer) for line, answer in zip(batch.lines, batch.answers, strict=False) if answer]
        results = [*run, *((line.id, None) for line in batch.lines[len(batch.answers) :])]
        if self.behaviour.shuffled:
            random.Random(batch.id).shuffle(results)
        return results

    def of(self, prefix: str) -> list[HostedBatch]:
        """One vendor's, newest first."""
        return [batch for batch in reversed(self.all.values()) if batch.id.startswith(prefix) and not batch.deleted]

    def listed(self, prefix: str) -> list[HostedBatch]:
        return [batch for batch in self.of(prefix) if self.now() >= batch.created_at + self.behaviour.listing_lag]


def page(items: list[Json], after: str | None, limit: int) -> Json:
    start = [item["id"] for item in items].index(after) + 1 if after else 0
    data = items[start : start + limit]
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return {"object": "list", "data": data, "has_more": start + limit < len(items), **ends}


def not_found() -> Response:
    return error(404, "not_found_error", "There is no such batch or file.")


def failure() -> Response:
    return error(500, "api_error", "The stand-in failed on purpose.")


def invalid(message: str) -> Response:
    return error(400, "invalid_request_error", message)


def _cut(body: bytes, how: Cut) -> Response:
    if how == "connection":
        return Response(200, body, cut_at=-(len(body) // 2 + 1))
    whole_lines = body.rfind(b"\n", 0, len(body) // 2) + 1
    return Response(200, body[: whole_lines + (10 if how == "inside a line" else 0)])
