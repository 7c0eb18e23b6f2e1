"""What the rest of the package knows about a model."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.attachments import File
from lazybridge_worker.flow.conversations import Message
from lazybridge_worker.flow.values import Failure, Usage
from lazybridge_worker.options import Amount, Count, CountOrZero, Frozen, Name, Positive, check_names, check_values
from lazybridge_worker.tracking.fingerprint import fingerprint

Caching = bool | Literal["always"] | None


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


class CacheMark(NamedTuple):
    """Where a cached prefix ends, in a request's body."""

    slot: int  # counting its tools, its system prompt and its messages
    part: int
    offset: int | None  # in that part's text, unless it ends with the part


@dataclass(slots=True)
class Request:
    """One turn, as an engine is asked for it."""

    prompt: str
    system: str = ""  # whole: the engine's own system prompt, with any context
    history: Sequence[Sequence[str]] = ()  # [user, assistant] pairs that come before the prompt
    exchanges: Sequence[Exchange] = ()  # turns that come after it
    tools: Sequence[ToolSpec] = ()
    web_search: bool = False  # offer the provider's hosted search
    cache: bool = False  # the agent asks for prompt caching
    schema: str = ""  # JSON for the schema that the answer must fit; `system` describes it too
    messages: Sequence[Message] = ()  # sent in place of `prompt`, where there are files or it ends a conversation
    files: Sequence[File] = ()  # all those of the request
    body: Mapping[str, Any] = field(default_factory=dict)  # a line of a provider's batch file, in place of `prompt`
    api: str = ""  # that which `body` is written for: chat, responses or messages
    contents: Mapping[str, bytes] = field(default_factory=dict, repr=False, compare=False)  # of `files`, by digest
    marks: Sequence[CacheMark] = ()  # set only for an LLMEngine


@dataclass(slots=True)
class Reply:
    """One turn, as the model gave it."""

    text: str
    usage: Usage
    tool_calls: Sequence[ToolCall] = ()
    said: Any = None  # the turn as JSON in the provider's dialect; set only when the model wants another turn
    error: Failure | None = None  # paid for but not usable: cut off or filtered
    cached: tuple[int, int] = field(default=(0, 0), compare=False)  # input tokens read from the cache, and written


class Engine(Frozen, ABC):
    """A model with its settings. For one of your own, give a subclass a `model` name and a `complete` method.

    Its options cannot change once an agent has it, since replies are recorded under them. Use `replace`.
    """

    model: Name
    provider: Name = "own"
    system: str = ""
    max_tokens: Count | None = None  # the most that one reply may hold, if that is known
    keep_reasoning: bool = False
    max_turns: Count = 20
    max_parallel_tools: Count = 8
    max_retries: CountOrZero | None = None  # None leaves it to the way in: a few if direct, many for a durable run
    retry_delay: Amount = 1.0
    rpm: Positive | None = None
    tpm: Positive | None = None
    location: str = ""  # tells its server from another that has the same identity
    searches_web: bool = False  # whether the provider hosts a web search

    @property
    def endpoint(self) -> str:
        """Names what one rate limit covers. It is stored, so it holds no secret."""
        return f"{self.provider}/{self.model}"

    @property
    def server(self) -> str:
        """The name that its replies are recorded under. It is stored, so it holds no secret."""
        return f"{self.provider} {self.location}".rstrip()

    def sampling(self, with_tools: bool) -> Any:
        """JSON for what, besides the server and the Request, makes one reply as good as another."""
        return self.identity()

    def identity(self) -> Any:
        """JSON for whatever shapes an answer; stages run again when it changes. By default: code and attributes."""
        shaping = copy.copy(self)
        for name in ("max_retries", "retry_delay", "rpm", "tpm", "_frozen"):
            vars(shaping).pop(name, None)
        return [self.model, self.system, fingerprint(shaping)]

    def __tracked__(self) -> list[Any]:
        """What a function that refers to it depends on."""
        return [self.identity(), self.server]

    def check(self) -> None:
        """Raise UsageError if no call could succeed, as when the key is missing. It sends nothing."""

    def check_request(self, request: Request) -> None:
        """Raise UsageError unless `complete` can send the request's `messages`, `files` and `body`."""
        raise UsageError(
            f"{type(self).__name__} takes only text. To give it files or conversations, have its complete() send "
            "request.messages, and override check_request()."
        )

    def cost(self, input_tokens: int, output_tokens: int) -> float | None:
        """The price of such a call in US dollars, or None if it is unknown."""
        return None

    def replace(self, **changes: Any) -> Self:
        """A copy with these options changed. Override it if `__init__` works anything out from an option."""
        check_names(type(self).__name__, changes, sorted(name for name in self._option_names() if hasattr(self, name)))
        check_values(type(self).__name__, changes, Engine)
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    @classmethod
    def _option_names(cls) -> set[str]:
        return super()._option_names() | inspect.get_annotations(Engine).keys()

    def _how_to_change(self, name: str) -> str:
        return f"Build the agent on a changed copy: engine.replace({name}=...)."

    @abstractmethod
    async def complete(self, request: Request, on_text: Callable[[str], None] | None = None) -> Reply:
        """Send one request, once; streamed if `on_text` is given. Raises StageError or one of its subclasses."""
