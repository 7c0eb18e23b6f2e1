"""Anthropic's Messages API."""

import re
from typing import Any

from lazybridge_worker import codec
from lazybridge_worker.errors import UsageError
from lazybridge_worker.models.base import Request, ToolCall
from lazybridge_worker.models.contents import for_messages
from lazybridge_worker.models.dialect import (
    EFFORT_BUDGETS,
    Bill,
    Dialect,
    Ending,
    Json,
    Listener,
    Options,
    ParsedReply,
    Tokens,
    conversation,
    effort,
    put_together,
    stated_cost,
    tool_choice,
    without_none,
)

DEFAULT_MAX_TOKENS = 16_000
SMALLEST_BUDGET = 1024
BEFORE_ADAPTIVE_THINKING = re.compile(r"claude-(3|[a-z]+-4(-[015]\b|[-@]\d{8}|$))")
ONLY_ADAPTIVE_THINKING = re.compile(r"claude-(?!3|[a-z]+-4(-[0156]\b|[-@]\d{8}|$))")
ROOM_FOR_EFFORT = {"high": 32_000, "xhigh": 64_000, "max": 64_000}  # adaptive thinking counts towards max_tokens
TIERS = ("auto", "standard_only")
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CHOICES = {"auto": {"type": "auto"}, "none": {"type": "none"}, "required": {"type": "any"}}
ENDINGS: dict[str, Ending] = {
    "end_turn": "whole",
    "stop_sequence": "whole",
    "tool_use": "whole",
    "pause_turn": "whole",
    "max_tokens": "truncated",
    "model_context_window_exceeded": "truncated",
    "refusal": "filtered",
}


class Messages(Dialect):
    name = "messages"
    sdk = "anthropic"
    path = "/v1/messages"
    takes_bounds = False

    def check(self, options: Options) -> None:
        if options.seed is not None:
            raise UsageError("seed= cannot be used: Anthropic's API has none. Leave it out.")
        if options.service_tier not in (None, *TIERS):
            raise UsageError(f"service_tier={options.service_tier!r} is not Anthropic's. Use {' or '.join(TIERS)}.")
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
            "max_tokens": options.max_tokens or _room(options),
            "system": request.system or None,
            "messages": _messages(request),
            "temperature": options.temperature,
            "top_p": options.top_p,
            "stop_sequences": list(options.stop) or None,
            "service_tier": options.service_tier,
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
        if own := request.body.get("system"):
            body["system"] = [*_blocks(body["system"]), *_blocks(own)] if request.system else own
        return without_none(body)

    def demand(self, options: Options, request: Request, schema: Json) -> Json | None:
        if request.web_search:
            return None  # its citations cannot go with a schema
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    def read(self, reply: Json) -> ParsedReply:
        blocks, reason = reply["content"], reply["stop_reason"]
        calls = [
            ToolCall(block["id"], block["name"], codec.dumps(block["input"]).decode())
            for block in blocks
            if block["type"] == "tool_use"
        ]
        searches = [place for place, block in enumerate(blocks) if block["type"] == "server_tool_use"]
        answer = blocks[max(searches, default=0) :]  # what comes before a search is the model thinking aloud
        return ParsedReply(
            "".join(block["text"] for block in answer if block["type"] == "text"),
            calls,
            blocks if calls or reason == "pause_turn" else None,
            ENDINGS.get(reason, "unknown"),
            reason,
        )

    def bill(self, reply: Json) -> Bill:
        usage = reply.get("usage") or {}
        return Bill(
            _tokens(usage) if usage else None, usage.get("service_tier"), usage.get("speed"), stated_cost(usage)
        )

    def listener(self, request: Request) -> Listener:
        if request.web_search:
            return lambda event: None  # until the end, any words may turn out to come before a search
        return lambda event: event["delta"].get("text") if event["type"] == "content_block_delta" else None

    def assemble(self, events: list[Json]) -> Json | None:
        reply: Json = {"usage": {}}
        blocks: list[list[Json]] = []  # the pieces of each
        for event in events:
            match event["type"]:
                case "message_start":
                    reply["usage"] |= event["message"].get("usage") or {}
                case "content_block_start":
                    blocks.append([event["content_block"]])
                case "content_block_delta":
                    blocks[event["index"]].append(_piece(event["delta"]))
                case "message_delta":
                    reply |= event["delta"]
                    reply["usage"] |= without_none(event.get("usage") or {})
                case "message_stop":
                    reply["content"] = list(map(put_together, blocks))
                    for block in reply["content"]:
                        if (written := block.pop("partial_json", "")) and ENDINGS.get(reply["stop_reason"]) == "whole":
                            block["input"] = codec.loads(written)
                    return reply
        return None


def _messages(request: Request) -> list[Json]:
    messages = conversation(request, for_messages(request))
    for said, results in request.exchanges:
        messages.append({"role": "assistant", "content": said})
        if results:  # a paused search has none, and is sent back as it came
            blocks = [
                {"type": "tool_result", "tool_use_id": result.id, "content": result.text, "is_error": result.failed}
                for result in results
            ]
            messages.append({"role": "user", "content": blocks})
    return messages


def _blocks(system: Any) -> list[Json]:
    return [{"type": "text", "text": system}] if isinstance(system, str) else list(system)


def _budget(options: Options) -> int:
    """Tokens set aside for thinking; 0 where the model decides for itself."""
    if type(options.thinking) is int and not ONLY_ADAPTIVE_THINKING.search(options.model):
        return options.thinking
    if options.thinking and BEFORE_ADAPTIVE_THINKING.search(options.model):
        return EFFORT_BUDGETS[effort(options.thinking)]
    return 0


def _room(options: Options) -> int:
    if (budget := _budget(options)) or not options.thinking:
        return DEFAULT_MAX_TOKENS + budget
    return ROOM_FOR_EFFORT.get(effort(options.thinking), DEFAULT_MAX_TOKENS)


def _thinking(options: Options) -> Json:
    if options.thinking is None:
        return {}
    if budget := _budget(options):
        return {"thinking": {"type": "enabled", "budget_tokens": budget}}
    if not isinstance(options.thinking, bool):
        word = "low" if options.thinking == "minimal" else effort(options.thinking)
        return {"thinking": {"type": "adaptive"}, "output_config": {"effort": word}}
    return {"thinking": {"type": "adaptive" if options.thinking else "disabled"}}


def _tokens(usage: Json) -> Tokens:
    read, written = usage.get("cache_read_input_tokens") or 0, usage.get("cache_creation_input_tokens") or 0
    searches = (usage.get("server_tool_use") or {}).get("web_search_requests") or 0
    for_an_hour = (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0
    return Tokens(usage["input_tokens"] + read + written, usage["output_tokens"], read, written, searches, for_an_hour)


def _piece(delta: Json) -> Json:
    """What the delta adds to its block."""
    if "citation" in delta:
        return {"citations": [delta["citation"]]}
    return {name: delta[name] for name in delta.keys() & {"text", "thinking", "signature", "partial_json"}}
