"""A model that says what it is told to."""

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, Unpack

from lazybridge_worker.agents.agent import Agent
from lazybridge_worker.agents.keywords import TEXT, ModelAgentOptions, OutputType
from lazybridge_worker.errors import StageError
from lazybridge_worker.flow.envelope import Payload
from lazybridge_worker.flow.payloads import written
from lazybridge_worker.flow.values import Usage
from lazybridge_worker.models.base import Engine, Reply, Request, ToolCall
from lazybridge_worker.options import Amount, Name, checked
from lazybridge_worker.tracking.fingerprint import fingerprint


def call_tool(name: str, /, **arguments: Any) -> ToolCall:
    """A scripted reply that asks for a tool. A tuple of them asks for several at once."""
    return ToolCall("", name, json.dumps(arguments))


class ScriptedModel(Engine):
    """Each call takes 100 tokens in and 50 out, and costs `cost_usd`. `requests` lists what it was sent.

    The script is one reply for every call, a list of replies in order, a dict from words in the prompt to replies
    ("*" for any other), or a function of the Request. A reply is text, a value to send as JSON, `call_tool(...)`,
    or an exception to raise.
    """

    provider, searches_web, retry_delay = "scripted", True, 0.01

    @checked()
    def __init__(
        self,
        script: Any,
        *,
        model: Name = "scripted",
        system: str = "",
        cost_usd: Amount | None = 0.001,
        delay: Amount = 0,
    ) -> None:
        self.model, self.system, self.requests = model, system, list[Request]()
        self._script, self._cost_usd, self._delay, self._fingerprint = script, cost_usd, delay, fingerprint(script)
        self._freeze()

    def identity(self) -> Any:
        """Its name, its system prompt and its script."""
        return [self.model, self.system, self._fingerprint, *(["keep_reasoning"] if self.keep_reasoning else [])]

    def check_request(self, request: Request) -> None:
        """It takes any files and conversations."""

    def cost(self, input_tokens: int, output_tokens: int) -> float | None:
        """`cost_usd`, whatever the tokens."""
        return self._cost_usd

    async def complete(self, request: Request, on_text: Callable[[str], None] | None = None) -> Reply:
        """Note the request, and answer with the script's next reply."""
        self.requests.append(request)
        said = self._next(request)
        said = await said if inspect.isawaitable(said) else said
        if self._delay:
            await asyncio.sleep(self._delay)
        if isinstance(said, BaseException):
            raise said
        usage = Usage(100, 50, self._cost_usd, 1)
        if isinstance(said, tuple):
            calls = [said] if isinstance(said, ToolCall) else said
            calls = [call._replace(id=f"call_{len(request.exchanges)}_{index}") for index, call in enumerate(calls)]
            return Reply("", usage, calls, [list(call) for call in calls])
        text = written(said)[0]
        if on_text:
            for word in re.findall(r"\s+|\S+\s*", text):
                on_text(word)
        return Reply(text, usage)

    def _next(self, request: Request) -> Any:
        script = self._script
        if callable(script):
            return self._ask(script, request)
        if isinstance(script, Mapping):
            replies = [reply for words, reply in script.items() if words != "*" and words in request.prompt]
            replies += [script["*"]] if "*" in script else []
        else:
            replies = script[len(self.requests) - 1 :] if isinstance(script, list) else [script]
        if not replies:
            raise StageError("ScriptExhausted", f"The script has no reply for call {len(self.requests)}.")
        return replies[0]

    def _ask(self, script: Callable[[Any], Any], request: Request) -> Any:
        return script(request)


class _ByPrompt(ScriptedModel):
    def _ask(self, script: Callable[[Any], Any], request: Request) -> Any:
        return script(request.prompt)


class MockAgent(Agent[Payload]):
    """An Agent on a ScriptedModel. A function as its script is given just the prompt."""

    def __init__(
        self,
        script: Any,
        *,
        cost_usd: float | None = 0.001,
        delay: float = 0,
        output: OutputType[Payload] = TEXT,
        **options: Unpack[ModelAgentOptions],
    ) -> None:
        model = _ByPrompt(script, model="mock", cost_usd=cost_usd, delay=delay)
        super().__init__(model, output=output, **options)
        self.calls = model.requests
