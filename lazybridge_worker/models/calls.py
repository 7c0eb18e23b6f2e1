"""One request to one server, from the body that is sent to the reply that is read."""

from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any, NamedTuple, TypeVar

from lazybridge_worker import codec
from lazybridge_worker.errors import PassingFault, RateLimited
from lazybridge_worker.flow.values import Failure, Usage
from lazybridge_worker.models import faults
from lazybridge_worker.models.base import Reply, Request
from lazybridge_worker.models.clients import client_for
from lazybridge_worker.models.complaints import one_line
from lazybridge_worker.models.dialect import DONE, Bill, Dialect, Json, ParsedReply, Tokens
from lazybridge_worker.models.prices import Listed, Rates, cost_of
from lazybridge_worker.models.providers import Address

T = TypeVar("T")

MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError)  # what reading JSON of another shape raises
FOR_A_TOOL = ("tool_calls", "tool_call", "tool_use", "function_call")
CUT_SHORT = {
    "truncated": Failure(
        "TruncatedReply",
        "The reply was cut off at the token limit. Raise max_tokens=, or accept it with allow_truncated=True.",
    ),
    "filtered": Failure(
        "FilteredReply",
        "The provider filtered or refused the reply. Reword the prompt, or accept it with allow_truncated=True.",
    ),
}


class ApiCaller(NamedTuple):
    model: str
    dialect: Dialect
    address: Address
    price: Rates | Listed
    allow_truncated: bool

    async def send(self, body: Json, request: Request, on_text: Callable[[str], None] | None) -> Reply:
        if on_text is None:
            whole = self._decode(await client_for(self.dialect, self.address).fetch(body))
        else:
            whole = await self._stream(body, request, on_text)
        return self._reading(self._reply, whole)

    def read(self, whole: Json) -> Reply:
        """A reply that came another way."""
        return self._reading(self._reply, self._unless_error(whole))

    async def _stream(self, body: Json, request: Request, on_text: Callable[[str], None]) -> Json:
        events, text_in = list[Json](), self.dialect.listener(request)
        try:
            async with aclosing(client_for(self.dialect, self.address).stream(body)) as stream:
                async for data in stream:
                    events.append(DONE if data == "[DONE]" else self._decode(data))
                    if text := self._reading(text_in, events[-1]):
                        on_text(text)
        except PassingFault as fault:
            if events and not fault.usage and not isinstance(fault, RateLimited):
                fault.may_be_billed = True
            raise
        whole = self._reading(self.dialect.assemble, events)
        if whole is None:
            raise faults.unreadable(self.address)
        return self._unless_error(whole)

    def _decode(self, data: bytes | str) -> Json:
        return self._unless_error(self._reading(codec.loads, data))

    def _unless_error(self, reply: Any) -> Json:
        if not isinstance(reply, dict):
            raise faults.unreadable(self.address)
        if reply.get("error") or reply.get("type") == "error":
            fault = faults.from_reply(reply, self.model, self.address)
            with suppress(*MISSHAPEN):
                fault.usage = self.usage(reply) if reply.get("usage") else None
            raise fault
        return reply

    def usage(self, reply: Json) -> Usage:
        return self._usage_of(self.dialect.bill(reply))

    def _usage_of(self, bill: Bill) -> Usage:
        tokens = bill.tokens or Tokens(0, 0)
        return Usage(tokens.input_tokens, tokens.output_tokens, cost_of(bill, self.price), 1)

    def _reply(self, whole: Json) -> Reply:
        turn, bill = self.dialect.read(whole), self.dialect.bill(whole)
        reply = self._ended(turn, self._usage_of(bill), whole)
        if tokens := bill.tokens:
            reply.cached = tokens.cache_read_tokens, tokens.cache_write_tokens
        return reply

    def _ended(self, turn: ParsedReply, usage: Usage, whole: Json) -> Reply:
        if str(turn.reason).lower() in FOR_A_TOOL and not turn.tool_calls:  # its text only leads up to a lost call
            turn = turn._replace(ending="broken off", reason=f"{turn.reason}, with no call")
        if turn.ending == "whole":
            return Reply(turn.text, usage, tuple(turn.tool_calls), turn.said)
        # Its tool calls may be half written, so none is run.
        if turn.ending in CUT_SHORT:
            return Reply(turn.text, usage, error=None if self.allow_truncated else CUT_SHORT[turn.ending])
        reason = one_line(str(turn.reason))
        if turn.ending == "broken off":
            stated, message = usage if whole.get("usage") else None, f"The provider broke off its reply ({reason})."
            raise PassingFault("InternalServerError", message, may_be_billed=not stated, usage=stated)
        message = f"The reply ended with {reason!r}, which is not known to mean that it is whole. Try the row again."
        return Reply(turn.text, usage, error=Failure("UnfinishedReply", message))

    def _reading(self, read: Callable[[Any], T], data: Any) -> T:
        try:
            return read(data)
        except MISSHAPEN:
            raise faults.unreadable(self.address) from None
