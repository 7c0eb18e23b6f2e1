"""OpenAI's Responses API, with nothing stored on OpenAI's side."""

import re

from lazybridge_worker.flow.templates import joined
from lazybridge_worker.models.base import Request, ToolCall
from lazybridge_worker.models.contents import for_responses
from lazybridge_worker.models.dialect import (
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
    stated_cost,
    tool_choice,
    without_none,
)

NEVER_REASONS = re.compile(r"(ft:)?(gpt-[34]|chatgpt)|.*-chat")
TEXT_EVENTS = ("response.output_text.delta", "response.refusal.delta")
LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class Responses(Dialect):
    name = "responses"
    path = "/responses"

    def body(self, options: Options, request: Request, streamed: bool) -> Json:
        items = conversation(request, for_responses(request))
        for said, results in request.exchanges:
            items += said
            items += [{"type": "function_call_output", "call_id": r.id, "output": r.text} for r in results]
        body: Json = {
            "model": options.model,
            "instructions": joined(request.system, request.body.get("instructions") or "") or None,
            "input": items,
            "store": False,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "service_tier": options.service_tier,
            "max_output_tokens": options.max_tokens,
            "stream": streamed or None,
        }
        if options.thinking or (options.thinking is False and not NEVER_REASONS.match(options.model)):
            body["reasoning"] = {"effort": effort(options.thinking)}
        if request.tools or request.web_search:
            tools = [{"type": "function", **tool._asdict(), "strict": False} for tool in request.tools]
            body["tools"] = [*tools, {"type": "web_search"}] if request.web_search else tools
            choice = tool_choice(options, request)
            named = choice not in ("auto", "required", "none")
            body["tool_choice"] = {"type": "function", "name": choice} if named else choice
        if request.tools and not NEVER_REASONS.match(options.model):
            body["include"] = ["reasoning.encrypted_content"]  # unstored, reasoning can only travel with the turn
        return without_none(body)

    def demand(self, options: Options, request: Request, schema: Json) -> Json | None:
        return {"text": {"format": {"type": "json_schema", "name": "output", "schema": schema, "strict": True}}}

    def read(self, reply: Json) -> ParsedReply:
        items = reply["output"]
        answers = [item for item in items if item["type"] == "message" and item.get("phase") != "commentary"]
        parts = [part for item in answers for part in item["content"]]
        calls = [
            ToolCall(item["call_id"], item["name"], item["arguments"])
            for item in items
            if item["type"] == "function_call"
        ]
        return ParsedReply(
            "".join(part.get("text") or part.get("refusal") or "" for part in parts),
            calls,
            items if calls else None,
            _ending(reply, parts),
            reply.get("status"),
        )

    def bill(self, reply: Json) -> Bill:
        usage = reply.get("usage") or {}
        tokens = _tokens(usage, reply.get("output") or []) if usage else None
        return Bill(tokens, reply.get("service_tier"), cost_usd=stated_cost(usage))

    def listener(self, request: Request) -> Listener:
        commentary = set()

        def text_in(event: Json) -> str | None:
            if event["type"] == "response.output_item.added" and event["item"].get("phase") == "commentary":
                commentary.add(event["output_index"])
            return (
                event["delta"] if event["type"] in TEXT_EVENTS and event.get("output_index") not in commentary else None
            )

        return text_in

    def assemble(self, events: list[Json]) -> Json | None:
        return next((event["response"] for event in reversed(events) if event["type"] in LAST_EVENTS), None)


def _ending(reply: Json, parts: list[Json]) -> Ending:
    match reply.get("status", "completed"):
        case "completed":
            return "filtered" if any(part["type"] == "refusal" for part in parts) else "whole"
        case "incomplete":
            reason = (reply.get("incomplete_details") or {}).get("reason")
            return "filtered" if reason == "content_filter" else "truncated"
    return "unknown"


def _tokens(usage: Json, items: list[Json]) -> Tokens:
    details = usage.get("input_tokens_details") or {}
    actions = [item.get("action") or {} for item in items if item["type"] == "web_search_call"]
    return Tokens(
        usage["input_tokens"],
        usage["output_tokens"],
        details.get("cached_tokens") or 0,
        details.get("cache_write_tokens") or 0,
        sum(action.get("type", "search") == "search" for action in actions),  # opening a page is not a search
    )
