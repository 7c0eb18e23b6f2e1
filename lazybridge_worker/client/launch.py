"""Starting a batch or a submitted task, for the first time or again. It is one operation, whatever has changed."""

import json
import math
import os
import secrets
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from lazybridge_worker.client.deployment import Deployment
from lazybridge_worker.client.intake import Intake, earlier_readings, reading_of
from lazybridge_worker.codec import digest, loads
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.runtime.dispatch import Dispatch, Outgoing
from lazybridge_worker.runtime.loop import shared_loop
from lazybridge_worker.runtime.plans import Plans
from lazybridge_worker.runtime.stages import engines_of
from lazybridge_worker.store import batches, checkpoints, results, runs, spool, tallies, tickets
from lazybridge_worker.store.sql import Row, Transaction, as_json
from lazybridge_worker.store.tables import BatchState, RunState

LONGEST_NAME = 500
MOST_CONCURRENCY = 100_000
PAGE = 1000


@dataclass(frozen=True)
class Limits:
    concurrency: int = 100  # calls in flight, over all workers
    max_cost: float | None = None  # US dollars, for all that the batch has ever spent
    rpm: float | None = None
    tpm: float | None = None

    def __post_init__(self) -> None:
        if type(self.concurrency) is not int or not 0 < self.concurrency <= MOST_CONCURRENCY:
            raise UsageError(
                f"concurrency is {self.concurrency!r}. Give a whole number from 1 to {MOST_CONCURRENCY:,}."
            )
        for name, value in asdict(self).items():
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise UsageError(f"{name} is {value!r}. Give a number above 0.")

    @classmethod
    def of(cls, batch: Row) -> "Limits":
        return cls(batch.concurrency, batch.max_cost, batch.rpm, batch.tpm)

    def check(self, flow: Flow) -> None:
        for engine in engines_of(flow) if self.max_cost else ():
            if engine.cost(1, 1) is None:
                raise UsageError(
                    f"A budget needs prices, and that of {engine.model} is unknown. "
                    "Give its LLMEngine price=(input, output), in US dollars for a million tokens."
                )


def check_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or len(name) > LONGEST_NAME:
        raise UsageError(f"{what} is {name!r:.80}. Use printable text of up to {LONGEST_NAME} characters.")
    return name


def submitted_name(flow: Flow, key: str) -> str:
    return f"{flow.name}/{check_name(key, 'The key')}"


class Launch:
    def __init__(self, deployment: Deployment, flow: Flow, name: str, supervised: bool = False) -> None:
        self._deployment, self._flow, self._name, self._supervised = deployment, flow, name, supervised
        self._courier = deployment.courier

    def rows(self, intake: Intake, limits: Limits, fresh: bool, command: Mapping[str, Any] | None) -> Row:
        """Returns once every row is stored. Work begins with the first of them."""
        spec: dict[str, Any] = {
            "columns": list(intake.columns),
            "column": intake.column,
            "reading": list(intake.reading),
            "command": command,
        }
        spec["input"] = intake.path and os.path.abspath(intake.path)
        total, rows_digest = intake.spool.total, intake.spool.digest

        def begin(tx: Transaction) -> Row:
            return self._restart(tx, self._lock(tx, False), spec, limits, fresh, (rows_digest, total))

        def load(tx: Transaction) -> Row:
            now = next(iter(batches.lock(tx, [batch.id])), None)
            if not now or now.load != batch.load:
                raise UsageError(f"Batch '{self._name}' was replaced or deleted while its rows were being stored.")
            if now.loaded < stored + len(chunk):  # or the same command, run twice, is ahead
                runs.add(tx, now, now.loaded, chunk[now.loaded - stored :])
                now = self._change(tx, now, loaded=stored + len(chunk))
            return now

        self._find_earlier_runs(intake)
        batch = self._transact(begin)
        stored = batch.loaded
        for chunk in intake.spool.chunks(batch.sample, stored) if stored < total else ():
            self._transact(load)
            stored += len(chunk)
        return batch

    def _find_earlier_runs(self, intake: Intake) -> None:
        """An edit that reads one more column must not make every row a new one."""
        database = self._deployment.database
        with database.reading() as tx:
            batch = batches.named(tx, self._name)
        for names in intake.renamings(batch) if batch and batch.digest != intake.spool.digest else ():
            with database.writing() as tx:
                batches.lock(tx, [batch.id])
                runs.rename(tx, names)

    def stored_rows(self, limits: Limits, command: Mapping[str, Any] | None) -> Row:
        def begin(tx: Transaction) -> Row:
            batch = batches.lock_named(tx, self._name)
            if batch.loaded < batch.total:
                raise UsageError(
                    f"Only {batch.loaded:,} rows of '{self._name}' were stored. Run it again from its input."
                )
            spec = loads(batch.spec) | ({"command": command} if command else {})
            if not batch.submitted:
                spec["reading"] = list(reading_of(self._flow, spec["columns"], spec["column"]))
            return self._restart(tx, batch, spec, limits, False, (batch.digest, batch.total))

        return self._transact(begin)

    def task(self, task: str, inputs: Mapping[str, str], anew_if_done: bool = False) -> Row:
        cells = {**{f"input.{name}": value for name, value in inputs.items()}, "task": task}
        spec = {"columns": list(cells), "column": None, "reading": ["task", {name: f"input.{name}" for name in inputs}]}
        content = digest(task, sorted(inputs.items()))

        def begin(tx: Transaction) -> Row:
            batch = self._lock(tx, True)
            done = batch.state == BatchState.FINISHED and not runs.count(tx, batch, RunState.FAILED)
            if batch.load and batch.digest != content and not (done and anew_if_done):
                raise UsageError(
                    f"The key of '{self._name}' belongs to a different task. Use another key for this one."
                )
            if done and not anew_if_done:
                return batch
            batch = self._restart(tx, batch, spec, Limits(MOST_CONCURRENCY), done, (content, 1))
            if batch.loaded == 0:
                runs.add(tx, batch, 0, [(spool.identity(batch.sample, content), json.dumps(cells))])
                batch = self._change(tx, batch, loaded=1)
            return batch

        return self._transact(begin)

    def _transact(self, change: Callable[[Transaction], Row]) -> Row:
        """Make the change, and send whatever the batch then has room for."""
        with self._deployment.database.writing() as tx:
            batch, outgoing = change(tx), Outgoing()
            if worker := self._deployment.worker:
                worker.runner.prefer(self._flow, batch.id)
            if batch.state == BatchState.ACTIVE and batch.flow == self._flow.hash:
                dispatch = Dispatch(tx, [batch], lambda _: self._flow, Plans())
                dispatch.accounts[batch.id].mind_budget()
                dispatch.advance({}, [batch.id])
                outgoing = dispatch.close()
        shared_loop().call_soon_threadsafe(self._courier.send, outgoing)
        return batch

    def _lock(self, tx: Transaction, submitted: bool) -> Row:
        blank = {"pipeline": self._flow.name, "sample": _new_sample(), "spec": "{}", "concurrency": 1}
        batch = batches.lock_or_create(tx, self._name, submitted=submitted, **blank)
        if bool(batch.submitted) != submitted:
            raise UsageError(f"'{self._name}' is already the name of a {'batch' if submitted else 'submitted run'}.")
        return batch

    def _restart(
        self, tx: Transaction, batch: Row, spec: dict[str, Any], limits: Limits, fresh: bool, rows: tuple[str, int]
    ) -> Row:
        flow, spec = self._flow, {**spec, "earlier_readings": earlier_readings(batch, spec["reading"])}
        changes: dict[str, Any] = {"state": BatchState.ACTIVE.value, "reason": '""', **asdict(limits)}
        changes |= {"flow": flow.hash, "pipeline": flow.name, "spec": as_json({**spec, "labels": flow.labels})}
        new_rows, new_flow = fresh or rows[0] != batch.digest, flow.hash != batch.flow
        if new_rows:
            changes |= {"digest": rows[0], "total": rows[1], "loaded": 0, "load": batch.load + 1}
        if fresh:
            changes["sample"] = _new_sample()
        if batch.load:
            _set_failures_aside(tx, batch)
            changes |= {"started_at": tx.now, "finished": 0}
            if new_rows or new_flow:
                tickets.supersede(tx, batch.id)
                tallies.restart(tx, batch.id)
                changes |= {"reuse_below": batches.next_checkpoint_id(tx), "dearest": 0, "paid_calls": 0}
                if not new_rows:
                    runs.put_all_back(tx, batch)
            else:
                runs.put_back(tx, batch, RunState.FAILED)
                tickets.hurry(tx, batch.id)
                if self._supervised:  # then it was a person who killed the whole command, and no stage is to blame
                    tickets.forgive(tx, batch.id)
        return self._change(tx, batch, **changes)

    @staticmethod
    def _change(tx: Transaction, batch: Row, **columns: Any) -> Row:
        batches.change(tx, {"id": batch.id, **columns})
        return batch._replace(**columns)


def _new_sample() -> str:
    return secrets.token_hex(5)


def _set_failures_aside(tx: Transaction, batch: Row) -> None:
    """So that each failed row tries its failed call, or its exhausted loop, again."""
    start = 0
    while failed := runs.failed(tx, batch, start, PAGE):
        redo = [key for run in failed for key in results.failure_of(run).redo]
        checkpoints.void(tx, [run.id for run in failed], redo)
        start = failed[-1].position + 1
