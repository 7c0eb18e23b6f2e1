"""The files and conversations of a batch's rows."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from lazybridge_worker.client.enclosing import MESSAGES, Enclosing, as_cell, form_of, may_enclose, parsed
from lazybridge_worker.client.held_files import HeldFiles
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.attachments import TASK, Enclosure, is_in
from lazybridge_worker.flow.columns import folded, matching, nested
from lazybridge_worker.flow.conversations import CONVERSATION
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import EVERY_INPUT
from lazybridge_worker.runtime.rows import Reading, value_at

APIS = {"chat/completions": "chat", "responses": "responses"}  # by the end of a line's url


def conversation_column(columns: Sequence[str]) -> str | None:
    """That of a provider's requests, or of a dataset's messages."""
    if "custom_id" in columns and ("params" in columns or {"url", "body"} <= set(columns)):
        return "params" if "params" in columns else "body"
    return next((column for name in MESSAGES for column in matching(columns, name)), None)


class RowEnclosing(Enclosing):
    def __init__(self, flow: Flow, held: HeldFiles, reading: Reading, asked: str | None) -> None:
        super().__init__(flow, held)
        named = {name: reading.inputs[name] for name in flow.node.named_inputs if name in reading.inputs}
        self._reading, self._texts = reading, {TASK: reading.task, **named} if reading.task else named
        self._read = list(dict.fromkeys([*self._texts.values(), *reading.arguments.values()]))
        self._for_messages = {name for name in self._read if folded(name) in (*MESSAGES, folded(asked or ""))}
        self._reads_all = EVERY_INPUT in flow.node.inputs
        self._named = {reading.files.get(TASK)} & {*self._read}
        if TASK in reading.files and reading.files[TASK] not in reading.arguments.values():
            self.check_attach()

    def of(self, row: Mapping[str, Any], number: int) -> tuple[Mapping[str, Any], dict[str, Enclosure]]:
        """The row with marks for its files' bytes, and what comes with its task and inputs."""
        if not (self._reading.files or self._reads_all or any(may_enclose(row.get(name, ())) for name in self._read)):
            return row, {}
        try:
            return self._take_apart(dict(row))
        except UsageError as error:
            raise UsageError(f"Row {number}: {error}") from None

    def _take_apart(self, row: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Enclosure]]:
        attached = {
            column: self.attachments(value_at(row, column), column in self._named)
            for column in self._reading.files.values()
        }
        row |= {name: shown for column, (shown, _) in attached.items() for name in matching(row, column)[:1]}
        enclosed = {name: attached[column][1] for name, column in self._reading.files.items()}
        found = {column: self._conversation_in(row, column) for column in self._read}
        if self._reads_all:
            row = json.loads(json.dumps(row, default=as_cell)) if any(map(_is_opaque, row.values())) else row
        if not (enclosed or any(found.values())):
            return row, {}
        task, inputs = self._reading.of(row)
        texts = {**inputs, TASK: task}
        for name, column in self._texts.items():
            if enclosure := found[column]:
                loose = enclosed[name]["files"] if name in enclosed else []
                if loose and enclosure["form"] != CONVERSATION:
                    raise UsageError("A provider's request is sent as it stands. Put the file in it, with no attach.")
                own = [file for file in enclosure["files"] if is_in(file, texts[name])]
                enclosed[name] = {"files": [*loose, *own], "form": enclosure["form"]}
        self.check(enclosed, texts)
        return row, enclosed

    def _conversation_in(self, row: dict[str, Any], column: str) -> Enclosure | None:
        value = value_at(row, column)
        if not (form := _api_of(row, column) or form_of(value, column in self._for_messages)):
            self.check_text(value, f"The column {column!r}")
            return None
        outer = column if column in row else (nested(row, column) or matching(row, column))[0]
        row[outer], files = self.conversation(row[outer])
        return {"files": files, "form": form}


def _is_opaque(value: Any) -> bool:
    return isinstance(value, bytes | dict | list) or hasattr(value, "save")


def _api_of(row: Mapping[str, Any], column: str) -> str:
    """That which the row is a request to, if it is a line of a provider's batch file."""
    if column not in ("body", "params") or conversation_column(list(row)) != column:
        return ""
    request = parsed(row[column]) if isinstance(row[column], str) else row[column]
    if not isinstance(request, dict):
        return ""
    url = str(row.get("url"))
    api = "messages" if column == "params" else next((APIS[end] for end in APIS if url.endswith(end)), "")
    if not api:
        raise UsageError(f"The request is for {url!r:.80}. Only /v1/chat/completions and /v1/responses can be run.")
    field, kinds = ("input", (list, str)) if api == "responses" else ("messages", (list,))
    if not (request.get(field) and isinstance(request[field], kinds)):
        raise UsageError(f"The request's {column!r} has no {field!r}. Add it.")
    return api
