"""A plan that sorts each message into a typed ticket and routes it. MockAgents stand in for models."""

from typing import Literal

from pydantic import BaseModel

from lazybridge_worker import Plan, Step, from_start
from lazybridge_worker.testing import MockAgent


class Ticket(BaseModel):
    desk: Literal["billing", "repairs"]
    urgent: bool


def page_an_engineer(ticket: Ticket) -> str:
    return "An engineer is on the way." if ticket.urgent else "We will repair it this week."


def sign(reply: str) -> str:
    return f"{reply} Yours, the help desk."


sorter = MockAgent({"invoice": Ticket(desk="billing", urgent=False), "*": Ticket(desk="repairs", urgent=True)})
help_desk = Plan(
    Step(sorter, name="sort", output=Ticket, routes_by="desk", after_branches="sign"),
    Step(MockAgent("We have sent a new invoice."), name="billing", task=from_start),
    Step(page_an_engineer, name="repairs"),
    Step(sign),
    name="help_desk",
)

if __name__ == "__main__":
    for env in help_desk.run_many(["My invoice is wrong.", "The boiler is leaking."]):
        print(f"{env.task}\n  {' → '.join(env.steps)}: {env.text()}")
