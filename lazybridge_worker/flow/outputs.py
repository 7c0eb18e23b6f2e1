"""What a flow's steps are declared to give. A batch stores it, so that its columns depend on neither rows nor code."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypedDict

from lazybridge_worker.flow.arguments import AfterSteps, Arguments
from lazybridge_worker.flow.column_types import BOOLEAN, INTEGER, MIXED, NUMBER, STRING, ColumnType, common
from lazybridge_worker.flow.history import Conversation, Turn
from lazybridge_worker.flow.loops import Redraft, Validate
from lazybridge_worker.flow.mapping import Keep
from lazybridge_worker.flow.node import Inline, Node, Stage, walk
from lazybridge_worker.flow.payloads import json_schema_of
from lazybridge_worker.flow.scope import label_under
from lazybridge_worker.flow.shapes import Branch, Fan, Graph, Named
from lazybridge_worker.flow.shapes import Sequence as Chain
from lazybridge_worker.flow.templates import Bind, Frame
from lazybridge_worker.flow.tool_loop import ToolLoop
from lazybridge_worker.flow.wrappers import Fallback, Guarded, Then, Unsigned

RESULT = ""  # the label of the whole flow

Schema = Mapping[str, Any]
Path = tuple[str, ...]
# Each gives what its first child does.
_WRAPPERS = (AfterSteps, Arguments, Bind, Conversation, Frame, Guarded, Inline, Named, Redraft, Then, ToolLoop, Turn)


class OutputField(NamedTuple):
    label: str
    path: Sequence[str]
    type: ColumnType


class Outputs(TypedDict, total=False):
    fields: list[dict[str, Any]]  # each an OutputField
    models: list[str]


def fields_of(root: Node) -> list[OutputField]:
    """Those of the result, then of each step. Where routes or a fallback give different types, it has them all."""
    types: dict[tuple[str, Path], ColumnType] = {}
    for label, node in ((RESULT, root), *_steps(root, "")):
        for schema in map(json_schema_of, _kinds(node)):
            for path, found in _flattened(schema, schema, (), ()):
                types[label, path] = common(types.get((label, path)), found)
    return [OutputField(label, path, found) for (label, path), found in types.items() if path]


def written_by_models(root: Node) -> list[str]:
    """The labels of the steps that a model may answer, after that of the result if there is any model."""
    steps = [label for label, node in _steps(root, "") if _has_model(node)]
    return [RESULT, *steps] if any(isinstance(node, Stage) and node.model for node in walk(root)) else []


def _steps(node: Node, parent: str) -> Iterator[tuple[str, Node]]:
    if isinstance(node, Named):
        label = label_under(parent, node.name)
        yield from _steps(node.body, label if node.nest else parent)
        yield label, node
    elif node.labels():
        for child in node.children[:1] if isinstance(node, Bind | Fallback | Redraft) else node.children:
            yield from _steps(child, parent)


def _answering(node: Node) -> Sequence[Node]:
    """The children whose result may become the node's."""
    if isinstance(node, Chain):  # a keep passes on what it is given
        return [child for child in node.children if not isinstance(getattr(child, "body", None), Keep)][-1:]
    if isinstance(node, Fan) and not node.fold:
        return node.children[-1:]
    if isinstance(node, Graph):
        return [move.node for move in node.moves[-1:]]
    if isinstance(node, Branch):
        return list(node.branches.values())
    if isinstance(node, Fallback):
        return node.children
    return node.children[:1] if isinstance(node, (*_WRAPPERS, Unsigned)) else ()


def _kinds(node: Node) -> list[str]:
    if isinstance(node, Validate):
        return _kinds(node.check)
    if isinstance(node, Stage) and node.kind:
        return [node.kind]
    return [kind for child in _answering(node) for kind in _kinds(child)]


def _has_model(node: Node) -> bool:
    return bool(isinstance(node, Stage) and node.model) or any(map(_has_model, _answering(node)))


def _choices(part: Any, schema: Schema) -> Iterator[Schema]:
    """The members of a union, other than null."""
    if not isinstance(part, Mapping):  # `true` stands for any value
        yield {}
    elif "$ref" in part:
        yield schema.get("$defs", {}).get(part["$ref"].rpartition("/")[2], {})
    elif members := part.get("anyOf") or part.get("oneOf"):
        for member in members:
            yield from _choices(member, schema)
    elif part.get("type") != "null":
        yield part


def _flattened(part: Any, schema: Schema, path: Path, around: Sequence[Schema]) -> Iterator[tuple[Path, ColumnType]]:
    """A model inside itself, which is one of those `around` it, is a single value."""
    for choice in _choices(part, schema):
        if choice.get("properties") and choice not in around:
            for name, inner in choice["properties"].items():
                yield from _flattened(inner, schema, (*path, name), (*around, choice))
        else:
            yield path, _type(choice, schema, around)


def _type(part: Any, schema: Schema, around: Sequence[Schema]) -> ColumnType:
    def of(choice: Schema) -> ColumnType:
        if choice.get("type") in (BOOLEAN, INTEGER, NUMBER, STRING):
            return str(choice["type"])
        if choice in around or "prefixItems" in choice:
            return MIXED
        if "items" in choice:
            items = _type(choice["items"], schema, (*around, choice))
            return MIXED if items == MIXED else [items]
        fields = {name: _type(inner, schema, (*around, choice)) for name, inner in choice.get("properties", {}).items()}
        return fields if fields and MIXED not in fields.values() else MIXED

    return reduce(common, map(of, _choices(part, schema)), None)
