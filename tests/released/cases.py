"""What the stores hold. A row reads CASE#N, and its provider stops it after N calls in each composition."""

import csv
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tests.released import pipelines

Ending = Literal["finished", "paused", "over_budget", "refused", "cancelled", "failed", "limited", "killed"]
BUDGET = 0.02  # ten calls


@dataclass(frozen=True)
class Case:
    way: Literal["list", "file", "command", "worker", "submit", "call"]
    composition: str
    ending: Ending
    named: bool = True  # by name=, --name or key=
    stops: tuple[int, ...] = (1, 9)

    @property
    def label(self):
        return f"{self.way}-{self.composition}-{self.ending}{'' if self.named else '-default'}"

    @property
    def agent(self):
        return pipelines.self_hosted() if self.composition == "self_hosted" else getattr(pipelines, self.composition)

    @property
    def rows(self):
        tasks = [f"{self.label}#{stop}" for stop in self.stops]
        if self.composition == "columns":
            return [{"id": "007", "topic": task, "audience": "Zoë's\nfriends"} for task in tasks]
        return [{"prompt": task} for task in tasks] if self.way != "list" else tasks

    @property
    def path(self):
        return Path("input", f"{self.label}.csv")

    @property
    def is_submitted(self):
        return self.way in ("submit", "call")

    def batch(self, **options):
        rows = self.rows if self.way == "list" else self.path
        return self.agent.batch(rows, **({"name": self.label} if self.named else {}), **options)

    def submit(self, key):
        [row] = self.rows
        if self.composition == "columns":
            return self.agent.submit(key=key, topic=row["topic"], audience=row["audience"])
        return self.agent.submit(row["prompt"], key=key)

    def command(self):
        name = f" --name {self.label}" if self.named else ""
        return f"run pipelines.py:{self.composition} {self.path} -o {self.label}.jsonl{name}"


COMPOSITIONS = "chain fan pipeline plan team tools typed verified judged fallback functions piped self_hosted"
CASES = [
    Case("list", "everything", "finished", stops=(9,)),
    Case("list", "everything", "limited", stops=(9, 8)),
    Case("list", "everything", "failed", stops=(1, 8)),
    Case("list", "everything", "paused", stops=(0, 1)),
    Case("list", "everything", "cancelled", stops=(2,)),
    Case("list", "everything", "refused", stops=(1,)),
    Case("list", "everything", "over_budget", stops=(9,)),
    *(Case("list", name, "killed", stops=(0, 1, 2, 3, 9)) for name in COMPOSITIONS.split()),
    Case("list", "columns", "killed"),
    Case("list", "chain", "finished", named=False),
    Case("list", "unnamed", "killed", named=False),
    Case("file", "chain", "killed", named=False),
    Case("file", "columns", "failed", named=False),
    Case("file", "unnamed", "finished", named=False),
    Case("file", "unnamed", "paused", named=False, stops=(0, 9)),
    Case("file", "unnamed", "cancelled"),
    Case("command", "chain", "killed", named=False),
    Case("command", "unnamed", "limited", named=False),
    Case("command", "verified", "over_budget", stops=(7, 8, 9, 10)),
    Case("worker", "backlog", "killed", stops=(1, 2, 3, 0)),  # more rows than its worker has slots
    Case("submit", "everything", "killed", stops=(2,)),
    Case("submit", "typed", "finished", stops=(8,)),
    Case("submit", "chain", "finished", named=False, stops=(9,)),
    Case("submit", "chain", "killed", named=False, stops=(1,)),
    Case("submit", "chain", "failed", stops=(2,)),
    Case("submit", "team", "refused", stops=(2,)),
    Case("submit", "unnamed", "finished", stops=(9,)),
    Case("submit", "unnamed", "killed", stops=(1,)),
    Case("submit", "columns", "killed", stops=(1,)),
    Case("submit", "backlog", "killed", stops=(0,)),  # accepted, and never begun
    Case("call", "keyed", "failed", named=False, stops=(1,)),  # a plan's checkpoint_key makes its call durable
]


def cases(*ways):
    return [case for case in CASES if case.way in ways]


def lay_out_project():
    """The user's files, in the working directory."""
    shutil.copy(pipelines.__file__, ".")
    Path("input").mkdir()
    Path("functions.log").touch()
    for case in cases("file", "command", "worker"):
        with case.path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(case.rows[0]))
            writer.writeheader()
            writer.writerows(case.rows)
