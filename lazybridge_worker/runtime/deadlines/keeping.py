"""After a cancel, turning the lines that the provider had finished into checkpoints, and into results where they can.

No worker delivers a cancelled batch's stages, and no function is run. A line whose call is inside a tool loop or a
function stays as it is, until the batch is started again.
"""

from dataclasses import replace

from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Call
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.deadlines.door import reply_for
from lazybridge_worker.runtime.deadlines.senders import Senders
from lazybridge_worker.runtime.dispatch import Dispatch
from lazybridge_worker.runtime.replays import Replays
from lazybridge_worker.runtime.replies import findable, question_of
from lazybridge_worker.runtime.setting_aside import CallReports
from lazybridge_worker.runtime.stages import ModelCall
from lazybridge_worker.runtime.trackers import track
from lazybridge_worker.store import batches, checkpoints, lines, replies, runs
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.checkpoints import NewCheckpoint
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import BatchState, RunState

PAGE = 200  # runs


def keep_answers(database: Database, batch_id: int, flow: Flow) -> None:
    with database.reading() as tx:
        run_ids = lines.runs_with_answers(tx, batch_id)
    senders = Senders()
    for start in range(0, len(run_ids), PAGE):
        with database.writing() as tx:
            for row in batches.lock(tx, [batch_id]):
                if (row.state, row.flow, bool(row.unchecked)) == (BatchState.CANCELLED, flow.hash, False):
                    _Keeping(tx, row, flow, senders).keep(run_ids[start : start + PAGE])


class _Keeping:
    def __init__(self, tx: Transaction, row: BatchRow, flow: Flow, senders: Senders) -> None:
        self._tx, self._row, self._flow, self._senders, self._reports = tx, row, flow, senders, CallReports()
        self._dispatch = Dispatch(Changes(tx, [row]), lambda _: flow, Replays())

    def keep(self, run_ids: list[int]) -> None:
        tx, row = self._tx, self._row
        given_up = (run for run in runs.get(tx, run_ids) if run.state == RunState.PENDING)
        wanted = [(self._flow, row, run) for run in given_up if run.input_version == row.input_version]
        made = [
            self._checkpoint(each.run.id, call) for each in Replays().current(tx, wanted) for call in each.newly_due
        ]
        checkpoints.add(tx, list(filter(None, made)))
        self._reports.save(tx)
        self._dispatch.end_those_done(Replays().current(tx, wanted))
        self._dispatch.close()

    def _checkpoint(self, run_id: int, call: Call) -> NewCheckpoint | None:
        tx, row, stage, label = self._tx, self._row, call.link.stage, call.link.label
        if not isinstance(stage, ModelCall):
            return None
        question, sender = question_of(stage, call.prompt), self._senders.of(self._flow, stage, call.prompt)
        if not (sender and (line := lines.answered_of_run(tx, row.id, run_id, question.request))):
            return None
        if not (reply := reply_for(sender, question, line, lines.contents(tx, [line.id])[line.id])):
            return None
        lines.delete(tx, [line.id])
        outcome = replace(stage.outcome_of(call.prompt, reply), key=call.key, batched=True)
        checkpoint = checkpoints.new(run_id, label, call.prompt, outcome, reply.usage, f"line.{line.id}", 0, None)
        self._reports.add(row.id, run_id, report := track(self._flow, stage, row, label, call.prompt).report())
        checkpoint["basis"], tally = report.basis, self._dispatch.tallies[row.id, label]
        tally["calls_used"] += 1
        if outcome.error:
            return checkpoint
        tally["made"] += 1
        return findable(checkpoint, row.id, question.request, replies.new_number(tx.now), reply.usage.output_tokens)
