"""A hash of what a piece of the user's code would do: its source, and the code and constants that it reaches.

Counting too little serves stale results, and counting what varies between runs pays for a batch again. Checkpoints are
found by this hash, so what it gives for unchanged code must never change.
"""

import dataclasses
import inspect
import operator
import re
import sys
import typing
from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cached_property, partial, partialmethod
from pathlib import PurePath
from string import Template
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, ModuleType, UnionType
from typing import Any
from uuid import UUID

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from lazybridge_worker.annotations import annotations_of
from lazybridge_worker.codec import digest
from lazybridge_worker.tracking.facts import Chain, literal
from lazybridge_worker.tracking.objects import (
    CONTAINERS,
    UNKNOWN,
    attributes_of,
    content_of,
    declared_by,
    defaults_of,
    descend,
    follow_chain,
    functions_of,
    is_named,
    is_secret,
    is_wrapper,
    is_written,
    name_of,
    place_of,
)
from lazybridge_worker.tracking.ownership import is_own, project_only
from lazybridge_worker.tracking.source import read
from lazybridge_worker.tracking.state import Mutations

LITERALS = (type(None), bool, int, float, complex, str, bytes)
PRINTABLE = (PurePath, date, time, timedelta, tzinfo, Decimal, Fraction, UUID, range, slice)


def fingerprint(target: object) -> str:
    """The same for the same code and constants, in any process and on any supported Python."""
    state = Mutations()
    with project_only():
        result = Description(state).digest(target)
        # State may be found out only after it has been described as a constant.
        return Description(state).digest(target) if state.changed else result


class Description:
    """Lists what is reached, in the order of meeting it. Things refer to each other by number, so cycles are safe."""

    def __init__(self, state: Mutations, being_sorted: frozenset[int] = frozenset()) -> None:
        self.state, self.being_sorted = state, being_sorted
        self.numbers: dict[int, int] = {}
        self.reached: list[object] = []

    def digest(self, target: object) -> str:
        return digest(self.refer(target), [self.describe(value) for value in self.reached])  # which grows meanwhile

    def refer(self, value: Any) -> Any:
        if type(value) in LITERALS:
            return literal(value)
        if id(value) in self.state.changed or id(value) in self.being_sorted:
            return None
        if (declared := declared_by(value)) is not None:
            return literal(declared)
        if value is typing.Union:  # a class from 3.14 on
            return self.number(value)
        if value is typing.Annotated or (isinstance(value, type) and not is_own(value)):  # a class before 3.13
            return name_of(value)
        if type(value) in (tuple, frozenset) or typing.get_origin(value) or isinstance(value, PRINTABLE):
            return self.describe(value)  # whether two equal ones are one object is up to the interpreter
        return self.number(value)

    def number(self, value: object) -> int:
        if id(value) not in self.numbers:
            self.numbers[id(value)] = len(self.reached)
            self.reached.append(value)
        return self.numbers[id(value)]

    def apart(self, value: object) -> "Description":
        """For sorting that set's members."""
        return Description(self.state, self.being_sorted | {id(value)})

    def hides(self, name: object, value: object) -> bool:
        return is_secret(name, value)

    def each(self, values: Iterable[Any]) -> list[Any]:
        return [self.refer(value) for value in list(values)]

    def named(self, values: Mapping[str, Any], owner: object = None) -> list[Any]:
        kept = (name for name in sorted(values) if place_of(owner, name) not in self.state.changed)
        return [(name, self.refer(values[name])) for name in kept if not self.hides(name, values[name])]

    def describe(self, value: Any) -> Any:
        if origin := typing.get_origin(value):
            return [self.refer(typing.Union if origin is UnionType else origin), self.each(typing.get_args(value))]
        if value is typing.Union:
            return name_of(value)
        if value is dataclasses.MISSING:  # of another type from 3.15 on
            return ["dataclasses._MISSING_TYPE", None, []]
        self.state.run(value)
        match value:
            case FunctionType() if is_own(value):
                return self.function(value)
            case FunctionType():  # a library's, though it may be a decorator around the user's
                held = [*map(content_of, value.__closure__ or ()), *vars(value).get("registry", {}).values()]
                own = [each for each in held if isinstance(each, FunctionType) and is_own(each)]
                inner = inspect.unwrap(value)
                is_library = isinstance(inner, FunctionType) and not is_own(inner)
                return self.each([name_of(value) if is_library else vars(value)["__wrapped__"], *own])
            case type():
                return self.own_class(value)
            case ModuleType() if is_own(value):  # used whole, as in `getattr(prompts, name)`
                public = {name: each for name, each in vars(value).items() if not name.startswith("_")}
                return self.named({name: each for name, each in public.items() if not inspect.ismodule(each)}, value)
            case ModuleType():
                return value.__name__
            case MethodType():
                return ["method", *self.each([value.__func__, value.__self__])]
            case BuiltinMethodType() if not isinstance(value.__self__, ModuleType | None):
                return ["method", value.__name__, self.refer(value.__self__)]
            case partial() | partialmethod():
                return ["partial", self.each([value.func, *value.args]), self.named(value.keywords)]
            case staticmethod() | classmethod() | property() | cached_property():
                return [name_of(type(value)), self.each(functions_of(value))]
            case FieldInfo():
                spec = value.asdict()
                given = {name: each for name, each in spec["attributes"].items() if each is not None}
                limits = [getattr(each, "__dict__", None) or each for each in spec["metadata"]]
                return [self.each([spec["annotation"], *limits]), self.named(given)]
        if is_wrapper(value) and not is_own(type(value)):
            return self.each([value.__wrapped__])
        if is_named(value):
            return name_of(value)
        attributes = {} if isinstance(value, Enum) else attributes_of(value)
        return [self.refer(type(value)), self.content(value), self.named(attributes, value)]

    def content(self, value: Any) -> Any:
        match value:
            case Enum():
                return [value.name, self.refer(value.value)]
            case dict() | MappingProxyType():  # in its own order, which code can see
                return [self.each(pair) for pair in list(value.items()) if not self.hides(*pair)]
            case set() | frozenset():
                return self.each(sorted(value, key=lambda item: self.apart(value).digest(item)))
            case re.Pattern():
                return self.each([value.pattern, value.flags])
            case Template():
                return value.template
            case typing.ForwardRef():
                return value.__forward_arg__
            case operator.itemgetter() | operator.attrgetter() | operator.methodcaller():
                return self.each(value.__reduce__())
        if isinstance(value, CONTAINERS):
            return self.each(value)
        return str(value) if isinstance(value, PRINTABLE + LITERALS) else None

    def function(self, function: FunctionType) -> Any:
        reading = read(function.__code__, function.__code__.co_filename)
        references: dict[Chain, Any] = {}
        for chain in sorted(reading.reads):
            places, value, rest = follow_chain(function, chain)
            used = chain[: len(chain) - len(rest)]
            if value is UNKNOWN or used in references or not self.state.changed.isdisjoint(places):
                continue
            if not is_secret(used[-1], value):
                references[used] = self.refer(value)
        hints = self.hints(function, function.__globals__)
        return [reading.form, list(references.items()), self.named(defaults_of(function)), hints]

    def hints(self, owner: Any, namespace: Mapping[str, Any]) -> list[Any]:
        """Annotations count, as they decide how input is parsed. Postponed ones are text: its names are looked up."""
        hints = annotations_of(owner)
        texts = (getattr(hint, "__forward_arg__", hint) for hint in hints.values())
        names = (name.split(".") for text in texts if isinstance(text, str) for name in re.findall(r"[\w.]+", text))
        values = (descend(namespace.get(first), tuple(rest))[1] for first, *rest in names)
        types = [value for value in values if isinstance(value, type) or typing.get_origin(value)]
        return [list(hints), self.each([*hints.values(), *types])]

    def own_class(self, cls: Any) -> Any:
        """Read from the class itself, whose source cannot be checked and is not found in a notebook."""
        members = {name: value for name, value in vars(cls).items() if is_written(name, value)}
        fields: list[Any] = []
        if issubclass(cls, Enum):
            members = {name: value for name, value in members.items() if name not in cls.__members__}
            fields += [(name, member.value) for name, member in cls.__members__.items()]
        if dataclasses.is_dataclass(cls):
            fields += [(each.name, each.default, each.default_factory) for each in dataclasses.fields(cls)]
        if issubclass(cls, BaseModel):
            cls.model_rebuild(raise_errors=False, _parent_namespace_depth=0)  # as its first use would
            fields += cls.model_fields.items()
            fields += [(name, each.default, each.default_factory) for name, each in cls.__private_attributes__.items()]
            decorators = cls.__pydantic_decorators__
            for kind in ("field_validators", "model_validators", "field_serializers", "model_serializers"):
                for name, each in getattr(decorators, kind).items():
                    fields.append((kind, name, each.info.mode, getattr(each.info, "fields", None)))
        hints = self.hints(cls, getattr(sys.modules.get(cls.__module__), "__dict__", {}))
        return [cls.__name__, self.each(cls.__bases__), self.named(members, cls), self.each(fields), hints]
