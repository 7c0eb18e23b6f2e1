"""A Pipeline's prompts, compiled to parts, with the inputs that they want."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from lazybridge_worker.errors import PlanCompileError
from lazybridge_worker.flow.braces import BRACES, is_doubled, mentions
from lazybridge_worker.flow.columns import as_key, listed
from lazybridge_worker.flow.fields import KEY, Field
from lazybridge_worker.flow.loops import Validate
from lazybridge_worker.flow.node import EVERY_INPUT, OPTIONAL, Node, Stage, walk
from lazybridge_worker.flow.schemas import adapter_of
from lazybridge_worker.flow.templates import Part, Pick, Ref

FILE_FIELD = re.compile(rf"\{{({KEY}):file\}}")
NESTED_FILE = re.compile(rf"\{{{KEY}[.\[][\w.\[\]-]*+:file\}}")


class Earlier(NamedTuple):
    """A step that a prompt may refer to."""

    node: Node
    output: Any  # its declared type, if it has one


class Prompts:
    def __init__(self, step_names: Collection[str]) -> None:
        self._names, self._keys = step_names, {as_key(name): name for name in step_names}
        self._is_required: dict[str, bool] = {}
        self._has_file = False
        self.of_every_row: list[Pick] = []

    def want_every_input(self) -> None:
        self._is_required[EVERY_INPUT] = True

    def inputs(self, reads_task: bool) -> list[str]:
        """Where nothing else reads the input, braces that might have been text must be meant for it."""
        all_required = not (reads_task or self._has_file or any(self._is_required.values()))
        return [key if required or all_required else OPTIONAL + key for key, required in self._is_required.items()]

    def compile(self, step: str, template: str, earlier: Mapping[str, Earlier], always_runs: bool) -> list[Part]:
        parts: list[Part] = []
        position = 0
        for braces in BRACES.finditer(template):
            field = Field.parse(braces[0])
            if (attached := FILE_FIELD.fullmatch(braces[0])) and not is_doubled(braces):
                parts += [template[position : braces.start()], self._file(step, attached[1], earlier)]
                position = braces.end()
            elif field and is_doubled(braces):
                if not field.may_be_text:
                    raise PlanCompileError(f"Step '{step}' has {{{field.written}}}. Write {field.written} to fill it.")
            elif field:
                parts += [template[position : braces.start()], self._part(step, field, earlier)]
                position = braces.end()
        parts = [part for part in (*parts, template[position:]) if part]
        for part in parts:
            if isinstance(part, str):
                self._refuse_unfilled(step, part)
            elif isinstance(part, Pick) and part.ref.source == "input" and always_runs:
                self.of_every_row.append(part)
        return parts

    def _file(self, step: str, key: str, earlier: Mapping[str, Earlier]) -> Part:
        if key in earlier:
            raise PlanCompileError(
                f"Step '{step}' uses {{{key}:file}}, but '{key}' is a step, and a step's text never names a file to "
                "send. Name a column of the row."
            )
        self._has_file = True
        return Ref("file", (key,))

    def _part(self, step: str, field: Field, earlier: Mapping[str, Earlier]) -> Part:
        key = field.key
        asks_name = field.written == f"{{{key}.name}}"
        if key in earlier:
            ref = Ref("step", (key,))
            if asks_name and "name" not in _schema(earlier[key].output).get("properties", ()):
                return Pick(ref, field, otherwise=key)
            _check_path(step, field, earlier[key])
            return Pick(ref, field) if field.path or field.spec else ref
        if key in self._names and asks_name:
            return key
        if key in self._names and key != step and f"{key}.output" in field.written:
            raise PlanCompileError(f"Step '{step}' uses {field.written}, but '{key}' has not run by then.")
        required = not field.may_be_text or (key in self._names and key != step)
        self._is_required[key] = required or self._is_required.get(key, False)
        ref = Ref("input", (key,))
        return Pick(ref, field, field.written) if field.path or field.spec or not required else ref

    def _refuse_unfilled(self, step: str, text: str) -> None:
        if nested := NESTED_FILE.search(text):
            raise PlanCompileError(
                f"Step '{step}' has {nested[0]}, but only a whole column can be a file there. "
                "Give the file a column of its own, or name its place with attach= (--attach)."
            )
        for key, written in mentions(text):
            if name := self._keys.get(key):
                plain = Field.parse(f"{{{name}}}")
                fix = (
                    f"Write {{{name}}}, {{{name}.FIELD}} or {{{name}:.2f}}; or, if it is text, leave the braces out."
                    if plain and not plain.path
                    else "Start its name with a letter, and use only letters, digits, '_' and '-'."
                )
                raise PlanCompileError(f"Step '{step}' cannot fill {written} from the step named '{name}'. {fix}")


def _schema(output: Any) -> dict[str, Any]:
    if output in (None, str):
        return {}
    schema = adapter_of(output).json_schema(mode="serialization")
    return schema | _resolved(schema, schema)


def _resolved(part: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    return dict(schema["$defs"][part["$ref"].rpartition("/")[2]]) if "$ref" in part else part


def _check_path(step: str, field: Field, source: Earlier) -> None:
    """Refuse a field that the step will never have, as far as its type tells."""
    if not field.path:
        return
    makers = (node for node in walk(source.node) if isinstance(node, Validate | Stage))
    if all(isinstance(node, Stage) and node.model for node in makers):
        raise PlanCompileError(
            f"Step '{step}' uses {field.written}, but '{field.key}' gives plain text. "
            f"Write {{{field.key}}}, or give that step an output_schema=."
        )
    part = schema = _schema(source.output)
    for index in field.path:
        if "properties" in part and not part.get("additionalProperties"):
            if str(index) not in part["properties"]:
                raise PlanCompileError(
                    f"Step '{step}' uses {field.written}, but there is no field {index!r}. "
                    f"The fields are {listed(part['properties'])}."
                )
            part = _resolved(part["properties"][str(index)], schema)
        elif isinstance(part.get("items"), dict) and str(index).lstrip("-").isdigit():
            part = _resolved(part["items"], schema)
        elif part.get("type") in ("string", "number", "integer", "boolean", "array") and "prefixItems" not in part:
            raise PlanCompileError(f"Step '{step}' uses {field.written}, but a JSON {part['type']} has no {index!r}.")
        else:
            return
