"""What is learned of a function, whether from its source or from its bytecode."""

import inspect
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

Chain = tuple[str, ...]
"""A name and what is taken from it: `seen[x].append` is ("seen", ITEM, "append"). Empty for any other expression."""
ITEM = "[]"
ANY_KEY = object()

_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class CallSite(NamedTuple):
    callee: Chain
    args: list[Chain]
    keywords: dict[str, Chain]


class Import(NamedTuple):
    module: str
    level: int
    names: tuple[str, ...]
    attributes: Chain  # from what `__import__` returns to what the statement binds


@dataclass
class CodeFacts:
    """Covers nested functions too. Leaves out defaults, annotations and decorators, which live outside the code."""

    form: str = ""
    reads: set[Chain] = field(default_factory=set)
    writes: set[Chain] = field(default_factory=set)
    keys: dict[Chain, set[object]] = field(default_factory=dict)  # for a chain that may change an item: its first key
    calls: list[CallSite] = field(default_factory=list)
    globals: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    imports: dict[str, list[Import]] = field(default_factory=dict)


def literal(value: object) -> str:
    """A constant of the language, spelled the same in every process."""
    if isinstance(value, tuple):
        return f"({','.join(map(literal, value))})"
    if isinstance(value, frozenset):
        return f"{{{','.join(sorted(map(literal, value)))}}}"
    if isinstance(value, CodeType):
        return value.co_name
    return hex(value) if type(value) is int else ascii(value)  # decimal has a limit on its length


def signature(code: CodeType) -> list[Any]:
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _STARRED).bit_count()
    return [code.co_flags & (_STARRED | _ASYNC), code.co_posonlyargcount, code.co_argcount, code.co_varnames[:count]]
