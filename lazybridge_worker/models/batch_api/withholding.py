"""Keeps an engine's extra_body, which may hold a credential, out of a line that is stored."""

from typing import Any

MARK = "$withheld"  # {MARK: None} stands for all that extra_body has there, and {MARK: 2} for its third item


def withheld(value: Any, extra: Any) -> Any:
    if value == extra:
        return {MARK: None}
    if isinstance(value, dict) and isinstance(extra, dict):
        return {name: withheld(each, extra[name]) if name in extra else each for name, each in value.items()}
    if isinstance(value, list) and isinstance(extra, list):  # its tools come after the agent's
        return [{MARK: extra.index(each)} if each in extra else each for each in value]
    return value


def restored(value: Any, extra: Any) -> Any:
    if value == {MARK: None}:
        return extra
    if isinstance(value, dict) and isinstance(extra, dict):
        return {name: restored(each, extra[name]) if name in extra else each for name, each in value.items()}
    if isinstance(value, list) and isinstance(extra, list):
        return [extra[each[MARK]] if isinstance(each, dict) and MARK in each else each for each in value]
    return value
