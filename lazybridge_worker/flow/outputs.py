"""What a flow's steps are declared to give. A batch stores it, so that its columns depend on neither rows nor code."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypedDict

from lazybridge_worker.flow.approval import Approval
from lazybridge_worker.flow.arguments import AfterSteps, Arguments
from lazybridge_worker.flow.column_types import ColumnType, common
from lazybridge_worker.flow.declared_types import Declared, Path
from lazybridge_worker.flow.history import Conversation, Turn
from lazybridge_worker.flow.loops import Redraft, Validate
from lazybridge_worker.flow.mapping import Keep, Map, Sample, item_labels
from lazybridge_worker.flow.node import Inline, Node, Stage, walk
from lazybridge_worker.flow.scope import label_under
from lazybridge_worker.flow.shapes import Branch, Fan, Graph, Named
from lazybridge_worker.flow.shapes import Sequence as Chain
from lazybridge_worker.flow.templates import Bind, Frame
from lazybridge_worker.flow.tool_loop import ToolLoop
from lazybridge_worker.flow.wrappers import Fallback, Guarded, Then, Unsigned

RESULT = ""  # the label of the whole flow
ITEMS = "[]"  # after the label of a list, it stands for the items

Labelled = tuple[str, Node]
# Each gives what its first child does.
_WRAPPERS = (AfterSteps, Arguments, Bind, Conversation, Frame, Guarded, Inline, Named, Redraft, Then, ToolLoop, Turn)


class OutputField(NamedTuple):
    label: str
    path: Sequence[str]
    type: ColumnType


class ListShape(TypedDict):
    """A list that may be written with a record for each item."""

    label: str
    steps: list[str]  # an item's own, below that label
    inner: list["ListShape"]  # those that an item may end with
    has_model: bool


class Outputs(TypedDict, total=False):
    fields: list[dict[str, Any]]  # each an OutputField
    models: list[str]
    lists: list[ListShape]


def outputs_of(root: Node) -> Outputs:
    types, steps = _Types(root), list(_steps(root, RESULT))
    models = [RESULT, *(label for label, node in steps if _is_models(node))] if _has_model(root) else []
    fields = [field._asdict() for field in types.fields(root, steps)]
    return {"fields": fields, "models": models, "lists": types.lists(root, steps)}


class _Types:
    def __init__(self, root: Node) -> None:
        self._given: dict[Node, Node] = {}  # for a step that picks from a list, the step that makes the list
        self._filtered: dict[Node, Node] = {}  # likewise, for a map that only keeps or drops items
        for chain in (node for node in walk(root) if isinstance(node, Chain)):
            makers = [child for child in chain.children if not _passes_on(_ends(child))]
            for before, step in pairwise(makers):
                body = step.body if isinstance(step, Named) else None
                if isinstance(body, Stage) and body.picks_an_item:
                    self._given[step] = before
                elif (
                    isinstance(body, Map)
                    and not (body.over or isinstance(body, Sample))
                    and _passes_on(_ends(body.body))
                ):
                    self._filtered[step] = before

    def fields(self, root: Node, steps: Sequence[Labelled]) -> list[OutputField]:
        """The result's, each step's, then their items'. Where routes give different types, it has them all."""
        declared = [(label, self._of(node)) for label, node in ((RESULT, root), *steps)]
        declared += [(label + ITEMS, self._of_items(node)) for label, node in ((RESULT, root), *steps)]
        types: dict[tuple[str, Path], ColumnType] = {}
        for label, choices in declared:
            for path, found in (field for choice in choices for field in choice.fields()):
                types[label, path] = common(types.get((label, path)), found)
        return [OutputField(label, path, found) for (label, path), found in types.items()]

    def lists(self, root: Node, steps: Sequence[Labelled]) -> list[ListShape]:
        """The answer, if that is a list, and otherwise the last map's."""
        if shapes := self._shapes(root, RESULT):
            return shapes
        if self._is_list(root):
            return [{"label": RESULT, "steps": [], "inner": [], "has_model": False}]
        of_items = item_labels(root)
        for label, step in reversed(steps):
            if label not in of_items and (shapes := self._shapes(step.children[0], label)):
                return shapes
        return []

    def _shapes(self, node: Node, parent: str) -> list[ListShape]:
        shapes: list[ListShape] = []
        for label, end in _ends(node, parent):
            if isinstance(end, Map):
                inner, of_items = self._shapes(end.body, label), item_labels(end.body)
                own = ((name, step) for name, step in _steps(end.body, RESULT) if name not in of_items)
                steps = [name for name, step in own if not (inner and self._is_list(step))]
                shapes.append({"label": label, "steps": steps, "inner": inner, "has_model": _has_model(end)})
        return shapes

    def _makers(self, node: Node) -> list[Node]:
        return [end for _, end in _ends(node, RESULT, lambda each: isinstance(each, Validate) or each in self._given)]

    def _of(self, node: Node) -> list[Declared]:
        types = []
        for maker in self._makers(node):
            stage = maker.check if isinstance(maker, Validate) else maker
            if maker in self._given:
                types += self._of_items(self._given[maker])
            elif isinstance(stage, Stage) and stage.kind:
                types.append(Declared.of(stage.kind))
        return types

    def _of_items(self, node: Node) -> list[Declared]:
        if items := [item for whole in self._of(node) for item in whole.items()]:
            return items
        for _, end in _ends(node, RESULT, lambda each: each in self._filtered):
            if end in self._filtered:
                items += self._of_items(self._filtered[end])
            elif isinstance(end, Map):
                items += self._of(end.body)
        return items

    def _is_list(self, node: Node) -> bool:
        return any(isinstance(end, Map) for _, end in _ends(node)) or any(each.items() for each in self._of(node))


def _steps(node: Node, parent: str) -> Iterator[Labelled]:
    if isinstance(node, Named):
        label = label_under(parent, node.name)
        yield from _steps(node.body, label if node.nest else parent)
        yield label, node
    elif node.labels():
        for child in node.children[:1] if isinstance(node, Bind | Fallback | Redraft) else node.children:
            yield from _steps(child, parent)


def _ends(node: Node, label: str = RESULT, stops_at: Callable[[Node], bool] = lambda _: False) -> list[Labelled]:
    """The innermost nodes whose result may become the node's."""
    if stops_at(node):
        return [(label, node)]
    label = label_under(label, node.name) if isinstance(node, Named) and node.nest else label
    ends: list[Labelled] = []
    if isinstance(node, Chain):
        for child in reversed(node.children):
            if not _passes_on(ends := _ends(child, label, stops_at)):
                break
    else:
        for child in _answering(node):
            ends += _ends(child, label, stops_at)
    return ends or [(label, node)]


def _answering(node: Node) -> Sequence[Node]:
    if isinstance(node, Fan) and not node.fold:
        return node.children[-1:]
    if isinstance(node, Graph):
        return [move.node for move in node.moves[-1:]]
    if isinstance(node, Branch):
        return list(node.branches.values())
    if isinstance(node, Fallback):
        return node.children
    return node.children[:1] if isinstance(node, (*_WRAPPERS, Unsigned)) else ()


def _passes_on(ends: Sequence[Labelled]) -> bool:
    return all(isinstance(end, Keep | Approval) for _, end in ends)


def _is_models(node: Node) -> bool:
    return any(isinstance(end, Stage) and end.model for _, end in _ends(node))


def _has_model(node: Node) -> bool:
    return any(isinstance(each, Stage) and each.model for each in walk(node))
