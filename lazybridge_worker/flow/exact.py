"""A value spelled out with its types, for when its JSON text alone would come back as something else.

Everything but a scalar is `[tag, contents]`. A class is found by name among those already defined. It is never
imported, and neither its constructor nor its validators run.
"""

import json
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import Path
from typing import Any
from uuid import UUID

import pydantic
from pydantic import BaseModel

from lazybridge_worker.flow.schemas import adapter_of

SCALARS = (type(None), bool, int, float, str)
_JSON_TYPES = (*SCALARS, list, dict)


def _by_name(*classes: type) -> dict[str, Any]:
    return {cls.__name__: cls for cls in classes}


# In each, a class comes before those that it inherits from.
_COLLECTIONS = _by_name(list, tuple, set, frozenset, deque)
_MAPPINGS = _by_name(Counter, OrderedDict, dict)
_LEAVES = _by_name(datetime, date, time, timedelta, Decimal, Fraction, complex, bytes, UUID, Path)
_LEAVES |= _by_name(IPv4Address, IPv6Address, IPv4Network, IPv6Network)
_classes: dict[tuple[str, str], type] = {}


class Unspellable(TypeError):
    """Its argument is the name of the type."""


def without_numpy(value: Any) -> Any:
    """A numpy scalar as the Python value that equals it."""
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    return value.item() if is_scalar and value.dtype.kind in "biufU" else value


def spell(value: Any) -> Any:
    value, cls = without_numpy(value), type(value)
    if (state := _state(value)) is not None:
        _classes[cls.__module__, cls.__qualname__] = cls
        return ["object", [cls.__module__, cls.__qualname__, _field_names(cls), [spell(part) for part in state]]]
    if isinstance(value, SCALARS):
        return value
    if tag := _tag(value, _MAPPINGS):
        return [tag, [[spell(key), spell(item)] for key, item in value.items()]]
    if tag := _tag(value, _COLLECTIONS):
        items = [spell(item) for item in value]
        return [tag, sorted(items, key=json.dumps) if isinstance(value, set | frozenset) else items]
    if tag := _tag(value, _LEAVES):
        return [tag, adapter_of(_LEAVES[tag]).dump_json(value).decode()]
    if cls.__module__ == "pydantic.networks":  # by name, since that module is slow to import
        return ["url", [cls.__name__, str(value)]]
    raise Unspellable(cls.__name__)


def restore(spelled: Any) -> Any:
    """Raises LookupError if a class is not defined in this process, or has changed since."""
    if not isinstance(spelled, list):
        return spelled
    tag, contents = spelled
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({restore(key): restore(item) for key, item in contents})
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag]([restore(item) for item in contents])
    if tag in _LEAVES:
        return adapter_of(_LEAVES[tag]).validate_json(contents)
    if tag == "url":
        return adapter_of(getattr(pydantic, contents[0])).validate_python(contents[1])
    module, name, field_names, state = contents
    cls = _classes.get((module, name)) or _defined(module, name, len(sys.modules))
    if cls is None or _field_names(cls) != field_names:
        raise LookupError(name)
    return _instance(cls, *map(restore, state))


def same(one: Any, other: Any) -> bool:
    """Equal, and of the same classes throughout. Unlike `==`, it takes NaN for NaN and tells True from 1."""
    if type(one) is not type(other) or type(one) not in _JSON_TYPES:
        one, other = without_numpy(one), without_numpy(other)
    if type(one) is type(other) and type(one) in SCALARS:
        return bool(one == other or (one != one and other != other))
    if type(one) is type(other) is list:
        return len(one) == len(other) and all(map(same, one, other))
    if type(one) is type(other) is dict and same(list(one), list(other)):  # as a model's fields are: no need to sort
        return all(map(same, one.values(), other.values()))
    ours, theirs = _state(one), _state(other)
    if ours is not None or theirs is not None:
        return type(one) is type(other) and same((ours or [])[:3], (theirs or [])[:3])
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        keys, others = sorted(one, key=_order), sorted(other, key=_order)
        return same(keys, others) and same([one[key] for key in keys], [other[key] for key in others])
    if _tag(one, _COLLECTIONS) != _tag(other, _COLLECTIONS) or isinstance(one, bool) != isinstance(other, bool):
        return False
    if isinstance(one, set | frozenset):
        return same(sorted(one, key=_order), sorted(other, key=_order))
    return same(list(one), list(other)) if isinstance(one, list | tuple | deque) else (one == other) is True


def _state(value: Any) -> list[Any] | None:
    """What makes an instance of a user's class. A model's fourth part, the fields that were set, is not compared."""
    cls = type(value)
    if isinstance(value, BaseModel):
        held = {name: vars(value)[name] for name in cls.model_fields if name in vars(value)}
        return [held, value.__pydantic_extra__, value.__pydantic_private__, value.model_fields_set]
    if isinstance(value, Enum):
        return [value.name if value.name in cls.__members__ else value.value]
    if is_dataclass(cls):
        held = {name: getattr(value, name) for name in _field_names(cls) or () if hasattr(value, name)}
        return [held | {name: item for name, item in getattr(value, "__dict__", {}).items() if name[:2] != "__"}]
    return [list(value)] if isinstance(value, tuple) and hasattr(cls, "_fields") else None


def _instance(cls: Any, held: Any, extra: Any = None, private: Any = None, fields_set: Any = None) -> Any:
    if issubclass(cls, Enum):
        return cls[held] if isinstance(held, str) else cls(held)
    if issubclass(cls, tuple):
        return tuple.__new__(cls, held)
    value = object.__new__(cls)
    if issubclass(cls, BaseModel):
        held = {"__dict__": held, "__pydantic_fields_set__": fields_set}
        held |= {"__pydantic_extra__": extra, "__pydantic_private__": private}
    for name, item in held.items():
        object.__setattr__(value, name, item)
    return value


def _field_names(cls: Any) -> list[str] | None:
    """None for a class of a sort that is never spelled, so that stored text cannot make an instance of it."""
    if issubclass(cls, BaseModel):
        return list(cls.model_fields)
    if is_dataclass(cls):
        return [field.name for field in fields(cls)]
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return list(cls._fields)
    return [] if issubclass(cls, Enum) else None


@lru_cache(maxsize=256)
def _defined(module: str, name: str, _modules_loaded: int) -> type | None:
    """The module only breaks a tie, since a script's classes are in `__main__` for it and not for its workers."""
    seen, due = dict[int, type](), list[type]([object])
    while due:
        found: list[type] = type.__subclasses__(due.pop())
        found = [cls for cls in found if id(cls) not in seen]
        seen |= {id(cls): cls for cls in found}
        due += found
    named = [cls for cls in seen.values() if cls.__qualname__ == name and _field_names(cls) is not None]
    at_home = [cls for cls in named if cls.__module__ == module]
    return at_home[-1] if at_home else named[0] if len(named) == 1 else None


def _tag(value: Any, classes: dict[str, Any]) -> str:
    return next((name for name, cls in classes.items() if isinstance(value, cls)), "")


def _order(value: Any) -> str:
    return repr(without_numpy(value))
