"""What a running stage may know about its surroundings."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.tracking.watch import Watch

if TYPE_CHECKING:
    from lazybridge_worker.runtime.caching import CacheUse
    from lazybridge_worker.runtime.inner_calls import InnerCalls

T = TypeVar("T")


class KeyValues(Protocol):
    """JSON values by name. None stands for no value."""

    def get(self, key: str) -> Any: ...

    def everything(self) -> dict[str, Any]: ...

    def change(self, key: str, edit: Callable[[Any], tuple[Any, T]]) -> T: ...


@dataclass(slots=True, weakref_slot=True)
class StageContext:
    key: str
    key_values: KeyValues  # where conversations are kept: the store, or memory for a direct call
    one_of_many: bool  # a row among others, which must not see its history
    on_text: Callable[[int, str], None] | None = None  # given each piece of a reply, with its offset
    read_file: Callable[[str], bytes] | None = None  # an attached file's bytes, by its digest
    streamed: int = 0
    given: Prompt | None = None  # a function's, if it has files or is a conversation
    watch: Watch | None = None  # hears what a function reads, in a batch
    began: float = 0  # its latest try, by the monotonic clock
    limit: asyncio.Timeout | None = None  # on its latest try
    inner: "InnerCalls | None" = None  # a function's
    cache: "CacheUse | None" = None  # a model call's, if it may share a prefix with others

    def totalled(self, outcome: Outcome) -> Outcome:
        return self.inner.added_to(outcome) if self.inner else outcome


class Unwound(BaseException):
    """Raised by an agent whose calling function is to stop. It is no Exception, so few handlers catch it."""


current_stage: ContextVar[StageContext] = ContextVar("current_stage")


def is_in_durable_function() -> bool:
    stage = current_stage.get(None)
    return bool(stage and stage.inner and stage.inner.is_durable)


def idempotency_key() -> str:
    """A name for the running tool call or function stage. It outlives crashes and retries, but not edits."""
    try:
        return current_stage.get().key
    except LookupError:
        raise UsageError("idempotency_key() works only inside a tool or a function stage.") from None


importing_target: ContextVar[bool] = ContextVar("importing_target", default=False)


def check_not_importing() -> None:
    """A command imports its target in each of its processes, and for a dry run too. Each would pay."""
    if importing_target.get():
        raise UsageError("it runs an agent while it is imported. Put that under `if __name__ == '__main__':`.")
