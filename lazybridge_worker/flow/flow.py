"""A whole pipeline as data: its nodes, its hash, and its stages by number."""

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from lazybridge_worker.codec import digest
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.approval import Approval
from lazybridge_worker.flow.arguments import Arguments, split_inputs
from lazybridge_worker.flow.attachments import TASK
from lazybridge_worker.flow.checks import Checks, reads_task
from lazybridge_worker.flow.columns import PROMPT, listed, matching
from lazybridge_worker.flow.forecast import Forecast
from lazybridge_worker.flow.mapping import Map, item_labels
from lazybridge_worker.flow.node import MAX_LINKS, Link, Node, Stage, walk
from lazybridge_worker.flow.outputs import outputs_of
from lazybridge_worker.flow.planner import Planner
from lazybridge_worker.flow.scope import DEFAULT_QUEUE, PlanSetting, Scope
from lazybridge_worker.flow.shapes import announced
from lazybridge_worker.flow.templates import file_inputs
from lazybridge_worker.flow.values import ROW, Prompt
from lazybridge_worker.flow.wrappers import Observe, OnQueue


class Flow:
    def __init__(self, name: str, node: Node, has_own_name: bool = True) -> None:
        self.name, self.node, self.has_own_name = name, node, has_own_name
        self.nodes = list(walk(node))
        self.stages = [node for node in self.nodes if isinstance(node, Stage)]
        self.numbers = {stage: number for number, stage in enumerate(self.stages)}
        self.queues = sorted({DEFAULT_QUEUE, *(node.queue for node in self.nodes if isinstance(node, OnQueue))})
        locations = [stage.location for stage in self.stages if stage.location]
        self.hash = digest(name, node.signature, self.queues, *locations)[
            :16
        ]  # equal hashes may take each other's work
        self.has_items = any(isinstance(node, Map) for node in self.nodes)
        self.all_labels = list(dict.fromkeys(node.labels()))
        of_items = item_labels(node) if self.has_items else ()
        self.labels = [label for label in self.all_labels if label not in of_items]  # the row's own steps
        self.takers = {name: each.function for each in self.nodes if isinstance(each, Arguments) for name in each.wants}
        self.arguments = [*node.wants, *(name for name in node.required_inputs if name in self.takers)]  # from a row
        self.file_inputs = file_inputs(node)
        self.is_observed = any(isinstance(node, Observe) for node in self.nodes)
        self.has_timed_approvals = any(isinstance(each, Approval) and each.timeout for each in self.nodes)
        self.checked = False  # its engines have what they need

    @cached_property
    def checks(self) -> Checks:
        return Checks(self.node)

    @cached_property
    def spec(self) -> dict[str, Any]:
        """Its part of what a batch stores of how it was started."""
        spec = {**self.node.spec(), **outputs_of(self.node), "labels": self.labels}
        if self.has_items:
            spec["all_labels"] = self.all_labels
        if not self.has_own_name:  # then it is known by these
            spec["signature"] = self.node.signature
            spec["stages"] = sorted({stage.signature[:8] for stage in self.stages})
        return spec

    @cached_property
    def _forecast(self) -> Forecast:
        return Forecast(self.node)

    def lengthened(self, links: Sequence[Link]) -> list[Link]:
        """The whole chain that starts with those links."""
        return [*links, *islice(self._forecast.after(links[-1]), MAX_LINKS - len(links))]

    def check_arguments(self, names: Collection[str], has_task: bool) -> None:
        """`names` are a call's keywords or a batch's columns. Unless it `has_task`, one of them is to be that."""
        for name in self.node.wants:
            if not matching(names, name):
                raise UsageError(
                    f"{self.takers[name]}() takes '{name}', which is neither a column nor an earlier step. "
                    f"The columns or keywords given are: {listed(names) or 'none'}. "
                    "Add it, rename the parameter, or give the parameter a default."
                )
        theirs = {column for name in self.node.wants if name != PROMPT for column in matching(names, name)}
        if theirs and theirs == set(names) and not (has_task or self.node.named_inputs) and reads_task(self.node):
            raise UsageError(
                f"There is only {listed(names)}, which a function takes, and no prompt. Add one, or if it is the "
                "prompt too, say so with --column (column= in Python)."
            )

    def planner(self, task: str, **setting: Any) -> Planner:
        if self.arguments:
            setting["inputs"], setting["arguments"] = split_inputs(setting.get("inputs", {}), self.arguments)
        scope = Scope(PlanSetting(**setting))
        prompt = Prompt(task, ROW)
        if enclosure := scope.setting.enclosed.get(TASK):
            prompt.files, prompt.form = enclosure["files"], enclosure["form"]
        planning = (
            announced(self.node, scope, prompt, self.name, True)
            if scope.setting.observed
            else self.node.plan(scope, prompt)
        )
        return Planner(planning, scope.trail)
