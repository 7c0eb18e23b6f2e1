"""Anthropic's batch API: the lines go in one request, and a batch has no label but its lines' ids."""

from collections.abc import AsyncIterable, Collection
from contextlib import aclosing
from datetime import datetime
from typing import IO
from urllib.parse import quote

from lazybridge_worker import codec
from lazybridge_worker.models.batch_api.base import BatchApi, Download
from lazybridge_worker.models.batch_api.lines import Answer, LineId
from lazybridge_worker.models.batch_api.values import Parcel, Progress, Search, SubmissionLimits
from lazybridge_worker.models.batch_api.wire import Refused
from lazybridge_worker.models.dialect import Json

BATCHES = "/v1/messages/batches"
STATUSES = {  # that a live call gets with each kind of error
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "overloaded_error": 529,
}


class AnthropicBatches(BatchApi):
    limits = SubmissionLimits(lines=100_000, bytes=256_000_000)

    def _path(self, id: str) -> str:
        return f"{BATCHES}/{quote(id, safe='')}"

    async def _write(self, file: IO[bytes], lines: AsyncIterable[tuple[bytes, bytes]]) -> None:
        file.write(b'{"requests":[')
        comma = b""
        async for id, body in lines:
            file.write(b'%b{"custom_id":"%b","params":%b}' % (comma, id, body))
            comma = b","
        file.write(b"]}")

    async def _create(self, parcel: Parcel) -> Json:
        return await self._wire.send_file(BATCHES, parcel.file)

    async def _find(self, token: str, line_count: int, age_seconds: float, others: Collection[str]) -> Search:
        """Any batch of the right age and size may be it, or a stranger's. Only its results tell, once it has ended."""
        in_doubt = False
        async with aclosing(self._wire.pages(BATCHES, "after_id", limit=1000)) as pages:
            async for batches, now in pages:
                recent = [batch for batch in batches if now - _created_at(batch) <= age_seconds]
                for batch in recent:
                    if batch["id"] not in others and _size(batch) == line_count:
                        owner = await self._token_of(batch)
                        if owner == token:
                            return Search(batch["id"])
                        in_doubt |= owner is None
                if len(recent) < len(batches):  # the newest come first
                    break
        return Search(absent=not in_doubt)

    async def _token_of(self, batch: Json) -> str | None:
        if not self._progress(batch).ended:
            return None
        try:
            async with aclosing(self._wire.lines(self._downloads(batch)[0].path)) as lines:
                return LineId.read(codec.loads(await anext(lines))).token
        except Refused as refused:
            if refused.status != 404:
                raise
            return None

    def _progress(self, batch: Json) -> Progress:
        return Progress(batch["processing_status"] == "ended", batch["request_counts"]["succeeded"])

    def _is_running(self, batch: Json) -> bool:
        return batch["processing_status"] not in ("canceling", "ended")

    def _downloads(self, batch: Json) -> list[Download]:
        """Not by its `results_url`, which could take the key to another host."""
        return [Download(f"{self._path(batch['id'])}/results", _size(batch))]

    def _answer(self, line: Json) -> Answer:
        result = line["result"]
        if result["type"] == "succeeded":
            return Answer(200, result["message"])
        if result["type"] == "errored":
            return Answer(STATUSES.get(result["error"]["error"]["type"], 500), result["error"])
        return Answer(0, {"why": result["type"]})  # only successes are billed

    async def _leftovers(self, token: str, id: str | None) -> list[str]:
        return [self._path(id)] if id else []


def _size(batch: Json) -> int:
    return sum(batch["request_counts"].values())


def _created_at(batch: Json) -> float:
    return datetime.fromisoformat(batch["created_at"]).timestamp()
