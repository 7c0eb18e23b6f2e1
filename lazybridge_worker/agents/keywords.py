"""The types of keywords. They guide an editor, and `options.checked` holds callers to them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field, SkipValidation
from typing_extensions import TypeForm, TypeVar

from lazybridge_worker.agents.boundary import Guard
from lazybridge_worker.agents.lowering import StageLike
from lazybridge_worker.agents.state import Memory, Store
from lazybridge_worker.agents.watching import Session
from lazybridge_worker.errors import PlanCompileError
from lazybridge_worker.flow.node import MOST_ITEMS, Node
from lazybridge_worker.models.base import Caching, Engine
from lazybridge_worker.options import Amount, Count, CountOrZero, Function, Items, Must, Seconds

Other = TypeVar("Other", default=Any)
OutputType = SkipValidation[TypeForm[Other]]
TEXT: Any = str  # the default output, which leaves a payload untyped: a function may return any value

GuardLike = Annotated[Guard, Must("a guard. Wrap a function in ContentGuard(input_fn, output_fn)")]
Model = Annotated[Engine | str, Must("an LLMEngine or a model's name", secret=True)]
QueueName = Annotated[str, Field(pattern=r"^[\w-]{1,100}$"), Must("a name of letters, digits, '-' and '_'")]
Sources = Annotated[Items, Must("a list: of text, paths, functions, or objects with a text() method")]
McpServers = Annotated[Items, Must("a list", secret=True)]  # a server's headers may hold a key
NativeTools = Annotated[
    Sequence[Annotated[str, Field(pattern="^web_search$")]], Must("a list, and the only one offered is 'web_search'")
]
Cache = Annotated[Caching, Must("True, False or 'always'")]
OnError = Annotated[Literal["fail", "skip"], Must("'fail' or 'skip'")]
FieldPath = Annotated[str, Field(pattern=r"^[^.]+(\.[^.]+)*$"), Must("a field's name, such as 'pages' or 'book.pages'")]
Samples = Annotated[int, Field(ge=1, le=MOST_ITEMS), Must(f"a whole number from 1 to {MOST_ITEMS:,}")]
EngineLike = SkipValidation[StageLike | Node | str]  # a Node is for `Agent.chain`


class WatchOptions(TypedDict, total=False):
    name: str | None
    description: str | None
    session: Session | None
    verbose: bool


class ParallelOptions(WatchOptions, total=False):
    concurrency_limit: CountOrZero | None
    step_timeout: Seconds | None


class AgentOptions(WatchOptions, total=False):
    """Those of Agent that apply whatever its engine is."""

    verify: StageLike | None
    max_verify: Count
    output_validator: Function | None
    max_output_retries: CountOrZero
    memory: Memory | None
    store: Store | None
    sources: Sources | None
    guard: GuardLike | None
    fallback: StageLike | None
    timeout: Seconds | None
    queue: QueueName | None


class ToolOptions(AgentOptions, total=False):
    """With those for a model's tools and retries."""

    tools: Items | None
    tool_timeout: Seconds | None
    max_retries: CountOrZero | None
    retry_delay: Amount | None
    cache: Cache
    mcps: McpServers | None


class ModelAgentOptions(ToolOptions, total=False):
    """All that apply to an engine that is a model."""

    prompt: str | None
    native_tools: NativeTools | None


def refuse(instead: str, /, **keywords: Any) -> None:
    for keyword, value in keywords.items():
        if value is not None and value is not False and value not in ([], ()):
            raise PlanCompileError(f"{keyword}= cannot be used here. {instead}.")
