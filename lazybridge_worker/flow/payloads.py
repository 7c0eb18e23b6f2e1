"""Typed values as text and back. A checkpoint names a type; it never holds code, and nothing is imported for it.

A kind is the type's name. Where the text alone would not give the value back, its exact form follows on a second line.
"""

import json
import re
import sys
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, lru_cache
from itertools import cycle
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter

from lazybridge_worker.codec import digest
from lazybridge_worker.errors import StageError
from lazybridge_worker.flow.exact import Unspellable, restore, same, spell, without_numpy
from lazybridge_worker.flow.schemas import adapter_of, has_own_serializer, restorer_of

PLAIN = "json"
ITEMS = "items"  # a list whose second line has the kind of each item
_PLAIN_TYPES = (dict, list, int, float, bool, type(None))
_adapters: dict[str, TypeAdapter[Any]] = {}


@cache
def kind_of(annotation: Any) -> str:
    """A name for the type that is the same in every process. Raises PydanticUserError if it has no JSON form."""
    adapter = adapter_of(annotation)
    is_class = isinstance(annotation, type)
    name = annotation.__name__ if is_class else re.sub(r"[\w<>]+\.| at 0x\w+|\n", "", repr(annotation))
    kind = f"{name}#{digest(adapter.json_schema())[:8]}"
    _adapters[kind] = adapter
    return kind


def json_schema_of(kind: str) -> dict[str, Any]:
    """That of the text of a value of a type that was declared in this process."""
    with suppress(PydanticUserError):
        return _adapters[kind].json_schema(mode="serialization")
    return {}


def schema_of_text(kind: str) -> dict[str, Any]:
    """As far as this process knows it."""
    if type_name(kind) == ITEMS:
        return {"type": "array"}
    return json_schema_of(type_name(kind)) if type_name(kind) in _adapters else {}


def read_as(text: str, kind: str) -> tuple[str, str]:
    """The text and kind of what a person wrote in place of a value of that kind, validated. Raises ValueError."""
    name, _, exact = kind.partition("\n")
    if name == PLAIN:
        return json.dumps(json.loads(text), ensure_ascii=False), PLAIN
    if name != ITEMS:
        if not (adapter := _adapters.get(name) or _find(name, len(sys.modules))):
            raise ValueError(f"the type {name.partition('#')[0]} is not declared, so it cannot be checked")
        return encode(adapter.validate_json(text, by_alias=True, by_name=True), name)
    items, kinds = json.loads(text), [type_name(each) or PLAIN for each in json.loads(exact)]
    if not isinstance(items, list) or (len(set(kinds)) > 1 and len(items) != len(kinds)):
        raise ValueError(f"it must be a list like the draft's, which has {len(kinds)} items")
    read = [read_as(json.dumps(item), each) for item, each in zip(items, cycle(kinds))]
    return f"[{', '.join(each or 'null' for each, _ in read)}]", f"{ITEMS}\n{json.dumps([each for _, each in read])}"


def type_name(kind: str) -> str:
    """The kind without any exact form, which holds only for the text that it came with."""
    return kind.partition("\n")[0]


def encode(value: Any, declared: str = "") -> tuple[str, str]:
    """The text and kind from which `decode` gives an equal value. `declared` is the kind that was promised."""
    text, kind = written(value, declared)
    if not kind or value is None:
        return text, kind
    adapter = _adapters.get(kind)
    needs_validators = adapter and has_own_serializer(adapter)
    with suppress(ValueError, RecursionError):
        if not needs_validators and same(value, _restored(text, adapter) if adapter else json.loads(text)):
            return text, kind
    with suppress(TypeError, ValueError, RecursionError):
        exact = json.dumps(spell(value), separators=(",", ":"))
        if same(value, restore(json.loads(exact))):
            return _fullest(value, text) if declared else text, f"{kind}\n{exact}"
    if needs_validators and same(value, decode(text, kind)):  # it holds a custom type, which they convert
        return text, kind
    raise _refusal(value)


def written(value: Any, declared: str = "") -> tuple[str, str]:
    """The text and the type's name, for a value that need not come back."""
    value = without_numpy(value)
    if type(value) is str:
        return value, ""
    if value is None:
        return "", PLAIN
    if declared:
        with suppress(ValueError):
            return _dumped(_adapters[declared], value, warnings="error"), declared
    try:
        if type(value) in _PLAIN_TYPES:
            with suppress(TypeError):  # a key that only pydantic can write, such as a tuple or a date
                return json.dumps(value, ensure_ascii=False, default=_plain), PLAIN
            return _dumped(adapter_of(Any), value), PLAIN
        annotation: Any = type(value)
        return _dumped(adapter_of(annotation), value), kind_of(annotation)
    except (PydanticUserError, ValueError, TypeError, RecursionError) as error:
        if isinstance(value, str):
            return str(value), ""
        raise _refusal(value) from error


def _fullest(value: Any, as_declared: str) -> str:
    """Pydantic writes only the declared fields of a dataclass or a TypedDict, though the value may have more."""
    with suppress(StageError):
        return max(as_declared, written(value)[0], key=lambda text: text.count('":'))
    return as_declared


def _dumped(adapter: TypeAdapter[Any], value: Any, **options: Any) -> str:
    return adapter.dump_json(value, by_alias=True, polymorphic_serialization=True, fallback=_number, **options).decode()


def _plain(value: Any) -> Any:
    return adapter_of(Any).dump_python(
        value, mode="json", by_alias=True, polymorphic_serialization=True, fallback=_number
    )


def _number(value: Any) -> Any:
    if (number := without_numpy(value)) is value:
        raise Unspellable(type(value).__name__)
    return number


def _culprit(value: Any) -> str:
    try:
        spell(value)
    except Unspellable as error:
        return str(error)
    except (ValueError, RecursionError):
        pass
    return type(value).__name__


def _refusal(value: Any) -> StageError:
    name, culprit = type(value).__name__, _culprit(value)
    what = f"A {name}" if culprit == name else f"A {name} that holds a {culprit}"
    return StageError(
        "TypeError",
        f"{what} cannot be checkpointed and come back the same. Turn the {culprit} into text, JSON values "
        "or a pydantic model of those, as .tolist(), .to_dict() or list() do.",
    )


def decode(text: str, kind: str) -> Any:
    """The value again, not validated again. If its type is not defined here, or has changed since, it is plain JSON."""
    if not kind:
        return text
    if not text:
        return None
    kind, _, exact = kind.partition("\n")
    if exact and kind == ITEMS:
        items = zip(json.loads(text), json.loads(exact), strict=True)
        return [item if each in ("", PLAIN) else decode(json.dumps(item), each) for item, each in items]
    if exact:
        with suppress(LookupError, ValueError):
            return restore(json.loads(exact))
    elif kind != PLAIN and (adapter := _adapters.get(kind) or _find(kind, len(sys.modules))):
        if not has_own_serializer(adapter):
            with suppress(ValueError):
                return _restored(text, adapter)
        with suppress(ValueError):  # text that only the validators can read
            return adapter.validate_json(text, by_alias=True, by_name=True)
    return json.loads(text)


def already_valid(text: str, kind: str, annotation: Any) -> Any:
    """The value, if it was made as one of that type and so must not be validated again. Otherwise None."""
    if kind in ("", PLAIN):
        return None
    value = decode(text, kind)
    if isinstance(annotation, type) and (issubclass(annotation, BaseModel) or is_dataclass(annotation)):
        return value if isinstance(value, annotation) else None
    if type_name(kind) == kind_of(annotation):
        return value
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    with suppress(ValueError):  # a list[Model], say, from a function that did not declare it
        if any(isinstance(item, BaseModel) for item in items) and same(value, _restored(text, adapter_of(annotation))):
            return value
    return None


def _restored(text: str, adapter: TypeAdapter[Any]) -> Any:
    return restorer_of(adapter).validate_json(text, by_alias=True, by_name=True)


@lru_cache(maxsize=256)
def _find(kind: str, _modules_loaded: int) -> TypeAdapter[Any] | None:
    """Look among the loaded modules, for a type that a function returned without declaring it."""
    name = kind.partition("#")[0]
    for module in list(sys.modules.values()):
        candidate = getattr(module, "__dict__", {}).get(name)
        with suppress(PydanticUserError):
            if isinstance(candidate, type) and kind_of(candidate) == kind:
                return _adapters[kind]
    return None
