"""Agents that several tests use. Each call costs a tenth of a cent."""

import json

import pytest

from lazybridge_worker import Agent, AgentTeam, TeamAgent
from lazybridge_worker.errors import StageError
from lazybridge_worker.testing import MockAgent, ScriptedModel, call_tool

DONE = json.dumps({"done": True})


def echo(name, **options):
    """Answers NAME(PROMPT)."""
    return MockAgent(lambda prompt: f"{name}({prompt})", name=name, **options)


def broken(name="broken", **options):
    return MockAgent(StageError("BadRequestError", "refused"), name=name, **options)


def caller(*calls, tools, **options):
    """Makes those tool calls in one turn, and then answers with their results."""

    def script(request):
        if not request.exchanges:
            return calls
        return " + ".join(result.text for result in request.exchanges[-1].results)

    return Agent(ScriptedModel(script), tools=tools, name="caller", **options)


def delegate(name, **arguments):
    return call_tool(name, **(arguments or {"task": "t"}))


def cost_of(calls):
    return pytest.approx(calls * 0.001)


def prompts(agent):
    return [request.prompt for request in agent.calls]


def systems(agent):
    return [request.system for request in agent.calls]


def assign(member, prompt=None):
    return json.dumps({"next_agent": member, "prompt": prompt, "done": False})


def team_of(decisions, *agents, **options):
    members = [TeamAgent(agent.name, "helps", agent) for agent in agents]
    return AgentTeam(coordinator=ScriptedModel(decisions), agents=members, **options)
