"""Calls that wait: beginning a wait, keeping it through edits, and ending it with a person's decision or its timeout.

Ending one needs no flow. It writes the call's checkpoint, and leaves the run for a worker to plan again.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lazybridge_worker.codec import from_fields, loads
from lazybridge_worker.flow.node import Call
from lazybridge_worker.flow.values import FREE, Outcome, Prompt
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.drafts import AskPerson, AwaitsDecision, Draft
from lazybridge_worker.runtime.locked_batch import LockedBatch
from lazybridge_worker.store import batches, checkpoints, runs, tallies, tickets, waits
from lazybridge_worker.store.sql import Transaction, as_json
from lazybridge_worker.store.states import RunMove, RunState
from lazybridge_worker.store.tickets import Ticket
from lazybridge_worker.store.waits import RunWaits, WaitRow, WaitWithDraft

PAGE = 500
TIMED_OUT = "Nobody decided in time, so it was not approved. Retry the row to ask again."


class Resolution(NamedTuple):
    wait: WaitWithDraft
    outcome: Outcome


def draft_of(wait: WaitWithDraft) -> Draft:
    return from_fields(Draft, loads(wait.draft))


def waits_for(
    tx: Transaction, ticket: Ticket, reason: str | None, asked: Sequence[AwaitsDecision]
) -> list[WaitWithDraft]:
    """Those that are to take the ticket's place. A draft may have been decided while it was being asked about again."""
    own, found = tickets.key_of(ticket.id), []

    def wait(key: str, label: str, why: str, timeout: float | None, draft: Draft | None) -> WaitWithDraft:
        return WaitWithDraft(
            key=key,
            batch_id=ticket.batch_id,
            run_id=ticket.run_id,
            label=label,
            reason=as_json(why),
            parent=None if key == own else own,
            queue=ticket.queue,
            since=tx.now,
            due_at=timeout and tx.now + timeout,
            for_person=draft is not None,
            draft=as_json(draft._asdict()) if draft else "",
        )

    decided = checkpoints.attempts(tx, [each.key for each in asked])
    for each in asked:
        if each.key not in decided:
            found.append(wait(each.key, each.label or ticket.label, str(each), each.timeout, each.draft))
    return found if reason is None else [*found, wait(own, ticket.label, reason, None, None)]


def begin(changes: Changes, added: Sequence[WaitWithDraft]) -> None:
    for wait in waits.add(changes.tx, added):
        changes.batches[wait.batch_id].row.waits += 1


def keep_wanted(tx: Transaction, batch: LockedBatch, waited: RunWaits, due: Mapping[str, Call]) -> None:
    """For a run that can go no further. After an edit, it may ask for other drafts, or give them another timeout."""
    if unwanted := [wait for key, each in waited.items() if key not in due for wait in each]:
        waits.remove(tx, unwanted)
        batch.row.waits -= len(unwanted)
    for key, call in due.items():
        if isinstance(stage := call.link.stage, AskPerson):
            wait = waited[key][0]
            if (due_at := stage.timeout and wait.since + stage.timeout) != wait.due_at:
                waits.retime(tx, key, due_at)


def resolve(changes: Changes, batch: LockedBatch, ended: Sequence[Resolution], attempt: str) -> None:
    if not ended:
        return
    tx, made, done = changes.tx, [], tallies.Increments()
    for wait, outcome in ended:
        outcome.key, shown = wait.key, Prompt(draft_of(wait).text)
        made.append(checkpoints.new(wait.run_id, wait.label, shown, outcome, FREE, attempt, 0, wait.parent))
        if not (wait.parent or outcome.error):
            done[wait.batch_id, wait.label]["made"] += 1
    checkpoints.add(tx, made)
    done.save(tx)
    still_waiting = {wait.stage_key for wait in waits.remove(tx, [wait for wait, _ in ended])}
    batch.row.waits -= len(ended)
    _plan_again(changes, [wait for wait, _ in ended if wait.stage_key not in still_waiting])
    batch.wake()


def _plan_again(changes: Changes, ended: Sequence[WaitRow]) -> None:
    """A run that only waited starts again in its turn. One with other calls under way is given a ticket.

    That is sent if its stage is to run again, and is otherwise closed, once it has had the run planned.
    """
    found = {run.id: run for run in runs.heads(changes.tx, list({wait.run_id for wait in ended}))}
    stopped = [run for run in found.values() if run.state == RunState.WAITING]
    for run in stopped:
        run.state = RunMove.INTERRUPT.after(run.state)
    runs.save_started(changes.tx, stopped)
    one_each = {wait.parent or wait.run_id: wait for wait in ended if found[wait.run_id].state == RunState.RUNNING}
    wanted = {tickets.ticket_id(wait.stage_key, found[wait.run_id].generation): wait for wait in one_each.values()}
    changes.read(wanted)
    for ticket_id, wait in wanted.items():
        if ticket_id not in changes.tickets:
            changes.issue(ticket_id, wait.batch_id, wait.run_id, wait)


def expire(tx: Transaction, batch_ids: Sequence[int]) -> None:
    if batch_ids:
        expire_in(changes := Changes(tx, batches.lock(tx, batch_ids)))
        changes.save()


def expire_in(changes: Changes) -> None:
    """Fail the calls whose time is up."""
    tx = changes.tx
    for batch in changes.batches.values():
        while overdue := waits.overdue(tx, batch.row.id, PAGE):
            ended = [Resolution(wait, Outcome.failed("ApprovalTimeout", TIMED_OUT)) for wait in overdue]
            resolve(changes, batch, ended, f"timeout.{tx.now}")
