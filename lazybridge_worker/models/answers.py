"""Getting an engine's answer without the reasoning that comes before it, whole or as it is written."""

import re
from collections.abc import Callable
from dataclasses import replace

from lazybridge_worker.flow.reasoning import without_reasoning
from lazybridge_worker.models.base import Engine, Reply, Request

TAG_STARTS = ("<", "[", "◁")
LONGEST_TAG = 16
OPENS_IN_THE_PROMPT = re.compile(r"(?i)\br1\b|qwq|thinking")


class Answers:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # Some servers send only the closing tag. No stream shows that in time, so go by the name, then the last reply.
        self._expects_closing_tag = bool(OPENS_IN_THE_PROMPT.search(engine.model))

    async def to(self, request: Request, on_text: Callable[[str], None] | None) -> Reply:
        if self._engine.keep_reasoning:
            return await self._engine.complete(request, on_text)
        stream = _Stream(on_text, self._expects_closing_tag) if on_text else None
        reply = await self._engine.complete(request, stream.hear if stream else None)
        answer = without_reasoning(reply.text)
        if reply.error is None and reply.said is None:
            self._expects_closing_tag = answer != reply.text and not reply.text.lstrip().startswith(TAG_STARTS)
            if stream:
                stream.finish(answer)
        return reply if answer == reply.text else replace(reply, text=answer)


class _Stream:
    """Holds text back until the answer has begun."""

    def __init__(self, on_text: Callable[[str], None], expects_closing_tag: bool) -> None:
        self._on_text, self._expects_closing_tag = on_text, expects_closing_tag
        self._held: list[str] = []
        self._sent: list[str] = []
        self._length, self._next_look = 0, 0.0

    def hear(self, piece: str) -> None:
        if self._sent:
            return self._send(piece)
        self._held.append(piece)
        self._length += len(piece)
        if self._length < self._next_look:
            return
        self._next_look = self._length * 1.02  # looking after every piece would take quadratic time
        text = "".join(self._held)
        answer = without_reasoning(text)
        start = answer.lstrip()
        may_be_a_tag = start.startswith(TAG_STARTS) and len(start) < LONGEST_TAG
        if start and not may_be_a_tag and not (self._expects_closing_tag and answer == text):
            self._send(answer)

    def finish(self, answer: str) -> None:
        sent = "".join(self._sent)
        if not sent.endswith(answer):
            self._send(answer.removeprefix(sent))

    def _send(self, text: str) -> None:
        self._sent.append(text)
        self._on_text(text)
