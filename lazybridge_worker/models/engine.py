"""LLMEngine: a real model, with its settings."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Annotated, Any, Self
from urllib.parse import SplitResult

from pydantic import Field

from lazybridge_worker.codec import digest
from lazybridge_worker.errors import AccountFault, FileRefused, PassingFault, Refusal, UsageError
from lazybridge_worker.models import clouds, media
from lazybridge_worker.models.base import Engine, Reply, Request
from lazybridge_worker.models.batch_lines import check_line
from lazybridge_worker.models.cache_terms import terms_of
from lazybridge_worker.models.calls import ApiCaller
from lazybridge_worker.models.dialect import EFFORT_BUDGETS, Effort, Json, Tokens, without_none
from lazybridge_worker.models.extras import Body, Headers, copied_body, read_only, secret_headers
from lazybridge_worker.models.prices import Listed, Rates
from lazybridge_worker.models.providers import (
    CHAT,
    CLOUDS,
    RESPONSES,
    choose_provider,
    find_address,
    find_url,
    host_and_port,
    parse_url,
    public_url,
)
from lazybridge_worker.models.requests import Requests
from lazybridge_worker.options import Amount, Count, CountOrZero, Must, Name, Positive, Secret, check_names, checked

Temperature = Annotated[float, Field(ge=0, le=2), Must("a number from 0 to 2")]
Share = Annotated[float, Field(ge=0, le=1), Must("a number from 0 to 1")]
Thinking = Annotated[
    bool | Count | Effort, Must(f"True, False, a number of tokens or one of: {', '.join(EFFORT_BUDGETS)}")
]
Stop = Annotated[str, Field(min_length=1)]
Stops = Annotated[Stop | Sequence[Stop], Must("text, or a list of texts")]
Price = Annotated[
    tuple[Amount, Amount], Field(strict=False), Must("(input, output), in US dollars for a million tokens")
]

PRICE_LISTS = {"bedrock": "aws", "vertex": "google"}


class LLMEngine(Engine):
    """A model served by Anthropic, OpenAI, Google, DeepSeek, a cloud or any OpenAI-compatible server.

    It never changes: `engine.replace(system=...)` gives a changed copy. An option left at None is not sent.

    Args:
        model: Its name picks the provider, unless `provider` or `base_url` is given. On Azure, the deployment's name.
        system: The system prompt.
        provider: "anthropic", "openai", "google", "deepseek", "openrouter", "azure", "bedrock" or "vertex".
        base_url: A server that speaks chat completions, or the API of `provider` if that is given.
        server: The name that its replies are recorded under; by default its address. For a server that moves.
        api_key: By default the provider's usual variable or sign-in, which is never sent to another host.
        temperature: From 0 to 2. Many reasoning models refuse it, and `top_p`.
        top_p: From 0 to 1.
        seed: For servers that can repeat their sampling. Anthropic has none.
        stop: Text, or a list of texts, at which the reply ends.
        thinking: True, False, a budget of tokens or an effort such as "high".
        max_tokens: By default the model's own maximum; for Anthropic, 16,000 and room for the thinking asked for.
        allow_truncated: Accept a reply that was cut off or filtered, which is otherwise a failure.
        keep_reasoning: Leave a leading <think> block in the answer.
        native_output: Have the server hold a typed answer to its schema, where it can.
        tool_choice: "auto", "none", or for the first turn only, "required" (also "any") or a tool's name.
        service_tier: Such as "flex" or "priority". A call is priced by the tier that its reply names.
        extra_body: Further fields for each request. None as a value takes one of ours out.
        extra_headers: Further headers. Their values are treated as secrets.
        max_turns: Model turns in one tool loop.
        max_parallel_tools: Tool calls that run at once.
        max_retries: Retries of a passing fault. By default a few in a direct call, and many in a durable run.
        retry_delay: Seconds before the first retry.
        request_timeout: Seconds for one whole request. One that is given up on may still be billed.
        price: US dollars for a million input tokens and a million output tokens, in place of the listed price.
        rpm: This model's limit on requests a minute.
        tpm: Its limit on tokens a minute.
    """

    @checked()
    def __init__(
        self,
        model: Name,
        *,
        system: str | None = "",
        provider: Name | None = None,
        base_url: Secret | None = None,
        server: Name | None = None,
        api_key: Secret | None = None,
        temperature: Temperature | None = None,
        top_p: Share | None = None,
        seed: int | None = None,
        stop: Stops | None = None,
        thinking: Thinking | None = None,
        max_tokens: Count | None = None,
        allow_truncated: bool = False,
        keep_reasoning: bool = False,
        native_output: bool = True,
        tool_choice: Name = "auto",
        service_tier: Name | None = None,
        extra_body: Body | None = None,
        extra_headers: Headers | None = None,
        max_turns: Count = 20,
        max_parallel_tools: Count = 8,
        max_retries: CountOrZero | None = None,
        retry_delay: Amount = 1.0,
        request_timeout: Positive | None = 600,
        price: Price | None = None,
        rpm: Positive | None = None,
        tpm: Positive | None = None,
    ) -> None:
        self.model, self.system, self.thinking, self.max_tokens = model, system or "", thinking, max_tokens
        self.temperature = None if temperature is None else float(temperature)
        self.top_p = None if top_p is None else float(top_p)
        self.seed, self.stop = seed, (stop,) if isinstance(stop, str) else tuple(stop or ())
        self.allow_truncated, self.keep_reasoning, self.native_output = allow_truncated, keep_reasoning, native_output
        self.tool_choice, self.service_tier = "required" if tool_choice == "any" else tool_choice, service_tier
        self.max_turns, self.max_parallel_tools = max_turns, max_parallel_tools
        self.max_retries, self.retry_delay, self.request_timeout = max_retries, retry_delay, request_timeout
        self.price, self.rpm, self.tpm = price and (price[0], price[1]), rpm, tpm
        self._extra_body, self._headers = copied_body(extra_body or {}), secret_headers(extra_headers or {})

        self._given = {"provider": provider, "base_url": base_url, "server": server, "api_key": api_key}
        self._base_url = None if base_url is None else parse_url(base_url, "base_url")
        self._provider = choose_provider(model, provider, self._base_url)
        if self._provider.dialect is RESPONSES and (self.stop or seed is not None):  # that API has neither
            self._provider = self._provider._replace(dialect=CHAT)
        self._dialect = self._provider.dialect
        self._caller: ApiCaller | None = None
        self.provider, self.sdk = self._provider.name, self._dialect.sdk
        self.location = host_and_port(self._base_url) if self._base_url else ""
        self.searches_web = self._dialect.searches_web and self.provider != "bedrock"
        terms = terms_of(self, self._dialect.name)
        self._price = Rates(*self.price, has_cache_rates=bool(terms)) if self.price else self._listing()
        self._requests = Requests(self, self._dialect, self._extra_body, terms, api_key)
        self._dialect.check(self)
        self._freeze()

    def __repr__(self) -> str:
        return f"LLMEngine({self.model!r}, provider={self.provider!r})"

    @property
    def extra_body(self) -> Mapping[str, Any]:
        """The further fields of each request, read-only."""
        frozen: Mapping[str, Any] = read_only(self._extra_body)
        return frozen

    @property
    def extra_headers(self) -> Mapping[str, str]:
        """The further headers of each request, read-only."""
        return MappingProxyType(dict(self._headers))

    @property
    def endpoint(self) -> str:
        """Names what one rate limit covers: this model on its server."""
        return f"{host_and_port(self._url)}/{self.model}"

    @property
    def server(self) -> str:
        """The name that its replies are recorded under: `server=`, or else its address."""
        return self._given["server"] or f"{host_and_port(self._url)}{self._url.path.rstrip('/')}"

    @property
    def _url(self) -> SplitResult:
        if self._caller or self.provider in CLOUDS:
            return (self._caller or self._read_settings()).address.url
        return find_url(self._provider, self._base_url)

    def sampling(self, with_tools: bool) -> Json:
        # A reply that ended by itself serves any max_tokens that it fits in. Only tool calls are kept in a dialect.
        """JSON for the options that make one recorded reply as good as another."""
        left_out = {"system", "server", *(() if self.allow_truncated else ["max_tokens"])}
        left_out |= set() if with_tools else {"dialect", "tool_choice"}
        return {name: value for name, value in self.identity().items() if name not in left_out}

    def replace(self, **changes: Any) -> Self:
        """A new engine with these options changed. It takes the keywords of LLMEngine."""
        names = LLMEngine._option_names() - {"location", "searches_web"}
        check_names("LLMEngine", changes, sorted(names))
        kept: Json = {name: getattr(self, name) for name in names - self._given.keys()} | self._given
        changed = super().replace()  # not a call of its class, since a subclass may take other arguments
        vars(changed)["_frozen"] = False
        LLMEngine.__init__(changed, **kept | changes)
        return changed

    def identity(self) -> Json:
        # What is unset is left out, so that a new option does not change the identity of engines that ignore it.
        """JSON for the options that shape an answer. Stages run again when it changes."""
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
                "cloud": self.provider if self.provider in CLOUDS else None,
                "top_p": self.top_p,
                "seed": self.seed,
                "stop": list(self.stop) or None,
                "keep_reasoning": self.keep_reasoning or None,
                # It may hold a credential, so only its digest is given out.
                "extra_body": digest(dict(sorted(self._extra_body.items()))) if self._extra_body else None,
            }
        )

    def check(self) -> None:
        """Raise UsageError if no call could succeed, as when the key is missing. It sends nothing."""
        self._read_settings()

    def check_request(self, request: Request) -> None:
        """Raise UsageError for files past the provider's limits, or a batch file's line that is not for this model."""
        if request.body:
            check_line(request, self.model, self._requests.dialect_for(request.api).name)
        limits = media.limits_of(self._requests.dialect_for(request.api).name, self.provider, self.model)
        if objection := media.objection(request.files, limits):
            raise FileRefused(objection[0]["digest"], f"{self.model} {objection[1]}")

    def cost(self, input_tokens: int, output_tokens: int) -> float | None:
        """The price of such a call in US dollars, or None if it is unknown."""
        return self._price.cost(Tokens(input_tokens, output_tokens))

    async def complete(self, request: Request, on_text: Callable[[str], None] | None = None) -> Reply:
        """Send one request to the provider, streamed if `on_text` is given."""
        caller = self._caller_for(request.api)
        try:
            async with asyncio.timeout(self.request_timeout):
                return await self._requests.send(caller, request, on_text)
        except TimeoutError:
            message = f"{self.model} did not finish in {self.request_timeout} s. If it is slow, raise request_timeout=."
            raise PassingFault("TimeoutError", message, may_be_billed=True) from None
        except Refusal:
            self._caller = None  # the person who fixes it may do so in this process
            raise

    def _caller_for(self, api: str) -> ApiCaller:
        try:
            caller = self._caller or self._read_settings()
        except UsageError as error:
            raise AccountFault("UsageError", str(error), certain=True) from None
        dialect = self._requests.dialect_for(api)
        return caller if dialect is caller.dialect else caller._replace(dialect=dialect)

    def _listing(self) -> Listed:
        if self._base_url and self.provider not in CLOUDS:
            return Listed(self.model, url=public_url(self._base_url), tier=self.service_tier)
        name = self.model.removeprefix("google/") if self.provider == "vertex" else self.model
        return Listed(name, PRICE_LISTS.get(self.provider, self.provider), tier=self.service_tier)

    def _read_settings(self) -> ApiCaller:
        find = clouds.find_address if self.provider in CLOUDS else find_address
        address = find(self._provider, self._base_url, (self._given["api_key"] or "").strip())
        address = replace(address, headers=self._headers)
        self._caller = ApiCaller(self.model, self._dialect, address, self._price, self.allow_truncated)
        return self._caller
