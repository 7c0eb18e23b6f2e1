"""A batch whose row this transaction has locked, and every change to its state."""

from functools import cached_property
from operator import attrgetter

from lazybridge_worker.codec import from_fields, loads
from lazybridge_worker.runtime import budget
from lazybridge_worker.runtime.evidence import Evidence
from lazybridge_worker.settings import redact
from lazybridge_worker.store.batches import COLUMNS, BatchRow
from lazybridge_worker.store.sql import as_json
from lazybridge_worker.store.states import BatchMove, BatchState

_COUNTS = ("tickets_out", "tickets_held", "tickets_parked", "tickets_stale", "waits", "finished")
PROGRESS = ("state", "reason", "spent", "reserved", "evidence", *_COUNTS)  # the columns that workers change
SETTINGS = tuple(name for name in COLUMNS if name not in (*PROGRESS, "id", "updated_at"))
_progress, _settings = attrgetter(*PROGRESS), attrgetter(*SETTINGS)


class LockedBatch:
    def __init__(self, row: BatchRow) -> None:
        self.row = row
        self.none_pending = False  # known, so not worth a query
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
    def stages(self) -> dict[str, Evidence]:
        return {stage: from_fields(Evidence, fields) for stage, fields in loads(self.row.evidence).items()}

    def evidence(self, stage: str) -> Evidence:
        return self.stages.get(stage) or self.stages.setdefault(stage, Evidence())

    def pay(self, cost: float | None) -> None:
        self.row.spent += cost or 0
        if cost is None and self.row.max_cost is not None:
            self.pause("A call's cost was not reported, so its budget cannot be kept. Continue with --max-cost none.")

    def start(self) -> None:
        """What was seen of its servers is forgotten, so that they are asked again."""
        self.row.state, self.row.reason = BatchMove.START.after(self.row.state), as_json("")
        self.stages = {stage: Evidence(each.calls, each.dearest) for stage, each in self.stages.items()}

    def pause(self, reason: str) -> None:
        if self.row.state in BatchMove.PAUSE.origins:
            self.row.state, self.row.reason = BatchMove.PAUSE.target, as_json(redact(reason))

    def cancel(self) -> None:
        self.row.state, self.row.reason = BatchMove.CANCEL.after(self.row.state), as_json("")

    def finish(self) -> None:
        if self.row.state in BatchMove.FINISH.origins:
            self.row.state = BatchMove.FINISH.target

    def changed_columns(self) -> tuple[str, ...]:
        """Those to save. They come in whole sets, so that many batches can be saved by one statement."""
        if "stages" in vars(self):
            self.row.evidence = as_json({stage: vars(evidence) for stage, evidence in self.stages.items()})
        if _settings(self.row) != self._settings:
            return PROGRESS + SETTINGS
        return PROGRESS if _progress(self.row) != self._progress else ()
