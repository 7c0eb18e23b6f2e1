"""What a run tells those who watch it. Events come from planning, so its checkpoints can tell them again."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lazybridge_worker.flow.values import Outcome


@dataclass(slots=True)
class Event:
    """Something that happened in a run: its `type`, a `message`, details in `payload`, and a Unix `timestamp`."""

    type: str
    message: str = ""
    payload: dict[str, Any] = field(default_factory=dict)
    timestamp: float = field(default_factory=time.time)


Watcher = Callable[[Event], object]


def cut_short(name: str, outcome: Outcome) -> Event:
    """The last event of a run whose planning never came to its end."""
    error = outcome.error and str(outcome.error)
    about = {"stage": "", "path": (), "agent": name, "outermost": True, "output": outcome.text, "error": error}
    return Event("agent_finish", name, about | outcome.usage._asdict())
