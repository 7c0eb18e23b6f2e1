"""OpenAI's files and batches, at the stand-in provider."""

import re
from functools import partial
from itertools import count
from typing import NamedTuple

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
from lazybridge_worker.testing.standin_dialects import INPUT_TOKENS, Json
from lazybridge_worker.testing.standin_http import HttpRequest, Response, error, ok

MAX_LINES, MAX_BYTES = 50_000, 200_000_000
ENDPOINTS = {"/v1/responses": "responses", "/v1/chat/completions": "completions"}
PART = re.compile(rb'name="(\w+)"(?:; filename="([^"]*)")?.*?\r\n\r\n', re.DOTALL)


class HostedFile(NamedTuple):
    about: Json
    content: bytes


class Rejected(Exception):
    """With a code and a message, for a whole file."""


class OpenAI:
    def __init__(self, batches: Batches) -> None:
        self.batches, self._numbers = batches, count(1)
        self.files: dict[str, HostedFile] = {}

    def route(self, asked: HttpRequest) -> Endpoint | None:
        match asked.method, *asked.path.removeprefix("/v1").strip("/").split("/"):
            case "POST", "files":
                return Endpoint("upload", partial(self.upload, asked.body))
            case "GET", "files":
                return Endpoint("list", partial(self.list_files, asked.query))
            case "GET", "files", id, "content":
                return Endpoint("download", partial(self.download, id))
            case "DELETE", "files", id:
                return Endpoint("delete", partial(self.delete, id))
            case "POST", "batches":
                return Endpoint("create", partial(self.create, asked.body))
            case "GET", "batches":
                return Endpoint("list", partial(self.list_batches, asked.query))
            case "GET", "batches", id:
                return Endpoint("poll", partial(self.poll, id))
            case "POST", "batches", id, "cancel":
                return Endpoint("cancel", partial(self.cancel, id))
        return None

    def upload(self, form: bytes) -> Response:
        parts = form.split(b"\r\n" + form[: form.index(b"\r\n")])
        fields = {head[1]: (head[2], part[head.end() :]) for part in parts if (head := PART.search(part, 0, 1000))}
        (name, content), purpose = fields[b"file"], fields[b"purpose"][1]
        if len(content) > (self.batches.behaviour.max_bytes or MAX_BYTES):
            return error(413, "invalid_request_error", "The file is too large.")
        return ok(self._keep(name.decode(), purpose.decode(), content))

    def _keep(self, name: str, purpose: str, content: bytes) -> Json:
        about: Json = {"id": f"file-{next(self._numbers):06}", "object": "file", "filename": name, "purpose": purpose}
        about |= {"bytes": len(content), "created_at": int(self.batches.now()), "status": "processed"}
        self.files[about["id"]] = HostedFile(about, content)
        return about

    def list_files(self, query: dict[str, str]) -> Response:
        files = [file.about for file in reversed(self.files.values())]
        files = [file for file in files if file["purpose"] == query.get("purpose", file["purpose"])]
        return ok(page(files, query.get("after"), int(query.get("limit", 10_000))))

    def download(self, id: str) -> Response:
        return Response(200, self.files[id].content, b"") if id in self.files else not_found()

    def delete(self, id: str) -> Response:
        return ok({"id": id, "object": "file", "deleted": True}) if self.files.pop(id, None) else not_found()

    def create(self, raw: bytes) -> Response:
        asked = codec.loads(raw)
        if self.batches.refusal("responses"):  # the account is empty
            return error(400, "billing_hard_limit_reached", "Billing hard limit has been reached.")
        if asked["input_file_id"] not in self.files or asked["completion_window"] != "24h":
            return invalid("The input file or the completion window is not valid.")
        batch = self.batches.add("batch", ENDPOINTS[asked["endpoint"]], [], **asked)
        try:
            batch.lines = self._validated(batch)
        except Rejected as why:
            problem = {"code": why.args[0], "message": why.args[1], "line": None, "param": None}
            batch.details["errors"] = {"object": "list", "data": [problem]}
            self.batches.end(batch, "failed")
        else:
            self.batches.start(batch, self._write_results)
        return ok(self._shown(batch) | {"status": "validating", "errors": None, "failed_at": None})

    def _validated(self, batch: HostedBatch) -> list[InputLine]:
        behaviour, lines, models = self.batches.behaviour, [], set()
        for text in self.files[batch.details["input_file_id"]].content.removesuffix(b"\n").split(b"\n"):
            try:
                line = codec.loads(text)
                models.add(line["body"]["model"])
                lines.append(InputLine(line["custom_id"], bytes(memoryview(codec.dumps(line["body"])))))
            except (ValueError, LookupError, TypeError):
                raise Rejected("invalid_json_line", "This line is not a request in valid JSON.") from None
            if (line.get("method"), line.get("url")) != ("POST", batch.details["endpoint"]):
                raise Rejected("mismatched_url", "The URL of this request does not match the batch's endpoint.")
        if len(lines) > (most := behaviour.max_lines or MAX_LINES):
            raise Rejected("too_many_requests", f"A batch may hold at most {most} requests.")
        if len({line.id for line in lines}) < len(lines):
            raise Rejected("duplicate_custom_id", "The custom_id for this request is a duplicate of another.")
        if len(models) > 1:
            raise Rejected("mismatched_model", "Each batch must hold requests for a single model.")
        model = batch.details["model"] = models.pop()
        if "unknown" in model or self.batches.is_due("rejected_files"):
            raise Rejected("model_not_found", f"The provided model '{model}' is not supported by the Batch API.")
        waiting = [each for each in self.batches.of("batch") if not each.ending and each.details["model"] == model]
        tokens = (len(lines) + sum(len(each.lines) for each in waiting)) * INPUT_TOKENS
        if tokens > (limit := behaviour.enqueued_tokens or tokens):
            said = f"Enqueued token limit reached for {model} in organization org-1. Limit: {limit:,} enqueued tokens."
            raise Rejected("token_limit_exceeded", f"{said} Please try again once some batches have been completed.")
        return lines

    def _write_results(self, batch: HostedBatch) -> None:
        files: dict[str, list[bytes]] = {"output": [], "error": []}
        never_run = {"code": f"batch_{batch.ending}", "message": "This request was not run before the batch ended."}
        for id, answer in self.batches.in_order(batch):
            start = b'{"id":"batch_req_standin","custom_id":%b,' % codec.dumps(id)
            if answer:
                rest = b'"response":{"status_code":%d,"request_id":"req_standin","body":%b},"error":null}\n'
                files["output" if answer.status == 200 else "error"].append(start + rest % answer[:2])
            else:
                files["error"].append(start + b'"response":null,"error":%b}\n' % codec.dumps(never_run))
        counted = {"output": batch.succeeded, "error": len(files["error"])}
        for kind, lines in files.items():
            if counted[kind]:
                kept = self._keep(f"{batch.id}_{kind}.jsonl", "batch_output", b"".join(lines))
                batch.details[f"{kind}_file_id"] = kept["id"]

    def list_batches(self, query: dict[str, str]) -> Response:
        if (limit := int(query.get("limit", 20))) > 100:
            return invalid("The limit is from 1 to 100.")
        return ok(page(list(map(self._shown, self.batches.listed("batch"))), query.get("after"), limit))

    def poll(self, id: str) -> Response:
        return ok(self._shown(self.batches.all[id])) if id in self.batches.all else not_found()

    def cancel(self, id: str) -> Response:
        if batch := self.batches.all.get(id):
            if batch.ending:
                return error(409, "invalid_request_error", f"Cannot cancel a batch with status '{batch.ending}'.")
            batch.cancelled_at = batch.cancelled_at or self.batches.now()
        return self.poll(id)

    def _shown(self, batch: HostedBatch) -> Json:
        total, completed = len(batch.lines), batch.succeeded
        failed = (total if batch.ending else len(batch.answers)) - completed
        return {
            "id": batch.id,
            "object": "batch",
            "status": batch.ending or ("cancelling" if batch.cancelled_at else "in_progress"),
            "created_at": int(batch.created_at),
            "request_counts": {"total": total, "completed": completed, "failed": failed},
            **dict.fromkeys(["metadata", "errors", "output_file_id", "error_file_id"]),
            **({f"{batch.ending}_at": int(batch.ended_at)} if batch.ended_at else {}),
            **batch.details,
        }
