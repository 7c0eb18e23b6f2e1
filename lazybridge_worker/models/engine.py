"""LLMEngine: a real model, with its settings."""

import asyncio
import math
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from lazybridge_worker import codec
from lazybridge_worker.errors import AccountFault, PassingFault, Refusal, UsageError
from lazybridge_worker.flow.values import Failure, Usage
from lazybridge_worker.models import faults
from lazybridge_worker.models.base import Engine, Reply, Request
from lazybridge_worker.models.clients import Client, client_for
from lazybridge_worker.models.dialect import EFFORT_BUDGETS, Json, Thinking, Tokens, Turn, without_none
from lazybridge_worker.models.prices import Listed, Rates
from lazybridge_worker.models.providers import (
    Address,
    choose_provider,
    find_address,
    find_url,
    host_and_port,
    parse_url,
    public_url,
)

T = TypeVar("T")

MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError)  # what reading JSON of another shape raises
FAILURES = {
    "truncated": Failure(
        "TruncatedReply",
        "The reply was cut off at the token limit. Raise max_tokens=, or accept it with allow_truncated=True.",
    ),
    "filtered": Failure(
        "FilteredReply",
        "The provider filtered or refused the reply. Reword the prompt, or accept it with allow_truncated=True.",
    ),
}


class LLMEngine(Engine):
    """A model served by Anthropic, OpenAI, Google, DeepSeek or any OpenAI-compatible server.

    Args:
        model: Its name picks the provider, unless `provider` or `base_url` is given.
        base_url: A server that speaks chat completions, or the API of `provider` if that is given.
        api_key: By default the provider's usual variable, which is never sent to another host.
        thinking: True, False, a budget of tokens or an effort such as "high". None leaves it to the model.
        max_tokens: By default the model's own maximum; for Anthropic, 16,000 plus any thinking budget.
        allow_truncated: Accept a reply that was cut off or filtered, which is otherwise a failure.
        tool_choice: "auto", "none", or for the first turn only, "required" (also "any") or a tool's name.
        request_timeout: Seconds for one whole request. One that is given up on may still be billed.
        price: US dollars for a million input tokens and a million output tokens, in place of the listed price.
    """

    def __init__(
        self,
        model: str,
        *,
        system: str = "",
        provider: str | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        temperature: float | None = None,
        thinking: Thinking | None = None,
        max_tokens: int | None = None,
        allow_truncated: bool = False,
        tool_choice: str = "auto",
        max_turns: int = 20,
        max_parallel_tools: int = 8,
        max_retries: int | None = None,
        retry_delay: float = 1.0,
        request_timeout: float | None = 600,
        price: tuple[float, float] | None = None,
        rpm: float | None = None,
        tpm: float | None = None,
    ) -> None:
        _require(_is_name, "a name", model=model, tool_choice=tool_choice)
        _require_if_given(_is_name, "a name", provider=provider)
        _require_if_given(_is_text, "text", system=system, base_url=base_url, api_key=api_key)
        _require(_is_count, "a whole number above 0", max_turns=max_turns, max_parallel_tools=max_parallel_tools)
        _require_if_given(_is_count, "a whole number above 0", max_tokens=max_tokens)
        _require_if_given(lambda n: type(n) is int and n >= 0, "a whole number, 0 or more", max_retries=max_retries)
        _require(_is_amount, "a number, 0 or more", retry_delay=retry_delay)
        _require_if_given(_is_positive, "a number above 0", request_timeout=request_timeout, rpm=rpm, tpm=tpm)
        _require_if_given(lambda n: _is_amount(n) and n <= 2, "a number from 0 to 2", temperature=temperature)
        _require(lambda flag: isinstance(flag, bool), "True or False", allow_truncated=allow_truncated)
        _require_if_given(_is_price, "(input, output), in US dollars for a million tokens", price=price)
        efforts = ", ".join(EFFORT_BUDGETS)
        _require_if_given(_is_thinking, f"True, False, a number of tokens or one of: {efforts}", thinking=thinking)

        self._base_url = None if base_url is None else parse_url(base_url, "base_url")
        self._provider = choose_provider(model, provider, self._base_url)
        self._dialect = self._provider.dialect
        self._api_key = api_key and api_key.strip()
        self._address: Address | None = None
        listed = Listed(model, url=public_url(self._base_url)) if self._base_url else Listed(model, self._provider.name)
        self._price = Rates(*price) if price else listed

        self.model, self.provider, self.system = model, self._provider.name, system or ""
        self.place = host_and_port(self._base_url) if self._base_url else ""
        self.searches_web, self.sdk = self._dialect.searches_web, self._dialect.sdk
        self.temperature = None if temperature is None else float(temperature)
        self.thinking, self.max_tokens, self.allow_truncated = thinking, max_tokens, allow_truncated
        self.tool_choice = "required" if tool_choice == "any" else tool_choice
        self.max_turns, self.max_parallel_tools = max_turns, max_parallel_tools
        self.max_retries, self.retry_delay, self.request_timeout = max_retries, retry_delay, request_timeout
        self.rpm, self.tpm = rpm, tpm
        self._dialect.check(self)

    def __repr__(self) -> str:
        return f"LLMEngine({self.model!r}, provider={self.provider!r})"

    @property
    def endpoint(self) -> str:
        url = self._address.url if self._address else find_url(self._provider, self._base_url)
        return f"{host_and_port(url)}/{self.model}"

    def identity(self) -> Json:
        # What is unset is left out, so that a new option does not change the identity of engines that ignore it.
        return without_none(
            {
                "model": self.model,
                "dialect": self._dialect.name,
                "system": self.system or None,
                "temperature": self.temperature,
                "thinking": self.thinking,
                "max_tokens": self.max_tokens,
                "tool_choice": None if self.tool_choice == "auto" else self.tool_choice,
                "allow_truncated": self.allow_truncated or None,
                "server": f"{self._base_url.hostname}{self._base_url.path}" if self._base_url else None,
            }
        )

    def check(self) -> None:
        self._read_settings()

    def cost(self, input_tokens: int, output_tokens: int) -> float | None:
        return self._price.cost(Tokens(input_tokens, output_tokens))

    async def complete(self, request: Request, on_text: Callable[[str], None] | None = None) -> Reply:
        if request.web_search and not self.searches_web:
            message = f"{self.model} has no hosted web search. Give it a search tool."
            raise AccountFault("UnsupportedSetting", message, certain=True)
        try:
            address = self._address or self._read_settings()
        except UsageError as error:
            raise AccountFault("UsageError", str(error), certain=True) from None
        client = client_for(self._dialect, address)
        body = self._dialect.body(self, request, streamed=on_text is not None)
        try:
            async with asyncio.timeout(self.request_timeout):
                if on_text is None:
                    whole = self._decode(await client.fetch(body), address)
                else:
                    whole = await self._stream(client, body, address, on_text)
        except TimeoutError:
            message = f"{self.model} did not finish in {self.request_timeout} s. If it is slow, raise request_timeout=."
            raise PassingFault("TimeoutError", message, may_be_billed=True) from None
        except Refusal:
            self._address = None  # the person who fixes it may do so in this process
            raise
        return _reading(address, lambda: self._reply(self._dialect.read(whole)))

    def _read_settings(self) -> Address:
        self._address = find_address(self._provider, self._base_url, self._api_key)
        return self._address

    async def _stream(self, client: Client, body: Json, address: Address, on_text: Callable[[str], None]) -> Json:
        events = []
        async with aclosing(client.stream(body)) as stream:
            async for data in stream:
                events.append(self._decode(data, address))
                if text := _reading(address, self._dialect.text_in, events[-1]):
                    on_text(text)
        whole = _reading(address, self._dialect.assemble, events)
        if whole is None:
            raise faults.unreadable(address)
        return self._unless_error(whole, address)

    def _decode(self, data: bytes | str, address: Address) -> Json:
        return self._unless_error(_reading(address, codec.loads, data), address)

    def _unless_error(self, reply: Any, address: Address) -> Json:
        if not isinstance(reply, dict):
            raise faults.unreadable(address)
        if reply.get("error") or reply.get("type") == "error":
            fault = faults.from_reply(reply, self.model, address)
            with suppress(*MISSHAPEN):
                if tokens := self._dialect.tokens(reply):
                    fault.usage = self._usage(tokens)
            raise fault
        return reply

    def _usage(self, tokens: Tokens | None) -> Usage:
        if tokens is None:
            return Usage(0, 0, None, 1)
        return Usage(tokens.input_tokens, tokens.output_tokens, self._price.cost(tokens), 1)

    def _reply(self, turn: Turn) -> Reply:
        usage = self._usage(turn.tokens)
        if turn.stop:  # its tool calls may be half written, so none is run
            return Reply(turn.text, usage, error=None if self.allow_truncated else FAILURES[turn.stop])
        return Reply(turn.text, usage, tuple(turn.tool_calls), turn.said)


def _reading(address: Address, read: Callable[..., T], *arguments: Any) -> T:
    try:
        return read(*arguments)
    except MISSHAPEN:
        raise faults.unreadable(address) from None


def _require(test: Callable[[Any], bool], wanted: str, **values: Any) -> None:
    for name, value in values.items():
        if not test(value):
            shown = f"a {type(value).__name__}" if name in ("api_key", "base_url") else repr(value)
            raise UsageError(f"LLMEngine's {name} is {shown}. It must be {wanted}.")


def _require_if_given(test: Callable[[Any], bool], wanted: str, **values: Any) -> None:
    _require(test, wanted, **without_none(values))


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_amount(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def _is_positive(value: Any) -> bool:
    return _is_amount(value) and value > 0


def _is_price(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(map(_is_amount, value))


def _is_thinking(value: Any) -> bool:
    return isinstance(value, bool) or _is_count(value) or (isinstance(value, str) and value in EFFORT_BUDGETS)
