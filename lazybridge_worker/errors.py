"""Every exception that the package raises on purpose."""


class LazyBridgeError(Exception):
    """The base of them all."""


class UsageError(LazyBridgeError, ValueError):
    """A pipeline, an input or a setting is wrong. It is raised before anything is spent."""


class PlanCompileError(UsageError):
    """A composition cannot be built as written."""


class PlanPaused(LazyBridgeError):
    """Raise this in a step to stop the run there. Resuming repeats that step."""


class BatchPaused(LazyBridgeError):
    """What was waited for is paused, and will not finish until it is started again."""


class RunFailed(LazyBridgeError):
    """Raised by the forms that do not return failures. `envelope` holds the steps that finished and their cost."""

    def __init__(self, message: str, envelope: object) -> None:
        super().__init__(message)
        self.envelope = envelope


class StageError(LazyBridgeError):
    """Fails one stage of one row, with `kind` as the error's type."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class PassingFault(StageError):
    """The provider may well answer the same request later: a 5xx, a timeout, a cut connection."""

    def __init__(self, kind: str, message: str, retry_after_seconds: float | None = None) -> None:
        super().__init__(kind, message)
        self.retry_after_seconds = retry_after_seconds


class RateLimited(PassingFault):
    """A 429. `rpm` and `tpm` are the provider's limits, where its headers state them."""

    def __init__(
        self, message: str, retry_after_seconds: float | None = None, rpm: float | None = None, tpm: float | None = None
    ) -> None:
        super().__init__("RateLimitError", message, retry_after_seconds)
        self.rpm, self.tpm = rpm, tpm


class AccountFault(StageError):
    """No row can succeed until a person acts: a revoked key, an empty account, an unknown model."""


class StoreUnavailable(LazyBridgeError):
    """The store cannot be reached or written just now. Nothing of the transaction was kept, or all of it was."""
