"""One of each composition. Every decision is noted, and the route depends on the row's number."""

import json
import re

from lazybridge_worker import Agent, AgentTeam, Pipeline, Plan, Step, TeamAgent, compose, parallel, step
from tests.support.fleet_pipelines import chain, model, note

MODULE = __name__


def is_odd(question, text):
    note(question, text)
    return int(re.search(r"row (\d+)", text)[1]) % 2 == 1


def shout(text):
    note("shout", text)
    return f"{text}!"


def look_up(query: str) -> str:
    note("look_up", query)
    return f"found {query}"


def judge(draft):
    note("judge", draft)
    return "approved" if "Feedback" in draft else "rejected: once more"


def needs_polish(envelope):
    note("needs_polish", envelope.text())
    return envelope.text().count("polish(") < 2


def coordinate(briefing):
    first = "left" if is_odd("coordinate", briefing) else "right"
    members = [first, "last", first][briefing.count("Round ") :]
    return json.dumps({"next_agent": members[0], "prompt": briefing} if members else {"done": True})


band = Agent.chain(
    Agent.parallel(model("quick"), Agent.chain(model("slow"), model("slower"), model("slowest"))),
    model("merge"),
    name="band",
)
verified = Agent.chain(model("draft"), model("edit"), verify=judge, name="verified")
tools = Agent.chain(model("search", tools=[look_up]), model("report"), name="tools")
plan = Plan(
    Step(
        model("triage"),
        routes={"odd": lambda seen: is_odd("route", seen.text()), "even": bool},
        after_branches="polish",
    ),
    Step(model("odd")),
    Step(model("even")),
    Step(model("polish"), routes={"polish": needs_polish}),
    Step(shout),
    name="plan",
)
pipeline = Pipeline(
    step("classify", model("classify"), prompt="{topic}"),
    step(
        "answer",
        router=lambda seen: is_odd("router", seen["classify"].output),
        branches={True: step("yes", model("yes")), False: step("no", fn=shout)},
    ),
    parallel(step("one", model("one")), step("two", model("two"))),
    step("sum", model("sum"), prompt="{one.output} and {two.output}"),
    name="pipeline",
)
team = AgentTeam(
    coordinator=coordinate,
    agents=[TeamAgent(name, "works", model(name)) for name in ("left", "right", "last")],
    name="team",
)
composed = compose(
    model("first"),
    model("second"),
    model("third"),
    when=lambda seen, index: index == 0 or is_odd("when", seen.text()),
    transform=lambda seen: shout(seen.text()),
    name="composed",
)
delegating = model("delegating", tools=[Agent.chain(model("research"), shout, name="helper")])

ALL = (chain, band, verified, tools, plan, pipeline, team, composed, delegating)


def rows_for(composition, count):
    mark = " [[tools:1]]" if composition in (tools, delegating) else ""
    return [f"{composition.name} row {number}{mark}" for number in range(1, count + 1)]
