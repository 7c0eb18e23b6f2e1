"""Turning the calls of one delivery into checkpoints."""

from collections.abc import Callable
from time import monotonic
from typing import Literal, NamedTuple

from lazybridge_worker.errors import StoreRefused
from lazybridge_worker.flow.node import Link
from lazybridge_worker.flow.values import FREE, Outcome, Prompt, Usage
from lazybridge_worker.runtime.handoff import Handoff
from lazybridge_worker.runtime.replies import Question, findable
from lazybridge_worker.runtime.writer import Writer
from lazybridge_worker.runtime.writes import BillOnly, Commit, Find, Following, Try
from lazybridge_worker.store import checkpoints, tickets
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.replies import new_number


class DueCall(NamedTuple):
    """A ticket's own call, or one inside its stage."""

    link: Link
    prompt: Prompt
    key: str
    seconds_left: float | None = None
    has_fallback: bool = False


class Recorder:
    def __init__(self, writer: Writer, new_attempt: Callable[[], str], handoff: Handoff, link: Link) -> None:
        self.about = handoff.ticket, handoff.batch_id, handoff.run_id  # how every write names its ticket
        self.key = tickets.key_of(handoff.ticket)
        self._writer, self._new_attempt, self._handoff, self._link = writer, new_attempt, handoff, link

    def commit_of(
        self, call: DueCall, outcome: Outcome, paid: Usage, made: Try | None, following: Following | None = None
    ) -> Commit:
        parent = None if call.key == self.key else self.key
        token = made.found_as if made and made.found_as else self._new_attempt()
        tries = made.earlier_tries if made else 0
        checkpoint = checkpoints.new(
            self._handoff.run_id, call.link.label, call.prompt, outcome, paid, token, tries, parent
        )
        if made and made.report:
            checkpoint["basis"] = made.report.basis
        if made and made.request and not outcome.error:
            number = new_number(self._writer.store_time(monotonic()))
            checkpoint = findable(checkpoint, self._handoff.batch_id, made.request, number, outcome.usage.output_tokens)
        billed = FREE if made and made.is_billed else paid
        return Commit(*self.about, checkpoint, self._link.label, billed, outcome, made, following)

    async def record(self, commit: Commit) -> BatchRow | None:
        """The batch, if the delivery is to go on."""
        try:
            return await self._writer.write(commit)
        except StoreRefused:
            key = commit.checkpoint["key"]
            bill = self.commit_of(DueCall(self._link, Prompt(""), key), Outcome(key=key), commit.paid, commit.made)
            await self._writer.write(BillOnly(*self.about, bill))
            raise

    async def find(self, call: DueCall, question: Question, made: Try) -> Outcome | Literal[False] | None:
        """Record a stored reply as the call's, if there is one. None if the ticket is no longer this worker's."""
        assert made.report
        if not await self._writer.knows(question.request):
            return False
        blank = self.commit_of(call, Outcome(key=call.key), FREE, made).checkpoint
        outcome = await self._writer.write(Find(*self.about, question, blank, self._link.label, made.report))
        if outcome:
            made.found_as = blank["attempt"]
        return outcome
