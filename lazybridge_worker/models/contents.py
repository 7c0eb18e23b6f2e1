"""Messages, with their images, PDFs and tool calls, as each of the three APIs spells them."""

import json
from base64 import b64encode
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from lazybridge_worker.flow.attachments import PDF, File, Piece, mark
from lazybridge_worker.flow.conversations import Message, slot_in
from lazybridge_worker.models.base import Request

Json = dict[str, Any]

EMPTY = "(empty)"  # Anthropic refuses a message with no text, which would end a conversation for good
PDF_NAME = "document.pdf"  # its own name is not sent, so renaming a file changes no answer


def for_chat(request: Request, pdf_as_image: bool) -> Iterator[Json]:
    def part(piece: Piece) -> Json:
        if isinstance(piece, str):
            return {"type": "text", "text": piece}
        if piece["media_type"] == PDF and not pdf_as_image:
            return {"type": "file", "file": {"filename": PDF_NAME, "file_data": _url(piece, request)}}
        detail = {"detail": piece["detail"]} if "detail" in piece else {}
        return {"type": "image_url", "image_url": {"url": _url(piece, request), **detail}}

    yield from _as_written(request, "messages")
    for message in request.messages:
        spelled: Json = {"role": message.role, "content": _plain(message) or list(map(part, message.pieces))}
        if message.calls:
            spelled["content"] = message.text or None
            spelled["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for id, name, arguments in message.calls
            ]
        yield spelled | {"tool_call_id": message.call_id} if message.call_id else spelled


def for_responses(request: Request) -> Iterator[Json]:
    def part(piece: Piece) -> Json:
        if isinstance(piece, str):
            return {"type": "input_text", "text": piece}
        if piece["media_type"] != PDF:
            return {"type": "input_image", "image_url": _url(piece, request), "detail": piece.get("detail", "auto")}
        if "url" in piece:
            return {"type": "input_file", "file_url": piece["url"]}
        return {"type": "input_file", "filename": PDF_NAME, "file_data": _url(piece, request)}

    yield from _as_written(request, "input")
    for message in request.messages:
        if message.call_id:
            yield {"type": "function_call_output", "call_id": message.call_id, "output": message.text}
        elif message.pieces or not message.calls:
            yield {"role": message.role, "content": _plain(message) or list(map(part, message.pieces))}
        for id, name, arguments in message.calls:
            yield {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}


def for_messages(request: Request) -> Iterator[Json]:
    def block(piece: Piece) -> Json:
        if isinstance(piece, str):
            return {"type": "text", "text": piece}
        source = {"type": "url", "url": piece["url"]} if "url" in piece else _source(piece, request)
        return {"type": "document" if piece["media_type"] == PDF else "image", "source": source}

    yield from _as_written(request, "messages")
    for role, messages in groupby(request.messages, lambda message: message.role):
        if role == "tool":  # the results of one turn's calls must come in one message
            results = [{"type": "tool_result", "tool_use_id": m.call_id, "content": m.text} for m in messages]
            yield {"role": "user", "content": results}
            continue
        for message in messages:
            uses = [
                {"type": "tool_use", "id": id, "name": name, "input": json.loads(arguments)}
                for id, name, arguments in message.calls
            ]
            yield {"role": role, "content": _plain(message) or [*map(block, message.pieces), *uses]}


def _as_written(request: Request, field: str) -> list[Json]:
    """The messages of a provider's own request, with the bytes back in place of the files' marks."""
    marked = {mark(file): file for file in request.files}

    def restored(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(restored, value))
        if not isinstance(value, dict):
            return value
        part = {name: restored(inner) for name, inner in value.items()}
        if (slot := slot_in(part)) and (file := marked.get(str(slot[0].get(slot[1])))):
            slot[0].update(_source(file, request) if slot[1] == "data" else {slot[1]: _url(file, request)})
        return part

    messages = request.body.get(field, [])
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else list(restored(messages))


def _plain(message: Message) -> str | None:
    """Its text, if that is all there is to it. Some local servers take no list of parts."""
    is_plain = not message.calls and all(isinstance(piece, str) for piece in message.pieces)
    return message.text or EMPTY if is_plain else None


def _source(file: File, request: Request) -> Json:
    data = b64encode(request.contents[file["digest"]]).decode()
    return {"type": "base64", "media_type": file["media_type"], "data": data}


def _url(file: File, request: Request) -> str:
    return file.get("url") or "data:{media_type};base64,{data}".format(**_source(file, request))
