"""The pipelines that the benchmarks run. Each turns a text into c(b(a(text))), unless EXPECTED says otherwise."""

import json
import os

from lazybridge_worker import (
    Agent,
    AgentTeam,
    LLMEngine,
    Pipeline,
    Plan,
    Step,
    TeamAgent,
    approval,
    keep,
    majority,
    step,
)
from lazybridge_worker.flow.values import FREE
from lazybridge_worker.models.base import Engine, Reply, ToolCall
from tests.bench.workload import MODEL, STAGES, Answer, Verdict


async def a(text):
    return f"a({text})"


async def b(text):
    return f"b({text})"


async def c(text):
    return f"c({text})"


async def draft(text, context):
    return f"a({text}{context and ' again'})"


async def is_second_draft(text):
    return "again" in text


async def thirds(text) -> list[str]:
    return [f"{text} {number}" for number in range(3)]


async def commas(parts: list[str]):
    return ",".join(parts)


async def length(text):
    return len(text)


async def has_text(text):
    return bool(text)


async def coordinate(briefing):
    member = STAGES[rounds] if (rounds := briefing.count("\nRound ")) < len(STAGES) else None
    latest = briefing.rpartition("\n\n")[0].rpartition(":\n")[2] if rounds else ""
    return json.dumps({"done": member is None, "next_agent": member, "prompt": latest})


class ToolCaller(Engine):
    """Calls a, b and c in turn, and keeps nothing."""

    model = provider = "tool-caller"

    def identity(self):
        return self.model

    def cost(self, input_tokens, output_tokens):
        return 0

    async def complete(self, request, on_text=None):
        turn = len(request.exchanges)
        text = request.exchanges[-1].results[0].text if turn else request.prompt
        if turn == len(STAGES):
            return Reply(text, FREE)
        return Reply("", FREE, [ToolCall("1", STAGES[turn], json.dumps({"text": text}))], turn)


trivial = Agent.chain(a, b, c, name="trivial")


def asking(name, **options):
    return Agent(LLMEngine(MODEL, system=name, base_url=os.environ.get("OPENAI_BASE_URL")), name=name, **options)


model = Agent.chain(*map(asking, STAGES), name="model")
judged = Agent.chain(asking("a"), asking("b", output=Answer, verify=asking("c", output=Verdict)), name="judged")
one_stage = Agent.chain(a, name="one_stage")
one_call = Agent(LLMEngine(MODEL, system="a"), name="one_call")
blocking = Agent.chain(lambda text: f"a({text})", lambda text: f"b({text})", lambda text: f"c({text})")
parallel = Agent.parallel(a, b, c)
verify = Agent.chain(draft, b, c, verify=is_second_draft)
plan = Plan(Step(a, routes={"b": bool}, after_branches="c"), Step(str.upper), Step(b), Step(c))
pipeline = Pipeline(step("a", fn=a, prompt="{prompt}"), step("b", fn=b, prompt="{a}"), step("c", fn=c, prompt="{b}"))
templated = Pipeline(
    *(
        step(each.__name__, agent=Agent(each, timeout=60), prompt=f"Step {{{source}}}.")
        for each, source in ((a, "prompt"), (b, "a"), (c, "b"))
    ),
    name="templated",
)
team = AgentTeam(coordinator=coordinate, agents=[TeamAgent(each.__name__, "wraps", each) for each in (a, b, c)])
tools = Agent(ToolCaller(), tools=[a, b, c])
listed = Agent.chain(thirds, Agent.map(a))
mapped = Agent.chain(thirds, Agent.map(Agent.chain(keep(has_text), a)), commas)
sampled = Agent.chain(Agent.sample(a, 3), majority)
approved = Agent.chain(a, approval(), b, c)


async def calls_an_agent(text):
    return (await trivial.run(text)).text()


inner = Agent.chain(calls_an_agent)

EXPECTED = {
    "mapped": lambda text: ",".join(f"a({text} {number})" for number in range(3)),
    "sampled": lambda text: f"a({text})",
    "one_stage": lambda text: f"a({text})",
    "one_call": lambda text: f"a({text})",
    "parallel": lambda text: "\n\n".join(f"[{name}]\n{name}({text})" for name in STAGES),
    "judged": lambda text: Answer(text=f"a({text})").model_dump_json(),
    "templated": lambda text: f"c(Step b(Step a(Step {text}.).).)",
    "verify": lambda text: f"c(b(a({text} again)))",
}
# For each row. The others make 3.
CHECKPOINTS = {"one_stage": 1, "verify": 8, "plan": 4, "team": 7, "tools": 8, "mapped": 8, "sampled": 4, "inner": 4}
