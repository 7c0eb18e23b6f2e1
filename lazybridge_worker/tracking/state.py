"""Tells state from constants: what the code itself changes must not count, or running it would change its hash."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

from lazybridge_worker.tracking.facts import ANY_KEY, Chain
from lazybridge_worker.tracking.objects import (
    CONTAINERS,
    UNKNOWN,
    declared_by,
    defaults_of,
    follow_chain,
    functions_of,
    is_wrapper,
    place_of,
    whole,
)
from lazybridge_worker.tracking.ownership import is_own
from lazybridge_worker.tracking.source import read

_MUTATOR = re.compile(
    r"add|(append|extend|pop)(left)?|clear|discard|insert|move_to_end|popitem|remove|reverse|rotate|setdefault|sort"
    r"|subtract|(\w+_)?update"
)
_IMPLICIT_METHODS = ("__call__", "__enter__", "__aenter__", "__getitem__", "__setitem__", "__iter__", "__next__")


class Mutations:
    """Finds what the reached code changes, by following calls whose receiver or arguments are known."""

    def __init__(self) -> None:
        self.changed: set[object] = set()  # the ids of containers, and (the id of its owner, name) of variables
        self.changed_keys: dict[int, set[object]] = defaultdict(set)  # of those containers
        self.ran: dict[object, object] = {}  # holds what it has seen, so that no id is used again

    def copy(self) -> "Mutations":
        """One that can learn more and be dropped, while this one holds what the ids stand for."""
        other = Mutations()
        other.changed.update(self.changed)
        other.changed_keys.update({owner: set(keys) for owner, keys in self.changed_keys.items()})
        return other

    def run(self, callee: Any, /, *args: Any, **keywords: Any) -> None:
        key = (id(callee), *map(id, args), *((name, id(value)) for name, value in keywords.items()))
        if key in self.ran or declared_by(callee) is not None:
            return
        self.ran[key] = callee, args, keywords
        if isinstance(callee, partial):
            self.run(callee.func, *callee.args, *args, **callee.keywords | keywords)
        elif isinstance(callee, MethodType):
            self.run(callee.__func__, callee.__self__, *args, **keywords)
            self.run_method(callee.__self__, getattr(callee, "__name__", ""), *args, **keywords)
        elif isinstance(callee, BuiltinMethodType):
            self.touch(callee.__self__, (callee.__name__,))
        elif isinstance(callee, FunctionType) and is_own(callee):
            parameters = callee.__code__.co_varnames[: callee.__code__.co_argcount]
            self.run_body(callee, defaults_of(callee) | dict(zip(parameters, args, strict=False)) | keywords)
        elif not isinstance(callee, type) and is_own(type(callee)):
            for name in _IMPLICIT_METHODS:
                self.run_method(callee, name, *args, **keywords)
        if is_wrapper(callee):
            self.run(callee.__wrapped__, *args, **keywords)

    def run_method(self, owner: Any, name: str, /, *args: Any, **keywords: Any) -> None:
        cls = owner if isinstance(owner, type) else type(owner)
        for member in (vars(base)[name] for base in cls.__mro__ if name in vars(base)):  # all, because of super()
            receiver = [owner] if owner is not cls and not isinstance(member, staticmethod) else []
            for function in functions_of(member):
                self.run(function, *([cls] if isinstance(member, classmethod) else receiver), *args, **keywords)

    def run_body(self, function: FunctionType, arguments: dict[str, Any]) -> None:
        reading = read(function.__code__, function.__code__.co_filename)
        follow = partial(
            follow_chain, function, arguments={n: v for n, v in arguments.items() if n not in reading.assigned}
        )
        for name in reading.assigned - reading.imports.keys():
            self.changed.update(follow((name,))[0])
        for chain in reading.writes:
            _, owner, rest = follow(chain[:-1])
            if isinstance(owner, CONTAINERS):
                self.change(owner, reading.keys.get(chain, [ANY_KEY]))
            elif owner is not UNKNOWN:
                self.changed.add(place_of(owner, (*rest, chain[-1])[0]))
        for chain in reading.reads:
            _, owner, rest = follow(chain)
            if rest and owner is not UNKNOWN:
                self.touch(owner, rest, reading.keys.get(chain, [ANY_KEY]))
        for call in reading.calls:
            args = [whole(follow(arg)) for arg in call.args]
            keywords = {name: whole(follow(arg)) for name, arg in call.keywords.items()}
            if any(arg is not UNKNOWN for arg in (*args, *keywords.values())):
                _, callee, rest = follow(call.callee)
                if rest:
                    self.run_method(callee, rest[0], *args, **keywords)
                else:
                    self.run(callee, *args, **keywords)

    def touch(self, owner: Any, rest: Chain, keys: Iterable[object] = (ANY_KEY,)) -> None:
        if isinstance(owner, CONTAINERS) and _MUTATOR.fullmatch(rest[-1]):
            self.change(owner, keys)
        self.run_method(owner, rest[0])

    def change(self, container: object, keys: Iterable[object]) -> None:
        self.changed.add(id(container))
        self.changed_keys[id(container)].update(keys)
