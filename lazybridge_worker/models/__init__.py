"""Engines, the APIs that they speak, and prices. The names here are those that an engine of your own needs."""

from lazybridge_worker.errors import AccountFault, PassingFault, RateLimited, Refusal, StageError
from lazybridge_worker.flow.values import Usage
from lazybridge_worker.models.base import Engine, Reply, Request, ToolCall

__all__ = [
    "AccountFault",
    "Engine",
    "PassingFault",
    "RateLimited",
    "Refusal",
    "Reply",
    "Request",
    "StageError",
    "ToolCall",
    "Usage",
]
