"""How the stand-in provider reads a request and writes its answer in each of the three APIs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lazybridge_worker import codec

Json = dict[str, Any]

INPUT_TOKENS = 100
OUTPUT_TOKENS = 50


@dataclass(slots=True)
class Enquiry:
    system: str = ""
    prompt: str = ""
    files: str = ""  # the prompt's other parts, as JSON
    turn: int = 0  # rounds of tool results since the prompt
    results: list[str] = field(default_factory=list)  # those of the last round
    tools: dict[str, Json] = field(default_factory=dict)  # each one's schema, by name
    schema: Json | None = None  # that which the answer is asked to fit


class Completion(NamedTuple):
    text: str
    calls: list[tuple[str, str, Json]]  # id, tool, arguments
    truncated: bool = False


def _text(content: Any) -> str:
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else content or ""


def _files(content: Any) -> str:
    return "".join(_json_text(part) for part in content if "text" not in part) if isinstance(content, list) else ""


def _results(message: Json) -> list[str]:
    content = message.get("content")
    if message.get("type") == "function_call_output":
        return [_text(message["output"])]
    if message.get("role") == "tool":
        return [_text(content)]
    blocks = content if isinstance(content, list) else ()
    return [_text(block.get("content")) for block in blocks if block.get("type") == "tool_result"]


def read_question(body: Json) -> Enquiry:
    question = Enquiry(_text(body.get("system") or body.get("instructions")))
    messages = body.get("messages") or body["input"]
    in_round = False
    for message in [{"role": "user", "content": messages}] if isinstance(messages, str) else messages:
        if results := _results(message):
            if not in_round:
                question.turn, question.results = question.turn + 1, []
            question.results += results
        elif message.get("role") == "user":
            question.prompt, question.turn = _text(message["content"]), 0
            question.files = _files(message["content"])
        elif message.get("role") in ("system", "developer"):
            question.system = _text(message["content"])
        in_round = bool(results)
    for offered in body.get("tools", ()):
        tool = offered.get("function", offered)
        if (schema := tool.get("parameters", tool.get("input_schema"))) is not None:  # hosted tools have none
            question.tools[tool["name"]] = schema
    match body:
        case (
            {"response_format": {"json_schema": wanted}}
            | {"text": {"format": wanted}}
            | {"output_config": {"format": wanted}}
        ):
            question.schema = wanted.get("schema")
    return question


def _json_text(value: Json) -> str:
    return codec.dumps(value).decode()


def _thirds(text: str) -> list[str]:
    size = len(text) // 3 + 1
    return [text[start : start + size] for start in range(0, len(text), size)]


def _message(model: str, answer: Completion) -> Json:
    uses = [{"type": "tool_use", "id": id, "name": name, "input": arguments} for id, name, arguments in answer.calls]
    return {
        "id": "msg_standin",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": uses or [{"type": "text", "text": answer.text}],
        "stop_reason": "max_tokens" if answer.truncated else "tool_use" if uses else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
    }


def _message_events(message: Json) -> Iterator[Json]:
    so_far: Json = {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 1}}
    yield {"type": "message_start", "message": message | so_far}
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            empty = block | {"text": ""}
            deltas = [{"type": "text_delta", "text": piece} for piece in _thirds(block["text"])]
        else:
            empty = block | {"input": {}}
            pieces = _thirds(_json_text(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": OUTPUT_TOKENS}}
    yield {"type": "message_stop"}


def _response(model: str, answer: Completion) -> Json:
    calls = [
        {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": _json_text(arguments)}
        for id, name, arguments in answer.calls
    ]
    content = [{"type": "output_text", "text": answer.text, "annotations": []}]
    message = {"type": "message", "id": "msg_standin", "role": "assistant", "status": "completed", "content": content}
    return {
        "id": "resp_standin",
        "object": "response",
        "created_at": 0,
        "model": model,
        "status": "incomplete" if answer.truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if answer.truncated else None,
        "output": calls or [message],
        "usage": {
            "input_tokens": INPUT_TOKENS,
            "output_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        },
    }


def _response_events(response: Json) -> Iterator[Json]:
    yield {"type": "response.created", "response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        where = {"item_id": item["id"], "output_index": index, "content_index": 0}
        for piece in _thirds(_text(item.get("content"))):
            yield {"type": "response.output_text.delta", "delta": piece, **where}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response." + response["status"], "response": response}


def _completion(model: str, answer: Completion) -> Json:
    message: Json = {"role": "assistant", "content": answer.text or None}
    if answer.calls:
        message["tool_calls"] = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": _json_text(arguments)}}
            for id, name, arguments in answer.calls
        ]
    reason = "length" if answer.truncated else "tool_calls" if answer.calls else "stop"
    return {
        "id": "chatcmpl-standin",
        "object": "chat.completion",
        "created": 0,
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {
            "prompt_tokens": INPUT_TOKENS,
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        },
    }


def _completion_events(completion: Json) -> Iterator[Json]:
    [choice] = completion["choices"]
    deltas: list[Json] = [{"role": "assistant"}]
    deltas += [{"content": piece} for piece in _thirds(_text(choice["message"]["content"]))]
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        parts = [call | {"function": call["function"] | {"arguments": ""}}]
        parts += [{"function": {"arguments": piece}} for piece in _thirds(call["function"]["arguments"])]
        deltas += [{"tool_calls": [part | {"index": index}]} for part in parts]
    chunk = completion | {"object": "chat.completion.chunk", "usage": None}
    yield from (chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas)
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    yield chunk | {"choices": [], "usage": completion["usage"]}


class Api(NamedTuple):
    whole: Callable[[str, Completion], Json]
    events: Callable[[Json], Iterator[Json]]
    last_line: bytes = b""

    def write(self, model: str, answer: Completion, streamed: bool) -> bytes:
        return self.spell(self.whole(model, answer), streamed)

    def spell(self, reply: Json, streamed: bool) -> bytes:
        return b"".join(map(server_sent, self.events(reply))) + self.last_line if streamed else codec.dumps(reply)


def server_sent(event: Json) -> bytes:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return b"%bdata: %b\n\n" % (name.encode(), codec.dumps(event))


APIS = {  # by the last part of the path
    "messages": Api(_message, _message_events),
    "responses": Api(_response, _response_events),
    "completions": Api(_completion, _completion_events, b"data: [DONE]\n\n"),
}
