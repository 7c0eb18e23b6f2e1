"""A stand-in model provider on 127.0.0.1 that counts what it would have billed. No model is behind it.

It speaks Anthropic Messages, OpenAI Responses and chat completions, and answers SYSTEM(PROMPT) for 100 tokens in and
50 out, live or through OpenAI's and Anthropic's batch APIs.
A model with "unknown" in its name does not exist. Marks in a prompt change the answer:

  [[400]]      refuse the request for its content
  [[slow:N]]   take N seconds
  [[cut]]      stop at the token limit
  [[nul]]      answer with a NUL and a lone surrogate in place of the mark
  [[tools:N]]  call every offered tool for N turns, then answer SYSTEM(the last results, joined by commas)
"""

import argparse
import asyncio
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import asdict
from http.client import HTTPConnection
from typing import Any, Self, get_args

import uvloop

from lazybridge_worker import codec
from lazybridge_worker.errors import LazyBridgeError, UsageError
from lazybridge_worker.open_files import allow_many_connections
from lazybridge_worker.testing.standin_batches import MOVES, BatchBehaviour
from lazybridge_worker.testing.standin_dialects import Json
from lazybridge_worker.testing.standin_server import Behaviour, Schemas, Server

HOST = "127.0.0.1"
KEY = "stand-in-key"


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
        first_call_at and last_call_at. A call is repeated if an earlier one had its prompts, files and turn, and
        repeats names the first few. Lines of batches are calls too, and batched counts them. The money is in dollars,
        live_dollars and batch_dollars. files counts those that OpenAI's batch API still keeps."""
        stats: Json = self._ask("stats")
        return stats | {"refused": Counter({int(status): count for status, count in stats["refused"].items()})}

    def requests(self) -> list[Json]:
        """The bodies of the last thousand requests, refused ones included, oldest first."""
        return list(self._ask("requests"))

    def reset(self) -> None:
        """Clear the bill and the batches, and undo `configure`, `configure_batches`, `refuse`, `hang` and `hold`."""
        self._ask("reset")

    def configure(self, **changes: Any) -> None:
        """Change any of latency, rps, window (the seconds after which that quota is renewed), error_rate, cut_rate,
        cost (which each reply then states), account ("good", "empty", "revoked" or "down") and schemas ("ignored",
        "obeyed" or "refused"). With caching=True, a prompt counts a token for every four characters and the vendors'
        prompt caches apply; cache_seconds shortens their entries' lives."""
        checked = asdict(Behaviour(**changes))
        self._ask("configure", codec.dumps({name: checked[name] for name in changes}))

    def refuse(
        self, status: int, body: Any = "", *, containing: str = "", headers: Mapping[str, str] | None = None
    ) -> None:
        """Answer thus to every prompt that holds the text; by default, to all. The body is text, or a JSON value."""
        text = body if isinstance(body, str) else codec.dumps(body).decode()
        self._ask("refuse", codec.dumps([containing, status, text, dict(headers or {})]))

    def hang(self, *, containing: str = "") -> None:
        """Bill every prompt that holds the text, and say nothing; by default, all."""
        self._ask("hang", codec.dumps(containing))

    def recover(self) -> None:
        """Undo `refuse` and `hang`, and answer the requests that were left hanging. The bill is kept."""
        self._ask("recover")

    def configure_batches(self, **changes: Any) -> None:
        """Change the speed, limits and faults of the batch APIs: any of the fields of `BatchBehaviour`."""
        BatchBehaviour(**changes)
        self._ask("configure-batches", codec.dumps(changes))

    def batches(self) -> list[Json]:
        """Every batch that was made, oldest first: its id, api, lines, how many were run, whether it was deleted, and
        its state (running, cancelling, completed, cancelled, expired or failed)."""
        return list(self._ask("all-batches"))

    def hold(self, move: str, *, skip: int = 0) -> None:
        """Leave unanswered the requests to a batch API that reach this move, but for the first `skip`.

        At "creating" the provider has not acted yet; at "created" it has, and has not said so. The same goes for
        uploading, listing, polling, cancelling, downloading and deleting."""
        if move not in (moves := [name for pair in MOVES.values() for name in pair]):
            raise UsageError(f"move is {move!r}. Use one of: {', '.join(moves)}.")
        self._ask("hold", codec.dumps([move, skip]))

    def wait_until_held(self, seconds: float = 30) -> None:
        """Return once a request has reached the move that `hold` named."""
        deadline = time.monotonic() + seconds
        while not self.stats()["held"]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"No request was held within {seconds} s.")
            time.sleep(0.02)

    def release(self, *, drop: bool = False) -> None:
        """Undo `hold`. What was held goes on, even if its sender is dead; with `drop`, it is hung up on instead."""
        self._ask("release", codec.dumps(drop))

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
    parser.add_argument("--schemas", choices=get_args(Schemas), default="ignored", help="obeyed gives valid examples")
    options = vars(parser.parse_args())
    with suppress(KeyboardInterrupt):
        uvloop.run(serve(options.pop("port"), Behaviour(**options)))


if __name__ == "__main__":
    main()
