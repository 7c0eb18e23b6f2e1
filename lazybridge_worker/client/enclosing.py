"""Taking the files and conversations out of a call's values or a row's cells, and checking them against the models."""

import ast
import json
import os
import re
from base64 import b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from lazybridge_worker.client.held_files import BASE64, BINARY, DATA_URL, HeldFiles, is_encoded, is_picture
from lazybridge_worker.client.media import media_type_of, reference_to
from lazybridge_worker.errors import FileRefused, StageError, UsageError
from lazybridge_worker.flow.attachments import MARK, TASK, Enclosed, Enclosure, File, files_of, mark, names_of
from lazybridge_worker.flow.conversations import (
    CONVERSATION,
    awaits_image,
    for_any_model,
    is_conversation,
    is_meant_as_conversation,
    slot_in,
)
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.readers import Reach, readers
from lazybridge_worker.flow.values import Prompt
from lazybridge_worker.runtime.stages import ModelCall

MESSAGES = ("messages", "conversations", "conversation")  # columns where JSON in a string is a conversation too
NOT_TEXT = (
    "holds a file's bytes, which are never sent as text. Give an image or a PDF with attach= (--attach), "
    "or as {NAME:file} in a prompt; decode anything else to text."
)
NO_IMAGE = "A message has an <image> tag, but no file is attached. Give it with attach= (--attach), or remove the tag."
_MAY_ENCLOSE = re.compile(rf"\s*[\[{{]|{DATA_URL.pattern}|{BASE64.pattern}")


def may_enclose(value: Any) -> bool:
    """A quick no for nearly every row."""
    return bool(_MAY_ENCLOSE.match(value)) if type(value) is str else not isinstance(value, int | float | None)


class Enclosing:
    def __init__(self, flow: Flow, held: HeldFiles) -> None:
        self._flow, self.held = flow, held

    def attachments(self, value: Any, is_read: bool = False) -> tuple[Any, Enclosure]:
        """One file or a list of them: what to show of that, with marks for bytes, and the files.

        Where the flow reads the value too, it can name a file by its path.
        """
        listed = parsed(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
        is_list = isinstance(listed, list | tuple)
        given = (source.strip() if isinstance(source, str) else source for source in (listed if is_list else [value]))
        sources = [source for source in given if not _is_empty(source)]
        files = [self.held.add(source) for source in sources]
        shown = list(map(_shown_as, sources, files))
        if is_read:
            files = list(map(_with_path, files, shown))
        return value if shown == sources else shown if is_list else shown[0], {"files": files, "form": ""}

    def conversation(self, value: Any) -> tuple[Any, list[File]]:
        """The same messages or request with marks for the bytes in them, and their files."""
        files: list[File] = []
        given = parsed(value) if isinstance(value, str) else value
        bare = self._without_files(given, files)
        if isinstance(value, str) and not isinstance(bare, str):
            is_as_written = bare == given and _parsed_by(json.loads, value) is not value
            bare = value if is_as_written else json.dumps(bare, ensure_ascii=False, default=str)
        return bare, files

    def check_text(self, value: Any, what: str) -> None:
        """Base64 in a string is left to a flow of functions alone, which may be there to decode it."""
        if _has_bytes(value, bool(self._readers)):
            raise UsageError(f"{what} {NOT_TEXT}")

    def check(self, enclosed: Enclosed, texts: Mapping[str, str]) -> None:
        """Raise UsageError for whatever a model would refuse to be sent."""
        for stage, reach in self._readers:
            prompt = Prompt("", files=files_of(enclosed, reach.files))
            if reach.text is not None and reach.text in enclosed and (form := enclosed[reach.text]["form"]):
                text = texts[reach.text]
                prompt.text, prompt.form = for_any_model(text, form) if reach.is_fallback else text, form
            try:
                with suppress(StageError):  # it fails that row alone, as an empty prompt does
                    if any(map(awaits_image, stage.request(prompt).messages)) and not prompt.files:
                        raise UsageError(NO_IMAGE)
            except FileRefused as refused:
                raise UsageError(f"{self.held.names[refused.digest]} cannot be sent: {refused.reason}") from None

    def check_attach(self) -> None:
        if not any(TASK in reach.files for _, reach in self._readers):
            raise UsageError(f"No model in '{self._flow.name}' would see the attached files. Leave attach out.")

    @cached_property
    def _readers(self) -> list[tuple[ModelCall, Reach]]:
        return [(stage, reach) for stage, reach in readers(self._flow.node) if isinstance(stage, ModelCall)]

    def _without_files(self, value: Any, files: list[File]) -> Any:
        if isinstance(value, list | tuple):
            return [self._without_files(item, files) for item in value]
        if not isinstance(value, dict):
            self.check_text(value, "A message")
            return value
        if value.get("type") == "input_audio":
            raise UsageError("A message holds audio. Only text, images and PDFs can be sent.")
        part = {name: dict(inner) if isinstance(inner, dict) else inner for name, inner in value.items()}
        if (slot := slot_in(part)) and (source := slot[0].get(slot[1])):
            is_pdf = part["type"] in ("file", "input_file", "document")
            if (
                isinstance(source, str)
                and slot[1] in ("data", "file_data")
                and not (is_encoded(source) or MARK.match(source))
            ):
                source = f"data:;base64,{source}"
            files.append(file := self.held.add(source, may_be_path=False, is_pdf=is_pdf))
            slot[0][slot[1]] = file.get("url") or mark(file)
            return part
        return {name: self._without_files(inner, files) for name, inner in part.items()}


def form_of(value: Any, is_for_messages: bool) -> str:
    if not is_for_messages:
        return CONVERSATION if is_conversation(value) else ""
    if isinstance(value, str):
        is_one = is_meant_as_conversation(value) and (isinstance(read := parsed(value), str) or is_conversation(read))
        return CONVERSATION if is_one or value == "[]" else ""
    return CONVERSATION if is_conversation(value) or value == [] else ""


def parsed(text: str) -> Any:
    """JSON, or Python's spelling of it, which is what pandas writes to a CSV. Otherwise the text itself."""
    value = _parsed_by(json.loads, text)
    return _parsed_by(ast.literal_eval, text.strip()) if value is text else value


def _parsed_by(parse: Callable[[str], Any], text: str) -> Any:
    try:
        return parse(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def as_cell(value: Any) -> str:
    """For a value that JSON has no form for, in a column that is only passed on to the results."""
    if isinstance(value, BINARY):
        media_type = media_type_of(data := bytes(value))
        return mark(reference_to(data, media_type)) if media_type else b64encode(data).decode()
    return f"<image {value.width}x{value.height}>" if is_picture(value) else str(value)


def _is_empty(source: Any) -> bool:
    if isinstance(source, dict):
        return not any(source.values())
    return source is None or (isinstance(source, str) and not source)


def _shown_as(source: Any, file: File) -> Any:
    if isinstance(source, dict):
        return {**source, "bytes": mark(file)} if source.get("bytes") else source
    if isinstance(source, os.PathLike):
        return os.fspath(source)
    return source if isinstance(source, str) and not is_encoded(source) else mark(file)


def _with_path(file: File, shown: Any) -> File:
    name = (shown.get("bytes") or shown["path"]) if isinstance(shown, dict) else shown
    return file if name in names_of(file) else {**file, "path": os.fspath(name)}


def _has_bytes(value: Any, encoded_too: bool) -> bool:
    if isinstance(value, str):
        return encoded_too and is_encoded(value)
    if isinstance(value, dict | list | tuple):
        return any(_has_bytes(each, encoded_too) for each in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, BINARY) or is_picture(value)
