"""A team that revises a draft, watched as it works. Scripts stand in for models, so it needs no key."""

from lazybridge_worker import AgentTeam, TeamAgent
from lazybridge_worker.testing import MockAgent, ScriptedModel

decisions = [
    {"next_agent": "writer"},
    {"next_agent": "reviewer", "prompt": "Review: Tides happen."},
    {"next_agent": "writer", "prompt": "Say what causes tides."},
    {"done": True},
]
team = AgentTeam(
    coordinator=ScriptedModel(decisions),
    agents=[
        TeamAgent("writer", "Writes drafts", MockAgent(["Tides happen.", "The moon raises the tides."])),
        TeamAgent("reviewer", "Finds what is missing", MockAgent("It gives no cause.")),
    ],
)

if __name__ == "__main__":
    for event in team.stream("Explain tides."):
        if event.type == "tool_called":
            print(f"{event.payload['agent']} is asked: {event.payload['prompt']}")
        elif event.type in ("tool_completed", "run_completed"):
            print(f"{event.payload.get('agent', 'the team')} answers: {event.payload['output']}")
