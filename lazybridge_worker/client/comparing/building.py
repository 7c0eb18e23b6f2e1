"""A comparison as one flow, and so as one batch, with one budget and one deadline."""

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import Any, get_origin

from lazybridge_worker.codec import digest
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.arguments import steps_of
from lazybridge_worker.flow.checks import reads_task
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Node, Stage, walk
from lazybridge_worker.flow.scope import is_within, label_under
from lazybridge_worker.flow.scores import score_label
from lazybridge_worker.flow.templates import Frame
from lazybridge_worker.flow.variants import OUTPUT, Variants
from lazybridge_worker.runtime.stages import ExecutableStage, FunctionStage
from lazybridge_worker.runtime.trackers import Trackers


def comparison_flow(variants: Mapping[str, Node], scorer: Node | None) -> Flow:
    if len(variants) < 2:
        raise UsageError(f"A comparison needs two or more variants, and was given {len(variants)}.")
    for one, other in permutations(variants, 2):
        steps = (label_under(one, label) for label in variants[one].labels())
        is_a_step = other.startswith(f"{one}.") and any(is_within(other, label) for label in steps)
        if is_a_step or is_within(score_label(one), other):
            raise UsageError(f"The variant {other!r} would be taken for a step of {one!r}. Rename it.")
    if isinstance(scorer, Frame) and not (reads_task(scorer.body) or scorer.wants):
        for name, node in variants.items():
            if {OUTPUT, *steps_of(node)}.isdisjoint(scorer.named_inputs):
                raise UsageError(f"The scorer would never see what {name!r} answers. Put {{{OUTPUT}}} in its prompt.")
    name = "-vs-".join(variants)[:200]
    trackers = Trackers(Flow(name, Variants(variants, scorer, {})))
    return Flow(name, Variants(variants, scorer, _marks(variants, trackers)))


def _marks(variants: Mapping[str, Node], trackers: Trackers) -> dict[Stage, str]:
    """Stages with one signature may still reach different values or servers, and must then not be taken for one."""
    holders: dict[int, str] = {}  # the first variant that has each object
    identities, of_signature = dict[Stage, str](), defaultdict(set)
    for name, root in variants.items():
        for stage in (node for node in walk(root) if isinstance(node, Stage)):
            parts = [
                [trackers.of(each).reach.digest, *(holders.setdefault(id(held), name) for held in _objects_of(each))]
                for each in walk(stage)
                if isinstance(each, ExecutableStage)
            ]
            of_signature[stage.signature].add(identities.setdefault(stage, f"\t{digest(parts)}"))
    return {stage: identity for stage, identity in identities.items() if len(of_signature[stage.signature]) > 1}


def _objects_of(stage: ExecutableStage) -> Sequence[Any]:
    """Those whose content may not tell them apart, such as a closure round a client, or a store."""
    if not isinstance(stage, FunctionStage):
        return ()
    objects = [getattr(each, "__self__", each) for each in stage.reaches if not _is_plain(each)]
    return objects or ([stage] if stage.location else [])


def _is_plain(code: Any) -> bool:
    if inspect.isfunction(code):
        return not (code.__closure__ or code.__defaults__ or code.__kwdefaults__)
    return code is None or isinstance(code, str | type) or get_origin(code) is not None
