"""An agent's engine from its several spellings, and a model with its tools as a node."""

from collections.abc import Sequence
from typing import Any

from lazybridge_worker.agents.keywords import refuse
from lazybridge_worker.agents.lowering import limited
from lazybridge_worker.agents.mcp import toolbox
from lazybridge_worker.agents.tools import tools_from
from lazybridge_worker.errors import PlanCompileError
from lazybridge_worker.flow.node import Inline, Node
from lazybridge_worker.flow.tool_loop import ToolLoop
from lazybridge_worker.models.base import Caching, Engine
from lazybridge_worker.models.engine import LLMEngine
from lazybridge_worker.runtime.stages import ModelCall


def engine_of(spellings: list[Any], prompt: str | None) -> Any:
    given = [each for each in spellings if each is not None]
    if len(given) != 1:
        raise PlanCompileError("An Agent needs either engine=, model= or llm=, and only one of them.")
    engine = LLMEngine(given[0]) if isinstance(given[0], str) else given[0]
    if prompt is None:
        return engine
    if not isinstance(engine, Engine):
        raise PlanCompileError("prompt= cannot be used here. Give it to the agent that calls a model.")
    return engine.replace(system=prompt)


def model_node(
    engine: Engine,
    tools: Sequence[Any],
    tool_timeout: float | None,
    max_retries: int | None,
    retry_delay: float | None,
    cache: Caching,
    native_tools: Sequence[str] | None,
    mcps: Sequence[Any] | None,
) -> Node:
    if max_retries is not None:
        engine = engine.replace(max_retries=max_retries)
    if retry_delay is not None:
        engine = engine.replace(retry_delay=retry_delay)
    if native_tools and not engine.searches_web:
        raise PlanCompileError(
            f"native_tools= cannot be used: {engine.model} has no hosted search. Give it a search tool."
        )
    turn = ModelCall(engine, bool(native_tools), cache)
    if not (tools or mcps):
        refuse("This agent has no tools", tool_timeout=tool_timeout)
        if not native_tools:
            return turn
    timed = [tool._replace(node=limited(tool.node, tool_timeout)) for tool in tools_from(tools)]
    boxes = [box._replace(call=limited(box.call, tool_timeout)) for box in map(toolbox, mcps or ())]
    return Inline(ToolLoop(turn, timed, boxes, engine.max_turns, engine.max_parallel_tools))
