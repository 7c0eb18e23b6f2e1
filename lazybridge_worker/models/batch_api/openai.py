"""OpenAI's batch API: a file is uploaded, a batch is made of it, and its results come as two more files."""

import re
from collections.abc import AsyncIterable, Collection
from contextlib import aclosing
from typing import IO
from urllib.parse import quote

from lazybridge_worker import codec
from lazybridge_worker.errors import StageError
from lazybridge_worker.models import faults
from lazybridge_worker.models.batch_api.base import BatchApi, Download
from lazybridge_worker.models.batch_api.lines import Answer
from lazybridge_worker.models.batch_api.refusals import TOO_LARGE, stops_live_calls_too
from lazybridge_worker.models.batch_api.values import (
    Parcel,
    Progress,
    QueueFull,
    Search,
    SubmissionLimits,
    TooLarge,
    Unbatchable,
)
from lazybridge_worker.models.complaints import Complaint
from lazybridge_worker.models.dialect import Json

LABEL = "lazybridge_submission"
ENDED = ("completed", "failed", "expired", "cancelled")
NEVER_RUN = ("batch_expired", "batch_cancelled")
STATED_LIMIT = re.compile(r"(?i)limit:? (\d[\d,]*)")


class OpenAIBatches(BatchApi):
    limits = SubmissionLimits(lines=50_000, bytes=200_000_000)

    @property
    def _endpoint(self) -> str:
        return f"/v1{self._caller.dialect.path}"

    def _path(self, id: str) -> str:
        return f"/batches/{quote(id, safe='')}"

    async def _write(self, file: IO[bytes], lines: AsyncIterable[tuple[bytes, bytes]]) -> None:
        url = self._endpoint.encode()
        async for id, body in lines:
            file.write(b'{"custom_id":"%b","method":"POST","url":"%b","body":%b}\n' % (id, url, body))

    async def _upload(self, file: IO[bytes], token: str) -> str:
        file.seek(0)
        form = {"body": {"purpose": "batch"}, "files": [("file", (_file_name(token), file))]}
        return str(
            (await self._wire.ask("post", "/files", headers={"Content-Type": "multipart/form-data"}, **form))["id"]
        )

    async def _create(self, parcel: Parcel) -> Json:
        body = {
            "input_file_id": parcel.upload,
            "endpoint": self._endpoint,
            "completion_window": "24h",
            "metadata": {LABEL: parcel.token},
        }
        return await self._wire.ask("post", "/batches", body=body)

    async def _find(self, token: str, line_count: int, age_seconds: float, others: Collection[str]) -> Search:
        async with aclosing(self._wire.pages("/batches", "after", limit=100)) as pages:
            async for batches, now in pages:
                for batch in batches:
                    if (batch.get("metadata") or {}).get(LABEL) == token:
                        return Search(batch["id"])
                # No order is promised, so the older pages are skipped only when the newest are seen to come first.
                times = [batch["created_at"] for batch in batches]
                if times and times == sorted(times, reverse=True) and times[-1] < min(times[0], now - age_seconds):
                    break
        return Search(absent=True)

    def _progress(self, batch: Json) -> Progress:
        answered = _count(batch, "completed")
        is_rejected = batch["status"] == "failed" and not (answered or batch.get("output_file_id"))
        return Progress(batch["status"] in ENDED, answered, self._rejection(batch) if is_rejected else None)

    def _rejection(self, batch: Json) -> StageError:
        complaint = Complaint.read(errors := (batch.get("errors") or {}).get("data") or ["no reason was given"])
        said = f"{self._engine.server} rejected the batch {batch['id']}: {complaint.message}"
        if "token_limit_exceeded" in complaint.codes:
            limit = STATED_LIMIT.search(complaint.message)
            return QueueFull(said, int(limit[1].replace(",", "")) if limit else None)
        if TOO_LARGE.search(" ".join([complaint.message, *complaint.codes])):
            return TooLarge(said)
        fault = faults.from_status(400, codec.dumps(errors), {}, self._caller.model, self._caller.address)
        return fault if stops_live_calls_too(fault) else Unbatchable(said)

    def _is_running(self, batch: Json) -> bool:
        return batch["status"] not in (*ENDED, "cancelling", "finalizing")

    def _downloads(self, batch: Json) -> list[Download]:
        if _count(batch, "completed") and not batch.get("output_file_id"):  # paid for, so not to be taken as missing
            raise self._not_found()
        files = (batch.get("output_file_id"), "completed"), (batch.get("error_file_id"), "failed")
        return [Download(f"{_file_path(id)}/content", _count(batch, kind)) for id, kind in files if id]

    def _answer(self, line: Json) -> Answer:
        if response := line.get("response"):
            body = response["body"]
            return Answer(response["status_code"], body if isinstance(body, dict) else {"error": body})
        error = line["error"]
        return Answer(0, {"why": error["code"]}) if error.get("code") in NEVER_RUN else Answer(200, {"error": error})

    async def _leftovers(self, token: str, id: str | None) -> list[str]:
        batch = await self._batch(id) if id else {}
        files = [batch.get(name) for name in ("input_file_id", "output_file_id", "error_file_id")]
        # A crash may have left an upload whose id was never recorded.
        async for page in self._wire.pages("/files", "after", purpose="batch"):
            files += [file["id"] for file in page.items if file["filename"] == _file_name(token)]
        return [_file_path(file) for file in dict.fromkeys(files) if file]


def _file_name(token: str) -> str:
    return f"lazybridge-{token}.jsonl"


def _file_path(id: str) -> str:
    return f"/files/{quote(id, safe='')}"


def _count(batch: Json, kind: str) -> int:
    return int((batch.get("request_counts") or {}).get(kind) or 0)
