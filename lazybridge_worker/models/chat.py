"""Chat completions, as spoken by Gemini, DeepSeek, OpenRouter and local servers."""

import re

from lazybridge_worker.models.base import Request, ToolCall
from lazybridge_worker.models.contents import for_chat
from lazybridge_worker.models.dialect import (
    DONE,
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

REASONS: dict[Ending, str] = {
    "whole": "stop stop_sequence end_turn eos eos_token complete completed tool_calls tool_call tool_use function_call",
    "truncated": "length model_length max_tokens model_context_window_exceeded",
    "filtered": "content_filter safety recitation blocklist prohibited_content spii sensitive refusal",
    "broken off": "error abort network_error insufficient_system_resource function_call_filter malformed_function_call",
}
ENDINGS = {reason: ending for ending, reasons in REASONS.items() for reason in reasons.split()}
OPENAIS_HOSTS = re.compile(r"\.(openai|cognitiveservices)\.azure\.com(:|$)")
OPENAIS_REASONING_MODELS = re.compile(r"gpt-[5-9]|o\d\b")
REASONING = ("reasoning_content", "reasoning_details", "extra_content")  # DeepSeek, OpenRouter and Gemini want it back


class Chat(Dialect):
    name = "chat"
    path = "/chat/completions"
    searches_web = False

    def body(self, options: Options, request: Request, streamed: bool) -> Json:
        messages = [{"role": "system", "content": request.system}] if request.system else []
        is_gemini = options.provider in ("google", "vertex")  # whose compatible API has no part for a file
        messages += conversation(request, for_chat(request, pdf_as_image=is_gemini))
        for said, results in request.exchanges:
            messages += [said, *({"role": "tool", "tool_call_id": r.id, "content": r.text} for r in results)]
        maker = "google/" if options.provider == "vertex" and options.model.startswith("gemini") else ""
        body: Json = {
            "model": maker + options.model,
            "messages": messages,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "seed": options.seed,
            "stop": list(options.stop) or None,
            "service_tier": options.service_tier,
            "max_completion_tokens" if _is_openais(options) else "max_tokens": options.max_tokens,
            **_thinking(options),
        }
        if request.tools:
            body["tools"] = [{"type": "function", "function": tool._asdict()} for tool in request.tools]
            if (choice := tool_choice(options, request)) != "auto":
                named = choice not in ("required", "none")
                body["tool_choice"] = {"type": "function", "function": {"name": choice}} if named else choice
        if streamed:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return without_none(body)

    def demand(self, options: Options, request: Request, schema: Json) -> Json | None:
        if request.tools and not _is_openais(options):
            return None  # other servers hold every turn to the schema, so the model could never call a tool
        wanted = {"name": "output", "schema": schema, "strict": True}
        return {"response_format": {"type": "json_schema", "json_schema": wanted}}

    def read(self, reply: Json) -> ParsedReply:
        choice = reply["choices"][0]
        reason = choice.get("finish_reason") or "stop"  # some servers never give one
        ending = ENDINGS.get(reason.partition(":")[0].lower(), "unknown")  # Gemini adds which filter it was
        message = choice["message"] if ending == "whole" else choice.get("message") or {}
        text = _text(message)
        # Some local servers give a call no id, and its result needs one.
        calls = [call | {"id": call.get("id") or f"call_{n}"} for n, call in enumerate(message.get("tool_calls") or ())]
        said = None
        if calls:
            reasoning = {name: message[name] for name in REASONING if message.get(name) is not None}
            said = {"role": "assistant", "content": text, "tool_calls": calls, **reasoning}
        return ParsedReply(
            text,
            [
                ToolCall(call["id"], call["function"]["name"], call["function"].get("arguments") or "{}")
                for call in calls
            ],
            said,
            "filtered" if message.get("refusal") else ending,
            reason,
        )

    def bill(self, reply: Json) -> Bill:
        usage = reply.get("usage") or {}
        return Bill(_tokens(usage), reply.get("service_tier"), cost_usd=stated_cost(usage))

    def listener(self, request: Request) -> Listener:
        return lambda event: _text(event["choices"][0].get("delta") or {}) if event.get("choices") else None

    def assemble(self, events: list[Json]) -> Json | None:
        deltas: list[Json] = []
        calls: list[list[Json]] = []  # the pieces of each
        latest: dict[int | None, list[Json]] = {}
        reason = usage = tier = None
        for event in events:
            usage, tier = event.get("usage") or usage, event.get("service_tier") or tier
            for choice in event.get("choices") or ():
                reason = choice.get("finish_reason") or reason
                delta = choice.get("delta") or {}
                for part in delta.pop("tool_calls", None) or ():
                    index = part.pop("index", None)
                    # Gemini gives all its calls one index, so a new id also starts a new call.
                    if index not in latest or (part.get("id") and part["id"] != latest[index][0].get("id")):
                        latest[index] = []
                        calls.append(latest[index])
                    latest[index].append(part)
                deltas.append(delta | {"content": _text(delta)})
        message = put_together(deltas) | {"tool_calls": list(map(put_together, calls))}
        choice = {"message": message, "finish_reason": reason}
        ended = reason or (DONE in events and usage)  # a proxy may close a broken stream properly, but has no count
        return {"choices": [choice], "usage": usage, "service_tier": tier} if ended else None


def _is_openais(options: Options) -> bool:
    """Whether OpenAI's own software answers, be it on Azure or behind a gateway."""
    by_name = OPENAIS_HOSTS.search(options.location) or OPENAIS_REASONING_MODELS.match(options.model)
    return options.provider in ("openai", "azure") or bool(by_name)


def _thinking(options: Options) -> Json:
    if options.thinking is None:
        return {}
    if options.provider != "deepseek":
        return {"reasoning_effort": effort(options.thinking)}
    word = None if isinstance(options.thinking, bool) else effort(options.thinking)
    return {"thinking": {"type": "enabled" if options.thinking else "disabled"}, "reasoning_effort": word}


def _text(message: Json) -> str:
    content = message.get("content") or message.get("refusal") or ""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part.get("type", "text") in ("text", "output_text"))


def _tokens(usage: Json) -> Tokens | None:
    if not (prompt := usage.get("prompt_tokens")):  # servers that do not count say 0
        return None
    details = usage.get("prompt_tokens_details") or {}
    return Tokens(
        prompt,
        max(usage.get("completion_tokens") or 0, (usage.get("total_tokens") or 0) - prompt),  # Gemini omits thinking
        details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0,
        details.get("cache_write_tokens") or 0,
    )
