"""Agent, Agent.chain and Agent.parallel."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from lazybridge_worker.agents.boundary import Guard, guard_stages, source_parts
from lazybridge_worker.agents.composable import Awaited, Composable
from lazybridge_worker.agents.functions import function_stage, name_of
from lazybridge_worker.agents.lowering import (
    limited,
    lower,
    named_steps,
    require_kinds,
    validated,
    verified,
    whole_number,
)
from lazybridge_worker.agents.mcp import toolbox
from lazybridge_worker.agents.plan import Plan
from lazybridge_worker.agents.state import OUTPUT, Memory, Store, conversation, writing
from lazybridge_worker.agents.tools import tools_from
from lazybridge_worker.agents.watching import Printer, Session
from lazybridge_worker.errors import PlanCompileError
from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.flow.history import Turn
from lazybridge_worker.flow.node import Inline, Node
from lazybridge_worker.flow.shapes import Fan, Named
from lazybridge_worker.flow.shapes import Sequence as Chain
from lazybridge_worker.flow.templates import Bind
from lazybridge_worker.flow.tool_loop import ToolLoop
from lazybridge_worker.flow.wrappers import Fallback, Guarded, Observe, OnQueue, Then
from lazybridge_worker.models.base import Engine
from lazybridge_worker.models.engine import LLMEngine
from lazybridge_worker.options import Frozen
from lazybridge_worker.runtime.stages import ModelCall


class Agent(Frozen, Awaited):
    """An engine with what stands round it. docs/agents.md describes each keyword.

    The engine is an LLMEngine, a model's name, a function, a Plan or any other composition.
    """

    def __init__(
        self,
        engine: Any = None,
        tools: Sequence[Any] | None = None,
        output: Any = str,
        *,
        name: str | None = None,
        description: str | None = None,
        model: str | None = None,
        verify: Any = None,
        max_verify: int = 3,
        output_validator: Callable[[Any], Any] | None = None,
        max_output_retries: int = 2,
        memory: Memory | None = None,
        store: Store | None = None,
        sources: Sequence[Any] | None = None,
        guard: Guard | None = None,
        fallback: Any = None,
        timeout: float | None = None,
        session: Session | None = None,
        verbose: bool = False,
        queue: str | None = None,
        version: str | None = None,
        tool_timeout: float | None = None,
        max_retries: int | None = None,
        retry_delay: float | None = None,
        cache: bool = False,
        native_tools: Sequence[str] | None = None,
        allow_dangerous_native_tools: bool = False,
        mcps: Sequence[Any] | None = None,
        **others: Any,
    ) -> None:
        if others:
            raise PlanCompileError(
                f"{min(others)}= is not a keyword of Agent. A model's settings go to LLMEngine(model, system=..., ...)."
            )
        if (engine is None) == (model is None):
            raise PlanCompileError("An Agent needs either engine= or model=, and not both.")
        engine = model if engine is None else engine
        self.engine = engine = LLMEngine(engine) if isinstance(engine, str) else engine
        self.output, self.description = output, description
        self.memory, self.store, self.session = memory, store, session
        require_kinds(memory=(memory, Memory), store=(store, Store), session=(session, Session))
        require_kinds(tools=(tools, list | tuple), mcps=(mcps, list | tuple), native_tools=(native_tools, list | tuple))
        _refuse("Only web search is offered", allow_dangerous_native_tools=allow_dangerous_native_tools)
        for_models: dict[str, Any] = {"cache": cache, "native_tools": native_tools, "mcps": mcps}
        for_models |= {"tool_timeout": tool_timeout, "max_retries": max_retries, "retry_delay": retry_delay}

        node: Node
        if isinstance(engine, Engine | Composable | Chain):
            _refuse("It is for an agent whose engine is a function", version=version)
        if isinstance(engine, Engine):
            self._set_name(name, engine.model)
            node = _model_node(engine, tools or (), **for_models)
        elif isinstance(engine, Plan):
            _refuse("Give it to the agent that calls a model", **for_models)
            self._set_name(name, engine.name)
            self.checkpointing, node = engine.checkpointing, engine.build(tools or (), store)
        else:
            _refuse("Give it to the agent that calls a model", tools=tools, **for_models)
            if isinstance(engine, Chain):
                self._set_name(name, "chain")
                node = engine
            elif isinstance(engine, Composable) or not callable(engine):
                inner = lower(engine)
                self._set_name(name, inner.name)
                node = Named(inner.name, inner.node)
            else:
                self._set_name(name, name_of(engine))
                node = function_stage(engine, label=version)

        node = verified(validated(node, output, output_validator, max_output_retries), verify, max_verify)
        node = limited(node, "timeout", timeout)
        if fallback is not None:
            other = lower(fallback)
            node = Fallback(node, Named(other.name, other.node))
        before, after = guard_stages(guard)
        node = Guarded(node, None, after) if after else node
        node = conversation(Turn(node), memory, memory.key) if memory else node
        node = Guarded(node, before, None) if before else node
        node = Bind(node, sources=parts) if (parts := source_parts(sources)) else node
        node = Then(node, "store", writing(store, OUTPUT + self.name, rows_too=False)) if store else node
        node = OnQueue(node, _queue_name(queue)) if queue is not None else node
        self.node = _watched(node, self.name, session, verbose)
        self._freeze()

    @classmethod
    def chain(cls, *stages: Any, **options: Any) -> Agent:
        """Each stage is given the text of the one before. Takes the keywords of Agent, for the chain as a whole."""
        _refuse("A chain's stages have their own", engine=options.get("engine"), model=options.get("model"))
        return Agent(Chain(*named_steps(stages, options.get("name") or "chain")), **options)

    @classmethod
    def parallel(cls, *branches: Any, **options: Any) -> ParallelAgent:
        """Each branch is given the same task."""
        return ParallelAgent(*branches, **options)

    @classmethod
    def with_builtins(cls, llm: Engine | str, prompt: str | None = None, **options: Any) -> Agent:
        """An agent with the provider's hosted web search. It has no shell and no files."""
        engine = LLMEngine(llm) if isinstance(llm, str) else llm
        engine = engine if prompt is None else engine.replace(system=prompt)
        return Agent(engine, native_tools=["web_search"], **options)


class ParallelAgent(Frozen, Awaited):
    """Its text is each branch's under its name, in declared order. All finish, even if one fails."""

    def __init__(
        self,
        *branches: Any,
        concurrency_limit: int | None = None,
        step_timeout: float | None = None,
        name: str | None = None,
        description: str | None = None,
        session: Session | None = None,
        verbose: bool = False,
        **others: Any,
    ) -> None:
        _refuse("Wrap the parallel in Agent.chain(...), and give it to that", **dict.fromkeys(others, True))
        require_kinds(session=(session, Session))
        self._set_name(name, "parallel")
        self.description = description
        steps = named_steps(branches, self.name, lambda node: limited(node, "step_timeout", step_timeout))
        self._branches = [step.name for step in steps]
        fan = Fan(*steps, limit=whole_number("concurrency_limit", concurrency_limit or 0, 0))
        self.node = _watched(fan, self.name, session, verbose)
        self._freeze()

    async def run_branches(self, task: Any) -> list[Envelope]:
        """One Envelope for each branch, failures included."""
        steps = (await self.run(task)).steps
        return [steps[name] for name in self._branches]


def _model_node(
    engine: Engine,
    tools: Sequence[Any],
    tool_timeout: float | None,
    max_retries: int | None,
    retry_delay: float | None,
    cache: bool,
    native_tools: Sequence[str] | None,
    mcps: Sequence[Any] | None,
) -> Node:
    if retry_delay is not None and not (isinstance(retry_delay, int | float) and 0 <= retry_delay < math.inf):
        raise PlanCompileError(f"retry_delay is {retry_delay!r}. Give a number of seconds, 0 or more.")
    if max_retries is not None:
        engine = engine.replace(max_retries=whole_number("max_retries", max_retries, 0))
    if retry_delay is not None:
        engine = engine.replace(retry_delay=retry_delay)
    if others := [tool for tool in native_tools or () if tool != "web_search"]:
        raise PlanCompileError(f"native_tools= has {others[0]!r}. The only one offered is 'web_search'.")
    if native_tools and not engine.searches_web:
        raise PlanCompileError(
            f"native_tools= cannot be used: {engine.model} has no hosted search. Give it a search tool."
        )
    turn = ModelCall(engine, bool(native_tools), cache)
    if not (tools or mcps):
        _refuse("This agent has no tools", tool_timeout=tool_timeout)
        if not native_tools:
            return turn
    timed = [tool._replace(node=limited(tool.node, "tool_timeout", tool_timeout)) for tool in tools_from(tools)]
    boxes = [box._replace(call=limited(box.call, "tool_timeout", tool_timeout)) for box in map(toolbox, mcps or ())]
    return Inline(ToolLoop(turn, timed, boxes, engine.max_turns, engine.max_parallel_tools))


def _watched(node: Node, name: str, session: Session | None, verbose: bool) -> Node:
    node = Observe(node, name, session) if session else node
    return Observe(node, name, Printer(name, node)) if verbose else node


def _queue_name(queue: str) -> str:
    if not isinstance(queue, str) or not re.fullmatch(r"[\w-]{1,100}", queue):
        raise PlanCompileError(f"queue= is {queue!r}. Use letters, digits, '-' and '_'.")
    return queue


def _refuse(instead: str, /, **keywords: Any) -> None:
    for keyword, value in keywords.items():
        if value is not None and value is not False and value not in ([], ()):
            raise PlanCompileError(f"{keyword}= cannot be used here. {instead}.")
