"""A stand-in model provider on 127.0.0.1 that counts what it would have billed. No model is behind it.

It speaks Anthropic Messages, OpenAI Responses and chat completions, and answers SYSTEM(PROMPT) for 100 tokens in and
50 out. A model with "unknown" in its name does not exist. Marks in a prompt change the answer:

  [[400]]      refuse the request for its content
  [[slow:N]]   take N seconds
  [[cut]]      stop at the token limit
  [[nul]]      answer with a NUL and a lone surrogate in place of the mark
  [[tools:N]]  call every offered tool for N turns, then answer SYSTEM(the last results, joined by commas)
"""

import argparse
import asyncio
import os
import random
import re
import subprocess
import sys
import time
from collections import Counter, deque
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from http.client import HTTPConnection
from typing import Any, Literal, NamedTuple, Self, get_args

import uvloop

from lazybridge_worker import codec
from lazybridge_worker.errors import LazyBridgeError, UsageError
from lazybridge_worker.models.clients import allow_many_connections
from lazybridge_worker.testing.standin_dialects import APIS, Answer, Json, Question, read_question

Account = Literal["good", "empty", "revoked", "down"]

HOST = "127.0.0.1"
KEY = "stand-in-key"
CONTENT_LENGTH = re.compile(rb"(?im)^content-length:\s*(\d+)")
SLOW_MARK = re.compile(r"\[\[slow:(\d*\.?\d+)]]")
TOOLS_MARK = re.compile(r"\[\[tools:(\d+)]]")


@dataclass(frozen=True)
class Behaviour:
    latency: float = 0  # seconds a reply takes
    rps: float = 0  # requests a second before a 429; 0 is no limit
    error_rate: float = 0  # the share of requests answered 500, unbilled
    cut_rate: float = 0  # the share of billed replies that never arrive whole
    account: Account = "good"

    def __post_init__(self) -> None:
        if self.account not in get_args(Account):
            raise UsageError(f"account is {self.account!r}. Use one of: {', '.join(get_args(Account))}.")


class Response(NamedTuple):
    data: bytes
    hang_up: bool = False


def _http(status: int, body: bytes, headers: bytes = b"content-type: application/json\r\n") -> bytes:
    return b"HTTP/1.1 %d Stand-in\r\n%bcontent-length: %d\r\n\r\n%b" % (status, headers, len(body), body)


def _answer(question: Question) -> Answer:
    prompt, truncated = question.prompt, "[[cut]]" in question.prompt
    if question.tools and (mark := TOOLS_MARK.search(prompt)):
        if question.turn < int(mark[1]):
            calls = [
                (f"call_{question.turn}_{position}", name, _arguments(schema, prompt.replace(mark[0], "")))
                for position, (name, schema) in enumerate(question.tools.items())
            ]
            return Answer("", calls, truncated)
        prompt = ",".join(question.results)
    prompt = prompt.replace("[[nul]]", "\0\ud83d")
    return Answer(f"{question.system}({prompt})", [], truncated)


def _arguments(schema: Json, text: str) -> Json:
    return {name: text for name, rule in schema.get("properties", {}).items() if rule.get("type") == "string"}


class Server:
    def __init__(self, behaviour: Behaviour) -> None:
        self.initial = behaviour
        self.in_flight = 0
        self.reset()

    def reset(self) -> None:
        self.behaviour = self.initial
        self.calls = self.peak_in_flight = 0
        self.first_call_at: float | None = None
        self.last_call_at: float | None = None
        self.questions: set[int] = set()
        self.refused: Counter[str] = Counter()
        self.bodies: deque[bytes] = deque(maxlen=1000)
        self.chance = random.Random(1)
        self.booked_until = 0.0

    def stats(self) -> Json:
        counts = ("calls", "refused", "in_flight", "peak_in_flight", "first_call_at", "last_call_at")
        return {name: getattr(self, name) for name in counts} | {"repeated": self.calls - len(self.questions)}

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = CONTENT_LENGTH.search(head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                action = head.split(maxsplit=2)[1].decode().partition("?")[0].rpartition("/")[2]
                try:
                    response = await self.call(action, body) if action in APIS else self.control(action, body)
                except (ValueError, LookupError, TypeError, AttributeError) as error:
                    response = self.refuse(400, "invalid_request_error", f"The request is malformed: {error!r}")
                if writer.is_closing():
                    return
                writer.write(response.data)
                if response.hang_up:
                    return

    def control(self, action: str, body: bytes) -> Response:
        if action == "requests":
            return Response(_http(200, codec.dumps([codec.loads(body) for body in self.bodies])))
        if action == "reset":
            self.reset()
        elif action == "configure":
            self.behaviour = replace(self.behaviour, **codec.loads(body))
        elif action != "stats":
            return self.refuse(404, "not_found_error", "The stand-in has no such path.")
        return Response(_http(200, codec.dumps(self.stats())))

    async def call(self, api: str, raw: bytes) -> Response:
        body = codec.loads(raw)
        self.bodies.append(raw)
        question = read_question(body)
        if refusal := self.refusal(api, body["model"], question.prompt):
            return refusal
        await self.bill_and_wait(question)
        streamed = bool(body.get("stream"))
        reply = APIS[api].write(body["model"], _answer(question), streamed)
        data = _http(200, reply, b"content-type: text/event-stream\r\n") if streamed else _http(200, reply)
        if self.chance.random() < self.behaviour.cut_rate:
            return Response(self.chance.choice([b"", data[: -len(reply) // 2]]), hang_up=True)
        return Response(data)

    async def bill_and_wait(self, question: Question) -> None:
        self.calls += 1
        self.questions.add(hash((question.system, question.prompt, question.turn)))
        self.last_call_at = time.time()
        self.first_call_at = self.first_call_at or self.last_call_at
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        mark = SLOW_MARK.search(question.prompt)
        if seconds := float(mark[1]) if mark else self.behaviour.latency:
            await asyncio.sleep(seconds)
        self.in_flight -= 1

    def refusal(self, api: str, model: str, prompt: str) -> Response | None:
        match self.behaviour.account:
            case "down":
                return self.refuse(503, "api_error", "The stand-in is down.")
            case "revoked":
                return self.refuse(401, "authentication_error", "This API key was revoked.")
            case "empty" if api == "messages":
                return self.refuse(400, "invalid_request_error", "Your credit balance is too low to use this API.")
            case "empty":
                return self.refuse(429, "insufficient_quota", "This account has used up its quota.")
        if "unknown" in model:
            return self.refuse(404, "not_found_error", f"The model {model} does not exist.")
        if "[[400]]" in prompt:
            return self.refuse(400, "invalid_request_error", "The prompt is too long.")
        if self.over_rate():
            return self.refuse(429, "rate_limit_error", "Too many requests.", b"retry-after: 1\r\n")
        if self.chance.random() < self.behaviour.error_rate:
            return self.refuse(500, "api_error", "The stand-in failed on purpose.")
        return None

    def over_rate(self) -> bool:
        """Each request books 1/rps of a second, up to a second ahead: that is the burst allowed."""
        if not self.behaviour.rps:
            return False
        now, share = time.monotonic(), 1 / self.behaviour.rps
        if self.booked_until - now > max(0, 1 - share):
            return True
        self.booked_until = max(self.booked_until, now) + share
        return False

    def refuse(self, status: int, kind: str, message: str, headers: bytes = b"") -> Response:
        self.refused[str(status)] += 1
        body = codec.dumps({"type": "error", "error": {"type": kind, "code": kind, "message": message}})
        return Response(_http(status, body, b"content-type: application/json\r\n" + headers))


class StandIn:
    """Runs the stand-in as a child process for the length of a `with` block."""

    def __init__(self, latency: float = 0, rps: float = 0, error_rate: float = 0, cut_rate: float = 0) -> None:
        self._options = [f"--latency={latency}", f"--rps={rps}", f"--error-rate={error_rate}", f"--cut-rate={cut_rate}"]

    def __enter__(self) -> Self:
        command = [sys.executable, "-c", "from lazybridge_worker.testing.standin import main; main()", *self._options]
        # In its own process group, it goes on answering the calls in flight after a Ctrl-C.
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
        assert self._process.stdout
        with self._process.stdout as output:
            self.url: str = output.readline().strip()
        if not self.url:
            raise LazyBridgeError(f"The stand-in ended with status {self._process.wait()}. Its error is above.")
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    @property
    def env(self) -> dict[str, str]:
        """The variables that send OpenAI's and Anthropic's models here."""
        urls = {"OPENAI_BASE_URL": f"{self.url}/v1", "ANTHROPIC_BASE_URL": self.url}
        return urls | {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY}

    def stats(self) -> Json:
        """The bill: calls, repeated, refused (a Counter by status), in_flight, peak_in_flight, and as Unix times,
        first_call_at and last_call_at. A call is repeated if an earlier one had its system prompt, prompt and turn."""
        stats: Json = self._ask("stats")
        return stats | {"refused": Counter({int(status): count for status, count in stats["refused"].items()})}

    def requests(self) -> list[Json]:
        """The bodies of the last thousand requests, refused ones included, oldest first."""
        return list(self._ask("requests"))

    def reset(self) -> None:
        """Clear the bill and undo `configure`."""
        self._ask("reset")

    def configure(self, **changes: Any) -> None:
        """Change any of latency, rps, error_rate, cut_rate and account ("good", "empty", "revoked" or "down")."""
        checked = asdict(Behaviour(**changes))
        self._ask("configure", codec.dumps({name: checked[name] for name in changes}))

    def _ask(self, action: str, body: bytes = b"") -> Any:
        with closing(HTTPConnection(self.url.removeprefix("http://"), timeout=30)) as connection:
            connection.request("POST", f"/{action}", body)
            return codec.loads(connection.getresponse().read())


async def serve(port: int, behaviour: Behaviour) -> None:
    parent = os.getppid()
    allow_many_connections()
    listener = await asyncio.start_server(Server(behaviour).converse, HOST, port, backlog=8192)
    print(f"http://{HOST}:{listener.sockets[0].getsockname()[1]}", flush=True)
    while os.getppid() == parent:
        await asyncio.sleep(0.2)
    os._exit(0)  # cancelling the calls in flight would print a traceback for each


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, default=0, help="0 picks a free one")
    parser.add_argument("--latency", type=float, default=0, help="seconds before each reply")
    parser.add_argument("--rps", type=float, default=0, help="answer 429 above this many requests a second")
    parser.add_argument("--error-rate", type=float, default=0, help="answer 500 to this share of requests")
    parser.add_argument("--cut-rate", type=float, default=0, help="bill, then hang up on, this share of requests")
    options = vars(parser.parse_args())
    with suppress(KeyboardInterrupt):
        uvloop.run(serve(options.pop("port"), Behaviour(**options)))


if __name__ == "__main__":
    main()
