"""Taking one submission as far as it can go now: the requests to the provider, with a synced move between each two."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from lazybridge_worker.codec import from_fields, loads
from lazybridge_worker.errors import AccountFault, PassingFault, StageError, UsageError
from lazybridge_worker.flow.values import Prompt
from lazybridge_worker.models.base import Request
from lazybridge_worker.models.batch_api import BatchApi, Line, LineResult, MayExist, SchemaRefused, TooLarge, Unanswered
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.deadlines.moves import Billed, Findings, Moves
from lazybridge_worker.runtime.deadlines.senders import Destination, Sender, Senders
from lazybridge_worker.runtime.stages import ModelCall
from lazybridge_worker.runtime.threads import invoke
from lazybridge_worker.store import batches, lines, submissions
from lazybridge_worker.store.lines import SentLine
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import SubmissionState
from lazybridge_worker.store.submissions import Submission

T = TypeVar("T")
PAGE_LINES, PAGE_BYTES = 500, 8_000_000

log = logging.getLogger(__name__)


class Transact(Protocol):
    def __call__(self, work: Callable[[Transaction], T], /) -> Awaitable[T]: ...


class Means(NamedTuple):
    transact: Transact
    senders: Senders
    read_file: Callable[[str], bytes]
    shown: set[int]  # the submissions for which a stage has been woken, to show its engine


class Deleted(Exception):
    """The submission's batch is."""


class Errand:
    def __init__(self, means: Means, submission: Submission, destination: Destination, is_new: bool) -> None:
        self._means, self._submission, self._destination, self._is_new = means, submission, destination, is_new
        self.is_creating = False  # then cutting it short would leave the submission in doubt

    async def run(self) -> StageError | None:
        """Returns the fault that stopped it, if one did."""
        fault = None
        try:
            try:
                await self._advance()
            except StageError as error:
                fault = error
            except (OSError, ValueError, LookupError) as error:
                log.exception("A step with the provider's batch failed")
                fault = PassingFault(type(error).__name__, str(error))
            await self._move(Moves.leave, fault)
        except Deleted:
            pass
        return fault

    async def _advance(self) -> None:
        if self._submission.state == SubmissionState.SEALED and not self._is_new:  # its sender stopped before sending
            await self._move(Moves.give_back)
        api, state = await self._api(), self._submission.state
        if state == SubmissionState.SEALED:
            await self._submit(api)
        elif state == SubmissionState.SUBMITTING:
            await self._search(api)
        if self._submission.state == SubmissionState.SUBMITTED and not self._is_new:
            await self._follow(api)
        if self._submission.has_ended:
            await api.clean_up(self._submission.token, self._submission.provider_id)
            await self._move(Moves.close)

    async def _api(self) -> BatchApi:
        senders, shown = self._means.senders, self._means.shown
        if api := senders.exactly(self._destination):
            return api
        if self._destination["has_own_key"] and self._submission.id not in shown:
            shown.add(self._submission.id)
            await self._move(Moves.wake_a_stage)
        return senders.nearest(self._destination)

    async def _submit(self, api: BatchApi) -> None:
        left_out: list[int] = []
        try:
            async with api.packed(self._submission.token, self._spelled(api, left_out)) as parcel:
                self.is_creating = True
                if not await self._move(Moves.begin, left_out):
                    return
                provider_id = await api.create(parcel)
        except MayExist:
            raise
        except StageError as rejection:
            return await self._move(Moves.give_back, rejection)
        if not await self._move(Moves.confirm, provider_id):
            await api.cancel(provider_id)

    async def _spelled(self, api: BatchApi, left_out: list[int]) -> AsyncIterator[tuple[str, Line]]:
        transact, known, size = self._means.transact, self._means.senders.by_recipe(), 0
        for page in _pages(await transact(partial(lines.of_submission, submission_id=self._submission.id))):
            contents = await transact(partial(lines.contents, ids=[each.id for each in page]))
            asked = {each.id: known[each.recipe] for each in page if each.recipe in known and each.id in contents}
            requests = _requests(asked, contents)
            for each in page:
                if not (line := each.id in requests and await self._line(asked[each.id], *requests[each.id])):
                    left_out.append(each.id)
                elif (size := size + line.size) > api.limits.bytes:
                    raise TooLarge("Its lines are larger than they were taken to be.")
                else:
                    yield str(each.id), line
            await asyncio.sleep(0)

    async def _line(self, sender: Sender, request: Request, plain: bool) -> Line | None:
        held = {file["digest"] for file in request.files if "size" in file}
        try:
            contents = {digest: await invoke(self._means.read_file, digest) for digest in held}
            return sender.api.line(replace(request, contents=contents) if held else request, plain)
        except (StageError, UsageError):
            return None

    async def _search(self, api: BatchApi) -> None:
        """While in doubt it is never submitted again, even if that misses the deadline."""
        submission = self._submission
        now, others = await self._means.transact(lambda tx: (tx.now, submissions.provider_ids(tx, submission.route)))
        age, quiet = now - submission.moved_at, now - (submission.troubled_at or now)
        found = await api.find(submission.token, submission.lines, age, quiet, others)
        if found.id:
            await self._move(Moves.confirm, found.id)
        elif found.absent:
            await self._move(Moves.give_back, PassingFault("BatchNotCreated", "The provider never took the batch."))

    async def _follow(self, api: BatchApi) -> None:
        provider_id = self._submission.provider_id
        assert provider_id
        progress = await api.poll(provider_id)
        if self._submission.stopped_at and not progress.ended:
            await api.cancel(provider_id)
            progress = await api.poll(provider_id)
        if progress.ended:
            findings = Findings() if progress.rejection else await self._download(api, provider_id)
            await self._move(Moves.finish_collecting, progress.rejection, findings)

    async def _download(self, api: BatchApi, provider_id: str) -> Findings:
        findings, page, size = Findings(), dict[int, Billed](), 0
        async with aclosing(api.results(self._submission.token, provider_id)) as results:
            async for result in results:
                if billed := _sorted(api, result, findings):
                    page[int(result.key)], size = billed, size + len(result.data)
                if len(page) >= PAGE_LINES or size >= PAGE_BYTES:
                    await self._move(Moves.book, page)
                    page, size = {}, 0
                    await asyncio.sleep(0)
        await self._move(Moves.book, page)
        return findings

    async def _move(self, move: Callable[..., T], *arguments: Any) -> T:
        def work(tx: Transaction) -> tuple[T, Submission] | None:
            changes = Changes(tx, batches.lock(tx, [self._submission.batch_id]))
            if not (submission := submissions.get(tx, self._submission.id)):
                return None
            answer = move(Moves(tx, changes.batches[submission.batch_id], submission), *arguments)
            submissions.save(tx, [submission])
            changes.save()
            return answer, submission

        if not (moved := await self._means.transact(work)):
            raise Deleted
        answer, self._submission = moved
        return answer


def _sorted(api: BatchApi, result: LineResult, findings: Findings) -> Billed | None:
    """What to book for the result. If it is a fault that cost nothing, that goes into the findings instead."""
    line, charge = int(result.key), api.charge(result.data)
    try:
        api.reply(result.data)
    except StageError as fault:
        if charge.usage.calls:
            return Billed(charge, None)
        if isinstance(fault, AccountFault):
            findings.unpaid_for.add(line)
            findings.account_fault = fault
        elif isinstance(fault, SchemaRefused):
            findings.schema_refused.add(line)
        elif not isinstance(fault, Unanswered | PassingFault):
            findings.refused.add(line)
        return None
    findings.last_answered = max(findings.last_answered, line)
    return Billed(charge, result.data.decode())


def _pages(sent: Sequence[SentLine]) -> Iterator[list[SentLine]]:
    page, size = list[SentLine](), 0
    for line in sent:
        if page and (len(page) >= PAGE_LINES or size + line.size > PAGE_BYTES):
            yield page
            page, size = [], 0
        page.append(line)
        size += line.size
    yield page


def _requests(senders: dict[int, Sender], contents: dict[int, str]) -> dict[int, tuple[Request, bool]]:
    """Each with whether its schema has been refused."""
    requests = {}
    for line_id, sender in senders.items():
        content, stage = loads(contents[line_id]), sender.stage
        if content.get("system", stage.engine.system) != stage.engine.system:
            stage = ModelCall(stage.engine.replace(system=content["system"]), stage.web_search, stage.cache)
        requests[line_id] = stage.request(from_fields(Prompt, content["prompt"])), "plain" in content
    return requests
