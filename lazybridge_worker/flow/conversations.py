"""A conversation or a provider's request, given as JSON text, and the messages that it holds."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lazybridge_worker.errors import StageError, UsageError
from lazybridge_worker.flow.attachments import MARK, File, Piece, mark

# A prompt's form is this, or for a provider's request, the name of its API.
CONVERSATION = "conversation"

SPEAKERS = {
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant gpt chatgpt model bard bing function_call",
    "tool": "tool function observation function_response",
}
ROLES = {name: role for role, names in SPEAKERS.items() for name in names.split()}
IMAGE_TAG = "<image>"  # in ShareGPT's form, where the next attached file goes
_STARTS = re.compile(r"""\s*\[\s*\{\s*["'](?:role|from|content|value|name|tool_calls|tool_call_id|weight)["']""")


class Message(NamedTuple):
    role: str  # system, user, assistant or tool
    pieces: Sequence[Piece]  # only a user's may be files
    calls: Sequence[tuple[str, str, str]] = ()  # an assistant's: id, tool, and arguments as JSON
    call_id: str = ""  # of the call that a tool's message answers

    @property
    def text(self) -> str:
        return "\n".join(piece for piece in self.pieces if isinstance(piece, str))


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    if not isinstance(first, dict):
        return False
    return ("role" in first and ("content" in first or "tool_calls" in first)) or ("from" in first and "value" in first)


def is_meant_as_conversation(text: str) -> bool:
    """Even if the rest of it cannot be read."""
    return bool(_STARTS.match(text))


def has_form(text: str, form: str) -> bool:
    """Whether what a function or a guard made of a conversation or a request is still one."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return form == CONVERSATION and is_meant_as_conversation(text)
    if form == CONVERSATION:
        return is_conversation(value) or value == []
    return isinstance(value, dict) and ("messages" in value or "input" in value)


def as_asked(text: str, form: str) -> str:
    """For a judge: without the reference answer, which its feedback would give away."""
    try:
        return json.dumps(_unanswered(json.loads(text)), ensure_ascii=False) if form == CONVERSATION else text
    except ValueError:
        return text


def last_said(text: str, form: str) -> str:
    """For a memory, which keeps one line of each turn."""
    try:
        return last_question(read_messages(text, ())) if form == CONVERSATION else text
    except (UsageError, StageError):
        return text


def for_any_model(text: str, form: str) -> str:
    """For a fallback, which is there to be another model than the one that a request names."""
    if form in ("", CONVERSATION) or not has_form(text, form):
        return text
    return json.dumps({name: value for name, value in json.loads(text).items() if name != "model"}, ensure_ascii=False)


def last_question(messages: Sequence[Message]) -> str:
    return next(message.text for message in reversed(messages) if message.role == "user")


def awaits_image(message: Message) -> bool:
    """Datasets put the tag on the first or last line, by itself. Elsewhere, or closed, it is taken for markup."""
    lines = message.text.strip().split("\n")
    return message.role == "user" and IMAGE_TAG in (lines[0], lines[-1]) and "</image>" not in message.text


def slot_in(part: dict[str, Any]) -> tuple[dict[str, Any], str] | None:
    """For a message's part that is an image or a document: the object and the key that hold its bytes or URL."""
    match part:
        case {"type": "image_url" | "input_image", "image_url": dict(inner)}:
            return inner, "url"
        case {"type": "image_url" | "input_image"}:
            return part, "image_url"
        case {"type": "file", "file": dict(inner)}:
            return inner, "file_data"
        case {"type": "input_file"}:
            return part, "file_url" if part.get("file_url") else "file_data"
        case {"type": "image" | "document", "source": {"type": "base64" | "url" as kind}}:
            return part["source"], "url" if kind == "url" else "data"
        case {"type": "image"} if not part.get("source"):
            return part, next((key for key in ("image", "url", "path") if part.get(key)), "image")
    return None


def read_messages(text: str, files: Sequence[File]) -> list[Message]:
    """Up to the turn that the model is to answer. Files that no part names go to the last user message."""
    try:
        turns = _unanswered(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The conversation is not valid JSON ({error}). Repair it.") from None
    reader = _Reader(text, files)
    for number, turn in enumerate(turns, 1):
        try:
            reader.read(turn)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            problem = str(error) if isinstance(error, UsageError) else "is in neither OpenAI's nor ShareGPT's form."
            raise UsageError(f"Message {number} {problem}") from None
    return reader.finish()


def _unanswered(turns: Any) -> list[Any]:
    """A dataset's last assistant turn is its reference answer."""
    end = len(turns)
    while end and ROLES.get(_speaker(turns[end - 1])) == "assistant":
        end -= 1
    return list(turns[:end])


def _speaker(turn: Any) -> str:
    return str(turn.get("role") or turn.get("from")).lower() if isinstance(turn, dict) else ""


class _Reader:
    def __init__(self, text: str, files: Sequence[File]) -> None:
        self._named = {name: file for file in files for name in (mark(file), file.get("url")) if name}
        marks = set(MARK.findall(text))
        self._loose = [file for file in files if mark(file) not in marks]
        self._messages: list[Message] = []
        self._unanswered: list[str] = []  # ids of tool calls

    def read(self, turn: Any) -> None:
        if not (role := ROLES.get(_speaker(turn))):
            raise UsageError(f"has the role {_speaker(turn)!r:.40}. Use one of: {', '.join(SPEAKERS)}.")
        content = turn.get("value") if turn.get("content") is None else turn["content"]
        calls = [call["function"] | {"id": call.get("id")} for call in turn.get("tool_calls") or ()]
        calls += filter(None, [turn.get("function_call")])
        if turn.get("from") == "function_call":
            asked = json.loads(content)
            content, calls = None, asked if isinstance(asked, list) else [asked]
        pieces: list[Piece] = []
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content or ():
            match part:
                case {"type": "tool_use"}:
                    calls.append(part | {"arguments": part["input"]})
                case {"type": "tool_result"}:
                    self.read({"role": "tool", "tool_call_id": part["tool_use_id"], "content": part.get("content")})
                case _:
                    pieces += self._pieces(part, role)
        if role == "tool":
            self._add_result(pieces, turn.get("tool_call_id"))
        elif pieces or calls or not content or isinstance(content, str):  # or it held only tools' results
            self._messages.append(Message(role, pieces, [self._call(call) for call in calls]))

    def finish(self) -> list[Message]:
        asking = [index for index, message in enumerate(self._messages) if message.role == "user"]
        last = self._messages[asking[-1]] if asking else None
        if not last or not (last.pieces or self._loose):
            raise StageError("EmptyPrompt", "The conversation has no user message to answer, so no call was made.")
        self._messages[asking[-1]] = last._replace(pieces=[*self._loose, *last.pieces])
        return self._messages

    def _pieces(self, part: Any, role: str) -> Iterator[Piece]:
        if isinstance(part, str) or part["type"] in ("text", "input_text", "output_text"):
            text = part if isinstance(part, str) else part["text"]
            while role == "user" and self._loose and IMAGE_TAG in text:
                before, _, text = text.partition(IMAGE_TAG)
                yield from [before] if before.strip() else []
                yield self._loose.pop(0)
            yield from [text] if text.strip() else []
        elif not (slot := slot_in(part)):
            raise UsageError(f"has a part of type {part['type']!r:.40}. Only text, images and PDFs can be sent.")
        elif role != "user":
            raise UsageError("holds a file, which only a user's message can. Move it to one.")
        elif file := self._file(slot[0].get(slot[1]), part["type"]):
            yield {**file, "detail": slot[0]["detail"]} if slot[0].get("detail") else file
        else:
            raise UsageError("has a file's part with no file. Give it a data: or https: URL, or use attach=.")

    def _file(self, name: str | None, kind: str) -> File | None:
        if not name:
            return self._loose.pop(0) if kind == "image" and self._loose else None
        if (file := self._named.get(name)) in self._loose:
            self._loose.remove(file)
        return file

    def _call(self, call: dict[str, Any]) -> tuple[str, str, str]:
        arguments = call.get("arguments") or {}
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        if not isinstance(json.loads(arguments), dict):
            raise UsageError("has a tool call whose arguments are not a JSON object. Repair it.")
        self._unanswered.append(call.get("id") or f"call_{len(self._messages)}_{len(self._unanswered)}")
        return self._unanswered[-1], call["name"], arguments

    def _add_result(self, pieces: list[Piece], call_id: str | None) -> None:
        if not (call_id or self._unanswered):  # the call was written in the assistant's text
            return self._messages.append(Message("user", pieces))
        call_id = call_id or self._unanswered[0]
        if call_id not in self._unanswered:
            raise UsageError(f"answers the tool call {call_id!r:.60}, which no earlier message made. Repair it.")
        self._unanswered.remove(call_id)
        self._messages.append(Message("tool", pieces, call_id=call_id))
