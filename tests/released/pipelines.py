"""One of each composition. A model's system prompt is COMPOSITION_ROLE, and each function notes that it ran."""

import os
import re
from typing import Literal

from pydantic import BaseModel

from lazybridge_worker import (
    Agent,
    AgentTeam,
    LLMEngine,
    Pipeline,
    Plan,
    Step,
    TeamAgent,
    compose,
    from_parallel_all,
    from_start,
    from_step,
    parallel,
    step,
)


class Ticket(BaseModel):
    row: str
    desk: Literal["billing", "repairs"]


def model(role, name="gpt-4o-mini", **options):
    return Agent(LLMEngine(name, system=role, price=(10, 20)), name=role.partition("_")[2], **options)


def note(function, text):
    with open("functions.log", "a") as log:
        log.write(f"{function} {text!r}\n")


def is_odd(text):
    note("is_odd", text)
    return int(re.search(r"#(\d+)", text)[1]) % 2 == 1


def shout(text):
    note("shout", text)
    return f"{text}!"


async def measure(text):
    note("measure", text)
    return {"text": text, "letters": len([letter for letter in text if letter.isalpha()])}


def look_up(query: str) -> str:
    """Find it in the archive."""
    note("look_up", query)
    return f"found {query}"


def wants_a_revision(draft):
    note("wants_a_revision", draft)
    return "approved" if "revised" in draft else "rejected: once more"


def repair(ticket: Ticket) -> str:
    note("repair", ticket.row)
    return f"repaired {ticket.row}"


chain = Agent.chain(model("chain_research"), model("chain_write"), model("chain_edit"), name="brief")
unnamed = Agent.chain(model("unnamed_draft"), model("unnamed_polish"))
fan = Agent.chain(
    Agent.parallel(model("fan_quick", "claude-haiku-4-5"), Agent.chain(model("fan_slow"), model("fan_slower"))),
    model("fan_merge"),
    name="fan",
)
pipeline = Pipeline(
    parallel(
        step("facts", agent=model("pipeline_facts"), prompt="Facts on {topic}"),
        step("doubts", agent=model("pipeline_doubts"), prompt="Doubts on {topic}"),
    ),
    step("draft", agent=model("pipeline_draft"), prompt="{facts.output} but {doubts}"),
    step(
        "final",
        router=lambda seen: is_odd(seen["draft"].output),
        branches={True: step("cut", agent=model("pipeline_cut"), prompt="Cut {draft}"), False: step("keep", fn=shout)},
    ),
    name="pipeline",
)
columns = Pipeline(
    step("pitch", agent=model("columns_pitch"), prompt="Sell {topic} to {audience}"),
    step("poster", agent=model("columns_poster"), prompt="For {audience}: {pitch.output}"),
    name="columns",
)
plan = Plan(
    Step(model("plan_sort"), routes={"odd": lambda env: is_odd(env.text()), "even": bool}, after_branches="left"),
    Step(model("plan_odd")),
    Step(model("plan_even"), task=from_start, context=from_step("sort")),
    Step(model("plan_left"), parallel=True),
    Step(model("plan_right"), parallel=True),
    Step(model("plan_join"), task=from_parallel_all("left")),
    name="plan",
)
team = AgentTeam(
    coordinator=LLMEngine("gpt-4o-mini", system="team_coordinator", price=(10, 20)),
    agents=[TeamAgent("writer", "Writes", model("team_writer")), TeamAgent("critic", "Checks", model("team_critic"))],
    name="team",
)
tools = Agent.chain(model("tools_search", tools=[look_up, model("tools_expert")]), model("tools_report"), name="tools")
typed = Plan(
    Step(model("typed_sort", output=Ticket), routes_by="desk", after_branches="sign"),
    Step(model("typed_billing")),
    Step(repair, name="repairs"),
    Step(model("typed_sign")),
    name="typed",
)
verified = Agent.chain(model("verified_draft"), model("verified_edit"), verify=wants_a_revision, name="verified")
judged = model("judged_draft", verify=model("judged_judge"))
fallback = Agent.chain(model("fallback_broken", fallback=model("fallback_spare")), model("fallback_last"), name="spare")
functions = Agent.chain(shout, model("functions_first"), measure, str.strip, model("functions_last"), name="functions")
piped = compose(model("piped_first"), model("piped_last"), transform=lambda seen: shout(seen.text()), name="piped")
backlog = Agent.chain(*(model(f"backlog_{name}") for name in ("a", "b", "c", "d")), shout, name="backlog")
keyed = Plan(Step(model("keyed_first")), Step(model("keyed_last")), checkpoint_key="night", resume=True, name="keyed")

everything = Agent.parallel(
    chain, fan, pipeline, plan, team, tools, typed, verified, judged, fallback, functions, piped, name="everything"
)


def self_hosted():
    """Built anew each time, since its server has another port in each run."""
    engine = LLMEngine("own-model", system="hosted_first", base_url=os.environ["OPENAI_BASE_URL"], price=(10, 20))
    return Agent.chain(Agent(engine, name="first"), model("hosted_last"), name="hosted")
