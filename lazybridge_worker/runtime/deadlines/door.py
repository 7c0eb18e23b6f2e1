"""What a deadline adds to the door: a model call is answered from its line, or handed over, or else made live."""

import asyncio
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import NamedTuple

from cachetools import LRUCache

from lazybridge_worker.errors import StageError
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Link
from lazybridge_worker.flow.values import Usage
from lazybridge_worker.models.base import Reply
from lazybridge_worker.models.batch_api import batch_cost
from lazybridge_worker.runtime import budget
from lazybridge_worker.runtime.caching import CacheUse
from lazybridge_worker.runtime.deadlines import pacing, spending
from lazybridge_worker.runtime.deadlines.bargains import Bargain
from lazybridge_worker.runtime.deadlines.deadline import BatchDeadline
from lazybridge_worker.runtime.deadlines.rounds import rounds_of
from lazybridge_worker.runtime.deadlines.senders import Sender, Senders
from lazybridge_worker.runtime.faults import Retry
from lazybridge_worker.runtime.locked_batch import LockedBatch
from lazybridge_worker.runtime.recorder import DueCall, Recorder
from lazybridge_worker.runtime.replies import Question, question_of
from lazybridge_worker.runtime.stages import ModelCall
from lazybridge_worker.runtime.writer import Writer
from lazybridge_worker.runtime.writes import FindLine, FoundLine, HandOver, Try
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.lines import LineHead, NewLine
from lazybridge_worker.store.sql import as_json
from lazybridge_worker.store.states import LineState

LINGER_SECONDS = 0.03
TRIAL_POLL_SECONDS = 1.0
AROUND_A_PROMPT = 500  # bytes
RECENT_CALLS = 20


class Live(NamedTuple):
    is_blamed: bool = False  # a batch refused it, and answered the lines round it


def reply_for(sender: Sender, question: Question, line: LineHead, result: str) -> Reply | None:
    """A line from before an edit may have had another max_tokens. It serves if it ended by itself, and fits."""
    with suppress(StageError):
        reply = sender.api.reply(result.encode())
        fits = not reply.error and reply.usage.output_tokens <= question.max_tokens
        if fits or line.max_tokens == question.max_tokens:
            return reply
    return None


class Outlook:
    """What one worker knows for its batches' deadlines."""

    def __init__(self, is_tending: bool = True) -> None:
        self.senders, self._is_tending = Senders(), is_tending
        self._seconds: MutableMapping[int, dict[bool, float]] = LRUCache(1000)
        self._bargains: MutableMapping[tuple[int, float, str], Bargain] = LRUCache(64)

    def bargain(self, batch: BatchRow, stage: str) -> Bargain:
        name = batch.id, batch.started_at, stage
        return self._bargains.get(name) or self._bargains.setdefault(name, Bargain())

    def can_send(self, flow: Flow, sender: Sender) -> bool:
        """A process that leaves the tending to another can count only on the engines that the flow itself shows."""
        return self._is_tending or sender is self.senders.meet(flow).get((sender.stage, ""))

    def note_live_call(self, batch_id: int, could_be_batched: bool, seconds: float) -> None:
        """With its wait for a permit, so the rate limits that were learned count too."""
        means = self._seconds.setdefault(batch_id, {})
        mean = means.get(could_be_batched, seconds)
        means[could_be_batched] = mean + (seconds - mean) / RECENT_CALLS

    def call_seconds(self, batch_id: int) -> float | None:
        """A quick model that has no batch API says nothing of the others."""
        means = self._seconds.get(batch_id)
        return max(means.get(True, pacing.ASSUMED_CALL_SECONDS), means.get(False, 0)) if means else None


class Door:
    """For the calls of one delivery."""

    def __init__(
        self, outlook: Outlook, writer: Writer, recorder: Recorder, flow: Flow, link: Link, row_number: int
    ) -> None:
        self._outlook, self._writer, self._recorder, self._flow, self._link = outlook, writer, recorder, flow, link
        self._row_number, self._hand_over = row_number, HandOver()
        self._has_used_a_line = False
        self._lingering = 0
        self._live_since: dict[str, tuple[bool, float]] = {}
        self._bargains: dict[str, Bargain] = {}  # of the calls that are live for their cache's sake

    async def admit(
        self, call: DueCall, batch: BatchRow, made: Try, calls_inside: Callable[[], int]
    ) -> Reply | Live | HandOver | Retry:
        """`calls_inside` counts the model calls that are under way inside the stage."""
        linger = partial(self._linger, call, calls_inside)
        stage = call.link.stage
        assert isinstance(stage, ModelCall)
        way: Reply | Live | HandOver | Retry = Live()
        if sender := self._outlook.senders.of(self._flow, stage, call.prompt):
            question = question_of(stage, call.prompt)
            found = await self._writer.write(FindLine(*self._recorder.about, call.key, question))
            if found is None:
                way = Retry()
            elif found.line:
                way = self._by_its_line(found.line, found, sender, question, made)
            else:
                if found.stage_has_answers and not self._has_used_a_line:
                    await linger()
                if self._has_used_a_line or not found.stage_has_answers:  # or its function asks anew at each run
                    way = await self._by_a_new_line(call, batch, sender, question, made)
        if isinstance(way, HandOver):
            await linger()
        elif isinstance(way, Live):
            self._live_since[call.key] = bool(sender), monotonic()
        return way

    def note_live_answer(self, call: DueCall, batch: BatchRow, usage: Usage, cache: CacheUse | None) -> None:
        if (bargain := self._bargains.pop(call.key, None)) and isinstance(stage := call.link.stage, ModelCall):
            bargain.note_bill(stage, call.key, usage, was_cold=bool(cache and cache.billed and not cache.billed[0]))
        if since := self._live_since.pop(call.key, None):
            self._outlook.note_live_call(batch.id, since[0], monotonic() - since[1])

    def _by_its_line(
        self, line: LineHead, found: FoundLine, sender: Sender, question: Question, made: Try
    ) -> Reply | Live | HandOver:
        if not line.is_back:
            self._hand_over.awaited.append(line.id)
            return self._hand_over
        made.line, self._has_used_a_line = line.id, True
        if found.result and (reply := reply_for(sender, question, line, found.result)):
            made.began, made.was_answered, made.is_billed = line.added_at, True, True
            return reply
        return Live(is_blamed=line.state == LineState.REFUSED)

    async def _by_a_new_line(
        self, call: DueCall, batch: BatchRow, sender: Sender, question: Question, made: Try
    ) -> Live | HandOver | Retry:
        if not self._outlook.can_send(self._flow, sender):
            return Live()
        work = rounds_of(self._flow).from_call(call.link.stage, self._link.stage)
        if not pacing.has_time(BatchDeadline.of(batch), self._writer.store_time(monotonic()), work.rounds):
            return Live()
        bargain = self._outlook.bargain(batch, made.stage)
        if (prefix := bargain.note_prompt(sender.stage, call.prompt, call.key)) is not None:
            if not bargain.is_shared(prefix):
                await asyncio.sleep(LINGER_SECONDS)  # for a second call to have it
            if bargain.is_shared(prefix):
                self._bargains[call.key] = bargain
                return Live() if bargain.may_go_live(call.key) else Retry(TRIAL_POLL_SECONDS)
        line, evidence = self._line(call, sender, question, made, work), LockedBatch(batch).evidence(made.stage)
        if spending.is_sample(batch, self._row_number, line, evidence, rounds_of(self._flow).whole.calls):
            return Live()
        self._hand_over.new.append(line)
        self._hand_over.routes[sender.route] = as_json(sender.destination)
        return self._hand_over

    def _line(self, call: DueCall, sender: Sender, question: Question, made: Try, work: pacing.Work) -> NewLine:
        stage, prompt, engine = sender.stage, call.prompt, sender.stage.engine
        is_foreseen = self._outlook.senders.is_foreseen(self._flow, stage)
        content = as_json({"prompt": prompt.pack()} | ({} if is_foreseen else {"system": engine.system}))
        tokens, in_base64 = stage.input_tokens(prompt), sum(file.get("size", 0) for file in prompt.files) * 4 // 3
        return NewLine(
            key=call.key,
            request=question.request,
            max_tokens=question.max_tokens,
            route=sender.route,
            recipe=sender.recipe,
            label=self._link.label,
            evidence=made.stage,
            rounds=work.rounds,
            calls=work.calls,
            tokens=tokens,
            size=len(content.encode()) + len(engine.system) + in_base64 + AROUND_A_PROMPT,
            input_cost=batch_cost(engine, tokens, 0) or 0,
            usual_cost=batch_cost(engine, tokens, budget.usual_tokens(engine.max_tokens)) or 0,
            # Our count of the input is rough, and a hosted search adds to it without limit.
            most_cost=batch_cost(engine, budget.MARGIN * tokens, engine.max_tokens)
            if engine.max_tokens and not stage.web_search
            else None,
            content=content,
        )

    async def _linger(self, call: DueCall, calls_inside: Callable[[], int]) -> None:
        """Until the stage's other model calls have come as far, or they would be left for a later round."""
        if call.key != self._recorder.key:
            self._lingering += 1
            try:
                await asyncio.sleep(LINGER_SECONDS)
                while calls_inside() > self._lingering:
                    await asyncio.sleep(LINGER_SECONDS)
            finally:
                self._lingering -= 1
