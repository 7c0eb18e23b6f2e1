"""What goes to a batch API, what comes back, and what can go wrong."""

import secrets
from typing import IO, NamedTuple

from lazybridge_worker.errors import PassingFault, StageError
from lazybridge_worker.flow.values import Usage
from lazybridge_worker.settings import number

AROUND_A_BODY = 140  # bytes: the id, and the rest of what a line holds


def new_token() -> str:
    """Names one submission: in its label, its file's name and each line's id. Never use one for a second batch."""
    return secrets.token_hex(12)


def lag_seconds() -> float:
    """How long a batch that exists may be missing from a listing, or answer 404. Too short, and it is paid twice."""
    return number("LAZYBRIDGE_BATCH_LAG", 300)


class SubmissionLimits(NamedTuple):
    """Of one submission."""

    lines: int
    bytes: int  # for the sum of Line.size


class Line(NamedTuple):
    """One model call."""

    body: bytes  # with its attachments, and the engine's extra_body, which may hold a credential
    form: str  # how it asks for its answer. That travels in its id, so that a result can be read by itself.

    @property
    def size(self) -> int:
        return len(self.body) + AROUND_A_BODY


class Parcel(NamedTuple):
    """Lines that are ready to become a batch."""

    token: str
    file: IO[bytes]
    upload: str  # the provider's id for its copy, if it takes one


class LineResult(NamedTuple):
    key: str
    data: bytes  # JSON for `BatchApi.reply`. It holds no secret.


class Charge(NamedTuple):
    """For one result."""

    usage: Usage  # at the batch rate
    live_cost: float | None  # of the same tokens


class Progress(NamedTuple):
    ended: bool
    answered: int = 0  # Anthropic says 0 until the end
    rejection: StageError | None = None  # of the whole batch, which then has no results and is not billed


class Search(NamedTuple):
    """With neither field set, it is too early to say: search again later, and do not submit again."""

    id: str | None = None  # of a batch that is certainly the one
    absent: bool = False  # it was never created


class MayExist(PassingFault):
    """The provider may have accepted the batch. Only `find` can tell."""


class NotFound(PassingFault):
    """A 404 for a batch or its results. New and even ended batches briefly give one, so never submit again for it."""


class Unbatchable(StageError):
    """These calls cannot go in a batch, and were not billed. Make them live."""

    def __init__(self, message: str) -> None:
        super().__init__("Unbatchable", message)


class TooLarge(StageError):
    """The provider takes fewer lines or bytes at once."""

    def __init__(self, message: str) -> None:
        super().__init__("BatchTooLarge", message)


class QueueFull(StageError):
    """With those already waiting, the batch is over the account's limit on enqueued tokens. Wait, or split it."""

    def __init__(self, message: str, token_limit: int | None) -> None:
        super().__init__("BatchQueueFull", message)
        self.token_limit = token_limit


class Unanswered(StageError):
    """The batch expired or was cancelled before this line's turn. It was not billed."""

    def __init__(self, why: str) -> None:
        super().__init__("Unanswered", f"The provider's batch ended before it answered this call ({why}).")


class SchemaRefused(StageError):
    """The line may have been refused for its schema, unbilled. Send it again with `plain=True`."""
