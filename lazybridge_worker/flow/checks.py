"""What is checked of a whole flow and its input, before anything is spent."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from lazybridge_worker.errors import PlanCompileError, UsageError
from lazybridge_worker.flow.braces import mentions
from lazybridge_worker.flow.columns import as_key, folded
from lazybridge_worker.flow.fields import KEY
from lazybridge_worker.flow.node import Node, Stage, walk
from lazybridge_worker.flow.shapes import Fan, Named
from lazybridge_worker.flow.templates import Bind, Frame, Ref, file_inputs


class _Mention(NamedTuple):
    written: str
    in_system: bool

    def refusal(self, what: str, name: str) -> str:
        where = "A system prompt" if self.in_system else "A prompt"
        fix = f"Write {{{name}}}" if re.fullmatch(KEY, name) else "Start its name with a letter, and write it in braces"
        return (
            f"{where} has {self.written}, which names {what} but would be sent as it stands. "
            f"{fix} in the prompt= of a Pipeline's step, or leave the braces out if it is meant as text."
        )


class Checks:
    def __init__(self, root: Node) -> None:
        self._root, self._unfilled = root, dict[str, _Mention]()
        self._preflights = [node.preflight for node in walk(root) if node.preflight]
        earlier: dict[str, str] = {}
        waiting: list[Node | str] = [root]  # in declared order, with a step's name after its body
        while waiting:
            node = waiting.pop()
            if isinstance(node, str):
                earlier[as_key(node)] = node
                continue
            for key, written in (each for text in node.verbatim for each in mentions(text)):
                mention = _Mention(written, isinstance(node, Stage))
                if key in earlier:
                    raise PlanCompileError(mention.refusal(f"the step '{earlier[key]}'", earlier[key]))
                self._unfilled.setdefault(key, mention)
            waiting += [node.name] if isinstance(node, Named) else []
            waiting += reversed(node.children)
        self._optional = {name for node in walk(root) if isinstance(node, Frame) for name in node.optional_inputs}

    def inputs(self, names: Iterable[str], filled: Collection[str]) -> None:
        """`names` are a call's keywords or a batch's columns, and `filled` the keys that templates get from them."""
        for preflight in self._preflights:
            preflight()
        if self._unfilled or self._optional:
            spaced = {as_key(key): _Mention(f"{{ {key} }}", False) for key in self._optional if key not in filled}
            for name in names:
                key = as_key(name)
                if mention := self._unfilled.get(key) or self._unfilled.get(folded(name)) or spaced.get(key):
                    raise UsageError(mention.refusal(f"the input {name!r}", key))

    def rows_are_read(self, columns: Iterable[str] = ()) -> None:
        if not (reads_task(self._root) or self._root.wants or file_inputs(self._root)):
            example = next((key for key in map(as_key, columns) if re.fullmatch(KEY, key)), "prompt")
            raise UsageError(
                "No step reads the rows, so each would be sent the same prompt. "
                f"Name a column in a Pipeline's prompt, as in {{{example}}}, or give the first step no prompt or task."
            )


def reads_task(root: Node) -> bool:
    """Whether what the node is given can reach a stage."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if isinstance(node, Frame) and (node.inputs or any(Ref("start") in _parts(each) for each in walk(node))):
            return True
        if isinstance(node, Bind) and list(node.templates[0]) != [Ref("prev")]:
            if Ref("prev") in _parts(node) or any(isinstance(part, Node) for part in node.templates[0]):
                return True
        elif not node.children or Ref("prev") in _parts(node)[1:]:
            return True
        else:
            waiting += node.children if isinstance(node, Fan) else node.children[:1]
    return False


def _parts(node: Node) -> list[object]:
    return [part for parts in node.templates for part in parts] if isinstance(node, Bind) else []
