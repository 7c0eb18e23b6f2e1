"""A batch whose row this transaction has locked, and every change to its state."""

from functools import cached_property
from operator import attrgetter
from typing import Any

from lazybridge_worker.codec import from_fields, loads
from lazybridge_worker.runtime import budget
from lazybridge_worker.runtime.evidence import Evidence
from lazybridge_worker.settings import redact
from lazybridge_worker.store.batches import COLUMNS, BatchRow
from lazybridge_worker.store.sql import as_json
from lazybridge_worker.store.states import BatchMove, BatchState

ROWS_WAIT = "Its remaining rows wait"  # starts the reason for a pause that ends with any of those waits
_COUNTS = ("tickets_out", "tickets_held", "tickets_parked", "tickets_stale", "waits", "handed_over", "finished")
PROGRESS = ("state", "reason", "spent", "reserved", "evidence", *_COUNTS)  # the columns that workers change
SETTINGS = tuple(name for name in COLUMNS if name not in (*PROGRESS, "id", "name", "submitted", "updated_at"))
_progress, _settings = attrgetter(*PROGRESS), attrgetter(*SETTINGS)


class LockedBatch:
    def __init__(self, row: BatchRow) -> None:
        self.row = row
        self.none_pending = False  # known, so not worth a query
        self._evidence: dict[str, Evidence] = {}  # of the stages asked about, which may be few of many
        self._state, self._were_out = row.state, row.tickets_out
        self._progress, self._settings = _progress(row), _settings(row)

    @property
    def is_active(self) -> bool:
        return self.row.state == BatchState.ACTIVE

    @property
    def has_moved(self) -> bool:
        return self.row.state != self._state

    @property
    def room(self) -> int:
        """How many more calls may be sent now."""
        row = self.row
        if not self.is_active or row.unchecked:
            return 0
        most = row.concurrency if row.max_cost is None else budget.room(row, self.stages.values(), self._were_out)
        return max(0, most - row.tickets_out)

    @cached_property
    def _stored_evidence(self) -> dict[str, dict[str, Any]]:
        return dict(loads(self.row.evidence))

    @property
    def stages(self) -> dict[str, Evidence]:
        return {stage: self.evidence(stage) for stage in self._stored_evidence | self._evidence}

    def evidence(self, stage: str) -> Evidence:
        if stage not in self._evidence:
            self._evidence[stage] = from_fields(Evidence, self._stored_evidence.get(stage, {}))
        return self._evidence[stage]

    def forget_evidence(self) -> None:
        self._stored_evidence, self._evidence, self.row.evidence = {}, {}, as_json({})

    def pay(self, cost: float | None) -> None:
        self.row.spent += cost or 0
        if cost is None and self.row.max_cost is not None:
            self.pause("A call's cost was not reported, so its budget cannot be kept. Continue with --max-cost none.")

    def start(self) -> None:
        """What was seen of its servers is forgotten, so that they are asked again."""
        self.row.state, self.row.reason = BatchMove.START.after(self.row.state), as_json("")
        self._evidence = {stage: Evidence(each.calls, each.dearest, each.mean) for stage, each in self.stages.items()}

    def pause(self, reason: str) -> None:
        if self.row.state in BatchMove.PAUSE.origins or self._only_waits:
            self.row.state, self.row.reason = BatchMove.PAUSE.target, as_json(redact(reason))

    @property
    def _only_waits(self) -> bool:
        return self.row.state == BatchState.PAUSED and loads(self.row.reason).startswith(ROWS_WAIT)

    def wake(self) -> None:
        """A wait has ended. A pause for any other reason stands."""
        if self._only_waits:
            self.start()

    def cancel(self) -> None:
        self.row.state, self.row.reason = BatchMove.CANCEL.after(self.row.state), as_json("")

    def finish(self) -> None:
        if self.row.state in BatchMove.FINISH.origins:
            self.row.state = BatchMove.FINISH.target

    def changed_columns(self) -> tuple[str, ...]:
        """Those to save. They come in whole sets, so that many batches can be saved by one statement."""
        if self._evidence:
            changed = {stage: evidence.pack() for stage, evidence in self._evidence.items()}
            self.row.evidence = as_json(self._stored_evidence | changed)
        if _settings(self.row) != self._settings:
            return PROGRESS + SETTINGS
        return PROGRESS if _progress(self.row) != self._progress else ()
