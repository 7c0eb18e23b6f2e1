"""What the rest of the package knows about a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lazybridge_worker.flow.values import Failure, Usage


class ToolSpec(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON as the model wrote it, so perhaps not valid


class ToolResult(NamedTuple):
    id: str
    text: str
    failed: bool


class Exchange(NamedTuple):
    """One earlier turn of a tool loop."""

    said: Any  # that turn's Reply.said
    results: Sequence[ToolResult]


@dataclass(slots=True)
class Request:
    prompt: str
    system: str = ""  # whole: the engine's own system prompt, with any context
    history: Sequence[Sequence[str]] = ()  # [user, assistant] pairs that come before the prompt
    exchanges: Sequence[Exchange] = ()  # turns that come after it
    tools: Sequence[ToolSpec] = ()
    web_search: bool = False  # offer the provider's hosted search
    cache: bool = False  # ask the provider to cache the prompt's prefix


@dataclass(slots=True)
class Reply:
    text: str
    usage: Usage
    tool_calls: Sequence[ToolCall] = ()
    said: Any = None  # the turn as JSON in the provider's dialect; set only when the model wants another turn
    error: Failure | None = None  # paid for but not usable: cut off or filtered


class Engine(ABC):
    model: str
    provider: str
    system: str = ""
    max_tokens: int | None = None  # the most that one reply may hold, if that is known
    max_turns: int = 20
    max_parallel_tools: int = 8
    max_retries: int | None = None  # None leaves it to the way in: a few for a direct call, many for a durable run
    retry_delay: float = 1.0
    rpm: float | None = None
    tpm: float | None = None
    place: str = ""  # tells its server from another that has the same identity
    searches_web: bool = False  # whether the provider hosts a web search

    @property
    def endpoint(self) -> str:
        """Names what one rate limit covers. It is stored, so it holds no secret."""
        return f"{self.provider}/{self.model}"

    @abstractmethod
    def identity(self) -> Any:
        """JSON for whatever shapes an answer. Not keys, ports, timeouts, prices or limits."""

    def check(self) -> None:  # noqa: B027
        """Raise UsageError if no call could succeed, as when the key is missing. It sends nothing."""

    @abstractmethod
    def cost(self, input_tokens: int, output_tokens: int) -> float | None:
        """The price of such a call in US dollars, or None if it is unknown."""

    @abstractmethod
    async def complete(self, request: Request, on_text: Callable[[str], None] | None = None) -> Reply:
        """Send one request, once; streamed if `on_text` is given. Raises StageError or one of its subclasses."""
