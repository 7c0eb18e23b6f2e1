"""Anthropic's Messages API."""

import re

from lazybridge_worker import codec
from lazybridge_worker.errors import UsageError
from lazybridge_worker.models.base import Request, ToolCall
from lazybridge_worker.models.dialect import (
    EFFORT_BUDGETS,
    Dialect,
    Json,
    Options,
    Stop,
    Tokens,
    Turn,
    conversation,
    effort,
    tool_choice,
    without_none,
)

DEFAULT_MAX_TOKENS = 16_000
SMALLEST_BUDGET = 1024
BEFORE_ADAPTIVE_THINKING = re.compile(r"claude-(3|[a-z]+-4(-[015]\b|-\d{8}|$))")
CACHE = {"type": "ephemeral"}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CHOICES = {"auto": {"type": "auto"}, "none": {"type": "none"}, "required": {"type": "any"}}
STOPS: dict[str, Stop] = {
    "max_tokens": "truncated",
    "model_context_window_exceeded": "truncated",
    "refusal": "filtered",
}


class Messages(Dialect):
    name = "messages"
    sdk = "anthropic"
    path = "/v1/messages"

    def check(self, options: Options) -> None:
        budget = _budget(options)
        if 0 < budget < SMALLEST_BUDGET:
            raise UsageError(f"thinking={budget} is too small. Anthropic's models need at least {SMALLEST_BUDGET}.")
        if options.max_tokens and options.max_tokens <= budget:
            raise UsageError(
                f"max_tokens={options.max_tokens} leaves no room after {budget} tokens of thinking. "
                "Raise max_tokens, or leave it out."
            )

    def body(self, options: Options, request: Request, streamed: bool) -> Json:
        body = {
            "model": options.model,
            "max_tokens": options.max_tokens or DEFAULT_MAX_TOKENS + _budget(options),
            "system": request.system or None,
            "messages": _messages(request),
            "temperature": options.temperature,
            "stream": streamed or None,
            **_thinking(options),
        }
        if request.tools or request.web_search:
            tools = [
                {"name": t.name, "description": t.description, "input_schema": t.parameters} for t in request.tools
            ]
            body["tools"] = [*tools, WEB_SEARCH] if request.web_search else tools
            choice = tool_choice(options, request)
            body["tool_choice"] = CHOICES.get(choice, {"type": "tool", "name": choice})
        if request.cache and request.system:
            body["system"] = [{"type": "text", "text": request.system, "cache_control": CACHE}]
        if request.cache and (request.history or request.tools):  # writing costs extra, so only if more turns follow
            body["cache_control"] = CACHE
        return without_none(body)

    def read(self, reply: Json) -> Turn:
        blocks, reason = reply["content"], reply["stop_reason"]
        calls = [
            ToolCall(block["id"], block["name"], codec.dumps(block["input"]).decode())
            for block in blocks
            if block["type"] == "tool_use"
        ]
        return Turn(
            "".join(block["text"] for block in blocks if block["type"] == "text"),
            self.tokens(reply),
            calls,
            blocks if calls or reason == "pause_turn" else None,
            STOPS.get(reason),
        )

    def tokens(self, reply: Json) -> Tokens | None:
        return _tokens(reply["usage"]) if reply.get("usage") else None

    def text_in(self, event: Json) -> str | None:
        return event["delta"].get("text") if event["type"] == "content_block_delta" else None

    def assemble(self, events: list[Json]) -> Json | None:
        reply: Json = {"content": [], "usage": {}}
        for event in events:
            match event["type"]:
                case "message_start":
                    reply["usage"] |= event["message"].get("usage") or {}
                case "content_block_start":
                    reply["content"].append(event["content_block"])
                case "content_block_delta":
                    _extend(reply["content"][event["index"]], event["delta"])
                case "message_delta":
                    reply |= event["delta"]
                    reply["usage"] |= without_none(event.get("usage") or {})
                case "message_stop":
                    for block in reply["content"]:
                        if (written := block.pop("partial_json", "")) and reply["stop_reason"] not in STOPS:
                            block["input"] = codec.loads(written)
                    return reply
        return None


def _messages(request: Request) -> list[Json]:
    messages = conversation(request)
    for said, results in request.exchanges:
        messages.append({"role": "assistant", "content": said})
        if results:  # a paused search has none, and is sent back as it came
            blocks = [
                {"type": "tool_result", "tool_use_id": result.id, "content": result.text, "is_error": result.failed}
                for result in results
            ]
            messages.append({"role": "user", "content": blocks})
    return messages


def _budget(options: Options) -> int:
    """Tokens set aside for thinking; 0 where the model decides for itself."""
    if type(options.thinking) is int:
        return options.thinking
    if options.thinking and BEFORE_ADAPTIVE_THINKING.search(options.model):
        return EFFORT_BUDGETS[effort(options.thinking)]
    return 0


def _thinking(options: Options) -> Json:
    if options.thinking is None:
        return {}
    if budget := _budget(options):
        return {"thinking": {"type": "enabled", "budget_tokens": budget}}
    if isinstance(options.thinking, str):
        word = "low" if options.thinking == "minimal" else options.thinking
        return {"thinking": {"type": "adaptive"}, "output_config": {"effort": word}}
    return {"thinking": {"type": "adaptive" if options.thinking else "disabled"}}


def _tokens(usage: Json) -> Tokens:
    read, written = usage.get("cache_read_input_tokens") or 0, usage.get("cache_creation_input_tokens") or 0
    searches = (usage.get("server_tool_use") or {}).get("web_search_requests") or 0
    return Tokens(usage["input_tokens"] + read + written, usage["output_tokens"], read, written, searches)


def _extend(block: Json, delta: Json) -> None:
    if "citation" in delta:
        block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
    for name in delta.keys() & {"text", "thinking", "signature", "partial_json"}:
        block[name] = block.get(name, "") + delta[name]
