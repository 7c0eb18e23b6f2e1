"""Random edits to random flows and rows, against a plain run of the same."""

import os
import random
import zlib
from collections import Counter
from itertools import count
from pathlib import Path

import numpy
import pytest

from lazybridge_worker import Agent, version
from lazybridge_worker.testing import ScriptedModel, call_tool

KINDS = ("model", "model", "file", "variable", "array", "tool", "inner", "branches")
EDITS = ("setting", "setting", "setting", "rename", "insert", "remove", "swap", "wrap", "rows", "rows", "batch", "none")


class Provider:
    """Its answer follows from the request. After a `#` comes a number that no other reply has."""

    def __init__(self):
        self.sent, self._numbers = Counter(), count()

    def model(self, system):
        @version("1")
        def reply(request):
            asked = repr((request.system, request.prompt, [each.results[0].text for each in request.exchanges]))
            self.sent[asked] += 1
            if request.tools and not request.exchanges:
                return call_tool("look", text=request.prompt)
            return f"{zlib.crc32(asked.encode())}#{next(self._numbers)}"

        return ScriptedModel(reply, system=system)


def unnumbered(text):
    return " ".join(word.partition("#")[0] for word in text.split())


def stage(spec, provider, salt):
    kind, place, setting = spec["kind"], f"PLACE_{spec['id']}", spec["setting"]
    Path(place).write_text(str(setting))
    os.environ[place], array = str(setting), numpy.array([setting])
    model = Agent(provider.model(f"{salt} {setting}"), name="model")

    def look(text: str):
        return f"{text}/{Path(place).read_text()}"

    made = {
        "model": lambda: model,
        "file": lambda: look,
        "variable": lambda: lambda text: f"{text}/{os.environ[place]}",
        "array": lambda: lambda text: f"{text}/{array[0]}",
        "tool": lambda: Agent(provider.model(f"{salt} tools"), tools=[look]),
        "inner": lambda: lambda text: f"{model(text).text()} {model(text).text()}",
        "branches": lambda: Agent.parallel(Agent(model, name="left"), Agent(model, name="right")),
    }[kind]()
    return Agent(Agent.chain(made) if spec["wrapped"] else made, name=spec["name"])


class Experiment:
    def __init__(self, seed, salt):
        self.random, self.salt, self._ids = random.Random(seed), salt, count()
        self.specs, self.rows, self.batch = [self.spec() for _ in range(3)], ["a", "a", "b"], salt

    def spec(self):
        number = next(self._ids)
        return {"id": number, "name": f"s{number}", "kind": self.random.choice(KINDS), "setting": 0, "wrapped": False}

    def flow(self, provider):
        stages = ((stage(spec, provider, self.salt), unnumbered) for spec in self.specs)
        return Agent.chain(*(each for pair in stages for each in pair))

    def edit(self):
        choose, specs = self.random, self.specs
        spec = choose.choice(specs)
        match edit := choose.choice(EDITS):
            case "setting":
                spec["setting"] = (spec["setting"] + choose.randint(1, 2)) % 3
            case "rename":
                spec["name"] += "x"
            case "wrap":
                spec["wrapped"] = not spec["wrapped"]
            case "insert":
                specs.insert(choose.randint(0, len(specs)), self.spec())
            case "remove" if len(specs) > 1:
                specs.remove(spec)
            case "swap":
                choose.shuffle(specs)
            case "rows":
                self.rows = choose.choices("abc", k=choose.randint(1, 4))
            case "batch":
                self.batch += "x"
        return edit


@pytest.mark.parametrize("seed", range(8))
def test_after_any_edit_results_are_right_nothing_is_paid_twice_and_no_reply_is_shared(seed, key, monkeypatch):
    for number in range(20):
        monkeypatch.setenv(f"PLACE_{number}", "")
    experiment, provider, most_needed, edits = Experiment(seed, key), Provider(), Counter(), []
    for _ in range(10):
        plain = Provider()
        expected = [result.text() for result in experiment.flow(plain).run_many(experiment.rows)]
        most_needed |= plain.sent
        results = list(experiment.flow(provider).batch(experiment.rows, name=experiment.batch).results())

        assert [result.text() for result in results] == expected and all(each.ok for each in results), edits
        assert provider.sent == most_needed, edits
        texts = (result.steps[spec["name"]].text() for result in results for spec in experiment.specs)
        replies = [word for text in texts for word in text.split() if "#" in word]
        assert len(replies) == len(set(replies)), edits
        edits.append(experiment.edit())
