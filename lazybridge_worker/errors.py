"""Every exception that the package raises on purpose."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lazybridge_worker.flow.envelope import Envelope
    from lazybridge_worker.flow.values import Usage


class LazyBridgeError(Exception):
    """The base of them all."""


class UsageError(LazyBridgeError, ValueError):
    """A pipeline, an input or a setting is wrong. It is raised before anything is spent."""


class PlanCompileError(UsageError):
    """A composition cannot be built as written."""


class FileRefused(UsageError):
    """A model cannot take one of a request's files."""

    def __init__(self, digest: str, reason: str) -> None:
        super().__init__(f"An attached file cannot be sent: {reason}")
        self.digest, self.reason = digest, reason


class PlanPaused(LazyBridgeError):
    """Raise this in a step to stop the run there. Resuming repeats that step."""


class Skip(LazyBridgeError):
    """Raise this in a step, with the reason, to drop its item or else its row. That is no failure."""


class DecisionRefused(UsageError):
    """The draft was decided otherwise first, has timed out, or has changed since it was shown."""


class BatchPaused(LazyBridgeError):
    """What was waited for is paused, and will not finish until it is started again."""


class RunFailed(LazyBridgeError):
    """Raised by the forms that do not return failures. `envelope` holds the steps that finished and their cost."""

    def __init__(self, message: str, envelope: "Envelope") -> None:
        super().__init__(message)
        self.envelope = envelope


class StageError(LazyBridgeError):
    """Fails one stage of one row, with `kind` as the error's type. Its subclasses leave the blame open.

    `usage` is what the failed reply cost, where the server said so.
    """

    def __init__(self, kind: str, message: str, *, usage: "Usage | None" = None) -> None:
        super().__init__(message)
        self.kind, self.usage = kind, usage


class PassingFault(StageError):
    """The provider may well answer the same request later: a 5xx, a timeout, a cut connection.

    `may_be_billed` says that the model may have done the work, at a cost that nobody stated.
    """

    def __init__(
        self,
        kind: str,
        message: str,
        retry_after_seconds: float | None = None,
        *,
        may_be_billed: bool = False,
        usage: "Usage | None" = None,
    ) -> None:
        super().__init__(kind, message, usage=usage)
        self.retry_after_seconds, self.may_be_billed = retry_after_seconds, may_be_billed


class RateLimited(PassingFault):
    """A 429."""

    def __init__(self, message: str, retry_after_seconds: float | None = None) -> None:
        super().__init__("RateLimitError", message, retry_after_seconds)


class Refusal(StageError):
    """The server refused, and did not say whether for this row or for all. How other rows fare decides.

    Refusals of one kind have the same `likeness`, whatever the row. By default it is `kind`.
    """

    def __init__(self, kind: str, message: str, *, likeness: str = "") -> None:
        super().__init__(kind, message)
        self.likeness = likeness or kind


class AccountFault(Refusal):
    """A refusal that looks like one for a person to put right: a revoked key, an empty account, an unknown model.

    It is `certain` only if nothing in a row could have caused it.
    """

    def __init__(self, kind: str, message: str, *, likeness: str = "", certain: bool = False) -> None:
        super().__init__(kind, message, likeness=likeness)
        self.certain = certain


class StoreUnavailable(LazyBridgeError):
    """The store cannot be reached or written just now. Nothing of the transaction was kept, or all of it was."""


class StoreRefused(LazyBridgeError):
    """The store will never take this write: its data is bad or too large, or breaks a constraint."""
