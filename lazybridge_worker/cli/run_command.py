"""`run` and `resume`: check everything, start the batch, see it through, and write its results.

What is slow to import is imported only after the workers are spawned, so that they start meanwhile.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lazybridge_worker.cli.detaching import Background
from lazybridge_worker.cli.signals import Stopping
from lazybridge_worker.cli.supervisor import Supervisor
from lazybridge_worker.cli.target import Target, followed
from lazybridge_worker.cli.terminal import Exit, print_json, reserve_stdout, say, start_logging
from lazybridge_worker.codec import digest
from lazybridge_worker.errors import UsageError

if TYPE_CHECKING:
    from lazybridge_worker.client.batch import Batch, Command
    from lazybridge_worker.client.limits import Limits
    from lazybridge_worker.client.status import Status
    from lazybridge_worker.flow.flow import Flow

TEND_SECONDS = 0.25


@dataclass(frozen=True)
class Rows:
    path: str
    column: str | None
    limit: int | None
    fresh: bool
    name: str | None
    attach: str | None = None

    def batch_name(self, target: Target) -> str:
        from lazybridge_worker.client.names import check_name, default_name

        return default_name(target.label, self.path) if self.name is None else check_name(self.name, "--name")


def dry_run(
    target: Target, rows: Rows, as_json: bool, redo: list[str] | None, redo_rows: str | None, by: str | None
) -> None:
    from lazybridge_worker.cli import views
    from lazybridge_worker.client.batch import check_limit
    from lazybridge_worker.client.estimate import estimate
    from lazybridge_worker.client.intake import Intake
    from lazybridge_worker.client.redo import RedoRequest

    stdout, flow = reserve_stdout(), target.load()
    intake = Intake(flow, rows.path, rows.column, check_limit(rows.limit), rows.attach)
    found = estimate(flow, intake, rows.batch_name(target), rows.fresh, RedoRequest.of(redo, redo_rows), by)
    views.show_estimate(found, as_json, stdout)


class BatchCommand:
    """One command's time with a batch."""

    def __init__(
        self,
        detach: bool,
        flower_port: int | None,
        as_json: bool,
        redo: list[str] | None,
        redo_rows: str | None,
        explode: bool | None,
    ) -> None:
        if detach and as_json:
            raise UsageError("With --detach there is no final status for --json to print. Use `status --json`.")
        self._background = Background() if detach else None
        self._flower_port, self._as_json, self._explode = flower_port, as_json, explode
        self._stdout, self._flower = reserve_stdout(), Supervisor("Flower")
        self._redo_options = redo, redo_rows
        self._stopping, self._is_limited = Stopping(), False

    def run(self, target: Target, rows: Rows, output: str | None, workers: int, limits: Mapping[str, Any]) -> Exit:
        with self._prepare(target, output, rows.path, workers):
            from lazybridge_worker.client.batch import read_input, start_batch
            from lazybridge_worker.client.limits import Limits

            checked = Limits(**limits)
            checked.check(self._flow)
            name, self._is_limited = rows.batch_name(target), rows.limit is not None
            intake = read_input(self._flow, name, rows.path, rows.column, rows.limit, rows.attach)
            return self._attend(
                name,
                checked,
                lambda command: start_batch(
                    self._flow, intake, name, limits, rows.limit, rows.fresh, command, self._redo
                ),
            )

    def resume(
        self, name: str, target: str | None, output: str | None, workers: int | None, limits: Mapping[str, Any]
    ) -> Exit:
        from lazybridge_worker.client.batch import open_batch, resume_batch

        started = open_batch(name).as_started()
        stored, project = started.command, open_batch(name).project()
        if not (target := target or followed(stored.get("target"), project.target)):
            raise UsageError(
                f"'{name}' was started from Python. Say where its pipeline is, with --target file.py:name."
            )
        self._explode = stored.get("explode") if self._explode is None else self._explode
        workers = stored.get("workers", 1) if workers is None else workers
        with self._prepare(Target.parse(target), output or project.output(), project.input(), workers):
            checked = replace(started.limits, **limits)
            checked.check(self._flow)
            return self._attend(
                name, checked, lambda command: resume_batch(self._flow, name, limits, command, self._redo)
            )

    def _prepare(self, target: Target, output: str | None, input_path: str | None, workers: int) -> ExitStack:
        """Leaving what it returns ends every process that this one started."""
        if output == "-" and (self._background or self._as_json):
            raise UsageError("Results cannot go to standard output with --detach or --json. Give -o a file.")
        self._target, self._output, self._input, self._worker_count = target, output, input_path, workers
        with ExitStack() as processes:
            self._workers = processes.enter_context(Supervisor("worker", [str(target)]))
            self._stopping.give_up_calls = self._workers.kill
            processes.enter_context(self._flower)
            if not self._background:  # whose children must inherit its log, not the terminal
                self._spawn()
            from lazybridge_worker.client.redo import RedoRequest
            from lazybridge_worker.files import check_output

            self._redo = RedoRequest.of(*self._redo_options)
            if output:
                check_output(output, input_path)
            self._flow = target.load()
            _check_for_workers(self._flow, workers)
            start_logging("WARNING")
            return processes.pop_all()

    def _spawn(self) -> None:
        self._workers.spawn(self._worker_count)
        self._flower.spawn(self._flower_port is not None)

    def _attend(self, name: str, limits: Limits, start: Callable[[Command], Batch]) -> Exit:
        before, batch, interrupted = _status_of(name), None, False
        try:
            batch = self._start(name, limits, start)
            self._wait(batch)
            self._stopping.is_working = False
        except KeyboardInterrupt:
            interrupted = True
            self._workers.ask_to_stop()
            if self._worker_count:
                say("Stopping. Saving the calls in flight; press Ctrl-C again to give them up.")
        finally:
            self._workers.drain()
        if batch is None:
            say("It was stopped before all its rows were stored. Run the same command to continue.")
            return Exit.INTERRUPTED
        status = batch.status()
        if self._flow.is_observed and status.state == "finished":
            deque(batch.results(), maxlen=0)  # sessions and `verbose` hear of a run when it is read
        self._conclude(batch, status, before)
        if status.only_waits_left:
            return Exit.WAITING
        if status.state != "finished":
            return Exit.INTERRUPTED if interrupted else Exit.PAUSED if status.state == "paused" else Exit.SOME_FAILED
        return Exit.SOME_FAILED if status.failed else Exit.DONE

    def _conclude(self, batch: Batch, status: Status, before: Status | None) -> None:
        from lazybridge_worker.cli import views

        with redirect_stdout(self._stdout):
            if self._output:
                batch.export(self._output, explode=bool(self._explode))
            if self._as_json:
                print_json(status.to_dict())
        say(
            views.summary(
                status, before, self._output, has_own_workers=self._worker_count > 0, is_limited=self._is_limited
            )
        )

    def _start(self, name: str, limits: Limits, start: Callable[[Command], Batch]) -> Batch:
        from lazybridge_worker.client import deployment as deployments
        from lazybridge_worker.client.batch import Command
        from lazybridge_worker.client.project import whereabouts

        deployment = deployments.current()
        deployment.courier  # noqa: B018 (it starts the broker, or finds it out of reach)
        output = self._output and self._output != "-" and os.path.abspath(self._output)
        command = {"target": str(self._target), "output": output or None, "workers": self._worker_count}
        command |= {"explode": True} if self._explode else {}
        command |= whereabouts(deployment.database.path, self._input)
        slots, owner = max(deployments.SLOTS, limits.concurrency), deployment.owner if self._worker_count else ""
        orders = {"hashes": [self._flow.hash], "slots": slots, "queues": [], "owner": owner, "log_level": "WARNING"}
        log = deployment.database.folder / f"batch-{digest(name)[:8]}.log"
        if self._background:
            self._background.log_to(log)
            start_logging("WARNING")  # what the start says is for the terminal
            self._spawn()
        self._start_flower()
        self._workers.go(**orders)
        batch = start(Command(owner, command))
        batch.progress = False
        if self._background:
            self._detach(name, log)
        return batch

    def _detach(self, name: str, log: Path) -> None:
        from lazybridge_worker.cli import views

        assert self._background
        while not self._workers.tend():
            pass
        say(views.detached(name, os.getpid(), log))
        self._stdout.close()
        self._background.release()
        start_logging("WARNING")

    def _start_flower(self) -> None:
        if self._flower_port is not None:
            self._flower.go(address="127.0.0.1", port=self._flower_port)
            while not self._flower.tend():
                pass
            say(f"Flower is at http://127.0.0.1:{self._flower_port}")

    def _wait(self, batch: Batch) -> None:
        from lazybridge_worker.display.progress import showing_progress

        def read_status() -> Status:
            status = batch.status()
            return replace(status, unserved=[]) if self._worker_count else status  # they are only starting

        with showing_progress(read_status, True, transient=True):
            while True:
                self._flower.tend(0)
                # While its own workers start, waiting would take those of another store for the only ones.
                if self._workers.tend() or batch.status().state != "active":
                    with suppress(TimeoutError):
                        batch.wait(TEND_SECONDS)  # which keeps the embedded broker alive too
                        return


def open_to_stop(name: str) -> Batch:
    """With its pipeline if it has calls at a provider, since that may hold the keys, and reads the replies."""
    from lazybridge_worker.client import deployment as deployments
    from lazybridge_worker.client.batch import Batch, open_batch

    batch = open_batch(name)
    if (status := batch.status()).at_provider or (status.batched_calls and status.state != "finished"):
        start_logging("WARNING")
        with suppress(UsageError):
            if target := followed(batch.as_started().command.get("target"), batch.project().target):
                return Batch(deployments.current(), batch._as_started, Target.parse(target).load())
    return batch


def _check_for_workers(flow: Flow, workers: int) -> None:
    from lazybridge_worker.runtime.stages import check_engines, check_shareable

    if workers:
        check_engines(flow)
    if workers != 1:
        check_shareable(flow)


def _status_of(name: str) -> Status | None:
    from lazybridge_worker.client import deployment as deployments
    from lazybridge_worker.client.batch import open_batch

    deployments.current()  # a store that will not open is not a batch that is missing
    with suppress(UsageError):
        return open_batch(name).status()
    return None
