"""Functions and agents as a model's tools."""

import inspect
from collections.abc import Iterable
from typing import Any

from pydantic import ConfigDict, Field, PydanticUserError, create_model

from lazybridge_worker.agents.foreign import is_foreign_agent
from lazybridge_worker.agents.functions import declared_kind, hints_of, name_of, outcome_of, user_stage
from lazybridge_worker.agents.lowering import Lowerable, lower
from lazybridge_worker.annotations import signature_of
from lazybridge_worker.errors import PlanCompileError, StageError
from lazybridge_worker.flow.node import Node
from lazybridge_worker.flow.payloads import written
from lazybridge_worker.flow.tool_loop import Tool, legal_name
from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.runtime.threads import invoke


def tools_from(targets: Iterable[Any]) -> list[Tool]:
    tools: dict[str, Tool] = {}
    for tool in map(_tool, targets):
        if tools.setdefault(tool.name, tool) is not tool:
            raise PlanCompileError(f"Two tools are named '{tool.name}'. The model picks by name; rename one.")
    return list(tools.values())


def _tool(target: Any) -> Tool:
    if isinstance(target, Tool):
        return target
    if isinstance(target, Lowerable) or is_foreign_agent(target):
        if target.name == getattr(getattr(target, "engine", None), "model", None):
            raise PlanCompileError(f"An agent on {target.name} is listed in tools= without a name. Give it a name=.")
        return agent_tool(target.name, target.description, lower(target).node)
    if callable(target):
        return _function_tool(target)
    raise PlanCompileError(f"A tool must be a function, an agent or a composition, not {target!r:.80}.")


def agent_tool(name: str, description: str | None, node: Node) -> Tool:
    """It takes one string, `task`; or, for a pipeline with several inputs, one string for each."""
    if node.wants:
        raise PlanCompileError(
            f"'{name}' cannot be a tool, since a function in it takes '{node.wants[0]}' and a tool sees no row. "
            f"Make it a Pipeline with {{{node.wants[0]}}} in a prompt, so that the model gives the value."
        )
    inputs = node.required_inputs
    names = inputs if len(inputs) > 1 else ["task"]
    parameters = {"type": "object", "properties": {each: {"type": "string"} for each in names}, "required": names}
    return Tool(
        legal_name(name),
        description or f"Give a task to {name}.",
        parameters,
        node,
        None if len(inputs) > 1 else "task",
    )


def _function_tool(function: Any) -> Tool:
    from docstring_parser import parse  # slow to import

    name, hints, declared = name_of(function), hints_of(function), declared_kind(function)
    docstring = parse(inspect.getdoc(getattr(function, "func", function)) or "")
    described = {parameter.arg_name: parameter.description for parameter in docstring.params}
    fixed = getattr(function, "keywords", {})  # what a partial has set is not the model's to see or change
    parameters = [
        each
        for each in signature_of(function).parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and each.name not in fixed
    ]
    fields: dict[str, Any] = {}
    for place, each in enumerate(parameters):  # numbered, since names such as `schema` and `_x` clash with pydantic's
        about: dict[str, Any] = {"description": described[each.name]} if described.get(each.name) else {}
        default = ... if each.default is each.empty else each.default
        fields[f"p{place}"] = hints.get(each.name, Any), Field(default, alias=each.name, **about)
    try:
        model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        schema = model.model_json_schema()
    except PydanticUserError:
        raise PlanCompileError(
            f"A model cannot fill in the parameters of tool '{name}'. Use JSON types or models."
        ) from None

    async def act(prompt: Prompt) -> Outcome:
        values = list(
            zip(parameters, vars(model.model_validate_json(prompt.text.strip() or "{}")).values(), strict=True)
        )
        positional = [value for each, value in values if each.kind is each.POSITIONAL_ONLY]
        keywords = {each.name: value for each, value in values if each.kind is not each.POSITIONAL_ONLY}
        result = await invoke(function, *positional, **keywords)
        try:
            return outcome_of(result, declared)
        except StageError:  # a model needs only the text, even of a value that would not come back the same
            return Outcome(written(result, declared)[0])

    return Tool(
        legal_name(name), (docstring.description or "").strip() or name, schema, user_stage("tool", act, function)
    )
