"""What every composition can do: be called, submitted, batched, nested and used as a tool.

The durable ways in import the client when first used, since Celery and SQLAlchemy are slow to import.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, time, timedelta
from functools import cached_property
from os import PathLike
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Generic, TypedDict, Unpack

from lazybridge_worker.agents.lowering import Lowerable, StageLike, lower, verified
from lazybridge_worker.agents.narration import narrate_steps
from lazybridge_worker.agents.tasks import Task, task_for
from lazybridge_worker.agents.tools import agent_tool
from lazybridge_worker.codec import digest
from lazybridge_worker.errors import PlanCompileError, UsageError
from lazybridge_worker.flow.attachments import digests_in
from lazybridge_worker.flow.columns import is_frame
from lazybridge_worker.flow.envelope import Envelope, Payload
from lazybridge_worker.flow.events import Event
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.shapes import Named
from lazybridge_worker.flow.tool_loop import Tool
from lazybridge_worker.options import Count, check_values, checked
from lazybridge_worker.runtime.direct import call_now
from lazybridge_worker.runtime.drafts import refuse_direct_call
from lazybridge_worker.runtime.loop import block_on
from lazybridge_worker.runtime.stage_context import check_not_importing, is_in_durable_function
from lazybridge_worker.runtime.stages import check_engines

if TYPE_CHECKING:
    from lazybridge_worker.client.batch import Batch
    from lazybridge_worker.client.estimate import Estimate
    from lazybridge_worker.client.intake import Source
    from lazybridge_worker.client.limits import LimitOptions
    from lazybridge_worker.client.run import Run


class BatchOptions(TypedDict, total=False):
    """The keywords of `Composable.batch`."""

    name: str | None
    column: str | None
    attach: str | None
    limit: int | None
    fresh: bool
    redo: str | Sequence[str] | None
    redo_rows: str | int | Iterable[int] | None
    progress: bool | None
    concurrency: int
    max_cost: float | EllipsisType | None
    rpm: float | None
    tpm: float | None
    by: str | datetime | time | timedelta | None


class Composable(Lowerable, Generic[Payload]):
    """The ways to run a composition. `Payload` is the type of its answer."""

    @cached_property
    def flow(self) -> Flow:
        """What it was built into, which the runtime runs."""
        return Flow(self.name, self.node, self.has_own_name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def __call__(self, task: Any = None, /, **inputs: Any) -> Envelope[Payload]:
        """Run it here and now. A failure is returned in the Envelope.

        The task may be a list of messages. `attach=` takes an image or a PDF, or a list: paths, bytes or URLs.
        """
        return block_on(self._perform(self._task(task, inputs)))

    async def arun(self, task: Any = None, /, **inputs: Any) -> Envelope[Payload]:
        """The async form of a call."""
        return await self._perform(self._task(task, inputs))

    def run_many(
        self,
        tasks: Iterable[Any],
        concurrency: Count | None = None,
        *,
        column: str | None = None,
        attach: str | None = None,
    ) -> list[Envelope[Payload]]:
        """Call it on each task, or each row of a data frame, 100 at a time by default. Results keep their order."""
        return block_on(self.arun_many(tasks, concurrency, column=column, attach=attach))

    async def arun_many(
        self,
        tasks: Iterable[Any],
        concurrency: Count | None = None,
        *,
        column: str | None = None,
        attach: str | None = None,
    ) -> list[Envelope[Payload]]:
        """The async form of `run_many`."""
        if isinstance(tasks, str | bytes | PathLike | Mapping):
            raise UsageError("run_many takes a list of tasks or a data frame.")
        check_values("run_many", {"concurrency": concurrency or None, "column": column}, Composable.arun_many)
        if column is not None or attach is not None or is_frame(tasks):
            from lazybridge_worker.client.intake import tasks_in

            prepared = [Task(*row) for row in tasks_in(self.flow, tasks, column, attach)]
        else:
            prepared = [self._task(task, {}) for task in tasks]
            self.flow.checks.rows_are_read(prepared[0].inputs if prepared else ())
        waiting, results = enumerate(prepared), dict[int, Envelope]()

        async def work() -> None:
            for index, task in waiting:
                results[index] = await self._perform(task, index)

        await asyncio.gather(*(work() for _ in range(min(concurrency or 100, len(prepared)))))
        return [results[index] for index in range(len(prepared))]

    def submit(self, task: Any = None, /, *, key: str | None = None, **inputs: Any) -> Run:
        """Run it durably, on Celery. The same key and task find the same run. It takes `attach=` as a call does."""
        return self._submit(self._task(task, inputs), key)

    async def asubmit(self, task: Any = None, /, *, key: str | None = None, **inputs: Any) -> Run:
        """The async form of `submit`."""
        return await asyncio.to_thread(self._submit, self._task(task, inputs), key)

    def find(self, key: str) -> Run:
        """The run that was submitted under this key, from any process. Nothing is started."""
        from lazybridge_worker.client.run import find

        return find(self.flow, key, self._narrate)

    def batch(
        self,
        rows: Source,
        *,
        name: str | None = None,
        column: str | None = None,
        attach: str | None = None,
        limit: int | None = None,
        fresh: bool = False,
        redo: str | Sequence[str] | None = None,
        redo_rows: str | int | Iterable[int] | None = None,
        progress: bool | None = None,
        concurrency: int = 100,
        max_cost: float | EllipsisType | None = ...,
        rpm: float | None = None,
        tpm: float | None = None,
        by: str | datetime | time | timedelta | None = None,
    ) -> Batch:
        """Run it durably on strings, dicts or a file's rows. Under the same name, it pays only for what has changed.

        Args:
            rows: A list, a data frame or a file's path.
            name: Finds the batch again. By default it comes from the composition and the file.
            column: The column that holds the task.
            attach: The column that holds each row's images or PDFs: paths, bytes or URLs.
            limit: Run only this many of the first rows.
            fresh: Pay for everything again.
            redo: A stage, or a list of stages, to run again although nothing is seen to have changed.
            redo_rows: Only for these rows: numbers from 1, text such as "3,10-20", or "detoured".
            progress: Whether waiting shows a bar. By default it does on a terminal or in a notebook.
            concurrency: Calls in flight, over all workers.
            max_cost: US dollars, for all that the batch ever spends. Left out, it stays as it was; None lifts it.
            rpm: Requests a minute.
            tpm: Tokens a minute.
            by: Finish by then, as in "12h" or "08:00", at half price through the providers' batch APIs where it can.
        """
        from lazybridge_worker.client.batch import read_input, start_batch
        from lazybridge_worker.client.redo import RedoRequest

        check_not_importing()
        name = self._batch_name(rows) if name is None else name
        limits = {
            "concurrency": concurrency,
            "rpm": rpm,
            "tpm": tpm,
            "by": by,
            **({} if max_cost is ... else {"max_cost": max_cost}),
        }
        again = RedoRequest.of(redo, redo_rows)
        intake = read_input(self.flow, name, rows, column, limit, attach)
        batch = start_batch(self.flow, intake, name, limits, limit, fresh, redo=again)
        batch.progress = progress
        return batch

    async def abatch(self, rows: Source, **options: Unpack[BatchOptions]) -> Batch:
        """The async form of `batch`."""
        return await asyncio.to_thread(self.batch, rows, **options)

    def resume(
        self,
        name: str,
        *,
        redo: str | Sequence[str] | None = None,
        rows: str | int | Iterable[int] | None = None,
        **limits: Unpack[LimitOptions],
    ) -> Batch:
        """Continue a batch from its stored rows. Takes `concurrency`, `max_cost`, `rpm`, `tpm` and `by`.

        `redo` names stages to run again, for all rows or for `rows`.
        """
        from lazybridge_worker.client.batch import resume_batch
        from lazybridge_worker.client.redo import RedoRequest

        return resume_batch(self.flow, name, limits, redo=RedoRequest.of(redo, rows))

    def dry_run(
        self,
        rows: Source,
        *,
        name: str | None = None,
        column: str | None = None,
        attach: str | None = None,
        limit: int | None = None,
        fresh: bool = False,
        redo: str | Sequence[str] | None = None,
        redo_rows: str | int | Iterable[int] | None = None,
        by: str | datetime | time | timedelta | None = None,
    ) -> Estimate:
        """What `batch` would reuse, call and cost. It spends nothing."""
        from lazybridge_worker.client.batch import check_limit
        from lazybridge_worker.client.estimate import estimate
        from lazybridge_worker.client.intake import Intake
        from lazybridge_worker.client.redo import RedoRequest

        intake = Intake(self.flow, rows, column, check_limit(limit), attach)
        return estimate(self.flow, intake, name or self._batch_name(rows), fresh, RedoRequest.of(redo, redo_rows), by)

    def _batch_name(self, rows: Source) -> str:
        from lazybridge_worker.client.intake import path_of
        from lazybridge_worker.client.names import default_name

        return default_name(self.name, path_of(rows), None if self.has_own_name else self.flow)

    @checked(PlanCompileError)
    def as_tool(
        self,
        name: str | None = None,
        description: str | None = None,
        *,
        verify: StageLike | None = None,
        max_verify: Count = 3,
    ) -> Tool:
        """It as a tool for a model, under this name and description. `verify` judges each of its answers."""
        node = lower(self).node
        node = node if verify is None else verified(Named(self.name, node), verify, max_verify)
        return agent_tool(name or self.name, description or self.description, node)

    def _task(self, task: Any, inputs: Mapping[str, Any]) -> Task:
        return task_for(self.flow, task, inputs, self._takes_inputs)

    @property
    def _takes_inputs(self) -> bool:
        return len(self.node.inputs) > 1

    async def _perform(self, task: Task, index: int | None = None, **setting: Any) -> Envelope:
        """`index` is set for one task of many."""
        check_not_importing()
        if self.checkpointing and not is_in_durable_function():
            if setting:
                raise UsageError("A plan with a checkpoint_key streams through submit(task).stream().")
            return await (await asyncio.to_thread(self._submit, task, None, index)).aresult()
        if not is_in_durable_function():
            refuse_direct_call(self.flow)
        if not self.flow.checked:
            check_engines(self.flow)
        if task.enclosed and task.files:
            setting |= {"enclosed": task.enclosed, "read_file": task.files.read}
        return await call_now(self.flow, task.text, index is not None, inputs=task.inputs, **setting)

    def _submit(self, task: Task, key: str | None, index: int | None = None) -> Run:
        from lazybridge_worker.client.run import submit
        from lazybridge_worker.client.submitting import NewTask

        check_not_importing()
        anew_if_done = False
        if key is None and (durable := self.checkpointing):
            key = (
                f"{durable.key}/{digest(task.text, index, *digests_in(task.enclosed))}"
                if durable.fork or index is not None
                else durable.key
            )
            anew_if_done = not durable.resume
        new = NewTask(task.text, task.inputs, anew_if_done, task.enclosed, task.files)
        return submit(self.flow, new, key, self._narrate)

    def _narrate(self, events: Iterable[Event]) -> Iterator[Event]:
        """Turn the planner's events into those that this composition documents."""
        return narrate_steps(events, self.name)
