import pytest

from lazybridge_worker import Agent
from lazybridge_worker.errors import AccountFault, PassingFault, StoreUnavailable
from lazybridge_worker.testing import MockAgent, call_tool
from tests.compositions.cast import broken, caller, delegate

pytestmark = pytest.mark.usefixtures("quick_retries")
PASSING = [PassingFault("Unavailable", "down"), StoreUnavailable("down")]


def failing(fault, times):
    left = iter(range(times))

    def lookup():
        if next(left, None) is not None:
            raise fault
        return "found"

    return lookup


@pytest.mark.parametrize("fault", PASSING)
def test_a_tool_is_tried_again_after_a_passing_fault(run, fault):
    assert run(caller(call_tool("lookup"), tools=[failing(fault, 2)]), "x").text() == "found"


@pytest.mark.parametrize("fault", PASSING)
def test_an_outage_that_lasts_is_never_shown_to_the_model(outage_of, fault):
    agent = caller(call_tool("lookup"), tools=[failing(fault, 1000)])
    assert "down" in outage_of(agent, "x")
    assert len(agent.engine.requests) == 1


def test_an_outage_is_not_hidden_by_what_stands_between_it_and_the_model():
    unpaid = MockAgent(AccountFault("NoCredit", "empty"), name="inner")
    tools = [
        unpaid,
        Agent.parallel(broken(), unpaid, name="inner"),
        Agent.chain(unpaid, name="inner", fallback=broken()),
        Agent(lambda text: unpaid(text), name="inner"),
    ]
    for tool in tools:
        agent = caller(delegate("inner"), tools=[tool])
        assert (agent("x").ok, len(agent.engine.requests)) == (False, 1)


def test_an_outage_that_uses_up_a_tools_timeout_is_still_an_outage():
    agent = caller(call_tool("lookup"), tools=[failing(PassingFault("Down", "down", 5), 1000)], tool_timeout=0.2)
    assert (agent("x").ok, len(agent.engine.requests)) == (False, 1)


def test_a_tools_own_exception_is_the_models_to_handle(run):
    env = run(caller(call_tool("lookup"), tools=[failing(TimeoutError("slow"), 1)]), "x")
    assert env.text() == "Error: TimeoutError: slow"
