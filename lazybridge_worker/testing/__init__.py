"""Stand-ins for models, for tests that must not call one."""

from lazybridge_worker.testing.scripted import MockAgent, ScriptedModel, call_tool

__all__ = ["MockAgent", "ScriptedModel", "call_tool"]
