"""The files and conversations of one call or submitted task."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lazybridge_worker.client.enclosing import MESSAGES, Enclosing, form_of, may_enclose
from lazybridge_worker.client.held_files import HeldFiles
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.attachments import AS_FILE, MARK, TASK, Enclosure, names_of
from lazybridge_worker.flow.conversations import CONVERSATION
from lazybridge_worker.flow.fields import as_text
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.values import Prompt
from lazybridge_worker.runtime.stage_context import current_stage

ATTACH = "attach"


def needs_enclosing(flow: Flow, task: Any, inputs: Mapping[str, Any]) -> bool:
    is_asked = flow.file_inputs or ATTACH in inputs or _given_to_caller()
    return bool(is_asked) or any(map(may_enclose, (task, *inputs.values())))


def _given_to_caller() -> Prompt | None:
    """The conversation or files of the function stage that is calling, if any."""
    stage = current_stage.get(None)
    return stage.given if stage else None


def _files_of_caller() -> dict[str, Callable[[], bytes]]:
    stage = current_stage.get(None)
    if not (stage and stage.given and stage.read_file):
        return {}
    held = (file for file in stage.given.files if "url" not in file)
    return {name: partial(stage.read_file, file["digest"]) for file in held for name in names_of(file)}


class CallEnclosing(Enclosing):
    def __init__(self, flow: Flow) -> None:
        super().__init__(flow, HeldFiles(in_memory=True, at_hand=_files_of_caller()))
        self._files: dict[str, Enclosure] = {}
        self._by_text: dict[str, Enclosure] = {}  # conversations, and texts with marks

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
            if found := self._by_text.get(text):
                loose = enclosed[name]["files"] if name in enclosed else []
                enclosed[name] = {"files": [*loose, *found["files"]], "form": found["form"]}
        if enclosed:
            self.check(enclosed, texts)
        return enclosed

    def _bare(self, value: Any, what: str, is_for_messages: bool) -> Any:
        given = _given_to_caller()
        is_passed_on = given and given.form == CONVERSATION and isinstance(value, str) and value == given.text
        if not (form := CONVERSATION if is_passed_on else form_of(value, is_for_messages)):
            self.check_text(value, what)
            if isinstance(value, str) and (
                marks := [each for each in MARK.findall(value) if each in self.held.at_hand]
            ):
                self._by_text[value] = {"files": list(map(self.held.add, dict.fromkeys(marks))), "form": ""}
            return value
        bare, files = self.conversation(value)
        self._by_text[as_text(bare)] = {"files": files, "form": form}
        return bare
