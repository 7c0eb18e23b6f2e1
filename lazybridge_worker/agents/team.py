"""AgentTeam: members with roles, and a coordinator that decides who works next."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, InstanceOf

from lazybridge_worker.agents.agent import Agent
from lazybridge_worker.agents.keywords import EngineLike, McpServers, Model
from lazybridge_worker.agents.lowering import Member, StageLike, checked_name, lower, unique_names
from lazybridge_worker.agents.narration import narrate_team
from lazybridge_worker.agents.running import Blocking
from lazybridge_worker.errors import PlanCompileError
from lazybridge_worker.flow.events import Event
from lazybridge_worker.flow.shapes import Named
from lazybridge_worker.flow.team import Team
from lazybridge_worker.models.engine import LLMEngine
from lazybridge_worker.options import Count, Frozen, Must, check_values, checked


@dataclass
class TeamAgent(Member):
    """A member of an AgentTeam, whose coordinator is told its `role` and `capabilities`. It also serves as a step."""

    name: str
    role: str
    agent: StageLike
    capabilities: Annotated[Sequence[str], Must("a list of texts")] = ()

    def __post_init__(self) -> None:
        check_values("TeamAgent", vars(self), TeamAgent, PlanCompileError)

    @classmethod
    def with_builtins(
        cls, *, name: str, role: str, llm: Model, mcps: McpServers | None = None, capabilities: Sequence[str] = ()
    ) -> "TeamAgent":
        """A member with the provider's hosted web search, and the tools of any MCP servers."""
        prompt = getattr(llm, "system", "") or f"You are {name}. Your role: {role}"
        return cls(name, role, Agent.with_builtins(llm, prompt, mcps=mcps, name=name), capabilities)


Members = Annotated[
    Sequence[InstanceOf[TeamAgent]], Field(min_length=1), Must("a list of one or more TeamAgent(name, role, agent)")
]


class AgentTeam(Frozen, Blocking):
    """Members with roles, and a coordinator that decides who works next and when the task is done.

    Args:
        coordinator: An LLMEngine, a model's name or an agent.
        agents: The members.
        name: Names it in results and checkpoints.
        description: Tells a model what it does, when it is a tool.
        max_rounds: The most turns that members take. A team that needs more fails.
        shared_memory: Show each member the earlier rounds as context.
    """

    @checked(PlanCompileError)
    def __init__(
        self,
        *,
        coordinator: EngineLike,
        agents: Members,
        name: str | None = None,
        description: str | None = None,
        max_rounds: Count = 10,
        shared_memory: bool = False,
    ) -> None:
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
        self.node = Team(lower(coordinator).node, members, roster, max_rounds, shared_memory)
        self._freeze()

    def _narrate(self, events: Iterable[Event]) -> Iterator[Event]:
        return narrate_team(events, self.name, self._members)
