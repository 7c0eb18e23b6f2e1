"""The files and conversations of one call or submitted task."""

from collections.abc import Mapping
from typing import Any

from lazybridge_worker.client.enclosing import MESSAGES, Enclosing, form_of, may_enclose
from lazybridge_worker.client.held_files import HeldFiles
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.attachments import AS_FILE, TASK, Enclosure
from lazybridge_worker.flow.fields import as_text
from lazybridge_worker.flow.flow import Flow

ATTACH = "attach"


def needs_enclosing(flow: Flow, task: Any, inputs: Mapping[str, Any]) -> bool:
    return bool(flow.file_inputs) or ATTACH in inputs or any(map(may_enclose, (task, *inputs.values())))


class CallEnclosing(Enclosing):
    def __init__(self, flow: Flow) -> None:
        super().__init__(flow, HeldFiles(in_memory=True))
        self._files: dict[str, Enclosure] = {}
        self._conversations: dict[str, Enclosure] = {}  # by their text

    def take_apart(self, task: Any, keywords: Mapping[str, Any], takes_inputs: bool) -> tuple[Any, dict[str, Any]]:
        """The task and the keywords with no files among them, and with marks for the bytes in their messages."""
        flow, inputs = self._flow, dict(keywords)
        also_read = {*flow.node.named_inputs, *flow.arguments}
        if ATTACH in inputs and ATTACH not in also_read and ATTACH not in flow.file_inputs:
            self._files[TASK] = self.attachments(inputs.pop(ATTACH))[1]
        if isinstance(task, Mapping) and (takes_inputs or any(name in task for name in flow.file_inputs)):
            task, inputs = None, {**task, **inputs}
        for name in flow.file_inputs:
            if name not in inputs:
                raise UsageError(f"A prompt of '{flow.name}' uses {{{name}:file}}. Give {name}= a path or bytes.")
            shown, self._files[name + AS_FILE] = self.attachments(inputs.pop(name))
            inputs = {name: shown, **inputs} if name in also_read else inputs
        if TASK in self._files and self._files[TASK]["files"]:
            self.check_attach()
        if task is None and not inputs and any(each["files"] for each in self._files.values()):
            task = None if flow.node.required_inputs else ""
        inputs = {name: self._bare(value, f"The input {name!r}", name in MESSAGES) for name, value in inputs.items()}
        return self._bare(task, "The task", False), inputs

    def enclosed(self, task: str, inputs: Mapping[str, str]) -> dict[str, Enclosure]:
        """For the texts that came of what `take_apart` gave."""
        texts = {**inputs, TASK: task}
        enclosed = {name: each for name, each in self._files.items() if each["files"] or name != TASK}
        for name, text in texts.items():
            if found := self._conversations.get(text):
                loose = enclosed[name]["files"] if name in enclosed else []
                enclosed[name] = {"files": [*loose, *found["files"]], "form": found["form"]}
        if enclosed:
            self.check(enclosed, texts)
        return enclosed

    def _bare(self, value: Any, what: str, is_for_messages: bool) -> Any:
        if not (form := form_of(value, is_for_messages)):
            self.check_text(value, what)
            return value
        bare, files = self.conversation(value)
        self._conversations[as_text(bare)] = {"files": files, "form": form}
        return bare
