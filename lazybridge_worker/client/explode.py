"""A record for each item of each row. It needs the stored results alone, and none of the pipeline's code."""

import json
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from lazybridge_worker.client.added_columns import MODEL, fields_by_label, model_of, named, typed_value, values_of
from lazybridge_worker.client.records import OWN_COLUMNS, SKIP_REASON, Pages, Table, input_types, making_way, status_of
from lazybridge_worker.flow.column_types import INTEGER, STRING, ColumnType
from lazybridge_worker.flow.lists import gathered, items_in, value_in
from lazybridge_worker.flow.outputs import ITEMS, RESULT, ListShape
from lazybridge_worker.flow.scope import label_under
from lazybridge_worker.flow.values import Item, Outcome
from lazybridge_worker.runtime.rows import BatchSpec, cells_of, spec_of
from lazybridge_worker.store.states import RunState

ITEM, INPUT = "item", "item.input"
Record = dict[str, Any]
Steps = Mapping[str, Outcome]


class _Level(NamedTuple):
    """Where a list is."""

    label: str  # of its map, in the whole flow
    prefix: str  # of its items' columns: empty for the outermost, and then the label below that one


class _Exploder:
    def __init__(self, spec: BatchSpec) -> None:
        self._labels, self._declared = spec.get("all_labels") or spec["labels"], fields_by_label(spec)
        self._known = {RESULT, *self._labels}
        self._lists = [shape["label"] for shape in spec.get("lists", ())]
        self._fields = cache(lambda label, name: named(self._declared.get(label, ()), name))
        self.places = {ITEM: INTEGER, INPUT: STRING}
        self.types: dict[str, ColumnType] = {}
        for shape in spec.get("lists", ()):
            self._declare(shape, "")
        if not spec.get("lists"):
            self._typed(RESULT, "", None)

    def _declare(self, shape: ListShape, prefix: str) -> None:
        """The columns that its items will have, so that they are there before any item is."""
        label = shape["label"]
        self.places |= {label_under(prefix, ITEM): INTEGER, label_under(prefix, INPUT): STRING}
        for step in shape["steps"]:
            self.types[f"{label_under(prefix, step)}.output"] = STRING
            self._typed(label_under(label, step), label_under(prefix, step), None)
        for inner in shape["inner"]:
            self._declare(inner, label_under(prefix, inner["label"].removeprefix(label_under(label, ""))))
        if not shape["inner"]:
            self._typed(label + ITEMS, "", None)
            self.types |= {MODEL: STRING} if shape["has_model"] else {}

    def row(self, status: str, outcome: Outcome, steps: Steps) -> Iterator[Record]:
        """The list is its answer, if that is one, and otherwise its last map's. With neither, it is one record."""
        is_done = status == RunState.DONE
        if (label := self._map_that_ended(RESULT, outcome, steps)) is not None:
            return self._items(outcome, _Level(label, ""))
        maps = [step for step in steps.values() if step.items is not None and not step.error]
        is_passed_on = maps and _label_of(maps[-1], steps) in self._lists and _spells(outcome.text, maps[-1])
        if is_done and not is_passed_on and isinstance(value_in(outcome.text), list):
            return self._elements(outcome)
        if is_done and maps:
            return self._items(maps[-1], _Level(_label_of(maps[-1], steps), ""))
        return iter([_ending(outcome, status) | self._typed(RESULT, "", outcome)])

    def _map_that_ended(self, parent: str, outcome: Outcome, steps: Steps) -> str | None:
        """The label below `parent` of the map whose items are the answer, or would have been had none failed."""
        if outcome.items is None or outcome.skip_reason:
            return None
        label = _label_of(outcome, steps)
        if not outcome.error:  # a validator may have replaced the list
            return label if _spells(outcome.text, outcome) else None
        return label if self._is_last(label_under(parent, label), parent) and _has_failure(outcome) else None

    def _is_last(self, label: str, parent: str) -> bool:
        """The items of an earlier map are not results, and must not pass for them."""
        later = self._labels[self._labels.index(label) :] if label in self._labels else []
        return all(f"{label}.".startswith(f"{each}.") for each in later if each.startswith(label_under(parent, "")))

    def _items(self, whole: Outcome, level: _Level) -> Iterator[Record]:
        place, given = label_under(level.prefix, ITEM), label_under(level.prefix, INPUT)
        self.places |= {place: INTEGER, given: STRING}
        for number, item in enumerate(whole.items or (), 1):
            inner = self._map_that_ended(level.label, item.outcome, item.steps)
            own = {place: number, given: item.given.text} | self._steps(item, level, lists_too=inner is None)
            if inner is None:
                yield own | _ending(item.outcome) | self._answer(item, level)
            else:
                below = _Level(label_under(level.label, inner), label_under(level.prefix, inner))
                if isinstance(value_in(item.given.text), list):
                    del own[given]
                yield from (own | record for record in self._items(item.outcome, below))

    def _steps(self, item: Item, level: _Level, lists_too: bool) -> Record:
        """A list that was repeated for each of its own items would make the file grow with its square."""
        record: Record = {}
        for label, step in item.steps.items():
            if level.label in self._known and label_under(level.label, label) not in self._known:
                continue  # as a fallback's own steps are, which have no columns in a row's record either
            if lists_too or not (step.items is not None or isinstance(value_in(step.text), list)):
                name = label_under(level.prefix, label)
                record[f"{name}.output"] = step.text or (None if step.error else "")
                record |= self._typed(label_under(level.label, label), name, step)
        return record

    def _answer(self, item: Item, level: _Level) -> Record:
        model = model_of(item.outcome, item.steps)
        return self._typed(level.label + ITEMS, "", item.outcome) | ({MODEL: model} if model else {})

    def _elements(self, whole: Outcome) -> Iterator[Record]:
        """Of a list that no map made, so they have no steps or costs of their own."""
        for number, element in enumerate(items_in(whole.text, ""), 1):
            fields = self._typed(RESULT + ITEMS, "", element)
            if not fields and isinstance(value := typed_value(element), dict):
                fields = {f"output.{name}": each for name, each in value.items()}
            yield {ITEM: number} | _ending(element) | fields

    def _typed(self, label: str, name: str, outcome: Outcome | None) -> Record:
        fields = self._fields(label, name)
        for column, field in fields.items():
            self.types.setdefault(column, field.type)
        return values_of(fields, outcome)


def _label_of(whole: Outcome, steps: Steps) -> str:
    """A map's step ends before those around it, which share its items."""
    return next((label for label, step in steps.items() if step.items is whole.items), RESULT)


def _spells(text: str, whole: Outcome) -> bool:
    """Whether the text is the list of that map's answers."""
    listed = gathered(whole.items or ())[0]
    return listed == text or value_in(listed) == value_in(text)


def _has_failure(whole: Outcome) -> bool:
    return any(item.outcome.failure for item in whole.items or ())


def _ending(outcome: Outcome, status: str = "") -> Record:
    status = status or outcome.status
    output = outcome.text if status == RunState.DONE else outcome.text or None
    error, usage = outcome.failure and str(outcome.failure), outcome.usage
    values = status, output, error, usage.cost_usd, usage.input_tokens, usage.output_tokens
    reason = {SKIP_REASON: outcome.skip_reason} if outcome.skip_reason else {}
    return dict(zip(OWN_COLUMNS, values, strict=True)) | reason


def exploded(pages: Pages, statuses: Collection[str]) -> Table:
    """What was dropped is left out unless `statuses` asks for it."""
    reading = _read(pages, statuses)
    names, types = next(reading)
    return Table(names, types, reading)


def _read(pages: Pages, statuses: Collection[str]) -> Iterator[Any]:
    """First the columns and their types, and then the records. A list of no declared type may add columns."""
    spec = spec_of(pages.batch.spec)
    exploder, seen = _Exploder(spec), dict[str, Any]()
    with TemporaryFile("w+", encoding="ascii") as spool:
        while page := pages.read(only_finished=False):
            for run, result in page:
                spool.write(json.dumps([cells_of(run)]) + "\n")  # once, however many items follow it
                for record in exploder.row(status_of(pages.batch, run), *result):
                    if record["status"] in statuses if statuses else record["status"] != RunState.SKIPPED:
                        seen |= record
                        spool.write(json.dumps(record) + "\n")
        ours = dict.fromkeys([*exploder.places, *OWN_COLUMNS, *exploder.types, *seen])
        renamed = making_way(spec["columns"], ours)
        yield [*renamed.values(), *ours], input_types(spec, renamed) | exploder.places | exploder.types
        spool.seek(0)
        for line in map(json.loads, spool):
            if isinstance(line, list):
                cells = {renamed[column]: value for column, value in line[0].items()}
            else:
                yield cells | ours | line
