"""Which columns a comparison reads: for each variant, those that it would read alone."""

from collections.abc import Mapping, Sequence

from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.attachments import AS_FILE
from lazybridge_worker.flow.columns import find_column, matching
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import EVERY_INPUT, OPTIONAL
from lazybridge_worker.flow.variants import TASK_OF, Variants
from lazybridge_worker.runtime.rows import Reading


def joined_reading(flow: Flow, node: Variants, columns: Sequence[str], alone: Mapping[str, Reading]) -> Reading:
    flow.check_arguments(columns, has_task=True)
    by_template_last = sorted(alone, key=lambda name: bool(node.variants[name].named_inputs))
    task = alone[by_template_last[0]].task
    inputs, arguments, files = dict[str, str](), dict[str, str](), dict[str, str]()
    for variant, reading in alone.items():
        _add(inputs, reading.inputs)
        _add(arguments, reading.arguments)
        files |= reading.files
        if reading.task and reading.task != task:
            inputs[TASK_OF + variant] = reading.task
    for name in node.scorers_inputs:
        key = name.removeprefix(OPTIONAL)
        if name == EVERY_INPUT:
            inputs = {column.strip(): column for column in columns} | inputs
        elif key not in inputs and (key == name or matching(columns, key)):
            inputs[key] = find_column(columns, key)
    files |= {name + AS_FILE: find_column(columns, name) for name in flow.file_inputs}
    arguments |= {
        name: inputs.get(name) or find_column(columns, name) for name in flow.arguments if name not in arguments
    }
    return Reading(task, inputs, arguments, files)


def _add(known: dict[str, str], columns: Mapping[str, str]) -> None:
    for name, column in columns.items():
        if known.setdefault(name, column) != column:
            raise UsageError(
                f"One variant would take {name!r} from the column {known[name]!r}, and another from {column!r}. "
                "Name the columns in their prompts, and leave --column (column= in Python) out."
            )
