"""Which models a row's files and conversation can reach, so that they are checked against just those."""

from collections.abc import Iterator
from typing import NamedTuple

from lazybridge_worker.flow.attachments import TASK
from lazybridge_worker.flow.loops import Verify
from lazybridge_worker.flow.mapping import Map, Sample
from lazybridge_worker.flow.node import Node, Stage
from lazybridge_worker.flow.shapes import Graph, Sequence
from lazybridge_worker.flow.team import Team
from lazybridge_worker.flow.templates import Bind, Ref, enclosure_name
from lazybridge_worker.flow.tool_loop import ToolLoop
from lazybridge_worker.flow.wrappers import Fallback


class Reach(NamedTuple):
    """What a node is given, by the names of enclosures."""

    files: tuple[str, ...] = ()
    text: str | None = None  # the one whose text it is given as it stands
    is_fallback: bool = False


def readers(root: Node) -> Iterator[tuple[Stage, Reach]]:
    waiting = [(root, Reach((TASK,), TASK))]
    while waiting:
        node, given = waiting.pop()
        if isinstance(node, Stage) and node.model and given.files:
            yield node, given
        waiting += _children(node, given)


def _children(node: Node, given: Reach) -> Iterator[tuple[Node, Reach]]:
    if isinstance(node, Sequence | Graph):
        for child in node.children:
            yield child, given
            given = Reach() if child.reads_context else Reach(given.files)
    elif isinstance(node, Bind):
        task = node.templates[0]
        names = [name for part in task if isinstance(part, Ref) and (name := enclosure_name(part)) is not None]
        text = given.text if list(task) == [Ref("prev")] else names[0] if len(task) == len(names) == 1 else None
        yield node.body, Reach((*given.files, *names), text, given.is_fallback)
    elif isinstance(node, Verify):
        yield node.body, given
        yield node.check, Reach((*given.files, *node.enclosures))
    elif isinstance(node, Fallback):
        yield node.body, given
        yield node.other, given._replace(is_fallback=True)
    elif isinstance(node, ToolLoop):
        yield node.turn, given
    else:
        rewrites = isinstance(node, Team | Map) and not isinstance(node, Sample)
        yield from ((child, Reach(given.files) if rewrites else given) for child in node.children)
