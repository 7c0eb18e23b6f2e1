"""A chain whose judge sends the first draft back. MockAgents stand in for models, so it needs no key."""

from lazybridge_worker import Agent
from lazybridge_worker.testing import MockAgent

researcher = MockAgent("- two tides a day\n- the moon causes them", name="researcher")
writer = MockAgent(["Tides happen.", "The moon raises two tides a day."], name="writer")


def names_the_cause(text: str) -> bool | str:
    return "moon" in text or "Say what causes them."


note = Agent.chain(researcher, writer, verify=names_the_cause, name="note", verbose=True)

if __name__ == "__main__":
    note("Explain tides.")
