"""What a Plan is written with: Step, and the sentinels that say where a step's task comes from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lazybridge_worker.flow.envelope import Envelope


@dataclass(frozen=True)
class Sentinel:
    source: Literal["prev", "start", "step", "band", "agent", "memory"]
    name: str = ""


from_prev, from_start = Sentinel("prev"), Sentinel("start")


def from_step(name: str) -> Sentinel:
    """That step's latest result."""
    return Sentinel("step", name)


from_parallel = from_step


def from_parallel_all(first_of_band: str) -> Sentinel:
    """All of a band's results, each under its name."""
    return Sentinel("band", first_of_band)


def from_agent(name: str) -> Sentinel:
    """That agent's last output: in this run, or else in its Store. Empty if there is none."""
    return Sentinel("agent", name)


def from_memory(name: str) -> Sentinel:
    """That agent's history."""
    return Sentinel("memory", name)


@dataclass
class Step:
    """`target` is an agent, a function, or the name of one of the enclosing agent's tools."""

    target: Any
    task: Sentinel | str = from_prev
    context: Sentinel | str | Sequence[Sentinel | str] | None = None
    sources: Sequence[Any] | None = None
    writes: str | None = None
    input: Any = None
    output: Any = None
    parallel: bool = False
    name: str | None = None
    routes: Mapping[str, Callable[[Envelope], Any]] | None = None
    routes_by: str | None = None
    after_branches: str | None = None
