"""What the three APIs have in common. A dialect only translates; it does no I/O."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from lazybridge_worker.models.base import Request, ToolCall
from lazybridge_worker.models.contents import EMPTY

Json = dict[str, Any]
Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]
Ending = Literal["whole", "truncated", "filtered", "broken off", "unknown"]
Listener = Callable[[Json], str | None]  # given each event of a stream, it says what that adds to the answer
DONE = {"type": "done"}  # stands for the line that ends a stream of chat completions
REPEATED = ("role", "id", "type", "name")  # a stream sends these whole each time, and other fields in pieces

# For an API that takes a budget of tokens when it is given a word, and the reverse.
EFFORT_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576, "max": 32768}


class Options(Protocol):
    model: str
    provider: str
    location: str
    temperature: float | None
    top_p: float | None
    seed: int | None
    stop: tuple[str, ...]
    service_tier: str | None
    thinking: bool | int | Effort | None
    max_tokens: int | None
    tool_choice: str  # auto, required, none or a tool's name


class Tokens(NamedTuple):
    """What a call is billed for, under the names that genai-prices uses."""

    input_tokens: int  # with those read from the cache or written to it
    output_tokens: int  # with those spent thinking
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    web_searches: int = 0
    cache_write_1h_tokens: int = 0  # among those written


class Bill(NamedTuple):
    """What a reply says of its own price."""

    tokens: Tokens | None
    tier: str | None = None
    speed: str | None = None
    cost_usd: float | None = None


class ParsedReply(NamedTuple):
    text: str
    tool_calls: Sequence[ToolCall]
    said: Any
    ending: Ending
    reason: str | None  # for the ending, in the server's words


class Dialect(ABC):
    name: str  # part of an engine's identity, so it must never change
    sdk = "openai"
    path: str
    searches_web = True
    takes_bounds = True  # such as a minimum, in a schema

    def check(self, options: Options) -> None:  # noqa: B027
        """Raise UsageError for options that this API is sure to refuse."""

    @abstractmethod
    def body(self, options: Options, request: Request, streamed: bool) -> Json: ...

    @abstractmethod
    def demand(self, options: Options, request: Request, schema: Json) -> Json | None:
        """What to add to the body to hold the answer to a schema, or None if that would harm this request."""

    @abstractmethod
    def read(self, reply: Json) -> ParsedReply: ...

    @abstractmethod
    def bill(self, reply: Json) -> Bill:
        """A failed reply may have one too."""

    @abstractmethod
    def listener(self, request: Request) -> Listener: ...

    @abstractmethod
    def assemble(self, events: list[Json]) -> Json | None:
        """The reply that these events spell, or None if they stop short of its end."""


def conversation(request: Request, spelled: Iterable[Json]) -> list[Json]:
    """The history and a plain prompt, which every API spells alike. `spelled` is the request's own messages."""
    messages: list[Json] = []
    for user, assistant in request.history:
        messages += [{"role": "user", "content": user or EMPTY}]
        messages += [{"role": "assistant", "content": assistant or EMPTY}]
    is_plain = not (request.messages or request.body)
    return [*messages, {"role": "user", "content": request.prompt}] if is_plain else [*messages, *spelled]


def put_together(deltas: Iterable[Json]) -> Json:
    """The object that a stream sent in pieces. Each field is joined once, since adding piece by piece is quadratic."""
    pieces = defaultdict[str, list[Any]](list)
    for delta in deltas:
        for name, piece in without_none(delta).items():
            pieces[name].append(piece)
    return {name: _whole(name, list(filter(None, each)) or each[:1]) for name, each in pieces.items()}


def _whole(name: str, pieces: list[Any]) -> Any:
    if len(pieces) > 1 and name not in REPEATED:
        match pieces[0]:
            case str():
                return "".join(pieces)
            case list():
                return [item for piece in pieces for item in piece]
            case dict():
                return put_together(pieces)
    return pieces[0]


def tool_choice(options: Options, request: Request) -> str:
    """A choice that forces a call holds for the first turn only, or the model could never answer."""
    return "auto" if request.exchanges and options.tool_choice != "none" else options.tool_choice


def effort(thinking: bool | int | Effort) -> str:
    if isinstance(thinking, bool):
        return "medium" if thinking else "none"
    if isinstance(thinking, str):
        return thinking
    return next((word for word in ("low", "medium") if thinking <= EFFORT_BUDGETS[word]), "high")


def stated_cost(usage: Json) -> float | None:
    """OpenRouter's, which leaves out what was charged to a key of the user's own."""
    cost = usage.get("cost")
    cost = cost.get("total_cost") if isinstance(cost, dict) else cost
    if not isinstance(cost, int | float) or not 0 <= cost < math.inf:
        return None
    upstream = (usage.get("cost_details") or {}).get("upstream_inference_cost") if usage.get("is_byok") else 0
    return float(cost + (upstream or 0))


def without_none(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
