"""The planner's events, retold as the ones that `stream()` documents for pipelines and teams."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lazybridge_worker.flow.events import Event


def narrate_steps(
    events: Iterable[Event],
    name: str,
    stages: Sequence[Sequence[str]] | None = None,
    owners: Mapping[str, str] | None = None,
) -> Iterator[Event]:
    """`stages` lists the names in each stage, several for a parallel one. `owners` gives a branch's top-level step."""
    stage_of = {step: stage for stage in stages or () for step in stage}
    started, completed = set[str](), 0
    for event in events:
        about, path = event.payload, event.payload["path"]
        step = about.get("agent") if event.type in ("agent_start", "agent_finish") and len(path) < 2 else None
        if about.get("outermost") and event.type == "agent_start":
            yield _told(
                event, "run_started", name, stages=len(stages or ()), inputs=about["inputs"], task=about["task"]
            )
        elif about.get("outermost"):
            yield _ending(event, steps_completed=completed if stages is None else _whole(stages, started))
        elif step is None or (stages is not None and step not in stage_of):
            top = path[0] if path else step or name
            yield replace(event, payload={**about, "pipeline_step": (owners or {}).get(top, top)})
        elif event.type == "agent_finish":
            completed += not about["error"]
            yield _result(event, step=step)
            if about["error"]:
                started.discard(step)
        elif len(stage := stage_of.get(step, [step])) == 1:
            started.add(step)
            yield _told(event, "step_started", step, step=step)
        elif step not in started:
            started.update(stage)
            together = ", ".join(stage)
            yield _told(event, "step_started", together, step=together, parallel=True, steps=list(stage))


def narrate_team(events: Iterable[Event], name: str, members: Sequence[str]) -> Iterator[Event]:
    rounds = 0
    for event in events:
        about, path = event.payload, event.payload["path"]
        if about.get("outermost") and event.type == "agent_start":
            yield _told(event, "run_started", name, task=about["task"], agents=list(members))
        elif about.get("outermost"):
            yield _ending(event, rounds=rounds)
        elif not path and event.type == "planning":
            yield _told(event, "planning_started", f"Round {about['round']}", round=about["round"])
        elif not path and event.type == "unknown_member":
            yield _told(event, "tool_failed", f"No member is named {about['agent']!r}", agent=about["agent"])
        elif len(path) == 1 and event.type == "agent_start":
            yield _told(event, "tool_called", about["agent"], agent=about["agent"], prompt=about["task"])
        elif len(path) == 1 and event.type == "agent_finish":
            rounds += not about["error"]
            yield _result(event, agent=about["agent"])
        else:
            yield replace(event, payload={**about, "pipeline_step": path[0] if path else name})


def _whole(stages: Sequence[Sequence[str]], done: set[str]) -> int:
    return sum(done.issuperset(stage) for stage in stages)


def _told(event: Event, kind: str, message: str, /, **payload: Any) -> Event:
    payload |= {name: event.payload[name] for name in ("item", "skip_reason") if name in event.payload}
    return Event(kind, message, payload, event.timestamp)


def _result(event: Event, **payload: Any) -> Event:
    if error := event.payload["error"]:
        return _told(event, "tool_failed", error, error=error, **payload)
    return _told(event, "tool_completed", event.message, output=event.payload["output"], **payload)


def _ending(event: Event, **payload: Any) -> Event:
    if error := event.payload["error"]:
        return _told(event, "run_failed", error, error=error, output=event.payload["output"], **payload)
    return _told(event, "run_completed", event.message, output=event.payload["output"], **payload)
