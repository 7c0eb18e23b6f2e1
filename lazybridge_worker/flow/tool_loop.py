"""A model that may call tools: turn, tool calls side by side, turn again."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lazybridge_worker.codec import digest
from lazybridge_worker.flow.data import BoxContents, NameInBox, PastTurn, ToolsWanted, ToolTurn
from lazybridge_worker.flow.node import Node, Planning
from lazybridge_worker.flow.scope import Scope
from lazybridge_worker.flow.shapes import first_of, side_by_side
from lazybridge_worker.flow.values import Outcome, Prompt


class Tool(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema
    node: Node  # given the arguments as JSON
    text_parameter: str | None = None  # or, if this is set, given just that argument
    name_in_box: NameInBox | None = None  # set if its node serves a whole Toolbox


class Toolbox(NamedTuple):
    """Tools that are known only at run time, such as an MCP server's."""

    contents: Node  # answers with BoxContents
    call: Node  # given the arguments as text and a NameInBox as data


class ToolLoop(Node):
    """The turn is given a ToolTurn as data, and answers with ToolsWanted while it wants more."""

    def __init__(self, turn: Node, tools: Sequence[Tool], boxes: Sequence[Toolbox], max_turns: int, limit: int) -> None:
        nodes = [*(tool.node for tool in tools), *(node for box in boxes for node in box)]
        super().__init__(turn, *nodes, shape=[[tool[:3] for tool in tools], max_turns])
        self.turn, self.tools, self.boxes, self.max_turns, self.limit = turn, tools, boxes, max_turns, limit

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        mark = scope.trail.mark()
        tools = {tool.name: tool for tool in self.tools}
        for index, box in enumerate(self.boxes, 1):
            contents = yield from box.contents.plan(scope.aside("tools").again("box", index), Prompt(""))
            if contents.error:
                return contents
            listed: BoxContents = contents.data or []
            for name, description, parameters in listed:
                if name in tools:
                    message = f"Two tools are named '{name}'. Rename one, or attach the servers to different agents."
                    return Outcome.failed("DuplicateTool", message, scope.label, [contents.key])
                tools[name] = Tool(name, description, parameters, box.call, name_in_box=name)
        tools = _legally_named(tools)
        offered = [tool[:3] for tool in tools.values()]
        exchanges: list[PastTurn] = []
        for number in range(1, self.max_turns + 1):
            here = scope.again("turn", number)
            here.emit("loop_step", turn=number)
            reply = yield from self.turn.plan(
                here, replace(given, data=ToolTurn(tools=offered, exchanges=[*exchanges]))
            )
            if reply.error or not reply.data:
                return reply
            if number == self.max_turns:
                break  # no turn is left to read the results
            wanted: ToolsWanted = reply.data
            calls = wanted["calls"]
            work = [
                (_Use(name, tools.get(name)), here.aside(f"tool {index}"), Prompt(arguments))
                for index, (_, name, arguments) in enumerate(calls, 1)
            ]
            results = yield from side_by_side(scope, work, self.limit)
            errors = filter(None, (result.error for result in results))
            if ending := first_of([error for error in errors if error.outage or error.skipped]):
                return Outcome(error=ending)  # or the model's excuse would be kept as the answer
            shown = [
                (call[0], f"Error: {result.error}" if result.error else result.text, bool(result.error))
                for call, result in zip(calls, results, strict=True)
            ]
            exchanges.append((wanted["said"], shown))
        message = (
            f"The model was still calling tools after {self.max_turns} turns. Raise max_turns, or narrow the task."
        )
        return Outcome.failed("MaxTurnsExceeded", message, scope.label, scope.trail.everything_since(mark))


def legal_name(name: str) -> str:
    """As the providers demand."""
    return re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:64]


def _legally_named(tools: dict[str, Tool]) -> dict[str, Tool]:
    """A name that is legal stays. Any other becomes the nearest one that is free."""
    renamed: dict[str, Tool] = {}
    for name, tool in tools.items():
        legal = legal_name(name)
        while not legal or (legal != name and (legal in tools or legal in renamed)):
            legal = f"{legal[:57]}_{digest(name, legal)[:6]}"
        renamed[legal] = tool._replace(name=legal)
    return renamed


class _Use(Node):
    """One call of a tool. What goes wrong, short of an outage, is shown to the model, which may try another way."""

    def __init__(self, name: str, tool: Tool | None) -> None:
        self.name, self.tool = name, tool

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        scope.names = (*scope.names[:-1], self.name)
        scope.emit("tool_call", self.name, tool=self.name, arguments=given.text)
        outcome = yield from self._run(scope.having(enclosed={}, inputs={}), given.text)
        scope.trail.steps.clear()  # or the tool's next call would take them for its own
        if outcome.error:
            if not (outcome.error.outage or outcome.error.skipped):
                scope.trail.went_past(f"tool {self.name} failed" if self.tool else "unknown tool")
            scope.emit("tool_error", self.name, tool=self.name, error=str(outcome.error))
        else:
            scope.emit("tool_result", self.name, tool=self.name, output=outcome.text)
        return outcome

    def _run(self, scope: Scope, arguments: str) -> Planning:
        if self.tool is None:
            return Outcome.failed("UnknownTool", f"There is no tool named {self.name!r}.")
        if self.tool.text_parameter is None:
            return (yield from self.tool.node.plan(scope, Prompt(arguments, data=self.tool.name_in_box)))
        try:
            task = json.loads(arguments)[self.tool.text_parameter]
        except (ValueError, LookupError, TypeError, RecursionError):
            task = None
        if not isinstance(task, str):
            return Outcome.failed("BadArguments", f"Give one string argument, {self.tool.text_parameter!r}.")
        return (yield from self.tool.node.plan(scope, Prompt(task)))
