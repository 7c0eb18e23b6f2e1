"""Anthropic's message batches, at the stand-in provider."""

import re
from datetime import UTC, datetime
from functools import partial

from lazybridge_worker import codec
from lazybridge_worker.testing.standin_batches import (
    Batches,
    Endpoint,
    HostedBatch,
    InputLine,
    invalid,
    not_found,
    page,
)
from lazybridge_worker.testing.standin_dialects import Json
from lazybridge_worker.testing.standin_http import HttpRequest, Response, error, ok

PATH = "/v1/messages/batches"
MAX_LINES, MAX_BYTES = 100_000, 256_000_000
ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
NEVER_RUN = {"cancelled": "canceled", "expired": "expired"}


class Anthropic:
    def __init__(self, batches: Batches) -> None:
        self.batches = batches

    def route(self, asked: HttpRequest) -> Endpoint | None:
        if not asked.path.startswith(PATH):
            return None
        match asked.method, *asked.path.removeprefix(PATH).split("/")[1:]:
            case ("POST",):
                return Endpoint("create", partial(self.create, asked.body))
            case ("GET",):
                return Endpoint("list", partial(self.list_batches, asked.query))
            case "GET", id:
                move, act = "poll", self.poll
            case "GET", id, "results":
                move, act = "download", self.download
            case "POST", id, "cancel":
                move, act = "cancel", self.cancel
            case "DELETE", id:
                move, act = "delete", self.delete
            case _:
                return None
        batch = self.batches.all.get(id)
        return Endpoint(move, lambda: act(batch) if batch and not batch.deleted else not_found())

    def create(self, raw: bytes) -> Response:
        behaviour = self.batches.behaviour
        if refusal := self.batches.refusal("messages"):
            return refusal
        if len(raw) > (behaviour.max_bytes or MAX_BYTES):
            return error(413, "request_too_large", "The request exceeds the maximum size.")
        requests = codec.loads(raw)["requests"]
        lines = [InputLine(each["custom_id"], bytes(memoryview(codec.dumps(each["params"])))) for each in requests]
        if len(lines) > (most := behaviour.max_lines or MAX_LINES):
            return invalid(f"requests: List should have at most {most} items.")
        if not lines or len({line.id for line in lines if ID.fullmatch(line.id)}) < len(lines):
            return invalid(f"requests: each needs a custom_id of its own that matches {ID.pattern}.")
        waiting = sum(len(batch.lines) for batch in self.batches.of("msgbatch") if not batch.ending)
        if waiting + len(lines) > behaviour.queue:
            return error(429, "rate_limit_error", "The queue of batch requests is full.", b"retry-after: 1\r\n")
        self.batches.start(batch := self.batches.add("msgbatch", "messages", lines))
        return self.poll(batch)

    def list_batches(self, query: dict[str, str]) -> Response:
        if (limit := int(query.get("limit", 20))) > 1000:
            return invalid("The limit is from 1 to 1000.")
        return ok(page(list(map(self._shown, self.batches.listed("msgbatch"))), query.get("after_id"), limit))

    def poll(self, batch: HostedBatch) -> Response:
        return ok(self._shown(batch))

    def cancel(self, batch: HostedBatch) -> Response:
        if batch.ending:
            return invalid("The batch has already ended.")
        batch.cancelled_at = batch.cancelled_at or self.batches.now()
        return self.poll(batch)

    def delete(self, batch: HostedBatch) -> Response:
        if not batch.ending:
            return invalid("The batch has not ended. Cancel it first.")
        batch.deleted = True
        return ok({"id": batch.id, "message_batch_id": batch.id, "type": "message_batch_deleted"})

    def download(self, batch: HostedBatch) -> Response:
        def result(answer: Response | None) -> bytes:
            if not answer:
                return codec.dumps({"type": NEVER_RUN[batch.ending]})
            shape = b'{"type":"succeeded","message":%b}' if answer.status == 200 else b'{"type":"errored","error":%b}'
            return shape % answer.body

        if not batch.ending:
            return not_found()
        results, line = self.batches.in_order(batch), b'{"custom_id":%b,"result":%b}\n'
        return Response(200, b"".join(line % (codec.dumps(id), result(answer)) for id, answer in results), b"")

    def _shown(self, batch: HostedBatch) -> Json:
        counts = dict.fromkeys(["processing", "succeeded", "errored", "canceled", "expired"], 0)
        if batch.ending:
            counts |= {"succeeded": batch.succeeded, "errored": len(batch.answers) - batch.succeeded}
        counts[NEVER_RUN.get(batch.ending, "processing")] = len(batch.lines) - sum(counts.values())
        return {
            "id": batch.id,
            "type": "message_batch",
            "processing_status": "ended" if batch.ending else "canceling" if batch.cancelled_at else "in_progress",
            "request_counts": counts,
            "created_at": _time(batch.created_at),
            "expires_at": _time(batch.created_at + self.batches.behaviour.expires_after),
            "cancel_initiated_at": _time(batch.cancelled_at),
            "ended_at": _time(batch.ended_at),
            "archived_at": None,
            "results_url": f"{PATH}/{batch.id}/results" if batch.ending else None,
        }


def _time(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z") if seconds else None
