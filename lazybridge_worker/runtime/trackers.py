"""A flow's stages with what each depends on, as this process sees it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from lazybridge_worker.codec import digest
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Node
from lazybridge_worker.flow.shapes import Named
from lazybridge_worker.flow.templates import Bind
from lazybridge_worker.flow.values import Prompt
from lazybridge_worker.runtime.stages import ExecutableStage, FunctionStage, ModelCall
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.tracking.caches import Reads
from lazybridge_worker.tracking.contents import Encounters
from lazybridge_worker.tracking.reach import ReachedValues
from lazybridge_worker.tracking.state import Mutations
from lazybridge_worker.tracking.tracker import TrackedCall, Tracker, reaches_of

CODE, MODEL, PROMPT, SERVER = "its code", "its model, system prompt or settings", "its prompt", "its server"
IN_KEYS = (CODE, MODEL, PROMPT)

Outline = dict[str, dict[str, str]]  # for each step, a digest of each of its parts


class Site(NamedTuple):
    names: tuple[str, ...]  # of the steps round it
    stage: ExecutableStage


_reads: WeakKeyDictionary[ExecutableStage, Reads] = WeakKeyDictionary()


class Trackers:
    """Values are taken as they are when it is made."""

    def __init__(self, flow: Flow) -> None:
        self._root, self._state = flow.node, Mutations()
        self._trackers: WeakKeyDictionary[ExecutableStage, Tracker] = WeakKeyDictionary()
        self._sites: dict[str, list[Site]] = defaultdict(list)
        sites = [Site(names, node) for names, node in _placed(flow.node) if isinstance(node, ExecutableStage)]
        self._track((site.stage for site in sites), self._state)
        for site in list(sites):  # and the stages of the agents that functions refer to
            inner = (each for each in self.of(site.stage).reach.findings.stand_ins if isinstance(each, ExecutableStage))
            sites += [Site(site.names, stage) for stage in inner]
        for site in sites:
            self._sites[site.stage.signature].append(site)

    def of(self, stage: ExecutableStage) -> Tracker:
        if (tracker := self._trackers.get(stage)) is None:
            self._track([stage], self._state.copy())
            tracker = self._trackers[stage]
            tracker.is_foreseen = any(site.stage is stage for site in self._sites.get(stage.signature, ()))
        return tracker

    def at(self, label: str, signature: str) -> list[Tracker]:
        """Those that a call with this label could be of. Stages can differ in nothing but the values they reach."""
        sites = self._sites.get(signature, [])
        depths = [len(site.names) if _is_under(label, site.names) else -1 for site in sites]
        return [self.of(site.stage) for site, depth in zip(sites, depths, strict=True) if depth == max(depths)]

    def outline(self) -> Outline:
        found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for names, node in _placed(self._root):
            label = ".".join(names)
            if isinstance(node, Bind):
                found[label][PROMPT].append(digest(node.shape))
            elif isinstance(node, ExecutableStage):
                own = {MODEL if node.engine else CODE: node.signature}
                for name, part in (own | self.of(node).reach.parts).items():
                    found[label][name].append(part)
        return {label: {name: digest(each)[:8] for name, each in parts.items()} for label, parts in found.items()}

    def _track(self, stages: Iterable[ExecutableStage], state: Mutations) -> None:
        distinct = list(dict.fromkeys(stages))
        functions = [stage for stage in distinct if isinstance(stage, FunctionStage)]
        for stage, reach in zip(functions, reaches_of((each.reaches for each in functions), state), strict=True):
            self._trackers[stage] = Tracker(stage.signature, reach, _reads.setdefault(stage, Reads()))
        for other in distinct:
            if other not in self._trackers:
                server = other.engine.server if isinstance(other, ModelCall) else ""
                self._trackers[other] = Tracker(
                    other.signature, ReachedValues(server, {SERVER: server}, Encounters()), None
                )


def _placed(root: Node) -> Iterator[tuple[tuple[str, ...], Node]]:
    waiting: list[tuple[tuple[str, ...], Node]] = [((), root)]
    while waiting:
        names, node = waiting.pop()
        yield names, node
        inner = (*names, node.name) if isinstance(node, Named) else names
        waiting += [(inner, child) for child in reversed(node.children)]


def _is_under(label: str, names: tuple[str, ...]) -> bool:
    """A label has the names of its steps in order, with those of tools and other helpers among them."""
    rest = iter(label.split("."))
    return all(part in rest for name in names for part in name.split("."))


_of_flows: WeakKeyDictionary[Flow, Trackers] = WeakKeyDictionary()


def trackers_of(flow: Flow) -> Trackers:
    return _of_flows.get(flow) or survey(flow)


def survey(flow: Flow) -> Trackers:
    """Look at its values again, as each start of a batch does."""
    trackers = _of_flows[flow] = Trackers(flow)
    return trackers


def occasion_of(batch: BatchRow) -> tuple[str, float]:
    """Differs between batches, and whenever some of one's dependencies have been forgotten."""
    return batch.sample, batch.set_aside_at


def track(flow: Flow, stage: ExecutableStage, batch: BatchRow, label: str, prompt: Prompt) -> TrackedCall:
    return trackers_of(flow).of(stage).begin(occasion_of(batch), label, lambda: f"{prompt.text} {prompt.data or ''}")
