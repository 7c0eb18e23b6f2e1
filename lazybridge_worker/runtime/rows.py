"""How a stored row becomes a run: its task, its named inputs, and the seed of its checkpoint keys."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypedDict

from lazybridge_worker.codec import digest, from_fields, loads, loads_exactly
from lazybridge_worker.flow.arguments import as_inputs
from lazybridge_worker.flow.attachments import Enclosed, digests_in
from lazybridge_worker.flow.columns import listed
from lazybridge_worker.flow.fields import Unfilled, as_text, cell_at
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.outputs import Outputs
from lazybridge_worker.flow.planner import Planner
from lazybridge_worker.flow.variants import Compared
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.runs import RunRow

ENCLOSED = "\tenclosed"  # among a stored row's cells, what comes with its task and inputs. It is no column.
INPUT_ROW = "row of input"  # a column that a sample adds, and no flow reads


class Reading(NamedTuple):
    """Which columns a flow reads. A flow that reads only files has no column for its task."""

    task: str
    inputs: Mapping[str, str]  # name → column
    arguments: Mapping[str, str] = {}  # a function's parameter → column
    files: Mapping[str, str] = {}  # an enclosure's name → column

    def of(self, cells: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
        inputs = {name: _cell(cells, column) for name, column in self.inputs.items()} if self.inputs else {}
        if self.arguments:
            inputs |= as_inputs({name: value_at(cells, column) for name, column in self.arguments.items()})
        return _cell(cells, self.task) if self.task else "", inputs

    def content(self, cells: Mapping[str, Any]) -> str:
        """A digest of all that the flow reads of a row. A conversation's files are named in its text."""
        if not self.files:
            return digest(*self.of(cells))
        enclosed = cells.get(ENCLOSED, {})
        return digest(*self.of(cells), digests_in({name: enclosed[name] for name in self.files if name in enclosed}))

    @staticmethod
    def unpack(fields: dict[str, Any] | list[Any]) -> "Reading":
        return Reading(*fields) if isinstance(fields, list) else from_fields(Reading, fields)  # format 0001 has lists

    def missing(self, flow: Flow, cells: Mapping[str, Any]) -> list[str]:
        """The columns that the flow's templates and functions use and this row lacks."""
        names = flow.node.named_inputs if self.inputs else ()
        columns = [*(self.inputs[name] for name in names if name in self.inputs), *self.arguments.values()]
        return [column for column in dict.fromkeys(columns) if value_at(cells, column, ...) is ...]


def _cell(cells: Mapping[str, Any], column: str) -> str:
    value = cells.get(column)
    return value if type(value) is str else as_text(value_at(cells, column))


def value_at(cells: Mapping[str, Any], column: str, default: Any = None) -> Any:
    try:
        return cell_at(cells, column)
    except Unfilled:
        return default


class Drawn(TypedDict):
    """How a comparison's rows were chosen."""

    input_rows: int
    is_random: bool


class BatchSpec(Outputs, total=False):
    """What is stored of how a batch was started."""

    columns: list[str]
    times: list[str]  # those of them that came as dates or times
    column: str | None  # as it was asked for
    attach: str | None  # likewise
    encloses: bool  # some row has files or a conversation
    reading: Any  # a Reading
    earlier_readings: list[Any]
    labels: list[str]
    all_labels: list[str]  # with those of items' steps, if it has any
    causes: list[str]  # why stages run again since its last start
    input: str | None  # the file's absolute path
    command: Mapping[str, Any] | None  # what the command line noted, if it was that
    signature: str  # this and the next are kept for a pipeline with no name of its own, to know it by
    stages: list[str]
    compared: Compared
    drawn: Drawn


@lru_cache(maxsize=256)
def spec_of(stored: str) -> BatchSpec:
    spec: BatchSpec = loads(stored)
    return spec


def cells_of(run: RunRow) -> dict[str, Any]:
    """The row's own columns."""
    cells = _stored_cells(run)
    cells.pop(ENCLOSED, None)
    return cells


def _stored_cells(run: RunRow) -> dict[str, Any]:
    cells: dict[str, Any] = loads_exactly(run.cells)
    return cells


@lru_cache(maxsize=256)
def _reading_in(spec: str) -> Reading:
    return Reading.unpack(spec_of(spec)["reading"])


def task_of(batch: BatchRow, run: RunRow) -> tuple[str, dict[str, str]]:
    return _reading_in(batch.spec).of(cells_of(run))


def seed_of(run: RunRow) -> str:
    """The id keeps a run's checkpoints together in the index; the identity makes its keys unique among stores."""
    return f"{run.id:08x}{run.sample or run.identity[:10]}"


def run_id_in(seed: str) -> int:
    """0 for the empty seed, of a row that is not stored."""
    return int(seed[:-10] or "0", 16)


def planner_for(flow: Flow, batch: BatchRow, run: RunRow, **setting: Any) -> Planner:
    reading = _reading_in(batch.spec)
    return planner_of_row(flow, reading, _stored_cells(run), not batch.submitted, seed=seed_of(run), **setting)


def planner_of_row(
    flow: Flow, reading: Reading, cells: Mapping[str, Any], refuse_empty: bool, **setting: Any
) -> Planner:
    if missing := reading.missing(flow, cells):
        return Planner.failed("MissingInput", f"This row has no {listed(missing)}, so no call was made. Add it.")
    task, inputs = reading.of(cells)
    texts = (text for name, text in inputs.items() if name in reading.inputs)
    enclosed: Enclosed = cells.get(ENCLOSED, {})
    if refuse_empty and not (task.strip() or any(text.strip() for text in texts) or digests_in(enclosed)):
        return Planner.failed("EmptyPrompt", "This row's prompt is empty, so no call was made.")
    return flow.planner(task, inputs=inputs, enclosed=enclosed, **setting)
