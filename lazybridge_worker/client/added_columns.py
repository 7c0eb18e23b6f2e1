"""The columns that say more of an output: its fields, if it is typed, and the model that wrote it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from lazybridge_worker.flow.column_types import STRING, ColumnType
from lazybridge_worker.flow.fields import Unfilled, reach
from lazybridge_worker.flow.outputs import RESULT, OutputField
from lazybridge_worker.flow.scope import label_under
from lazybridge_worker.flow.values import Outcome
from lazybridge_worker.runtime.rows import BatchSpec

MODEL = "model"
Fields = dict[str, OutputField]  # by their columns' names


class AddedColumns:
    def __init__(self, spec: BatchSpec, taken: Sequence[str]) -> None:
        """They give way to the names that are `taken`: beside an input's `model`, ours is `result.model`."""
        self._taken, labels = set(taken), {RESULT, *spec["labels"]}
        self._fields = {
            label: {self._free(name): field for name, field in named(fields, label).items()}
            for label, fields in fields_by_label(spec).items()
            if label in labels
        }
        models = (label for label in spec.get("models", [RESULT]) if label in labels)
        self._models = {self._free(label_under(label, MODEL)): label for label in models}
        self.types: dict[str, ColumnType] = {
            name: field.type for fields in self._fields.values() for name, field in fields.items()
        } | dict.fromkeys(self._models, STRING)

    def of(self, result: Outcome, steps: Mapping[str, Outcome]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for label, fields in self._fields.items():
            values |= values_of(fields, steps.get(label) if label else result)
        for name, label in self._models.items():
            step = steps.get(label)
            values[name] = (step.model or None if step else None) if label else model_of(result, steps)
        return values

    def _free(self, name: str) -> str:
        while name in self._taken:
            name = f"result.{name}"
        self._taken.add(name)
        return name


def fields_by_label(spec: BatchSpec) -> dict[str, list[OutputField]]:
    fields: dict[str, list[OutputField]] = {}
    for stored in spec.get("fields", ()):
        fields.setdefault(stored["label"], []).append(OutputField(stored["label"], stored["path"], stored["type"]))
    return fields


def named(fields: Iterable[OutputField], step: str) -> Fields:
    return {".".join([label_under(step, "output"), *field.path]): field for field in fields}


def values_of(fields: Fields, outcome: Outcome | None) -> dict[str, Any]:
    values = dict.fromkeys(fields)
    if fields and outcome and not outcome.error:
        value = typed_value(outcome)
        for name, field in fields.items():
            with suppress(Unfilled):  # the value is of another member of a union
                values[name] = reach(value, field.path)
    return values


def typed_value(outcome: Outcome) -> Any:
    return json.loads(outcome.text, parse_constant=lambda _: None) if outcome.kind and outcome.text else None


def model_of(result: Outcome, steps: Mapping[str, Outcome]) -> str | None:
    """The one that answered, or else the latest that any step or item asked."""
    for outcome in (result, *reversed(list(steps.values()))):
        of_items = (model_of(item.outcome, item.steps) for item in reversed(outcome.items or ()))
        if model := outcome.model or next(filter(None, of_items), None):
            return model
    return None
