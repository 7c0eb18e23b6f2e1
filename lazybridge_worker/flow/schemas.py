"""Readers of a type's JSON that run none of its validators: one restores a value, and one tells what could be one."""

from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from functools import cache, partial
from operator import attrgetter
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import PydanticCustomError, SchemaValidator, core_schema

NO_KNOWN_FIELD = "no_known_field"

Schema = dict[str, Any]  # one of pydantic's core schemas

_PARTS = {"schema", "choices", "steps", "definitions", "fields"}  # and those that end in "_schema"
_RULES = {"gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern", "max_digits", "decimal_places"}
_RULES |= {"allow_inf_nan", "to_lower", "to_upper", "strip_whitespace", "now_op", "init"}
# Types of schema that pydantic reads by itself, unless one has a hook.
_PLAIN = {"any", "none", "bool", "int", "float", "decimal", "str", "date", "time", "datetime", "timedelta", "uuid"}
_PLAIN |= {"literal", "enum", "list", "tuple", "dict", "nullable", "union", "default", "definitions", "definition-ref"}
_PLAIN |= {"model", "model-fields", "model-field", "typed-dict", "typed-dict-field"}
_HOOKS = ("custom_init", "post_init", "default_factory")
_MODEL_STATE = ("__dict__", "__pydantic_extra__", "__pydantic_fields_set__")


@cache
def adapter_of(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


@cache
def restorer_of(adapter: TypeAdapter[Any]) -> SchemaValidator:
    """For the JSON of a value that has been validated already."""
    return SchemaValidator(_rewritten(adapter.core_schema, _for_restoring))


@cache
def shape_of(adapter: TypeAdapter[Any]) -> SchemaValidator:
    """It takes all that the type might, except an object that has none of the type's fields."""
    return SchemaValidator(_rewritten(adapter.core_schema, _for_shape))


@cache
def has_own_serializer(adapter: TypeAdapter[Any]) -> bool:
    """If so, its JSON may be something that only its validators can read."""
    return any(_is_declared(each.get("serialization", {}).get("function")) for each in _walk(adapter.core_schema))


@cache
def is_plain(adapter: TypeAdapter[Any]) -> bool:
    """Whether validating surely runs none of the user's code."""
    return all(each["type"] in _PLAIN and not _has_hook(each) for each in _walk(adapter.core_schema))


def _has_hook(schema: Schema) -> bool:
    if schema["type"] == "enum":
        return bool(schema["cls"]._missing_.__module__ != "enum")
    return any(schema.get(hook) not in (None, False, list, dict) for hook in _HOOKS)


def _walk(schema: Any) -> list[Schema]:
    seen: list[Schema] = []

    def note(each: Schema) -> Schema:
        seen.append(each)
        return each

    _rewritten(schema, note)
    return seen


def _rewritten(schema: Any, change: Callable[[Schema], Any]) -> Any:
    """A copy with that change made to every schema in it, innermost first."""
    if isinstance(schema, list | tuple):
        return type(schema)(_rewritten(each, change) for each in schema)
    if not isinstance(schema, dict):
        return schema
    if not isinstance(schema.get("type"), str):  # fields or choices, by name
        return {name: _rewritten(each, change) for name, each in schema.items()}
    return change(
        {
            name: _rewritten(part, change) if name in _PARTS or name.endswith("_schema") else part
            for name, part in schema.items()
            if name not in _RULES
        }
    )


def _for_restoring(schema: Schema) -> Any:
    if _is_validator(schema):
        return _then(_unchanged, schema.get("schema", core_schema.any_schema()), schema)
    if schema["type"] in ("model", "dataclass"):
        return _then(partial(_as_instance, schema["cls"]), _on_stand_in(schema), schema)
    return schema


def _for_shape(schema: Schema) -> Any:
    if schema.get("custom_init") or (_is_validator(schema) and schema["type"] != "function-after"):
        return core_schema.any_schema(ref=schema.get("ref"))  # it may turn anything into the type
    if _is_validator(schema):
        return _then(_unchanged, schema["schema"], schema)
    if schema["type"] not in ("model", "dataclass", "typed-dict"):
        return schema
    fields = schema if schema["type"] == "typed-dict" else schema["schema"]
    if fields["type"] == "any":
        return core_schema.any_schema(ref=schema.get("ref"))
    inner: Any = schema if fields is schema else _on_stand_in(schema)
    inner = {name: part for name, part in inner.items() if name != "ref"}
    inner["config"] = {**inner.get("config", {}), "strict": False}
    is_open = "allow" in (inner["config"].get("extra_fields_behavior"), fields.get("extra_behavior"))
    names = [] if is_open or schema.get("root_model") else list(_names(fields.get("fields", ())))
    return core_schema.no_info_before_validator_function(partial(_require_any, names), inner, ref=schema.get("ref"))


def _on_stand_in(schema: Schema) -> Schema:
    """Given the real class, pydantic would use the validator that the class already has."""
    kept = {name: part for name, part in schema.items() if name not in ("ref", "post_init", "custom_init", "slots")}
    kept["config"] = {name: each for name, each in schema.get("config", {}).items() if not name.startswith("str_")}
    return {**kept, "cls": type(schema["cls"].__name__, (), {"__slots__": (*_MODEL_STATE, "__pydantic_private__")})}


def _as_instance(cls: Any, stand_in: Any) -> Any:
    value = object.__new__(cls)
    if not issubclass(cls, BaseModel):
        for name, field in vars(stand_in).items():
            object.__setattr__(value, name, field)
        return value
    for name in _MODEL_STATE:
        object.__setattr__(value, name, getattr(stand_in, name, None))
    object.__setattr__(value, "__pydantic_private__", None)
    if cls.__private_attributes__:
        value.model_post_init(None)
    return value


def _names(fields: Any) -> Iterator[str]:
    for name, field in fields.items() if isinstance(fields, dict) else ((each["name"], each) for each in fields):
        alias = field.get("validation_alias") or name
        yield name
        for path in [alias] if isinstance(alias, str) else alias:
            yield path[0] if isinstance(path, list) else path


def _require_any(names: list[str], value: Any) -> Any:
    """Otherwise a type whose fields are all optional would take any object, such as its own schema, as empty."""
    if names and value and isinstance(value, dict):
        is_schema = isinstance(value.get("properties"), dict) and "properties" not in names
        if is_schema or value.keys().isdisjoint(names):
            message = "Give the fields themselves, not a schema or a wrapper. They are: {names}"
            raise PydanticCustomError(NO_KNOWN_FIELD, message, {"names": ", ".join(dict.fromkeys(map(str, names)))})
    return value


def _then(function: Callable[[Any], Any], inner: Any, replaced: Schema) -> Any:
    return core_schema.no_info_after_validator_function(function, inner, ref=replaced.get("ref"))


def _unchanged(value: Any) -> Any:
    return value


def _is_validator(schema: Schema) -> bool:
    return schema["type"].startswith("function-") and _is_declared(schema["function"]["function"])


def _is_declared(function: Any) -> bool:
    """Not so the functions with which pydantic, or a custom type, makes a value of that type at all."""
    function = getattr(function, "func", function)
    if function is None or isinstance(function, type | attrgetter):  # the last is for `use_enum_values`
        return False
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and hasattr(owner, "__get_pydantic_core_schema__"):
        return issubclass(owner, BaseModel) or is_dataclass(owner)
    is_pydantics = (getattr(function, "__module__", None) or "").startswith("pydantic.")
    return not is_pydantics and "__get_pydantic_core_schema__" not in getattr(function, "__qualname__", "")
