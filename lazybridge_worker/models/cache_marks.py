"""A request's body as one text, in the order that a provider caches it, and marking the ends of its prefixes."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lazybridge_worker.codec import digest, dumps
from lazybridge_worker.models.base import CacheMark
from lazybridge_worker.models.cache_terms import CacheTerms
from lazybridge_worker.models.dialect import Json

BYTES_PER_TOKEN = 3  # on the low side: a prefix that turns out too short to cache costs nothing
LONGEST_LINE = 200  # characters given up, so that a prefix does not end in words that are alike by chance
SETTINGS = ("model", "thinking", "reasoning", "reasoning_effort", "output_config", "text", "response_format")
OWN_MARKS = {"cache_control", "prompt_cache_breakpoint", "prompt_cache_options"}
TEXTS = {"text", "input_text"}
FILES = {"image", "document", "image_url", "file", "input_image", "input_file"}
MARKABLE = {*TEXTS, *FILES, "tool_result"}


class Part(NamedTuple):
    """One where a prefix may end."""

    start: int
    end: int
    slot: int
    number: int  # in that slot
    is_text: bool  # so that a prefix may also end inside it


class Outline:
    """Two requests share a prefix just as far as their outlines' texts do. A *cut* is an offset in that text."""

    def __init__(self, body: Json, api: str, apart: Any, tokens_a_file: int) -> None:
        """`apart` is whatever else keeps two requests from sharing a cache."""
        pieces = [digest(apart, [body.get(name) for name in SETTINGS])]
        self.parts: list[Part] = []
        self.has_own_marks = not OWN_MARKS.isdisjoint(body)
        self.system_start = 0
        self.turn_ends: list[int] = []  # the cuts that come just before each of the model's earlier turns
        length, choice, was_model = len(pieces[0]), _json(body.get("tool_choice")), False
        for slot, (holder, field) in enumerate(_slots(body)):
            role = field if holder is body else holder.get("role") or holder.get("type")
            is_system = role in ("system", "instructions", "developer")
            is_model = holder is not body and not is_system and role not in ("user", "tool", "function_call_output")
            if is_model and not was_model and self.parts:
                self.turn_ends.append(self.parts[-1].end)
            lead = role if holder is body else _json({name: each for name, each in holder.items() if name != field})
            if not (is_system or field == "tools"):  # a changed choice of tool spares what comes before the messages
                lead, choice = f"{choice}{lead}", ""
            pieces.append(f"\0{lead}")
            length, was_model = length + len(pieces[-1]), is_model
            if is_system and not self.system_start:
                self.system_start = length + 1
            for index, block in enumerate(_blocks(holder.get(field), api)):
                kind = block.get("type")
                is_text = kind in TEXTS and len(block) == 2 and isinstance(block.get("text"), str)
                text = block["text"] if is_text else _json(block)
                pieces.append("\0" + (text.ljust(tokens_a_file * BYTES_PER_TOKEN) if kind in FILES else text))
                start, length = length + 1, length + len(pieces[-1])
                self.has_own_marks |= not OWN_MARKS.isdisjoint(block)
                can_end = api == "messages" if field == "tools" else kind in MARKABLE
                if can_end and text and not text.isspace() and not (is_model and api == "responses"):
                    self.parts.append(Part(start, length, slot, index, is_text))
        self.text = "".join(pieces)
        self.end = self.parts[-1].end if self.parts else 0

    def characters_for(self, tokens: int) -> int:
        size = len(self.text) if self.text.isascii() else len(self.text.encode(errors="replace"))
        return tokens * BYTES_PER_TOKEN * len(self.text) // size

    def cut_by(self, limit: int) -> int:
        """The last good place for a prefix to end, up to that offset. 0 if there is none."""
        for part in reversed(self.parts):
            if part.end <= limit:
                return part.end
            if part.is_text and part.start < limit - LONGEST_LINE:
                line = self.text.rfind("\n", limit - LONGEST_LINE, limit) + 1
                cut = line or self.text.rfind(" ", limit - LONGEST_LINE, limit)
                if self._can_split(part, cut := cut if cut > 0 else limit):
                    return cut
        return 0

    def standing_cuts(self, shared: int, goes_on: bool) -> list[int]:
        """After so much of the system prompt and, if the conversation goes on, after its last turn and this one."""
        cuts = [self.cut_by(self.system_start + shared) if self.system_start else 0]
        return sorted({*cuts, *((*self.turn_ends[-1:], self.end) if goes_on else ())} - {0})

    def marks(self, cuts: Sequence[int]) -> list[CacheMark]:
        """Leaves out a cut that another request could take, but this one cannot."""
        marks, last = [], 0
        for cut in cuts:
            place = bisect_left(self.parts, cut, key=lambda part: part.end)
            for part in self.parts[place : place + 1]:
                if cut == part.end or self._can_split(part._replace(start=max(part.start, last)), cut):
                    marks.append(CacheMark(part.slot, part.number, None if cut == part.end else cut - part.start))
                    last = cut
        return marks

    def _can_split(self, part: Part, cut: int) -> bool:
        """Anthropic refuses a block that is only white space."""
        if not (part.is_text and part.start < cut < part.end):
            return False
        return not (self.text[part.start : cut].isspace() or self.text[cut : part.end].isspace())


def with_marks(body: Json, api: str, terms: CacheTerms | None, marks: Sequence[CacheMark]) -> Json:
    """A copy with the same text. A part is split in two where a prefix ends inside it."""
    if not terms:
        return body
    body = body | terms.always
    if not marks:
        return body
    field = "input" if api == "responses" else "messages"
    body[field] = list(map(dict, body[field]))
    slots = list(_slots(body))
    for slot, index, offset in reversed(marks):  # so that a split moves no part that is still to be marked
        holder, name = slots[slot]
        blocks = holder[name] = _blocks(holder[name], api)
        block = blocks[index]
        if offset is None:
            blocks[index] = block | terms.mark
        else:
            before, after = block["text"][:offset], block["text"][offset:]
            blocks[index : index + 1] = block | {"text": before} | terms.mark, block | {"text": after}
    if isinstance(body.get("instructions"), list):  # that field takes only plain text
        body[field].insert(0, {"role": "developer", "content": body.pop("instructions")})
    return body


def _slots(body: Json) -> Iterator[tuple[Json, str]]:
    """Each object that holds parts of the prompt, with the field that they are in."""
    yield from ((body, field) for field in ("tools", "system", "instructions") if body.get(field))
    for message in body.get("messages") or body.get("input") or ():
        yield message, "output" if message.get("type") == "function_call_output" else "content"


def _blocks(content: Any, api: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "input_text" if api == "responses" else "text", "text": content}]
    return list(content or ())


def _json(value: Any) -> str:
    return dumps(value).decode()
