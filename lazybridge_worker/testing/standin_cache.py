"""The stand-in provider's prompt caches, by the vendors' published rules. It shares no code with what it checks."""

import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from lazybridge_worker import codec
from lazybridge_worker.testing.standin_dialects import Json

CHARACTERS_PER_TOKEN = 4
FILE_TOKENS = 1500
MOST_MARKS = 4
LOOK_BACK = 20  # blocks before a mark at which Claude also looks for an entry
FREE_STEP = 128 * CHARACTERS_PER_TOKEN  # earlier GPT models cache in such steps
PAYS_FOR_WRITES = re.compile(r"gpt-(5\.[6-9]|[6-9])")
CLAUDE_MINIMUMS = {"haiku-4": 4096, "opus-4-[56]": 4096, "opus-4-7": 2048, "sonnet-(4|5$)|opus-4": 1024, "": 512}
READ_SHARES = {"gpt-4o": 0.5, "claude-opus-5-6": 0.05, "": 0.1}
MARKS = ("cache_control", "prompt_cache_breakpoint")
FILES = ("image", "document", "image_url", "file", "input_image", "input_file")


class Stop(NamedTuple):
    """The end of a block, and so of a prefix."""

    name: int
    tokens: int  # from the start
    mark: Json | None


def objection(body: Json) -> str | None:
    """Why a vendor would refuse the request's caching."""
    model, blocks = body["model"], [block for _, block in _blocks(body)]
    taken = ["cache_control"] if "claude" in model else ["prompt_cache_breakpoint", "prompt_cache_options"]
    for name in (*MARKS, "prompt_cache_options"):
        is_known = name in taken and ("claude" in model or PAYS_FOR_WRITES.search(model))
        if not is_known and any(name in each for each in (body, *blocks)):
            return f"Unknown parameter: '{name}'."
    if sum(any(name in each for name in MARKS) for each in (body, *blocks)) > MOST_MARKS:
        return f"At most {MOST_MARKS} blocks may be marked."
    if "claude" in model and any(not block.get("text", "x").strip() for block in blocks):
        return "Text blocks must contain text that is not white space."
    return None


def surcharge(model: str, usage: Json) -> float:
    """What the cache adds to the usage's input tokens, or takes off, in tokens at the full price."""
    read_share = next(share for name, share in READ_SHARES.items() if name in model)
    if writes := usage.get("cache_creation"):  # Anthropic counts these apart from the input
        written = 1.25 * writes["ephemeral_5m_input_tokens"] + 2 * writes["ephemeral_1h_input_tokens"]
        return float(written + read_share * usage["cache_read_input_tokens"])
    details = usage.get("input_tokens_details") or usage.get("prompt_tokens_details") or {}
    return float(0.25 * details.get("cache_write_tokens", 0) - (1 - read_share) * details.get("cached_tokens", 0))


class PromptCache:
    def __init__(self) -> None:
        self._until: dict[int, float] = {}
        self.tokens = {"cache_read_tokens": 0, "cache_write_tokens": 0, "cache_writes": 0}

    def count(self, api: str, body: Json, usage: Json, is_readable: bool) -> None:
        """Put the request's true length into its usage, with what it reads and writes."""
        model, stops = body["model"], _stops(body)
        marked, now = _marked(body, stops), time.monotonic()
        if "claude" in model:
            looked_at = [stops[near] for place in marked for near in range(max(0, place - LOOK_BACK), place + 1)]
        else:
            looked_at = [stops[place] for place in marked] if _is_explicit(body) else stops
        hits = [stop.tokens for stop in looked_at if is_readable and self._until.get(stop.name, 0) > now]
        total, read = stops[-1].tokens, max(hits, default=0)
        is_paid = "claude" in model or PAYS_FOR_WRITES.search(model)
        written = max(0, stops[marked[-1]].tokens - read) if marked and is_paid else 0
        self.tokens["cache_read_tokens"] += read
        self.tokens["cache_write_tokens"] += written
        self.tokens["cache_writes"] += written > 0
        if api == "messages":
            hour = written if written and (stops[marked[-1]].mark or {}).get("ttl") == "1h" else 0
            usage |= {"input_tokens": total - read - written, "cache_read_input_tokens": read}
            usage["cache_creation_input_tokens"] = written
            usage["cache_creation"] = {"ephemeral_1h_input_tokens": hour, "ephemeral_5m_input_tokens": written - hour}
        else:
            name = "input_tokens" if api == "responses" else "prompt_tokens"
            usage["total_tokens"] += total - usage[name]
            usage |= {name: total, f"{name}_details": {"cached_tokens": read, "cache_write_tokens": written}}

    def begin_reply(self, body: Json, seconds: float | None) -> None:
        """Only now can others read what the request wrote. What it read lasts anew."""
        stops = _stops(body)
        for place in _marked(body, stops):
            usual = 3600 if (stops[place].mark or {}).get("ttl") == "1h" else 300 if "claude" in body["model"] else 1800
            self._until[stops[place].name] = time.monotonic() + (usual if seconds is None else seconds)


def _is_explicit(body: Json) -> bool:
    return bool(body.get("prompt_cache_options", {}).get("mode") == "explicit")


def _marked(body: Json, stops: list[Stop]) -> list[int]:
    """The places of the prefixes that the request caches. One that is too short is silently left out."""
    model, places = body["model"], {place for place, stop in enumerate(stops) if stop.mark}
    if "claude" in model:
        minimum = next(least for name, least in CLAUDE_MINIMUMS.items() if re.search(name, model))
        places |= {len(stops) - 1} if body.get("cache_control") else set()
    elif PAYS_FOR_WRITES.search(model):
        minimum, places = 1024, places if _is_explicit(body) else places | {len(stops) - 1}
    else:
        minimum, places = 1024, set(range(len(stops)) if "gpt" in model else ())
    return sorted(place for place in places if stops[place].tokens >= minimum)


def _stops(body: Json) -> list[Stop]:
    model, stops, length = body["model"], [], 0
    name = hash(codec.dumps([model, *map(body.get, ("output_config", "text", "response_format"))]))
    in_steps = "claude" not in model and not PAYS_FOR_WRITES.search(model)
    for role, block in _blocks(body):
        seen = {field: value for field, value in block.items() if field not in MARKS}
        text = block["text"] if isinstance(block.get("text"), str) else codec.dumps(seen).decode()
        mark = next(filter(None, map(block.get, MARKS)), None)
        if block.get("type") in FILES:
            text = str(hash(text)).ljust(FILE_TOKENS * CHARACTERS_PER_TOKEN)
        for piece in [text[at : at + FREE_STEP] for at in range(0, len(text), FREE_STEP)] if in_steps else [text]:
            name, length = hash((name, role, piece)), length + len(piece)
            stops.append(Stop(name, -(-length // CHARACTERS_PER_TOKEN), mark))
    return stops


def _blocks(body: Json) -> Iterator[tuple[str, Json]]:
    yield from (("tool", tool) for tool in body.get("tools", ()))
    messages = body.get("messages") or body["input"]
    system: Json = {"role": "developer", "content": body.get("system") or body.get("instructions") or []}
    for message in system, *([{"role": "user", "content": messages}] if isinstance(messages, str) else messages):
        role, content = message.get("role", ""), message.get("content", message.get("output"))
        if message.get("tool_calls") or content is None:
            yield role, {"call": message}
        else:
            yield from ((role, block) for block in ([{"text": content}] if isinstance(content, str) else content))
