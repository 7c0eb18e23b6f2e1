"""Finds the objects that a function names, and looks at them without running any of their code."""

import dataclasses
import inspect
import re
from argparse import Namespace
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from types import FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

from pydantic import BaseModel

from lazybridge_worker.settings import SECRET_NAME
from lazybridge_worker.tracking.facts import Chain, Import
from lazybridge_worker.tracking.ownership import is_own, is_own_file
from lazybridge_worker.tracking.source import read

UNKNOWN = object()
CONTAINERS = (tuple, list, dict, set, frozenset, deque, bytearray, MappingProxyType)
_MODULE_FACTS = {"__name__", "__file__", "__doc__", "__package__", "__spec__", "__class__"}
_MACHINERY = re.compile(r"_\w+_|_abc_impl|_is_(runtime_)?protocol")


# From names to objects

_Found = tuple[list[tuple[int, str]], Any, Chain]
"""The variables passed on the way, the object arrived at, and the rest of the chain, which could not be followed."""


def follow_chain(function: FunctionType, chain: Chain, arguments: Mapping[str, Any] = MappingProxyType({})) -> _Found:
    code, name, rest = function.__code__, "".join(chain[:1]), chain[1:]
    reading = read(code, code.co_filename)
    if name in arguments:
        return descend(arguments[name], rest)
    for statement in reading.imports.get(name, ()):
        if module := _import_own(statement, function.__globals__):
            return descend(whole(descend(module, statement.attributes)), rest)
    if name in _MODULE_FACTS or name in reading.imports:
        return [], UNKNOWN, rest
    if function.__closure__ and name in code.co_freevars:
        cell = function.__closure__[code.co_freevars.index(name)]
        place, value = (id(cell), name), content_of(cell)
    elif name in reading.globals:
        place, value = (id(function.__globals__), name), function.__globals__.get(name, UNKNOWN)
    else:
        return [], UNKNOWN, rest
    places, value, rest = descend(value, rest)
    return [place, *places], value, rest


def descend(value: Any, rest: Chain) -> _Found:
    """Follows attributes that are stored, so that none of the user's code runs and unrelated ones do not count."""
    places = []
    while rest and value is not UNKNOWN and declared_by(value) is None:
        places.append(place_of(value, rest[0]))
        stored = attributes_of(value)
        if rest[0] not in stored and is_own(type(value)):
            stored = attributes_of(type(value))
            places.append(place_of(type(value), rest[0]))
        if rest[0] not in stored:
            break
        value, rest = stored[rest[0]], rest[1:]
    return places, value, rest


def whole(found: _Found) -> Any:
    return UNKNOWN if found[2] else found[1]


def place_of(owner: object, name: str) -> tuple[int, str]:
    return id(vars(owner) if isinstance(owner, ModuleType) else owner), name


def _import_own(statement: Import, namespace: dict[str, Any]) -> ModuleType | None:
    """Imports now what the function would import later, but never a library, which may be slow to load."""
    with suppress(ImportError, ValueError):
        spec = None if statement.level else find_spec(statement.module.partition(".")[0])
        if statement.level or (spec and is_own_file(spec.origin or next(iter(spec.submodule_search_locations or ())))):
            return __import__(statement.module, namespace, None, statement.names, statement.level)
    return None


# Facts about objects


def name_of(value: Any) -> str:
    """The package and not the module, because libraries move their things about."""
    package = (getattr(value, "__module__", None) or "builtins").partition(".")[0].lstrip("_")
    return f"{package}.{getattr(value, '__qualname__', value.__name__)}"


def is_named(value: Any) -> bool:
    """Functions written in C, and the likes of `typing.Literal`."""
    return (inspect.isroutine(value) or type(value).__module__ == "typing") and hasattr(value, "__name__")


def has(value: object, name: str) -> bool:
    """Unlike `hasattr`, this wakes no lazy proxy and believes no mock."""
    return inspect.getattr_static(value, name, None) is not None


def declared_by(value: Any) -> str | None:
    declared = value.__fingerprint__ if has(value, "__fingerprint__") else None
    return declared if isinstance(declared, str) else None


def is_wrapper(value: object) -> bool:
    return callable(value) and not isinstance(value, type) and has(value, "__wrapped__")


def is_secret(name: object, value: object) -> bool:
    """Code is no secret, even if it is called `hide_passwords`."""
    is_code = callable(value) or isinstance(value, classmethod | property | ModuleType | re.Pattern)
    return isinstance(name, str) and not is_code and SECRET_NAME.search(name) is not None


def is_written(name: str, member: Any) -> bool:
    """Whether a class has this from its author. What Python generates differs between versions."""
    if name == "__call__" or not _MACHINERY.fullmatch(name):
        return True
    if name.startswith("__annotate"):  # from 3.14 on, the compiler makes a function of the annotations
        return False
    functions = [inspect.unwrap(each) for each in functions_of(member) if isinstance(each, FunctionType)]
    return any(is_own(each) and "__create_fn__" not in each.__code__.co_qualname for each in functions)


def functions_of(member: Any) -> list[Any]:
    if isinstance(member, property):
        return [member.fget, member.fset]
    if isinstance(member, staticmethod | classmethod):
        return [member.__func__]
    return [member.func if isinstance(member, cached_property) else member]


def is_plain(cls: type) -> bool:
    return issubclass(cls, BaseModel | SimpleNamespace | Namespace) or dataclasses.is_dataclass(cls) or is_own(cls)


def attributes_of(value: Any) -> Mapping[str, Any]:
    """What is stored on something plain. Nothing for a library's object, whose insides are its own affair."""
    if isinstance(value, ModuleType | FunctionType):
        return vars(value) if is_own(value) else {}
    if isinstance(value, type):
        members = {name: each for base in value.__mro__[::-1] if is_own(base) for name, each in vars(base).items()}
        return {name: each for name, each in members.items() if not hasattr(type(each), "__get__")}
    cls = type(value)
    if not is_plain(cls):
        return {}
    stored = dict(getattr(value, "__dict__", {}))
    for name, member in (pair for base in cls.__mro__ for pair in vars(base).items()):
        if isinstance(member, cached_property):
            stored.pop(name, None)
        elif inspect.ismemberdescriptor(member) and not name.startswith("__"):
            with suppress(AttributeError):  # an empty slot
                stored[name] = member.__get__(value)
    if isinstance(value, BaseModel):
        stored |= (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
    return {name: each for name, each in stored.items() if name == "__wrapped__" or not name.startswith("__")}


def defaults_of(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False)) | (function.__kwdefaults__ or {})


def content_of(cell: Any) -> Any:
    with suppress(ValueError):  # not assigned yet
        return cell.cell_contents
    return UNKNOWN
