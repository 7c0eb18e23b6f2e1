"""What the two batch APIs have in common."""

import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Collection, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import replace
from typing import IO, ClassVar, NamedTuple

from lazybridge_worker import codec
from lazybridge_worker.errors import AccountFault, PassingFault, StageError
from lazybridge_worker.flow.reasoning import without_reasoning
from lazybridge_worker.flow.values import FREE, Usage
from lazybridge_worker.models import faults
from lazybridge_worker.models.base import Reply, Request
from lazybridge_worker.models.batch_api.values import (
    LONGEST_KEY,
    Charge,
    Limits,
    Line,
    MayExist,
    NotFound,
    Parcel,
    Progress,
    Result,
    SchemaRefused,
    Search,
    TooLarge,
    Unanswered,
    Unbatchable,
    lag_seconds,
)
from lazybridge_worker.models.batch_api.wire import Refused, Wire
from lazybridge_worker.models.batch_api.withholding import restored, withheld
from lazybridge_worker.models.calls import MISSHAPEN
from lazybridge_worker.models.clients import encode
from lazybridge_worker.models.dialect import Json
from lazybridge_worker.models.engine import LLMEngine
from lazybridge_worker.models.providers import public_url
from lazybridge_worker.models.schemas import Strict
from lazybridge_worker.settings import redact

PLAIN, STRICT, WRAPPED = "p", "s", "w"  # a line's forms
KEY = re.compile(rf"[A-Za-z0-9_-]{{1,{LONGEST_KEY}}}")
ONLY_LIVE = {"stream", "stream_options", "background", "background_options", "service_tier", "speed"}
TOO_LARGE = re.compile(r"(?i)too (large|many|long)|exceeds? the (maximum|limit)|at most \d|(size|request)_limit")
CLOCK_MARGIN_SECONDS = 60
DOWNLOADS = 4


class Download(NamedTuple):
    path: str
    lines: int  # that the provider says it holds


class Answer(NamedTuple):
    """What a result line says, in the terms of a live call."""

    status: int  # 0 if the line's turn never came
    body: Json


class BatchApi(ABC):
    """One model's batch API. Its async methods belong on the loop that makes the live calls.

    They raise StageError: AccountFault for a person to put right, PassingFault to try later, and those of `values`.
    """

    limits: ClassVar[Limits]

    def __init__(self, engine: LLMEngine, api: str) -> None:
        caller = engine._caller_for(api)
        self._engine, self._caller = engine, caller._replace(price=caller.price.in_batch())
        self._wire = Wire(caller)
        self.name = f"{engine.server} {engine.model} {caller.dialect.name}"
        self._extra, self._live = engine._extra_body, caller
        own = engine._given["api_key"], caller.address.headers, self._extra
        self.account = codec.digest(*own) if any(own) else ""  # lines share a batch if this and `name` are the same

    @property
    def description(self) -> Json:
        """JSON with no secret, from which `described` makes an API that can poll, cancel, collect and clean up."""
        engine = self._engine
        return {
            "name": self.name,
            "api": self._caller.dialect.name,
            "model": engine.model,
            "provider": engine.provider,
            "base_url": engine._base_url and public_url(engine._base_url),
            "server": engine._given["server"],
            "price": engine.price,
        }

    def line(self, request: Request, plain: bool = False) -> Line:
        """The call as it would be sent live. With `plain`, only the prompt asks for the schema."""
        bodies = self._engine._bodies(request, streamed=False)
        body, form = bodies.plain, PLAIN
        if bodies.strict and not plain:
            body, form = bodies.first, WRAPPED if bodies.strict.wrapped else STRICT
        body = {name: value for name, value in body.items() if name not in ONLY_LIVE}
        line = Line(encode(withheld(body, self._extra)), form, len(encode(self._extra)) if self._extra else 0)
        if body.get("fallbacks") or body.get("max_tokens") == 0 or line.size > self.limits.bytes:
            raise Unbatchable(f"The batch API of {self._engine.model} does not take such a request.")
        return line

    @asynccontextmanager
    async def packed(self, token: str, lines: AsyncIterable[tuple[str, Line]]) -> AsyncIterator[Parcel]:
        """Do all that comes before `create`, none of which is billed. Each line has a key, which its result bears."""
        with tempfile.TemporaryFile() as file:
            await self._write(file, self._with_ids(token, lines))
            try:
                with self._reading():
                    upload = await self._upload(file, token)
            except Refused as refused:
                raise _rejection(refused) from None
            yield Parcel(token, file, upload)

    async def create(self, parcel: Parcel) -> str:
        """The new batch's id. After any StageError but MayExist, there surely is no batch."""
        try:
            with self._reading():
                return str((await self._create(parcel))["id"])
        except Refused as refused:
            raise (_rejection(refused) if refused.is_final else _in_doubt(refused.fault)) from None
        except PassingFault as fault:
            raise (_in_doubt(fault) if fault.may_be_billed else fault) from None

    async def find(
        self, token: str, line_count: int, age_seconds: float, quiet_seconds: float, others: Collection[str] = ()
    ) -> Search:
        """Look for a batch whose `create` was not seen to end.

        That began at most `age_seconds` ago, and has been over for at least `quiet_seconds`. `others` are the ids of
        batches that are known not to be it.
        """
        with self._asking():
            found = await self._find(token, line_count, age_seconds + CLOCK_MARGIN_SECONDS, others)
        return found._replace(absent=found.absent and quiet_seconds >= lag_seconds())

    async def poll(self, id: str) -> Progress:
        with self._asking():
            return self._progress(await self._batch(id))

    async def cancel(self, id: str) -> None:
        """It ends a little later, with the results that it has by then. Safe to repeat, and after the end."""
        with self._asking():
            try:
                await self._wire.ask("post", f"{self._path(id)}/cancel")
            except Refused:
                if self._is_running(await self._batch(id)):
                    raise

    async def results(self, token: str, id: str) -> AsyncGenerator[Result]:
        """Each result of an ended batch, once. If this ends without a fault, the provider has none for other keys."""
        seen: set[str] = set()
        with self._asking():
            batch = await self._batch(id)
            if not self._progress(batch).ended:
                raise PassingFault("BatchNotEnded", f"The provider's batch {id} has no results yet.")
            for download in self._downloads(batch):
                async with aclosing(self._whole(download)) as lines:
                    async for line in lines:
                        owner, _, rest = line["custom_id"].partition("-")
                        if owner == token and rest not in seen:
                            seen.add(rest)
                            yield Result(rest[1:], _stored(rest[0], self._answer(line)))

    def reply(self, data: bytes) -> Reply:
        """What the call would have given or raised live, at the batch rate. Or raises Unanswered or SchemaRefused."""
        result, caller = codec.loads(data), self._caller
        form, status, body = result["form"], result["status"], result["body"]
        if not status:
            raise Unanswered(body["why"])
        try:
            if status != 200:
                raise faults.from_status(status, codec.dumps(body), {}, caller.model, caller.address)
            reply = caller.read(body)
        except StageError as fault:
            if form != PLAIN and faults.may_be_about_the_schema(fault):
                raise SchemaRefused(fault.kind, str(fault)) from None
            raise
        text = Strict({}, wrapped=form == WRAPPED).answer_in(reply.text)
        return replace(reply, text=text if self._engine.keep_reasoning else without_reasoning(text))

    def charge(self, data: bytes) -> Charge:
        """What a result was billed, be it an answer or a fault."""
        result = codec.loads(data)
        if result["status"] != 200 or (result["body"].get("error") and not result["body"].get("usage")):
            return Charge(FREE, 0.0)
        try:
            return Charge(self._caller.usage(result["body"]), self._live.usage(result["body"]).cost_usd)
        except MISSHAPEN:
            return Charge(Usage(cost_usd=None, calls=1), None)

    async def clean_up(self, token: str, id: str | None) -> None:
        """Delete the prompts and results at the provider, once those are recorded or no batch was made."""
        with self._asking():
            for path in await self._leftovers(token, id):
                try:
                    await self._wire.ask("delete", path)
                except Refused as refused:
                    if refused.status != 404:
                        raise

    async def _with_ids(self, token: str, lines: AsyncIterable[tuple[str, Line]]) -> AsyncIterator[tuple[bytes, bytes]]:
        keys: set[str] = set()
        async for key, line in lines:
            assert KEY.fullmatch(key), key
            assert key not in keys, key
            keys.add(key)
            body = encode(restored(codec.loads(line.body), self._extra)) if self._extra else line.body
            yield f"{token}-{line.form}{key}".encode(), body

    async def _whole(self, download: Download) -> AsyncGenerator[Json]:
        """A download may be cut with no sign of it. So one that is short is believed only if the next is the same."""
        counts: list[int] = []
        for tries_left in reversed(range(DOWNLOADS)):
            count = 0
            try:
                with self._reading():
                    async with aclosing(self._wire.lines(download.path)) as lines:
                        async for line in lines:
                            if line.strip():
                                count += 1
                                yield codec.loads(line)
            except PassingFault:
                if not tries_left:
                    raise
                continue
            if count >= download.lines or (count and counts and count == max(counts)):
                return
            counts.append(count)
        if len(counts) < DOWNLOADS or any(counts):
            raise faults.unreadable(self._caller.address)

    async def _batch(self, id: str) -> Json:
        return await self._wire.ask("get", self._path(id))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except MISSHAPEN:
            raise faults.unreadable(self._caller.address) from None

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """For requests about a batch that may exist. No row is to blame for their faults."""
        try:
            with self._reading():
                yield
        except Refused as refused:
            fault = refused.fault
            if refused.status == 404:
                raise self._not_found() from None
            if not isinstance(fault, PassingFault | AccountFault):
                fault = AccountFault(fault.kind, str(fault))
            raise fault from None

    def _not_found(self) -> NotFound:
        return NotFound(
            "BatchNotFound",
            f"{self._engine.server} does not find a batch that was sent to it, or its results. "
            f"Check that the key in {self._caller.address.key_source} is of the project that sent it.",
        )

    @abstractmethod
    def _path(self, id: str) -> str: ...

    @abstractmethod
    async def _write(self, file: IO[bytes], lines: AsyncIterable[tuple[bytes, bytes]]) -> None:
        """Spell out the request that carries these ids and bodies."""

    async def _upload(self, file: IO[bytes], token: str) -> str:
        return ""

    @abstractmethod
    async def _create(self, parcel: Parcel) -> Json: ...

    @abstractmethod
    async def _find(self, token: str, line_count: int, age_seconds: float, others: Collection[str]) -> Search: ...

    @abstractmethod
    def _progress(self, batch: Json) -> Progress: ...

    @abstractmethod
    def _is_running(self, batch: Json) -> bool:
        """Whether a cancellation would still change anything."""

    @abstractmethod
    def _downloads(self, batch: Json) -> list[Download]: ...

    @abstractmethod
    def _answer(self, line: Json) -> Answer: ...

    @abstractmethod
    async def _leftovers(self, token: str, id: str | None) -> list[str]:
        """The paths to delete."""


def _stored(form: str, answer: Answer) -> bytes:
    body = answer.body
    if answer.status != 200 or body.get("error"):  # an error may quote the key
        body = _redacted(body)
    return codec.dumps({"form": form, "status": answer.status, "body": body})


def _redacted(body: Json) -> Json:
    def hide(value: object) -> object:
        if isinstance(value, dict):
            return _redacted(value)
        if isinstance(value, list):
            return list(map(hide, value))
        return redact(value) if isinstance(value, str) else value

    return {name: hide(value) for name, value in body.items()}


def _rejection(refused: Refused) -> StageError:
    """Whatever is not known to pass, or to be the account's, is left to live calls, which show what is wrong."""
    fault = refused.fault
    if refused.status == 413 or (refused.status == 400 and TOO_LARGE.search(str(fault))):
        return TooLarge(str(fault))
    if (isinstance(fault, PassingFault) and refused.status != 501) or stops_live_calls_too(fault):
        return fault
    return Unbatchable(f"The batch was refused with status {refused.status}. {fault}")


def stops_live_calls_too(fault: StageError) -> bool:
    return isinstance(fault, AccountFault) and fault.kind in (faults.BAD_KEY.kind, faults.NO_CREDIT.kind)


def _in_doubt(fault: StageError) -> MayExist:
    return MayExist(fault.kind, f"It is not known whether the provider accepted the batch. {fault}")
