"""AgentTeam: members with roles, and a coordinator that decides who works next."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lazybridge_worker.agents.agent import Agent
from lazybridge_worker.agents.composable import Blocking
from lazybridge_worker.agents.lowering import checked_name, lower, unique_names, whole_number
from lazybridge_worker.agents.narration import narrate_team
from lazybridge_worker.errors import PlanCompileError
from lazybridge_worker.flow.events import Event
from lazybridge_worker.flow.shapes import Named
from lazybridge_worker.flow.team import Team
from lazybridge_worker.models.engine import LLMEngine


@dataclass
class TeamAgent:
    name: str
    role: str
    agent: Any
    capabilities: Sequence[str] = ()

    @classmethod
    def with_builtins(
        cls, *, name: str, role: str, llm: Any, mcps: Sequence[Any] | None = None, capabilities: Sequence[str] = ()
    ) -> "TeamAgent":
        """A member with the provider's hosted web search, and the tools of any MCP servers."""
        prompt = getattr(llm, "system", "") or f"You are {name}. Your role: {role}"
        return cls(name, role, Agent.with_builtins(llm, prompt, mcps=mcps, name=name), capabilities)


class AgentTeam(Blocking):
    def __init__(
        self,
        *,
        coordinator: Any,
        agents: Sequence[TeamAgent],
        name: str | None = None,
        description: str | None = None,
        max_rounds: int = 10,
        shared_memory: bool = False,
    ) -> None:
        """With `shared_memory`, each member is shown the earlier rounds as context."""
        if (
            not isinstance(agents, list | tuple)
            or not agents
            or not all(isinstance(member, TeamAgent) for member in agents)
        ):
            raise PlanCompileError("agents= takes a list of one or more TeamAgent(name, role, agent).")
        self._set_name(name, "team")
        self.description, self.agents = description, agents
        self._members = unique_names(((checked_name(member.name), True) for member in agents), self.name)
        coordinator = LLMEngine(coordinator) if isinstance(coordinator, str) else coordinator
        members = {member.name: Named(member.name, lower(member.agent).node) for member in agents}
        roster = "\n".join(
            f"- {member.name}: {member.role}"
            + (f" (can do: {', '.join(member.capabilities)})" if member.capabilities else "")
            for member in agents
        )
        rounds = whole_number("max_rounds", max_rounds, 1)
        self.node = Team(lower(coordinator).node, members, roster, rounds, shared_memory)

    def _narrate(self, events: Iterable[Event]) -> Iterator[Event]:
        return narrate_team(events, self.name, self._members)
