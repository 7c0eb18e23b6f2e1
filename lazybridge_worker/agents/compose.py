"""compose and pipe: agents in a row, with an early stop, a transform between them, and a shared history."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import SkipValidation

from lazybridge_worker.agents.functions import envelope_of, outcome_of, user_stage
from lazybridge_worker.agents.lowering import Lowered, StageLike, lower, unique_names
from lazybridge_worker.agents.running import Awaited
from lazybridge_worker.agents.state import conversation
from lazybridge_worker.agents.tasks import Task
from lazybridge_worker.annotations import signature_of
from lazybridge_worker.errors import PlanCompileError
from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.flow.history import SESSION, Turn
from lazybridge_worker.flow.node import Node
from lazybridge_worker.flow.shapes import END, Graph, GraphStep, Named
from lazybridge_worker.flow.shapes import Sequence as Chain
from lazybridge_worker.flow.templates import Bind
from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.options import Frozen, Function, checked
from lazybridge_worker.runtime.threads import invoke

Callback = Function  # (the previous result, its index from 0), or just the result; it may be async
SessionId = SkipValidation[str | int | UUID]


class _Link(NamedTuple):
    agent: Lowered
    when: Node | None = None  # asked before the agent: false ends the whole pipe, with the previous result
    transform: Node | None = None  # makes the agent's prompt


class Pipe(Frozen, Awaited):
    """Agents in a row, as `compose` and `pipe` build them."""

    def __init__(self, links: Sequence[_Link], session_id: SessionId | None, name: str | None) -> None:
        self._set_name(name, "pipe")
        self._links, self._session_id = links, session_id
        self._names = unique_names(((link.agent.name, link.agent.has_own_name) for link in links), self.name)
        key = None if session_id is None else str(session_id)
        self.node = conversation(self._lower(Turn), None, key, unkeyed=self._lower(lambda node: node))
        self._freeze()

    @checked(PlanCompileError)
    def then(
        self,
        agent: StageLike,
        *,
        when: Callback | None = None,
        transform: Callback | None = None,
        session_id: SessionId | None = None,
    ) -> Pipe:
        """A longer pipe. This one stays as it is."""
        link = _link(agent, when, transform, len(self._links) - 1)
        return Pipe([*self._links, link], session_id or self._session_id, self.name if self.has_own_name else None)

    async def run(
        self, task: Any = None, /, *, on_chunk: Callable[[str], Any] | None = None, **inputs: Any
    ) -> Envelope:
        """`on_chunk` is given the last agent's text as it is written. `session_id` overrides the pipe's."""
        if on_chunk is None:
            return await self.arun(task, **inputs)
        async for piece in self._stream_text(self._task(task, inputs)):
            if isinstance(piece, str) and inspect.isawaitable(called := on_chunk(piece)):
                await called
        assert isinstance(piece, Envelope)
        return piece

    def _task(self, task: Any, inputs: Mapping[str, Any]) -> Task:
        others = dict(inputs)
        session_id = others.pop("session_id", None)
        plain = super()._task(task, others)
        return plain if session_id is None else plain._replace(inputs={**plain.inputs, SESSION: str(session_id)})

    def _lower(self, wrap: Callable[[Node], Node]) -> Node:
        steps = [
            Named(name, Bind(wrap(link.agent.node), [link.transform]) if link.transform else wrap(link.agent.node))
            for name, link in zip(self._names, self._links, strict=True)
        ]
        gates = [*(link.when for link in self._links[1:]), None]
        if not any(gates):
            return Chain(*steps)
        return Graph([GraphStep(step.name, step, gate) for step, gate in zip(steps, gates, strict=True)], len(steps))


@checked(PlanCompileError)
def compose(
    *agents: StageLike,
    when: Callback | None = None,
    transform: Callback | None = None,
    session_id: SessionId | None = None,
    name: str | None = None,
) -> Pipe:
    """Agents in a row, each given the text of the one before.

    Args:
        agents: Two or more.
        when: Asked between agents, with the previous result and its index. False ends the run with that result.
        transform: Makes the next prompt from the same two.
        session_id: Names a history that the agents share, and that later runs go on with.
        name: Names it in results and checkpoints.
    """
    if len(agents) < 2:
        raise PlanCompileError("compose needs two agents or more.")
    later = (_link(agent, when, transform, index) for index, agent in enumerate(agents[1:]))
    return Pipe([_Link(lower(agents[0])), *later], session_id, name)


@checked(PlanCompileError)
def pipe(first: StageLike, *, session_id: SessionId | None = None, name: str | None = None) -> Pipe:
    """Begin a row of agents, to be lengthened with `.then(agent, when=, transform=)`. See `compose`."""
    return Pipe([_Link(lower(first))], session_id, name)


def _link(agent: Any, when: Callback | None, transform: Callback | None, index: int) -> _Link:
    gate = when and _callback_stage("when", when, index, lambda go_on: Outcome("" if go_on else END))
    return _Link(lower(agent), gate, transform and _callback_stage("transform", transform, index, outcome_of))


def _callback_stage(role: str, callback: Callback, index: int, read: Callable[[Any], Outcome]) -> Node:
    try:
        signature_of(callback).bind(None, index)
        extra = [index]
    except (TypeError, ValueError):
        extra = []

    async def act(prompt: Prompt) -> Outcome:
        return read(await invoke(callback, envelope_of(prompt), *extra))

    return user_stage(role, act, callback, extra)
