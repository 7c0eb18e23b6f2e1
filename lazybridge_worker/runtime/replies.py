"""Answering a model call with a reply that the store has to the same request.

In one batch a reply is held by one checkpoint at a time, so no two calls can share it. Taken from another batch it is
copied; within a batch it is moved, from a call that is no longer made. Only a comparison's variants share one: a later
variant holds a copy of the row's reply, under a request that no other row or batch looks for.
"""

import sys
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lazybridge_worker.codec import loads
from lazybridge_worker.flow.sharing import VariantTurn
from lazybridge_worker.flow.values import Outcome, Prompt, Usage
from lazybridge_worker.runtime.rows import spec_of
from lazybridge_worker.runtime.stages import ModelCall
from lazybridge_worker.store import checkpoints, replies
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.checkpoints import NewCheckpoint
from lazybridge_worker.store.replies import StoredReply
from lazybridge_worker.store.sql import Transaction, as_json

PAID_ELSEWHERE = Usage(calls=1)
COPY = "copy of "  # before the request of a reply that one variant took from another


class Question(NamedTuple):
    request: str  # a digest of the server, and of all that the model sees
    max_tokens: int
    is_local: bool  # the web changes, so a search's reply serves only its own batch


def question_of(stage: ModelCall, prompt: Prompt) -> Question:
    return Question(stage.request_digest(prompt), stage.engine.max_tokens or sys.maxsize, stage.web_search)


class RowUse(NamedTuple):
    """What a row has made of its earlier replies. It lasts as long as the row's planner does."""

    keys: Container[str | None]  # of the calls that it still makes
    passed: dict[tuple[int, str, int], int]  # the last reply looked at for a question, which its samples share
    variant: VariantTurn | None = None  # whose turn it is, in a comparison


class Found(NamedTuple):
    stored: StoredReply
    is_borrowed: bool  # from another batch, or another variant
    is_variants: bool = False
    copies: Sequence[StoredReply] = ()  # that the variants of the row which it is leaving must give up

    def outcome(self, key: str) -> Outcome:
        outcome = replace(Outcome.unpack(loads(self.stored.outcome), key), seconds=0)
        return replace(outcome, usage=PAID_ELSEWHERE) if self.is_borrowed else outcome

    def original(self) -> Any:
        packed = loads(self.stored.outcome)
        outcome = Outcome.unpack(packed)
        return packed.get(checkpoints.ORIGINAL) or {"cost_usd": outcome.usage.cost_usd, "seconds": outcome.seconds}


class ReplyFinder:
    """For one batch. It only reads, and remembers what it has given out."""

    def __init__(self, batch: BatchRow, kept_runs: Container[int] = ()) -> None:
        """`kept_runs` only look retired, as they do before a new input is stored."""
        self._batch, self._kept_runs = batch, kept_runs
        self._is_comparison = "compared" in spec_of(batch.spec)
        self._has_retired_runs: bool | None = None
        self._last_retired: dict[str, int] = {}
        self._last_borrowed: dict[str, int] = {}
        self._given: set[int] = set()
        self._set_aside: dict[tuple[int, str], int] = {}

    def find(self, tx: Transaction, question: Question, run_id: int, use: Callable[[], RowUse]) -> Found | None:
        """The row's own earlier reply, or else that of a row that is gone, or else another batch's."""
        if self._is_comparison and (stored := _of_earlier_variants(tx, question, run_id, use())):
            return Found(stored, True, True)
        if stored := self._own(tx, question, run_id, use) or self._of_retired_runs(tx, question):
            if (asked := (run_id, question.request)) not in self._set_aside:
                self._set_aside[asked] = replies.last_set_aside(tx, *asked)
            is_leaving = self._is_comparison and stored.run_id != run_id
            copies = _copies(tx, question, stored) if is_leaving else ()
            return Found(stored, False, copies=copies) if stored.reply > self._set_aside[asked] else None
        if question.is_local:
            return None
        after = self._last_borrowed.get(question.request, self._batch.replies_after)
        if stored := replies.next_of_other_batches(tx, self._batch.id, question.request, question.max_tokens, after):
            self._last_borrowed[question.request] = stored.reply
        return Found(stored, True) if stored else None

    def _own(self, tx: Transaction, question: Question, run_id: int, use: Callable[[], RowUse]) -> StoredReply | None:
        before, after, place = self._batch.reuse_below, 0, (run_id, question.request, question.max_tokens)
        while before and (stored := replies.next_of_run(tx, *place, after, before)):
            in_use, passed, variant = use()
            if stored.id > passed.get(place, 0):
                passed[place] = stored.id
                is_free = checkpoints.OUTDATED in stored.key or not (stored.key in in_use or stored.parent in in_use)
                if is_free and stored.id not in self._given and not (variant and _holds(tx, variant, question, stored)):
                    self._given.add(stored.id)
                    return stored
            after = passed[place]
        return None

    def _of_retired_runs(self, tx: Transaction, question: Question) -> StoredReply | None:
        batch, request = self._batch, question.request
        if self._has_retired_runs is None:
            self._has_retired_runs = replies.has_retired_runs(tx, batch.id, batch.input_version)
        while self._has_retired_runs:
            after = self._last_retired.get(request, 0)
            if not (stored := replies.next_of_retired_runs(tx, batch, request, question.max_tokens, after)):
                break
            self._last_retired[request] = stored.reply
            if stored.run_id not in self._kept_runs:
                return stored
        return None


def _of_earlier_variants(tx: Transaction, question: Question, run_id: int, use: RowUse) -> StoredReply | None:
    """For calls whose stages differ, so that they have no key in common: two functions may ask one agent the same."""
    if not (variant := use.variant):
        return None
    place = run_id, question.request + variant.name, question.max_tokens
    asked = run_id, question.request, question.max_tokens
    while stored := replies.next_of_run(tx, *asked, use.passed.get(place, 0), sys.maxsize):
        use.passed[place], key = stored.id, stored.parent or stored.key
        is_theirs = key in use.keys and key not in variant.labels and checkpoints.VOID not in stored.key
        if is_theirs and not _holds(tx, variant, question, stored):
            return stored
    return None


def _holds(tx: Transaction, variant: VariantTurn, question: Question, stored: StoredReply) -> bool:
    return any((copy.parent or copy.key) in variant.labels for copy in _copies(tx, question, stored))


def _copies(tx: Transaction, question: Question, stored: StoredReply) -> list[StoredReply]:
    copies = replies.numbered(tx, stored.run_id, COPY + question.request, stored.reply)
    return [copy for copy in copies if checkpoints.VOID not in copy.key]


def findable(checkpoint: NewCheckpoint, batch_id: int, request: str, reply: int, tokens: int) -> NewCheckpoint:
    return {**checkpoint, "batch_id": batch_id, "request": request, "reply": reply, "reply_tokens": tokens}


def taken(blank: NewCheckpoint, batch_id: int, question: Question, found: Found) -> NewCheckpoint:
    """The call's checkpoint, with the reply that was found for it."""
    stored, request = found.stored, COPY + question.request if found.is_variants else question.request
    checkpoint = findable(blank, batch_id, request, stored.reply, stored.reply_tokens)
    checkpoint["outcome"] = as_json(found.outcome(blank["key"]).pack() | {checkpoints.ORIGINAL: found.original()})
    if not found.is_borrowed:
        checkpoint["paid"] = stored.paid
        if stored.run_id == blank["run_id"] and checkpoints.OUTDATED not in stored.key:
            checkpoint["displaced"] = stored.parent or stored.key
    return checkpoint


def vacate(tx: Transaction, moved: Iterable[StoredReply]) -> None:
    """A stage that was made of such a call goes with it, or its old result could bring the reply back."""
    moved = list(moved)
    replies.delete(tx, [stored.id for stored in moved])
    if inner := [stored for stored in moved if stored.parent and checkpoints.OUTDATED not in stored.key]:
        checkpoints.outdate(tx, [stored.run_id for stored in inner], [stored.parent or "" for stored in inner])
