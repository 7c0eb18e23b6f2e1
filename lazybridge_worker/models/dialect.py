"""What the three APIs have in common. A dialect only translates; it does no I/O."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from lazybridge_worker.models.base import Request, ToolCall

Json = dict[str, Any]
Thinking = bool | int | str
Stop = Literal["truncated", "filtered"]

# For an API that takes a budget of tokens when it is given a word, and the reverse.
EFFORT_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576, "max": 32768}


class Options(Protocol):
    model: str
    provider: str
    temperature: float | None
    thinking: Thinking | None
    max_tokens: int | None
    tool_choice: str  # auto, required, none or a tool's name


class Tokens(NamedTuple):
    """What a call is billed for, under the names that genai-prices uses."""

    input_tokens: int  # with those read from the cache or written to it
    output_tokens: int  # with those spent thinking
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    web_searches: int = 0


class Turn(NamedTuple):
    text: str
    tokens: Tokens | None
    tool_calls: Sequence[ToolCall] = ()
    said: Any = None
    stop: Stop | None = None


class Dialect(ABC):
    name: str  # part of an engine's identity, so it must never change
    sdk = "openai"
    path: str
    searches_web = True

    def check(self, options: Options) -> None:  # noqa: B027
        """Raise UsageError for options that this API is sure to refuse."""

    @abstractmethod
    def body(self, options: Options, request: Request, streamed: bool) -> Json: ...

    @abstractmethod
    def read(self, reply: Json) -> Turn: ...

    @abstractmethod
    def tokens(self, reply: Json) -> Tokens | None:
        """What a reply, even a failed one, says that it is billed for."""

    @abstractmethod
    def text_in(self, event: Json) -> str | None:
        """The text that one event of a stream adds to the answer."""

    @abstractmethod
    def assemble(self, events: list[Json]) -> Json | None:
        """The reply that these events spell, or None if they stop short of its end."""


def conversation(request: Request) -> list[Json]:
    """The history and the prompt, which every API spells alike."""
    messages = []
    for user, assistant in request.history:
        # Anthropic refuses a message with no text, which would end a conversation for good.
        messages += [{"role": "user", "content": user or "(empty)"}]
        messages += [{"role": "assistant", "content": assistant or "(empty)"}]
    return [*messages, {"role": "user", "content": request.prompt}]


def tool_choice(options: Options, request: Request) -> str:
    """A choice that forces a call holds for the first turn only, or the model could never answer."""
    return "auto" if request.exchanges and options.tool_choice != "none" else options.tool_choice


def effort(thinking: Thinking) -> str:
    if isinstance(thinking, bool):
        return "medium" if thinking else "none"
    if isinstance(thinking, str):
        return thinking
    return next((word for word in ("low", "medium") if thinking <= EFFORT_BUDGETS[word]), "high")


def without_none(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
