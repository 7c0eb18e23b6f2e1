"""A list's text taken apart into its items' texts, and their answers put together again."""

import ast
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from lazybridge_worker.flow.columns import listed
from lazybridge_worker.flow.payloads import ITEMS, PLAIN, already_valid, decode, encode
from lazybridge_worker.flow.schemas import adapter_of
from lazybridge_worker.flow.values import Item, Outcome


class NotAList(ValueError):
    """Its message says what was found, and what to do."""


def value_in(text: str) -> Any:
    """JSON, or a list as Python prints it, which is how pandas writes one to a CSV. Otherwise None."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if text.startswith("["):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(text)))
    return None


def list_in(text: str, path: Sequence[str] = ()) -> list[Any]:
    """The list that the text spells, or that is at that path in it, as JSON values."""
    value = value_in(text)
    for name in path:
        if not isinstance(value, dict) or name not in value:
            has = f"Its fields are {listed(list(value)[:20])}." if isinstance(value, dict) else "It is not an object."
            raise NotAList(f"{listed([text])} has no field {name!r}. {has} Check over=.")
        value = value[name]
    if isinstance(value, list):
        return value
    if path:
        raise NotAList(f"The field {'.'.join(path)!r} is {listed([json.dumps(value)])}, not a list. Check over=.")
    fix = "A map takes a field with over=." if isinstance(value, dict) else "Give the stage before output=list[...]."
    raise NotAList(f"A list is needed, but {listed([text])} is not one in JSON. {fix}")


def items_in(text: str, kind: str, path: Sequence[str] = ()) -> list[Outcome]:
    """Each item's text comes from the JSON alone, so that every process finds the same checkpoints."""
    plain = list_in(text, path)
    typed = plain if kind in ("", PLAIN) else _reached(decode(text, kind), path)
    if not isinstance(typed, list | tuple) or len(typed) != len(plain):
        typed = plain
    return [_item(each, value) for each, value in zip(plain, typed, strict=True)]


def _reached(value: Any, path: Sequence[str]) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
    return value


def _item(plain: Any, typed: Any) -> Outcome:
    if isinstance(plain, str):
        return Outcome(plain)
    text = "" if plain is None else json.dumps(plain, ensure_ascii=False)
    return Outcome(text, PLAIN if typed is plain else encode(typed)[1] or PLAIN)


def gathered(items: Iterable[Item]) -> tuple[str, str]:
    """The text and kind of the list of the answers of those that have one."""
    answers = [item.outcome for item in items if not item.outcome.error]
    texts = ((each.text or "null") if each.kind else json.dumps(each.text, ensure_ascii=False) for each in answers)
    kinds = [each.kind for each in answers]
    return f"[{', '.join(texts)}]", PLAIN if set(kinds) <= {"", PLAIN} else f"{ITEMS}\n{json.dumps(kinds)}"


def list_for(text: str, kind: str, annotation: Any) -> Any:
    """The value for a parameter that is annotated as a list. Typed items are not validated a second time."""
    plain, of = list_in(text), getattr(annotation, "__args__", (Any,))
    if of == (str,):  # each item's text, as a parameter of `str` is given a typed answer's
        return [_item(each, each).text for each in plain]
    if of in ((Any,), (object,)):
        return list(decode(text, kind)) if kind else plain
    if (value := already_valid(text, kind, annotation)) is not None:
        return value
    return adapter_of(annotation).validate_json(json.dumps(plain), by_alias=True, by_name=True)
