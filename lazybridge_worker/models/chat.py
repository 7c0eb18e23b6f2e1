"""Chat completions, as spoken by Gemini, DeepSeek, OpenRouter and local servers."""

from lazybridge_worker.errors import PassingFault
from lazybridge_worker.models.base import Request, ToolCall
from lazybridge_worker.models.dialect import (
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

STOPS: dict[str, Stop] = {"length": "truncated", "model_length": "truncated", "content_filter": "filtered"}
BROKEN_OFF = ("error", "abort", "insufficient_system_resource")
REASONING = ("reasoning_content", "reasoning_details", "extra_content")  # DeepSeek, OpenRouter and Gemini want it back


class Chat(Dialect):
    name = "chat"
    path = "/chat/completions"
    searches_web = False

    def body(self, options: Options, request: Request, streamed: bool) -> Json:
        messages = [{"role": "system", "content": request.system}] if request.system else []
        messages += conversation(request)
        for said, results in request.exchanges:
            messages += [said, *({"role": "tool", "tool_call_id": r.id, "content": r.text} for r in results)]
        body: Json = {
            "model": options.model,
            "messages": messages,
            "temperature": options.temperature,
            "max_completion_tokens" if options.provider == "openai" else "max_tokens": options.max_tokens,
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

    def read(self, reply: Json) -> Turn:
        choice = reply["choices"][0]
        reason = (choice.get("finish_reason") or "").partition(":")[0]  # Gemini adds which filter it was
        if reason in BROKEN_OFF:
            raise PassingFault(
                "InternalServerError", f"The provider broke off its reply ({reason}).", may_be_billed=True
            )
        message = choice.get("message") or {} if reason in STOPS else choice["message"]
        text = _text(message)
        # Some local servers give a call no id, and its result needs one.
        calls = [call | {"id": call.get("id") or f"call_{n}"} for n, call in enumerate(message.get("tool_calls") or ())]
        said = None
        if calls:
            reasoning = {name: message[name] for name in REASONING if message.get(name) is not None}
            said = {"role": "assistant", "content": text, "tool_calls": calls, **reasoning}
        return Turn(
            text,
            self.tokens(reply),
            [
                ToolCall(call["id"], call["function"]["name"], call["function"].get("arguments") or "{}")
                for call in calls
            ],
            said,
            "filtered" if message.get("refusal") else STOPS.get(reason),
        )

    def tokens(self, reply: Json) -> Tokens | None:
        return _tokens(reply.get("usage") or {})

    def text_in(self, event: Json) -> str | None:
        return _text(event["choices"][0].get("delta") or {}) if event.get("choices") else None

    def assemble(self, events: list[Json]) -> Json | None:
        message: Json = {}
        calls: list[Json] = []
        latest: dict[int | None, Json] = {}
        reason = usage = None
        for event in events:
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                reason = choice.get("finish_reason") or reason
                delta = choice.get("delta") or {}
                for part in delta.pop("tool_calls", None) or ():
                    index = part.pop("index", None)
                    # Gemini gives all its calls one index, so a new id also starts a new call.
                    if index not in latest or (part.get("id") and part["id"] != latest[index].get("id")):
                        latest[index] = {}
                        calls.append(latest[index])
                    _extend(latest[index], part)
                _extend(message, delta | {"content": _text(delta)})
        choice = {"message": message | {"tool_calls": calls}, "finish_reason": reason}
        return {"choices": [choice], "usage": usage} if reason else None


def _thinking(options: Options) -> Json:
    if options.thinking is None:
        return {}
    if options.provider != "deepseek":
        return {"reasoning_effort": effort(options.thinking)}
    word = None if isinstance(options.thinking, bool) else effort(options.thinking)
    return {"thinking": {"type": "enabled" if options.thinking else "disabled"}, "reasoning_effort": word}


def _text(message: Json) -> str:
    content = message.get("content") or message.get("refusal") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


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


def _extend(whole: Json, delta: Json) -> None:
    for name, value in without_none(delta).items():
        if isinstance(value, dict):
            _extend(whole.setdefault(name, {}), value)
        elif not whole.get(name):
            whole[name] = value
        elif name not in ("role", "id", "type", "name"):  # these are repeated; the rest come in pieces
            whole[name] += value
