"""A stand-in with parts to play: typed replies, verdicts and a coordinator's decisions, in the vendors' own formats."""

import json
import re
import threading
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from lazybridge_worker.testing.standin_dialects import APIS, Completion, read_question

KEY = "stand-in-key"
ROW = re.compile(r"([a-z][\w-]*)#(\d+)")
TOO_LONG = 400, "context_length_exceeded", "The prompt is too long."


def answer(role, row, question):
    match role:
        case "typed_sort":
            return Completion(json.dumps({"row": row[0], "desk": "billing" if int(row[2]) % 2 else "repairs"}), [])
        case "judged_judge":
            return Completion("approved" if "revised" in question.prompt else "rejected: once more", [])
        case "team_coordinator":
            waiting = [member for member in ("writer", "critic") if f"{member}(" not in question.prompt]
            return Completion(
                json.dumps({"next_agent": waiting[0], "prompt": row[0]} if waiting else {"done": True}), []
            )
        case "tools_search" if not question.turn:
            return Completion("", [("call_1", "look_up", {"query": row[0]}), ("call_2", "expert", {"task": row[0]})])
    verb = "revised" if "once more" in question.system else role.partition("_")[2]
    return Completion(f"{verb}({','.join(question.results) or question.prompt})", [])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status, reply = self.server.reply(self.path.partition("?")[0].rpartition("/")[2], body)
        with suppress(ConnectionError):  # the caller was killed
            self.send_response(status)
            is_stream = status == 200 and body.get("stream")
            self.send_header("content-type", "text/event-stream" if is_stream else "application/json")
            self.send_header("content-length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

    def log_message(self, *_):
        pass


class Provider(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url}
        self.env |= {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY}
        self.billed = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def refusal(self, role, row):
        return TOO_LONG if role == "fallback_broken" else None

    def reply(self, api, body):
        question = read_question(body)
        role, row = re.search(r"[a-z]+_[a-z]+", question.system)[0], ROW.search(question.prompt)
        if refusal := self.refusal(role, row):
            status, code, message = refusal
            error = {"type": "invalid_request_error", "code": code, "message": message}
            return status, json.dumps({"type": "error", "error": error}).encode()
        given = answer(role, row, question)
        self.billed.append((row, role, given.text))
        return 200, APIS[api].write(body["model"], given, bool(body.get("stream")))

    def calls(self, case):
        """The case's billed calls and the functions that ran for it, each as `#ROW WHO CHECKSUM`."""
        lines = [line.partition(" ") for line in Path("functions.log").read_text().splitlines()]
        made = [*self.billed, *((ROW.search(text), function, text) for function, _, text in lines)]
        return sorted(
            f"#{row[2]} {who} {zlib.crc32(text.encode()):08x}" for row, who, text in made if row[1] == case.label
        )
