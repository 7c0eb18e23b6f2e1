"""Agent: the order of what stands round an engine, and the ways to make one from others."""

from __future__ import annotations

from typing import Any, Unpack

from lazybridge_worker.agents.boundary import guard_stages, source_parts
from lazybridge_worker.agents.composable import Composable
from lazybridge_worker.agents.engines import engine_of, model_node
from lazybridge_worker.agents.functions import function_stage, name_of
from lazybridge_worker.agents.keywords import (
    TEXT,
    AgentOptions,
    Cache,
    EngineLike,
    FieldPath,
    GuardLike,
    McpServers,
    Model,
    NativeTools,
    OnError,
    Other,
    OutputType,
    ParallelOptions,
    QueueName,
    Samples,
    Sources,
    ToolOptions,
    refuse,
)
from lazybridge_worker.agents.lists import repeated
from lazybridge_worker.agents.lowering import Reviewer, StageLike, limited, lower, named_steps, validated, verified
from lazybridge_worker.agents.parallel import ParallelAgent
from lazybridge_worker.agents.plan import Plan
from lazybridge_worker.agents.running import Awaited
from lazybridge_worker.agents.state import OUTPUT, Memory, Store, conversation, writing
from lazybridge_worker.agents.watching import Session, watched
from lazybridge_worker.errors import PlanCompileError
from lazybridge_worker.flow.envelope import Payload
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.history import Turn
from lazybridge_worker.flow.mapping import Map, Sample
from lazybridge_worker.flow.node import Node
from lazybridge_worker.flow.shapes import Named
from lazybridge_worker.flow.shapes import Sequence as Chain
from lazybridge_worker.flow.templates import Bind
from lazybridge_worker.flow.wrappers import Fallback, Guarded, OnQueue, Then
from lazybridge_worker.models.base import Engine
from lazybridge_worker.models.engine import LLMEngine
from lazybridge_worker.options import Amount, Count, CountOrZero, Frozen, Function, Items, Seconds, checked


class Agent(Frozen, Awaited[Payload]):
    """An engine with what stands round it: tools, a typed answer, a judge, memory. It never changes once built.

    Args:
        engine: An LLMEngine, a model's name, a function, a Plan or any other composition.
        tools: Functions and agents that the model may call.
        output: The answer's type, such as a pydantic model. The result's `payload` is of that type.
        name: Names it in results, checkpoints and tool lists.
        description: Tells a model what it does, when it is a tool.
        model: A model's name, in place of `engine`.
        llm: An LLMEngine or a model's name, in place of `engine`.
        prompt: The system prompt, in place of the engine's own.
        verify: A judge: a function, an agent or `approval()`. A rejected answer is written again with its feedback.
        max_verify: The most answers that the judge is shown.
        output_validator: Given the answer. It may raise, to have it written again, or return a replacement.
        max_output_retries: Further tries for an answer that does not fit `output` or the validator.
        memory: Earlier turns, replayed on each call.
        store: Where its last output is kept, and a Plan's `writes`.
        sources: Context for each call: text, paths, functions, or objects with a `text()` method.
        guard: Checks or rewrites what goes in and what comes out.
        fallback: Is given the task if this agent fails.
        timeout: Seconds for the whole of it.
        session: Keeps its events.
        verbose: Print each stage as it runs.
        queue: Run its stages only on the workers that serve this queue.
        version: For a function: its checkpoints follow this label, in place of its code.
        tool_timeout: Seconds for each tool call.
        max_retries: Retries of a passing fault, in place of the engine's own.
        retry_delay: Seconds before the first retry, in place of the engine's own.
        cache: Prompt caching, where it pays. By default among rows; True, among any calls that run together; False,
            never. "always" also marks a lone call, for a program that knows that more will follow.
        native_tools: `["web_search"]`, for the provider's hosted search.
        allow_dangerous_native_tools: Refused, since no such tool is offered.
        mcps: MCP servers whose tools the model may call.
    """

    @checked(PlanCompileError, elsewhere=LLMEngine)
    def __init__(
        self,
        engine: EngineLike | None = None,
        tools: Items | None = None,
        output: OutputType[Payload] = TEXT,
        *,
        name: str | None = None,
        description: str | None = None,
        model: Model | None = None,
        llm: Model | None = None,
        prompt: str | None = None,
        verify: StageLike | None = None,
        max_verify: Count = 3,
        output_validator: Function | None = None,
        max_output_retries: CountOrZero = 2,
        memory: Memory | None = None,
        store: Store | None = None,
        sources: Sources | None = None,
        guard: GuardLike | None = None,
        fallback: StageLike | None = None,
        timeout: Seconds | None = None,
        session: Session | None = None,
        verbose: bool = False,
        queue: QueueName | None = None,
        version: str | None = None,
        tool_timeout: Seconds | None = None,
        max_retries: CountOrZero | None = None,
        retry_delay: Amount | None = None,
        cache: Cache = None,
        native_tools: NativeTools | None = None,
        allow_dangerous_native_tools: bool = False,
        mcps: McpServers | None = None,
    ) -> None:
        self.engine = engine = engine_of([engine, model, llm], prompt)
        self.output: Any = output
        self.description = description
        self.memory, self.store, self.session = memory, store, session
        refuse("Only web search is offered", allow_dangerous_native_tools=allow_dangerous_native_tools)
        for_models: dict[str, Any] = {"cache": cache, "native_tools": native_tools, "mcps": mcps}
        for_models |= {"tool_timeout": tool_timeout, "max_retries": max_retries, "retry_delay": retry_delay}

        node: Node
        if isinstance(engine, Engine | Composable | Node):
            refuse("It is for an agent whose engine is a function", version=version)
        if isinstance(engine, Engine):
            self._set_name(name, engine.model)
            node = model_node(engine, tools or (), **for_models)
        elif isinstance(engine, Plan):
            refuse("Give it to the agent that calls a model", **for_models)
            self._set_name(name, engine.name)
            self.checkpointing, node = engine.checkpointing, engine.build(tools or (), store)
        else:
            refuse("Give it to the agent that calls a model", tools=tools, **for_models)
            if isinstance(engine, Node):
                self._set_name(name, "chain" if isinstance(engine, Chain) else type(engine).__name__.lower())
                node = engine
            elif isinstance(engine, Composable) or not callable(engine):
                inner = lower(engine)
                self._set_name(name, inner.name)
                node = Named(inner.name, inner.node)
            else:
                self._set_name(name, name_of(engine))
                node = function_stage(engine, label=version)

        judge, person = (None, verify) if isinstance(verify, Reviewer) else (verify, None)
        node = verified(validated(node, output, output_validator, max_output_retries), judge, max_verify)
        node = limited(node, timeout)
        if fallback is not None:
            other = lower(fallback)
            node = Fallback(node, Named(other.name, other.node))
        node = verified(node, person, max_verify)  # round the fallback, whose answer needs approving too
        before, after = guard_stages(guard)
        node = Guarded(node, None, after) if after else node
        node = conversation(Turn(node), memory, memory.key) if memory else node
        node = Guarded(node, before, None) if before else node
        node = Bind(node, sources=parts) if (parts := source_parts(sources)) else node
        node = Then(node, "store", writing(store, OUTPUT + self.name, rows_too=False)) if store else node
        node = OnQueue(node, queue) if queue is not None else node
        self.node = watched(node, self.name, session, verbose)
        self._freeze()

    @classmethod
    def chain(
        cls, *stages: StageLike, output: OutputType[Other] = TEXT, **options: Unpack[AgentOptions]
    ) -> Agent[Other]:
        """Each stage is given the text of the one before. Takes the keywords of Agent, for the chain as a whole."""
        refuse("A chain's stages have their own", **{key: options.get(key) for key in ("engine", "model", "llm")})
        return Agent(Chain(*named_steps(stages, options.get("name") or "chain")), output=output, **options)

    @classmethod
    def parallel(cls, *branches: StageLike, **options: Unpack[ParallelOptions]) -> ParallelAgent:
        """Each branch is given the same task."""
        wrapping = AgentOptions.__optional_keys__ - ParallelOptions.__optional_keys__ | {"output"}
        misplaced = dict.fromkeys(sorted(options.keys() & wrapping), True)
        refuse("Wrap the parallel in Agent.chain(...), and give it to that", **misplaced)
        return ParallelAgent(*branches, **options)

    @classmethod
    @checked(PlanCompileError)
    def map(
        cls,
        stage: StageLike,
        over: FieldPath | None = None,
        concurrency_limit: CountOrZero | None = None,
        on_error: OnError = "fail",
        **options: Unpack[AgentOptions],
    ) -> Agent[list[Any]]:
        """Run the stage on each item of the list that it is given, or of that list field, and answer with a list.

        `concurrency_limit` is the most items under way at once. With `on_error="skip"` an item that fails is dropped.
        """
        path = over.split(".") if over else []
        return Agent(Map(repeated(stage), path, concurrency_limit, on_error == "skip"), **options)

    @classmethod
    @checked(PlanCompileError)
    def sample(
        cls,
        stage: StageLike,
        n: Samples,
        concurrency_limit: CountOrZero | None = None,
        on_error: OnError = "fail",
        **options: Unpack[AgentOptions],
    ) -> Agent[list[Any]]:
        """Run the stage `n` times on the same task, and answer with a list. Raising `n` pays only for the new ones."""
        return Agent(Sample(repeated(stage), n, concurrency_limit, on_error == "skip"), **options)

    @classmethod
    def with_builtins(
        cls,
        llm: Model,
        prompt: str | None = None,
        *,
        output: OutputType[Other] = TEXT,
        **options: Unpack[ToolOptions],
    ) -> Agent[Other]:
        """An agent with the provider's hosted web search. It has no shell and no files."""
        return Agent(llm=llm, prompt=prompt, output=output, native_tools=["web_search"], **options)


def flow_if_runnable(given: object) -> Flow | None:
    """That of a composition, or of a plain function."""
    if isinstance(given, Composable):
        return given.flow
    return Agent(given).flow if callable(given) and not isinstance(given, type) else None
