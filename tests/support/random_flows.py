"""Random nested compositions whose models answer from their prompts alone, and note each call."""

import asyncio
import json
import random
import zlib
from collections import Counter

from lazybridge_worker import (
    Agent,
    AgentTeam,
    ContentGuard,
    GuardAction,
    Pipeline,
    Plan,
    Step,
    TeamAgent,
    compose,
    from_start,
    keep,
    majority,
    parallel,
    step,
)
from lazybridge_worker.errors import AccountFault, PassingFault, Refusal
from lazybridge_worker.flow.values import Usage
from lazybridge_worker.testing import ScriptedModel, call_tool


def number(text):
    return zlib.crc32(text.encode())


class FaultyModel(ScriptedModel):
    """Its provider's faults follow from the request alone, so every way of running it meets the same ones.

    With no fallback above, a batch waits out what fails a direct call. Those faults are left for models under one.
    """

    def __init__(self, script, model, flow):
        self.has_fallback, self.met, self._tries = flow.fallbacks_above > 0, flow.faults_met, Counter()
        super().__init__(script, model=model)

    async def complete(self, request, on_text=None):
        asked = repr((self.model, request))
        self._tries[asked] += 1
        luck = number(f"{self.model} {request.system} {request.prompt} {len(request.exchanges)}") % 50
        kind, fault = self.fault(luck, self._tries[asked])
        if not fault:
            return await super().complete(request, on_text)
        self.requests.append(request)
        self.met[kind] += 1
        raise fault

    def fault(self, luck, tries):
        if luck < 9 and tries <= 1 + luck % 3:
            return "clears", PassingFault("InternalServerError", "500")
        if luck < 12 and tries == 1:
            return "is billed", PassingFault("Overloaded", "cut short", usage=Usage(100, 5, 0.0005, 1))
        if luck == 12:
            return "refusal", Refusal("BadRequestError", "Blocked.")
        if self.has_fallback and luck >= 25:
            return [
                ("lasts", PassingFault("APIConnectionError", "No route.")),
                ("may be billed", PassingFault("APITimeoutError", "No answer.", may_be_billed=True)),
                ("quota", PassingFault("Overloaded", "Come back tomorrow.", 86_400)),
                ("account", AccountFault("PaymentRequired", "No credit is left.")),
                ("key", AccountFault("AuthenticationError", "Revoked.", certain=True)),
            ][luck % 5]
        return None, None


class RandomFlow:
    def __init__(self, seed, faulty_model=None, lists=False, wrapped=False):
        self.random, self.models, self.lists, self.wrapped = random.Random(seed), [], lists, wrapped
        self.faulty_model, self.fallbacks_above, self.faults_met = faulty_model, 0, Counter()
        body = self.backed(lambda: self.build(2)) if faulty_model and seed % 2 else self.build(3)
        self.agent = Agent.chain(body, name=f"flow{seed}")

    @property
    def calls(self):
        return sorted(repr((model.model, request)) for model in self.models for request in model.requests)

    def model(self, script):
        name, faulty = f"m{len(self.models)}", self.faulty_model
        self.models.append(faulty(script, name, self) if faulty else ScriptedModel(script, model=name))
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
            *([self.backed, self.timed] if self.faulty_model else []),
        ]
        shapes += [self.mapped, self.voted, self.filtered] * 2 if self.lists else []
        shapes += [self.templated, self.bounded, self.typed, self.taking_steps] * 2 if self.wrapped else []
        return self.random.choice(shapes)(lambda: self.build(depth - 1))

    def leaf(self):
        salt = str(len(self.models))

        def reply(request):
            answer = number(salt + request.system + request.prompt)
            return ValueError(f"bad luck {answer}") if answer % 40 == 0 else str(answer)

        return Agent(self.model(reply)) if self.random.random() < 0.8 else Agent(str.swapcase)

    def chain(self, part):
        return Agent.chain(*(part() for _ in range(self.random.randint(1, 4))))

    def templated(self, part):
        prompts = {"a": "On {topic}", "b": "{a}", "c": "{topic}: {b}, not {a}"}
        return Pipeline(*(step(name, agent=part(), prompt=prompt) for name, prompt in prompts.items()))

    def bounded(self, part):
        def check(text):
            luck = number(text) % 20
            return GuardAction.block("No.") if luck == 0 else GuardAction.modify(text[::-1] if luck < 9 else text)

        bounds = [("timeout", 600), ("sources", ["A fact.", lambda: "Another."]), ("guard", ContentGuard(check, check))]
        bounds += [("queue", "gpu")] * (not self.faulty_model)
        return Agent.chain(*(Agent.chain(part(), **dict(self.random.sample(bounds, 2))) for _ in range(2)))

    def typed(self, part):
        def reply(request):
            answer = number(request.system + request.prompt)
            return json.dumps([answer]) if answer % 3 else "Not a list."

        return Agent.chain(part(), Agent(self.model(reply), output=list[int]), part())

    def taking_steps(self, part):
        def both(text, first):
            return f"{number(str(first))} {text}"

        return Plan(Step(part(), name="first"), Step(part(), name="second", context=from_start), Step(both))

    def fan(self, part):
        branches = [part() for _ in range(self.random.randint(1, 3))]
        return Agent.parallel(*branches, concurrency_limit=self.random.choice([0, 1, 2]))

    def mapped(self, part):
        def split(text: str) -> list[str]:
            return [str(number(text + str(index % 2))) for index in range(number(text) % 4)]  # some are equal

        limit, on_error = self.random.choice([0, 1, 2]), self.random.choice(["fail", "skip"])
        return Agent.chain(split, Agent.map(part(), concurrency_limit=limit, on_error=on_error))

    def voted(self, part):
        return Agent.chain(Agent.sample(part(), self.random.randint(1, 3)), majority)

    def filtered(self, part):
        return Agent.chain(part(), keep(lambda text: number(text) % 6))

    def judged(self, part):
        return Agent.chain(part(), verify=lambda text: number(text) % 3 > 0 or f"Not {number(text)}.", max_verify=4)

    def backed(self, part):
        self.fallbacks_above += 1
        first = part()
        self.fallbacks_above -= 1
        return Agent.chain(first, fallback=part())

    def timed(self, part):
        """A model that never answers, or asks for a longer wait than its timeout leaves."""
        hangs = self.random.random() < 0.5

        async def reply(request):
            return await asyncio.sleep(3600) if hangs else PassingFault("Overloaded", "Later.", 60)

        self.models.append(ScriptedModel(reply, model=f"late{len(self.models)}"))
        return Agent(self.models[-1], timeout=0.05 if hangs else 30, fallback=part())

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
