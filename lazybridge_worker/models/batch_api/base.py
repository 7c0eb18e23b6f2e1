"""What the two batch APIs have in common."""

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
from lazybridge_worker.models.batch_api.lines import PLAIN, STRICT, WRAPPED, Answer, LineId
from lazybridge_worker.models.batch_api.refusals import in_doubt, made_no_batch, rejection
from lazybridge_worker.models.batch_api.values import (
    Charge,
    Line,
    LineResult,
    NotFound,
    Parcel,
    Progress,
    SchemaRefused,
    Search,
    SubmissionLimits,
    Unanswered,
    Unbatchable,
    lag_seconds,
)
from lazybridge_worker.models.batch_api.wire import Refused, Wire
from lazybridge_worker.models.calls import MISSHAPEN
from lazybridge_worker.models.clients import encode
from lazybridge_worker.models.dialect import Json
from lazybridge_worker.models.engine import LLMEngine
from lazybridge_worker.models.providers import public_url
from lazybridge_worker.models.schemas import Strict
from lazybridge_worker.settings import redactor

ONLY_LIVE = {"stream", "stream_options", "background", "background_options", "service_tier", "speed"}
CLOCK_MARGIN_SECONDS = 60
DOWNLOADS = 4


class Download(NamedTuple):
    path: str
    lines: int  # that the provider says it holds


class BatchApi(ABC):
    """One model's batch API. Its async methods belong on the loop that makes the live calls.

    They raise StageError: AccountFault for a person to put right, PassingFault to try later, and those of `values`.
    """

    limits: ClassVar[SubmissionLimits]

    def __init__(self, engine: LLMEngine, api: str) -> None:
        caller = engine._caller_for(api)
        self._engine, self._caller = engine, caller._replace(price=caller.price.in_batch())
        self._wire = Wire(caller)
        self.name = f"{engine.server} {engine.model} {caller.dialect.name}"
        self._live = caller
        own = engine._given["api_key"], caller.address.headers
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
        bodies = self._engine._requests.bodies(request, streamed=False)
        body, form = bodies.plain, PLAIN
        if bodies.strict and not plain:
            body, form = bodies.first, WRAPPED if bodies.strict.wrapped else STRICT
        body = {name: value for name, value in body.items() if name not in ONLY_LIVE}
        line = Line(encode(body), form)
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
                raise rejection(refused, self._engine.server) from None
            yield Parcel(token, file, upload)

    async def create(self, parcel: Parcel) -> str:
        """The new batch's id. After any StageError but MayExist, there surely is no batch."""
        try:
            with self._reading():
                return str((await self._create(parcel))["id"])
        except Refused as refused:
            if made_no_batch(refused):
                raise rejection(refused, self._engine.server) from None
            raise in_doubt(refused.fault) from None
        except PassingFault as fault:
            raise (in_doubt(fault) if fault.may_be_billed else fault) from None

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

    async def results(self, token: str, id: str) -> AsyncGenerator[LineResult]:
        """Each result of an ended batch, once. If this ends without a fault, the provider has none for other keys."""
        seen, hide = set[str](), redactor()
        with self._asking():
            batch = await self._batch(id)
            if not self._progress(batch).ended:
                raise PassingFault("BatchNotEnded", f"The provider's batch {id} has no results yet.")
            for download in self._downloads(batch):
                async with aclosing(self._whole(download)) as lines:
                    async for line in lines:
                        owner, form, key = LineId.read(line)
                        if owner == token and key not in seen:
                            seen.add(key)
                            yield LineResult(key, self._answer(line)._replace(form=form).pack(hide))

    def reply(self, data: bytes) -> Reply:
        """What the call would have given or raised live, at the batch rate. Or raises Unanswered or SchemaRefused."""
        (status, body, form), caller = Answer.unpack(data), self._caller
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
        answer = Answer.unpack(data)
        if answer.is_error and not answer.body.get("usage"):
            return Charge(FREE, 0.0)
        try:
            return Charge(self._caller.usage(answer.body), self._live.usage(answer.body).cost_usd)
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
            assert key not in keys, key
            keys.add(key)
            yield LineId(token, line.form, key).spelled(), line.body

    async def _whole(self, download: Download) -> AsyncGenerator[Json]:
        """A download may be cut with no sign of it. So one that is short is believed only if it always is."""
        counts: set[int] = set()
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
                count = -1
            if count >= download.lines:
                return
            counts.add(count)
        if len(counts) > 1:
            raise faults.unreadable(self._caller.address)

    async def _batch(self, id: str) -> Json:
        return await self._wire.ask("get", self._path(id))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except MISSHAPEN:
            raise faults.unreadable(self._caller.address) from None
        except Refused:
            self._engine._caller = None  # the person who fixes its key may do so in this process
            raise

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
