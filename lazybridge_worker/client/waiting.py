"""The drafts of a batch that wait for a person. Reading and deciding them takes no pipeline code."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from lazybridge_worker.client.corrections import text_of
from lazybridge_worker.client.decisions import WHY_NOT, Decision, Fate, record
from lazybridge_worker.errors import DecisionRefused, UsageError
from lazybridge_worker.flow.arguments import AS_JSON
from lazybridge_worker.runtime.drafts import Draft
from lazybridge_worker.runtime.rows import task_of
from lazybridge_worker.runtime.waiting import draft_of
from lazybridge_worker.store import runs, waits
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.runs import RunRow
from lazybridge_worker.store.sql import Transaction

PAGE = 100  # rows, and then drafts


@dataclass(frozen=True)
class Waiting:
    """One draft that waits for a person. A decision made here is on this text, and on no later one."""

    row: int  # from 1
    stage: str
    text: str
    task: str  # what its row asked for
    problem: str  # set if it is back because a correction was not valid
    since: float
    expires_at: float | None
    key: str = field(repr=False)
    _draft: Draft = field(repr=False, compare=False)
    _decide: Callable[[Decision], None] = field(repr=False, compare=False)

    def approve(self, text: Any = None) -> None:
        """Pass the draft on, or this correction of it: text, or a value of the draft's type.

        Raises DecisionRefused if it was decided otherwise, has timed out or has changed.
        """
        correction = None if text is None else text_of(text, self._draft)
        self._decide(Decision(self.key, True, "", correction, self._place))

    def reject(self, note: str) -> None:
        """Have it written again, with this note. Raises as `approve` does."""
        if not isinstance(note, str):
            raise UsageError(f"The note is {note!r:.80}. Give text that says what is to change.")
        self._decide(Decision(self.key, False, note.strip(), None, self._place))

    async def aapprove(self, text: Any = None) -> None:
        """The async form of `approve`."""
        await asyncio.to_thread(self.approve, text)

    async def areject(self, note: str) -> None:
        """The async form of `reject`."""
        await asyncio.to_thread(self.reject, note)

    @property
    def _place(self) -> str:
        return f"Row {self.row} at {self.stage!r}"


class Drafts:
    """Read in their rows' order, a page at a time, with no transaction held between pages."""

    def __init__(
        self, database: Database, batch_of: Callable[[Transaction], BatchRow], go_on: Callable[[], None]
    ) -> None:
        self._database, self._batch_of, self._go_on = database, batch_of, go_on

    def __iter__(self) -> Iterator[Waiting]:
        for page in self._pages():
            yield from page

    async def stream(self) -> AsyncIterator[Waiting]:
        pages = self._pages()
        while (page := await asyncio.to_thread(next, pages, None)) is not None:
            for item in page:
                yield item

    def _pages(self) -> Iterator[list[Waiting]]:
        start = 0
        while True:
            with self._database.reading() as tx:
                batch = self._batch_of(tx)
                places = waits.waiting_runs(tx, batch, start, PAGE) if batch.waits else {}
                found = waits.of_runs(tx, [batch.id], list(places))
            if not places:
                return
            start = max(places.values()) + 1
            listed = (wait for its in found.values() for each in its.values() for wait in each if wait.for_person)
            keys = [wait.key for wait in sorted(listed, key=lambda wait: (places[wait.run_id], wait.since))]
            for first in range(0, len(keys), PAGE):
                yield self._read(batch, keys[first : first + PAGE])

    def _read(self, batch: BatchRow, keys: list[str]) -> list[Waiting]:
        def decide(decision: Decision) -> None:
            fates: list[Fate] = []
            record(self._database, batch.id, [decision], lambda _, fate: fates.append(fate))
            self._go_on()
            if why := WHY_NOT.get(fates[0]):
                raise DecisionRefused(f"{decision.place} was not decided: {why}.")

        with self._database.reading() as tx:
            found, now = waits.with_drafts(tx, batch.id, keys), tx.now
            rows = {
                run.id: (run.position + 1, _task(batch, run))
                for run in runs.get(tx, {w.run_id for w in found.values()})
            }
        page = []
        for wait in filter(None, map(found.get, keys)):
            if wait.due_at is None or wait.due_at > now:
                (row, task), draft, stage = rows[wait.run_id], draft_of(wait), wait.label or batch.pipeline
                times = wait.since, wait.due_at
                page.append(Waiting(row, stage, draft.text, task, draft.problem, *times, wait.key, draft, decide))
        return page


def _task(batch: BatchRow, run: RunRow) -> str:
    task, inputs = task_of(batch, run)
    named = {name: text for name, text in inputs.items() if not name.startswith(AS_JSON)}
    columns = {name.removeprefix(AS_JSON): text for name, text in inputs.items()}  # those that functions take too
    lines = [
        f"{name}: {named.get(name, text)}" for name, text in columns.items() if len(named) > 1 or name not in named
    ]
    return "\n".join(lines if len(named) > 1 else [task, *lines])
