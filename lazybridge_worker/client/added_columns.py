"""The columns that say more of an output: its fields, if it is typed, and the model that wrote it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from lazybridge_worker.flow.column_types import STRING, ColumnType
from lazybridge_worker.flow.fields import Unfilled, reach
from lazybridge_worker.flow.outputs import RESULT, OutputField
from lazybridge_worker.flow.scope import label_under
from lazybridge_worker.flow.values import Outcome
from lazybridge_worker.runtime.rows import BatchSpec


class AddedColumns:
    def __init__(self, spec: BatchSpec, taken: Sequence[str]) -> None:
        """They give way to the names that are `taken`: beside an input's `model`, ours is `result.model`."""
        self._taken, labels = set(taken), {RESULT, *spec["labels"]}
        self._fields: dict[str, dict[str, OutputField]] = {}
        for name, field in field_columns(spec):
            if field.label in labels:
                self._fields.setdefault(field.label, {})[self._free(name)] = field
        models = (label for label in spec.get("models", [RESULT]) if label in labels)
        self._models = {self._free(label_under(label, "model")): label for label in models}
        self.types: dict[str, ColumnType] = {
            name: field.type for fields in self._fields.values() for name, field in fields.items()
        } | dict.fromkeys(self._models, STRING)

    def of(self, result: Outcome, steps: Mapping[str, Outcome]) -> dict[str, Any]:
        values: dict[str, Any] = dict.fromkeys(self.types)
        for label, fields in self._fields.items():
            outcome = steps.get(label) if label else result
            if outcome and outcome.kind and outcome.text and not outcome.error:
                value = json.loads(outcome.text, parse_constant=lambda _: None)
                for name, field in fields.items():
                    with suppress(Unfilled):  # the value is of another member of a union
                        values[name] = reach(value, field.path)
        for name, label in self._models.items():
            outcomes = [steps.get(label)] if label else [result, *reversed(list(steps.values()))]
            values[name] = next((outcome.model for outcome in outcomes if outcome and outcome.model), None)
        return values

    def _free(self, name: str) -> str:
        while name in self._taken:
            name = f"result.{name}"
        self._taken.add(name)
        return name


def field_columns(spec: BatchSpec) -> Iterator[tuple[str, OutputField]]:
    for stored in spec.get("fields", ()):
        field = OutputField(stored["label"], stored["path"], stored["type"])
        yield ".".join([label_under(field.label, "output"), *field.path]), field
