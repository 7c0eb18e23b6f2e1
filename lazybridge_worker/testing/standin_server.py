"""The stand-in provider's own process: what it answers, refuses and bills."""

import asyncio
import random
import re
import time
from collections import Counter, deque
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, get_args

from lazybridge_worker import codec
from lazybridge_worker.errors import UsageError
from lazybridge_worker.testing.standin_anthropic import Anthropic
from lazybridge_worker.testing.standin_batches import Batches, Hold, invalid
from lazybridge_worker.testing.standin_bill import Ledger
from lazybridge_worker.testing.standin_cache import PromptCache, objection
from lazybridge_worker.testing.standin_dialects import APIS, Completion, Enquiry, Json, read_question
from lazybridge_worker.testing.standin_http import JSON, HttpRequest, Response, error, ok
from lazybridge_worker.testing.standin_openai import OpenAI

Account = Literal["good", "empty", "revoked", "down"]
Schemas = Literal["ignored", "obeyed", "refused"]

DEEPEST = 4  # where an example of a recursive schema ends
ONLY_LIVE = ("stream", "speed", "fallbacks")  # a batch refuses a line that has one
MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
EVENTS = b"content-type: text/event-stream\r\n"
SLOW_MARK = re.compile(r"\[\[slow:(\d*\.?\d+)]]")
TOOLS_MARK = re.compile(r"\[\[tools:(\d+)]]")


@dataclass(frozen=True)
class Behaviour:
    latency: float = 0  # seconds a reply takes
    rps: float = 0  # requests a second before a 429; 0 is no limit
    window: float = 0  # seconds. If set, `rps` is a quota that is renewed so often.
    error_rate: float = 0  # the share of requests answered 500, unbilled
    cut_rate: float = 0  # the share of billed replies that never arrive whole
    account: Account = "good"
    cost: float | None = None  # US dollars, which each reply then states
    schemas: Schemas = "ignored"  # what becomes of a request for structured output
    caching: bool = False  # count each prompt's true length, and keep the vendors' prompt caches
    cache_seconds: float | None = None  # that an entry lasts, in place of the vendor's time

    def __post_init__(self) -> None:
        for name, choices in (("account", get_args(Account)), ("schemas", get_args(Schemas))):
            if getattr(self, name) not in choices:
                raise UsageError(f"{name} is {getattr(self, name)!r}. Use one of: {', '.join(choices)}.")


class Rule(NamedTuple):
    """Refuses the requests whose prompt holds some text."""

    containing: str
    status: int
    body: str
    headers: dict[str, str]


def _answer(question: Enquiry, behaviour: Behaviour) -> Completion:
    prompt, truncated = question.prompt, "[[cut]]" in question.prompt
    if question.tools and (mark := TOOLS_MARK.search(prompt)):
        if question.turn < int(mark[1]):
            calls = [
                (f"call_{question.turn}_{position}", name, _arguments(schema, prompt.replace(mark[0], "")))
                for position, (name, schema) in enumerate(question.tools.items())
            ]
            return Completion("", calls, truncated)
        prompt = ",".join(question.results)
    prompt = prompt.replace("[[nul]]", "\0\ud83d")
    if question.schema and behaviour.schemas == "obeyed":
        return Completion(codec.dumps(_example(question.schema, question.schema, prompt)).decode(), [], truncated)
    return Completion(f"{question.system}({prompt})", [], truncated)


def _example(rule: Json, schema: Json, text: str, depth: int = 0) -> Any:
    """A value that fits: the text for a string, the first of any choices, and one item for a list."""
    match rule:
        case {"$ref": reference}:
            return _example(schema["$defs"][reference.rpartition("/")[2]], schema, text, depth + 1)
        case {"anyOf": choices}:
            return _example(choices[0 if depth < DEEPEST else -1], schema, text, depth)
        case {"enum": [first, *_]}:
            return first
        case {"properties": fields}:
            return {name: _example(field, schema, text, depth) for name, field in fields.items()}
        case {"items": item}:
            return [_example(item, schema, text, depth)] if depth < DEEPEST else []
    return {"string": text, "boolean": True, "null": None}.get(rule["type"], rule.get("minimum", 1))


def _arguments(schema: Json, text: str) -> Json:
    return {name: text for name, rule in schema.get("properties", {}).items() if rule.get("type") == "string"}


class Server:
    def __init__(self, behaviour: Behaviour) -> None:
        self.initial = behaviour
        self.in_flight = 0
        self.batches = Batches(self.answer_line, self.account_refusal)
        self.reset()

    def reset(self) -> None:
        self.behaviour = self.initial
        self.bill, self.peak_in_flight = Ledger(), 0
        self.cache = PromptCache()
        self.batches.stop()
        self.batches = Batches(self.answer_line, self.account_refusal)
        self.openai, self.anthropic = OpenAI(self.batches), Anthropic(self.batches)
        self.first_call_at: float | None = None
        self.last_call_at: float | None = None
        self.refused: Counter[str] = Counter()
        self.bodies: deque[bytes] = deque(maxlen=1000)
        self.chance = random.Random(1)
        self.booked_until = 0.0
        self.rules: list[Rule] = []
        self.hanging: list[str] = []

    def stats(self) -> Json:
        counts = ("refused", "in_flight", "peak_in_flight", "first_call_at", "last_call_at")
        left = {"files": len(self.openai.files), "held": self.batches.hold.held}
        return {name: getattr(self, name) for name in counts} | left | self.bill.stats() | self.cache.tokens

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                try:
                    response = await self.respond(await HttpRequest.read(reader))
                except MALFORMED as problem:
                    response = self.refuse(400, "invalid_request_error", f"The request is malformed: {problem!r}")
                if writer.is_closing():
                    return
                writer.write(response.data)
                if response.cut_at is not None:
                    return

    async def respond(self, asked: HttpRequest) -> Response:
        action = asked.path.rpartition("/")[2]
        if action in APIS:
            return await self.call(action, asked.body)
        route = self.anthropic.route(asked) or self.openai.route(asked)
        if not (route and self.batches.behaviour.offered):
            return self.control(action, asked.body)
        if self.behaviour.account != "empty" and (refusal := self.account_refusal("")):
            return refusal  # what is paid for can be collected from an empty account
        return await self.batches.serve(route)

    def control(self, action: str, body: bytes) -> Response:
        match action:
            case "requests":
                return ok([codec.loads(body) for body in self.bodies])
            case "all-batches":
                return ok([batch.summary() for batch in self.batches.all.values()])
            case "reset":
                self.reset()
            case "configure":
                self.behaviour = replace(self.behaviour, **codec.loads(body))
            case "configure-batches":
                self.batches.configure(**codec.loads(body))
            case "refuse":
                self.rules.append(Rule(*codec.loads(body)))
            case "hang":
                self.hanging.append(codec.loads(body))
            case "recover":
                self.rules, self.hanging = [], []
            case "hold":
                self.batches.release(drop=False)
                self.batches.hold = Hold(*codec.loads(body))
            case "release":
                self.batches.release(codec.loads(body))
            case _ if action != "stats":
                return self.refuse(404, "not_found_error", "The stand-in has no such path.")
        return ok(self.stats())

    async def call(self, api: str, raw: bytes) -> Response:
        body = codec.loads(raw)
        self.bodies.append(raw)
        question = read_question(body)
        if refusal := self.refusal(api, body["model"], question) or self.passing_refusal():
            return refusal
        if self.behaviour.caching and (reason := objection(body)):
            return self.refuse(400, "invalid_request_error", reason)
        reply = self.billed_reply(api, body, question, batched=False)
        await self.wait(question)
        if self.behaviour.caching:
            self.cache.begin_reply(body, self.behaviour.cache_seconds)
        streamed = bool(body.get("stream"))
        response = Response(200, APIS[api].spell(reply, streamed), EVENTS if streamed else JSON)
        if self.chance.random() < self.behaviour.cut_rate:
            return response._replace(cut_at=self.chance.choice([0, -len(response.body) // 2]))
        return response

    def answer_line(self, api: str, raw: bytes, has_credit: bool) -> Response:
        """One line of a batch. It takes no time, and no rate limit applies."""
        body = codec.loads(raw)
        self.bodies.append(raw)
        if refused := next(filter(body.get, ONLY_LIVE), None):
            return invalid(f"{refused}: not supported in a batch.")
        try:
            question = read_question(body)
            refusal = self.refusal(api, body["model"], question) if has_credit else self.no_credit(api)
        except MALFORMED as problem:
            return invalid(f"The request is malformed: {problem!r}")
        if refusal:
            return refusal if refusal.body.startswith(b"{") else error(refusal.status, "error", refusal.body.decode())
        reply = self.billed_reply(api, body, question, batched=True)
        if api == "messages":
            reply["usage"]["service_tier"] = "batch"
        return Response(200, bytes(memoryview(codec.dumps(reply))))  # orjson's own buffer is many times larger

    def billed_reply(self, api: str, body: Json, question: Enquiry, batched: bool) -> Json:
        reply = APIS[api].whole(body["model"], _answer(question, self.behaviour))
        if self.behaviour.caching:  # hits in a batch are best effort, so here there are none
            self.cache.count(api, body, reply["usage"], is_readable=not batched)
        if self.behaviour.cost is not None and not batched:
            reply["usage"]["cost"] = self.behaviour.cost
        self.bill.charge(body["model"], question, reply["usage"], batched)
        self.last_call_at = time.time()
        self.first_call_at = self.first_call_at or self.last_call_at
        return reply

    async def wait(self, question: Enquiry) -> None:
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        mark = SLOW_MARK.search(question.prompt)
        if seconds := float(mark[1]) if mark else self.behaviour.latency:
            await asyncio.sleep(seconds)
        while any(text in question.prompt for text in self.hanging):
            await asyncio.sleep(0.05)
        self.in_flight -= 1

    def refusal(self, api: str, model: str, question: Enquiry) -> Response | None:
        prompt = question.prompt
        if rule := next((rule for rule in self.rules if rule.containing in prompt), None):
            self.refused[str(rule.status)] += 1
            headers = "".join(f"{name}: {value}\r\n" for name, value in rule.headers.items())
            return Response(rule.status, rule.body.encode(), headers.encode())
        if refusal := self.account_refusal(api):
            return refusal
        if "unknown" in model:
            return self.refuse(404, "not_found_error", f"The model {model} does not exist.")
        if "[[400]]" in prompt:
            return self.refuse(400, "invalid_request_error", "The prompt is too long.")
        if question.schema and self.behaviour.schemas == "refused":
            return self.refuse(400, "invalid_request_error", "This kind of reply is not offered here.")
        return None

    def account_refusal(self, api: str) -> Response | None:
        match self.behaviour.account:
            case "down":
                return self.refuse(503, "api_error", "The stand-in is down.")
            case "revoked":
                return self.refuse(401, "authentication_error", "This API key was revoked.")
            case "empty":
                return self.no_credit(api)
        return None

    def no_credit(self, api: str) -> Response:
        if api == "messages":
            return self.refuse(400, "invalid_request_error", "Your credit balance is too low to use this API.")
        return self.refuse(429, "insufficient_quota", "This account has used up its quota.")

    def passing_refusal(self) -> Response | None:
        if self.over_rate():
            return self.refuse(429, "rate_limit_error", "Too many requests.", b"retry-after: 1\r\n")
        if self.chance.random() < self.behaviour.error_rate:
            return self.refuse(500, "api_error", "The stand-in failed on purpose.")
        return None

    def over_rate(self) -> bool:
        """Each request books 1/rps of a second, up to a second ahead or to its window's end."""
        if not self.behaviour.rps:
            return False
        now, share = time.monotonic(), 1 / self.behaviour.rps
        ahead = max(0, 1 - share)
        if window := self.behaviour.window:
            now, ahead = now - now % window, window - share / 2
        if self.booked_until - now > ahead:
            return True
        self.booked_until = max(self.booked_until, now) + share
        return False

    def refuse(self, status: int, kind: str, message: str, headers: bytes = b"") -> Response:
        self.refused[str(status)] += 1
        return error(status, kind, message, headers)
