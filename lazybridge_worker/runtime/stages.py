"""The two things that a stage can do: call some Python, or call a model."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from lazybridge_worker.codec import digest
from lazybridge_worker.errors import StageError, UsageError
from lazybridge_worker.flow.attachments import pieces_of
from lazybridge_worker.flow.conversations import CONVERSATION, Message, has_form, last_question, read_messages
from lazybridge_worker.flow.data import ToolsWanted, ToolTurn
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Stage
from lazybridge_worker.flow.templates import joined
from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.models.answers import Answers
from lazybridge_worker.models.base import CacheMark, Caching, Engine, Exchange, Reply, Request, ToolResult, ToolSpec
from lazybridge_worker.models.cache_marks import Outline
from lazybridge_worker.models.calls import MISSHAPEN
from lazybridge_worker.models.clients import import_sdk
from lazybridge_worker.models.engine import LLMEngine
from lazybridge_worker.models.media import file_tokens
from lazybridge_worker.runtime.carrying import carry_stages_into_threads
from lazybridge_worker.runtime.file_room import room_on
from lazybridge_worker.runtime.loop import await_on_shared_loop
from lazybridge_worker.runtime.stage_context import StageContext
from lazybridge_worker.runtime.threads import invoke
from lazybridge_worker.settings import THIS_PROGRAM

CHARACTERS_PER_TOKEN = 4
# Of a Request. Its messages and files name each file by the digest of its content.
SEEN_BY_THE_MODEL = (
    "prompt",
    "system",
    "history",
    "exchanges",
    "tools",
    "web_search",
    "schema",
    "messages",
    "files",
    "body",
    "api",
)

_limits: WeakKeyDictionary[Flow, dict[int, tuple[float | None, float | None]]] = WeakKeyDictionary()


class ExecutableStage(Stage):
    engine: Engine | None = None

    async def perform(self, prompt: Prompt, context: StageContext) -> Outcome:
        raise NotImplementedError


class FunctionStage(ExecutableStage):
    tag = "Action"

    def __init__(
        self,
        act: Callable[[Prompt], Awaitable[Outcome]],
        identity: Any,
        reads_context: bool = False,
        location: str = "",
        reaches: Sequence[Any] = (),
    ) -> None:
        """`reaches` is the user's code and objects that `act` uses."""
        super().__init__(shape=identity)
        carry_stages_into_threads()
        self.act, self.reads_context, self.location = act, reads_context, location
        self.reaches = reaches

    def __tracked__(self) -> Sequence[Any]:
        return self.reaches

    async def perform(self, prompt: Prompt, context: StageContext) -> Outcome:
        context.given = prompt if prompt.files or prompt.form else None
        return await self.act(prompt)


class ModelCall(ExecutableStage):
    """One turn of a model."""

    engine: Engine
    runs_user_code = False

    def __init__(self, engine: Engine, web_search: bool = False, cache: Caching = None) -> None:
        engine._freeze()
        super().__init__(shape=[engine.identity(), web_search])
        self.engine, self.model, self.web_search, self.cache = engine, engine.model, web_search, cache
        is_cached = cache is not False
        self.cache_terms = engine._requests.cache_terms if isinstance(engine, LLMEngine) and is_cached else None
        self.reads_context, self.location = True, engine.location
        self.verbatim = [engine.system]
        self._answers, self._sampling = Answers(engine), [digest(engine.sampling(tools)) for tools in (False, True)]

    def __tracked__(self) -> Sequence[Any]:
        return [self.engine.server]

    def request(self, prompt: Prompt) -> Request:
        """Raises UsageError for files or a conversation that the engine cannot be sent."""
        request = Request(prompt.text, self.engine.system, prompt.history, web_search=self.web_search)
        request.cache = bool(self.cache)
        if prompt.files or prompt.form:
            _enclose(request, prompt)
        if prompt.sources or prompt.context or prompt.schema:
            context = joined(prompt.sources, prompt.context)
            schema = prompt.schema and f"Reply with JSON alone, valid under this schema:\n{prompt.schema}"
            request.system = joined(request.system, context and f"Context:\n{context}", schema)
        request.schema = prompt.schema
        if prompt.data:
            turn: ToolTurn = prompt.data
            request.tools = [ToolSpec(*tool) for tool in turn["tools"]]
            request.exchanges = [
                Exchange(said, [ToolResult(*result) for result in results]) for said, results in turn["exchanges"]
            ]
        if request.messages or request.body:
            self.engine.check_request(request)
        return request

    def request_digest(self, prompt: Prompt) -> str:
        """Names the server and all that the model sees. Replies are found by it, so it must never change."""
        try:
            request = self.request(prompt)
        except (UsageError, StageError):  # performing it fails in the same way, so no reply is ever found by this
            return digest(prompt.pack())
        seen = {name: value for name in SEEN_BY_THE_MODEL if (value := getattr(request, name))}
        return digest(self.engine.server, self._sampling[bool(request.tools)], _plain(seen))

    def outline(self, prompt: Prompt) -> Outline | None:
        """For deciding what to cache, where it has `cache_terms`."""
        assert isinstance(self.engine, LLMEngine)
        try:
            return self.engine._requests.outline(self.request(prompt))
        except (UsageError, StageError, *MISSHAPEN):  # performing it says what is wrong
            return None

    def input_tokens(self, prompt: Prompt) -> int:
        """A rough count, from the text's length and the files' pixels and pages."""
        extras = prompt.extras()
        of_files = sum(file_tokens(file, self.model) for file in extras.pop("files", ()))
        return (len(self.engine.system) + len(prompt.text) + len(str(extras))) // CHARACTERS_PER_TOKEN + 1 + of_files

    async def perform(self, prompt: Prompt, context: StageContext) -> Outcome:
        if not prompt.files and (not prompt.text or prompt.text.isspace()):
            return Outcome.failed("EmptyPrompt", "The prompt is empty, so no call was made.")

        def on_text(text: str) -> None:
            if context.on_text:
                context.on_text(context.streamed, text)
                context.streamed += len(text)

        request = self.request(prompt)
        if self.cache_terms:
            request.marks = context.cache.marks() if context.cache else self._standing_marks(prompt, request)
        reply = await await_on_shared_loop(self._ask(request, context, on_text if context.on_text else None))
        if context.cache:
            context.cache.billed = reply.cached
        return self.outcome_of(prompt, reply)

    def outcome_of(self, prompt: Prompt, reply: Reply) -> Outcome:
        outcome = Outcome(reply.text, "", reply.error, reply.usage, 0.0, self.engine.model, self.engine.provider)
        if reply.said is not None and not prompt.data and self.request(prompt).body:
            _answer_with_calls(outcome, reply)
        elif reply.said is not None:
            outcome.data = ToolsWanted(said=reply.said, calls=[call[:] for call in reply.tool_calls])
        elif not reply.error and (not reply.text or reply.text.isspace()):
            outcome.error = Outcome.failed("EmptyReply", "The model replied with no text.").error
        return outcome

    def _standing_marks(self, prompt: Prompt, request: Request) -> list[CacheMark]:
        if self.cache != "always" or not (outline := self.outline(prompt)):
            return []
        own = joined(self.engine.system, prompt.sources and f"Context:\n{prompt.sources}")
        shared = len(own if prompt.context else request.system)
        return outline.marks(outline.standing_cuts(shared, goes_on=bool(request.history or request.tools)))

    async def _ask(self, request: Request, context: StageContext, on_text: Callable[[str], None] | None) -> Reply:
        """A file's bytes are in memory only for as long as this takes."""
        if not (sizes := {file["digest"]: file["size"] for file in request.files if "size" in file}):
            return await self._answers.to(request, on_text)
        assert context.read_file
        async with room_on(asyncio.get_running_loop()).taking(sum(sizes.values())):
            contents = {digest: await invoke(context.read_file, digest) for digest in sizes}
            return await self._answers.to(replace(request, contents=contents), on_text)


def _enclose(request: Request, prompt: Prompt) -> None:
    request.files = prompt.files
    if not (prompt.form and has_form(prompt.text, prompt.form)):
        request.messages = [Message("user", pieces_of(prompt.text, prompt.files))] if prompt.files else ()
    elif prompt.form == CONVERSATION:
        messages = read_messages(prompt.text, prompt.files)
        request.system = joined(request.system, *(each.text for each in messages if each.role == "system"))
        request.messages, request.prompt = [each for each in messages if each.role != "system"], last_question(messages)
    else:
        request.body, request.api = json.loads(prompt.text), prompt.form


def _answer_with_calls(outcome: Outcome, reply: Reply) -> None:
    """A request's own tools are not ours to run, so its answer is the calls that the model made of them."""
    try:
        calls = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in reply.tool_calls]
    except ValueError:
        calls = []
    if calls:
        outcome.text = json.dumps(calls, ensure_ascii=False)
    else:
        message = "The model stopped for another turn, with no tool call that can be read. Try the row again."
        outcome.error = Outcome.failed("UnfinishedReply", message).error


def _plain(value: Any) -> Any:
    """With lists for named tuples."""
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def engines_of(flow: Flow) -> list[Engine]:
    return list({id(stage.engine): stage.engine for stage in flow.stages if isinstance(stage, ModelCall)}.values())


def check_engines(flow: Flow) -> None:
    """Raise UsageError now for a key that a late stage would miss, after the early ones had been paid for."""
    for engine in engines_of(flow):
        engine.check()
    flow.checked = True


def import_sdks(flow: Flow) -> None:
    """Now, and not on the event loop at the first call."""
    for engine in engines_of(flow):
        if isinstance(engine, LLMEngine):
            import_sdk(engine.sdk)


def check_prices(flow: Flow) -> None:
    """For a flow that is to run under a budget."""
    for engine in engines_of(flow):
        if engine.cost(1, 1) is None:
            raise UsageError(
                f"A budget needs prices, and that of {engine.model} is unknown. Give its LLMEngine "
                "price=(input, output), in US dollars for a million tokens, or lift the budget."
            )


def check_shareable(flow: Flow) -> None:
    """For a flow that is to run in several processes."""
    if any(stage.location == THIS_PROGRAM for stage in flow.stages):
        raise UsageError(
            "Workers in other processes cannot see a Store or Memory that is kept in this process's memory. "
            "Give it a Store(db=...)."
        )


def limits_among(flows: Iterable[Flow], engine: Engine) -> tuple[float | None, float | None]:
    """The lowest (rpm, tpm) that any of these flows states for the engine's model."""
    return lowest_limits([each for flow in flows for each in engines_of(flow) if each.endpoint == engine.endpoint])


def lowest_limits(limited: Sequence[object]) -> tuple[float | None, float | None]:
    """(rpm, tpm), of engines or batches."""
    rpm, tpm = (min(filter(None, (getattr(each, name) for each in limited)), default=None) for name in ("rpm", "tpm"))
    return rpm, tpm


def stated_limits(flow: Flow, engine: Engine) -> tuple[float | None, float | None]:
    """(rpm, tpm). A limit on one engine covers every stage of the flow that calls the same model."""
    limits = _limits.setdefault(flow, {})
    if id(engine) not in limits:  # a user's own may not be hashable
        alike = [each for each in engines_of(flow) if each.endpoint == engine.endpoint]
        limits |= dict.fromkeys(map(id, alike), limits_among([flow], engine))
    return limits[id(engine)]
