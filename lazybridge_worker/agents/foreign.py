"""Agents of the `lazybridge` package, which is recognised but never imported."""

import inspect
from typing import Any

from lazybridge_worker.tracking.objects import content_of

# The attributes of its agents, engines, steps, tools and guards that shape an answer.
_SHAPING = (
    *("name", "description", "engine", "agents", "output", "output_validator", "verify", "max_verify", "fallback"),
    *("model", "system", "temperature", "thinking", "tool_choice", "native_tools", "_tools_raw", "func", "sources"),
    *("steps", "target", "task", "context", "parallel", "routes", "routes_by", "after_branches"),
    *("guard", "_guards", "_input_fn", "_output_fn"),
)


def is_foreign_agent(target: Any) -> bool:
    return _is_foreign(target) and callable(target) and hasattr(target, "run")


def foreign_settings(agent: Any) -> Any:
    """All that shapes its answers."""
    return _described(agent, frozenset())


def _is_foreign(value: Any) -> bool:
    kinds = [value] if inspect.isfunction(value) else type(value).__mro__
    return any(str(kind.__module__).partition(".")[0] == "lazybridge" for kind in kinds)


def _described(value: Any, enclosing: frozenset[int]) -> Any:
    if id(value) in enclosing:
        return None
    enclosing |= {id(value)}
    if isinstance(value, list | tuple):
        return [_described(item, enclosing) for item in value]
    if not _is_foreign(value):
        return value
    if inspect.isfunction(value):  # what `as_tool` makes, which holds its agent
        return _described([*filter(is_foreign_agent, map(content_of, value.__closure__ or ()))], enclosing)
    settings = {name: getattr(value, name, None) for name in _SHAPING}
    return [
        type(value).__name__,
        {name: _described(each, enclosing) for name, each in settings.items() if each is not None},
    ]
