"""Stand-ins for models, for tests that must not call one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lazybridge_worker.testing.scripted import MockAgent, ScriptedModel, call_tool

__all__ = ["MockAgent", "ScriptedModel", "call_tool"]


def _import_late(name: str) -> Any:
    """The stand-in's process needs none of them, and starts in half the time without."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.scripted"), name)


if not TYPE_CHECKING:  # or a type checker would allow any name to be imported
    __getattr__ = _import_late
