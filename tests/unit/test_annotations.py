"""An annotation may name a type that is imported only for type checkers. From Python 3.14 it needs no quotes."""

import sys
import types

import pytest

from lazybridge_worker import Agent, compose
from lazybridge_worker.testing import ScriptedModel, call_tool
from lazybridge_worker.tracking.fingerprint import fingerprint

# Each ` stands for a quote, or for nothing.
PROGRAM = """
import collections.abc, pydantic

class Order(pydantic.BaseModel):
    count: int

class Helper:
    session: `Session`

def double(order: Order, session: `Session | None` = None, on: `collections.abc.Callable[[Row], int]` = None) -> int:
    return Helper and order.count * 2

def look_up(count: int, unit: `list[Unit]` = ()) -> `Row`:
    return count + 1

def is_long(result: `Envelope`, index: int) -> bool:
    return index > 0
"""
QUOTES = ['"', ""] if sys.version_info >= (3, 14) else ['"']


def program(quote):
    module = types.ModuleType("program")
    exec(PROGRAM.replace("`", quote), vars(module))
    return module


@pytest.mark.parametrize("quote", QUOTES)
def test_functions_tools_and_callbacks_may_name_an_undefined_type(quote):
    user = program(quote)
    assert Agent(user.double)('{"count": 2}').text() == "4"
    model = ScriptedModel([call_tool("look_up", count="1"), "done"])
    assert Agent(model, tools=[user.look_up])("task").ok
    assert "'2'" in str(model.requests[-1])
    assert compose(Agent(str.upper), Agent(str.strip), when=user.is_long)("task ").ok
    assert fingerprint(user.double) == fingerprint(program('"').double)
