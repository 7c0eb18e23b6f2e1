"""Random nested compositions whose models answer from their prompts alone, and note each call."""

import json
import random
import zlib

from lazybridge_worker import (
    Agent,
    AgentTeam,
    Pipeline,
    Plan,
    Step,
    TeamAgent,
    compose,
    from_start,
    parallel,
    step,
)
from lazybridge_worker.testing import ScriptedModel, call_tool


def number(text):
    return zlib.crc32(text.encode())


class RandomFlow:
    def __init__(self, seed):
        self.random, self.models = random.Random(seed), []
        self.agent = Agent.chain(self.build(3), name=f"flow{seed}")

    @property
    def calls(self):
        return sorted(repr((model.model, request)) for model in self.models for request in model.requests)

    def model(self, script):
        self.models.append(ScriptedModel(script, model=f"m{len(self.models)}"))
        return self.models[-1]

    def build(self, depth):
        if not depth or self.random.random() < 0.15:
            return self.leaf()
        shapes = [
            self.chain,
            self.fan,
            self.judged,
            self.plan,
            self.pipeline,
            self.team,
            self.piped,
            self.tools,
            self.backed,
        ]
        return self.random.choice(shapes)(lambda: self.build(depth - 1))

    def leaf(self):
        salt = str(len(self.models))

        def reply(request):
            answer = number(salt + request.system + request.prompt)
            return ValueError(f"bad luck {answer}") if answer % 40 == 0 else str(answer)

        return Agent(self.model(reply)) if self.random.random() < 0.8 else Agent(str.swapcase)

    def chain(self, part):
        return Agent.chain(*(part() for _ in range(self.random.randint(1, 4))))

    def fan(self, part):
        branches = [part() for _ in range(self.random.randint(1, 3))]
        return Agent.parallel(*branches, concurrency_limit=self.random.choice([0, 1, 2]))

    def judged(self, part):
        return Agent.chain(part(), verify=lambda text: number(text) % 3 > 0 or f"Not {number(text)}.", max_verify=4)

    def backed(self, part):
        return Agent.chain(part(), fallback=part())

    def plan(self, part):
        return Plan(
            Step(part(), name="a", routes={"b": lambda result: number(result.text()) % 2}, after_branches="d"),
            Step(part(), name="b", task=from_start),
            Step(part(), name="c"),
            Step(part(), name="d", routes={"a": lambda result: number(result.text()) % 4 == 0}),
            max_iterations=9,
        )

    def pipeline(self, part):
        branches = {
            0: step("even", agent=part(), prompt="{left}"),
            1: step("odd", agent=part(), prompt="{topic}{right}"),
        }
        return Pipeline(
            parallel(step("left", agent=part(), prompt="{topic}"), step("right", agent=part(), prompt="on {topic}")),
            step("pick", router=lambda seen: number(seen["left"].output) % 2, branches=branches),
        )

    def team(self, part):
        def decide(request):
            done = "Round 2" in request.prompt
            return json.dumps(
                {"done": done, "next_agent": "ab"[number(request.prompt) % 2], "prompt": request.prompt[-400:]}
            )

        return AgentTeam(coordinator=self.model(decide), agents=[TeamAgent(name, name, part()) for name in "ab"])

    def piped(self, part):
        return compose(
            part(), part(), when=lambda result: number(result.text()) % 4, transform=lambda result: f"<{result}>"
        )

    def tools(self, part):
        def reply(request):
            if len(request.exchanges) < 2:
                return tuple(call_tool(name, task=f"{request.prompt}{len(request.exchanges)}") for name in "ab")
            return str(number(repr(request.exchanges)))

        return Agent(self.model(reply), tools=[part().as_tool(name) for name in "ab"])
