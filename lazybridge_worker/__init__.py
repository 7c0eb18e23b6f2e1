"""Durable chains of LLM agents on Celery: no accepted row is lost, and no recorded call is paid for twice."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lazybridge_worker.agents.agent import Agent
    from lazybridge_worker.agents.approval import approval
    from lazybridge_worker.agents.boundary import ContentGuard, Guard, GuardAction, GuardChain
    from lazybridge_worker.agents.comparing import acompare, compare
    from lazybridge_worker.agents.compose import compose, pipe
    from lazybridge_worker.agents.functions import version
    from lazybridge_worker.agents.lists import keep, majority
    from lazybridge_worker.agents.parallel import ParallelAgent
    from lazybridge_worker.agents.pipeline import Pipeline, parallel, step
    from lazybridge_worker.agents.plan import Plan
    from lazybridge_worker.agents.predicates import when
    from lazybridge_worker.agents.registering import register
    from lazybridge_worker.agents.state import Memory, Store
    from lazybridge_worker.agents.steps import (
        Step,
        from_agent,
        from_memory,
        from_parallel,
        from_parallel_all,
        from_prev,
        from_start,
        from_step,
    )
    from lazybridge_worker.agents.team import AgentTeam, TeamAgent
    from lazybridge_worker.agents.watching import Session
    from lazybridge_worker.client.batch import Batch, delete_older_than, list_batches, open_batch
    from lazybridge_worker.client.comparing.comparison import Comparison, open_comparison
    from lazybridge_worker.client.run import Run
    from lazybridge_worker.client.waiting import Waiting
    from lazybridge_worker.errors import (
        AccountFault,
        BatchPaused,
        DecisionRefused,
        LazyBridgeError,
        PassingFault,
        PlanCompileError,
        PlanPaused,
        RateLimited,
        Refusal,
        RunFailed,
        Skip,
        StageError,
        StoreRefused,
        StoreUnavailable,
        UsageError,
    )
    from lazybridge_worker.flow.envelope import Envelope
    from lazybridge_worker.flow.events import Event
    from lazybridge_worker.models.engine import LLMEngine
    from lazybridge_worker.runtime.stage_context import idempotency_key

__all__ = [
    "AccountFault",
    "Agent",
    "AgentTeam",
    "Batch",
    "BatchPaused",
    "Comparison",
    "ContentGuard",
    "DecisionRefused",
    "Envelope",
    "Event",
    "Guard",
    "GuardAction",
    "GuardChain",
    "LLMEngine",
    "LazyBridgeError",
    "Memory",
    "ParallelAgent",
    "PassingFault",
    "Pipeline",
    "Plan",
    "PlanCompileError",
    "PlanPaused",
    "RateLimited",
    "Refusal",
    "Run",
    "RunFailed",
    "Session",
    "Skip",
    "StageError",
    "Step",
    "Store",
    "StoreRefused",
    "StoreUnavailable",
    "TeamAgent",
    "UsageError",
    "Waiting",
    "acompare",
    "approval",
    "compare",
    "compose",
    "delete_older_than",
    "from_agent",
    "from_memory",
    "from_parallel",
    "from_parallel_all",
    "from_prev",
    "from_start",
    "from_step",
    "idempotency_key",
    "keep",
    "list_batches",
    "majority",
    "open_batch",
    "open_comparison",
    "parallel",
    "pipe",
    "register",
    "step",
    "version",
    "when",
]

# Each is imported on first use, so that a command or a program pays only for what it uses. The rest are errors.
_HOMES = {
    "agents.agent": "Agent",
    "agents.approval": "approval",
    "agents.boundary": "ContentGuard Guard GuardAction GuardChain",
    "agents.comparing": "acompare compare",
    "agents.compose": "compose pipe",
    "agents.functions": "version",
    "agents.lists": "keep majority",
    "agents.parallel": "ParallelAgent",
    "agents.pipeline": "Pipeline parallel step",
    "agents.plan": "Plan",
    "agents.predicates": "when",
    "agents.registering": "register",
    "agents.state": "Memory Store",
    "agents.steps": "Step from_agent from_memory from_parallel from_parallel_all from_prev from_start from_step",
    "agents.team": "AgentTeam TeamAgent",
    "agents.watching": "Session",
    "client.batch": "Batch delete_older_than list_batches open_batch",
    "client.comparing.comparison": "Comparison open_comparison",
    "client.run": "Run",
    "client.waiting": "Waiting",
    "flow.envelope": "Envelope",
    "flow.events": "Event",
    "models.engine": "LLMEngine",
    "runtime.stage_context": "idempotency_key",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _import_late(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = next((module for module, names in _HOMES.items() if name in names.split()), "errors")
    return globals().setdefault(name, getattr(import_module(f"{__name__}.{home}"), name))


if not TYPE_CHECKING:  # or a type checker would allow any name to be imported
    __getattr__ = _import_late
