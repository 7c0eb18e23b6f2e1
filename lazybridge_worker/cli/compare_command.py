"""`compare`: `run` for the batch of a comparison, which ends with its figures."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

from lazybridge_worker.cli.run_command import BatchCommand, Rows
from lazybridge_worker.cli.target import Target
from lazybridge_worker.cli.terminal import Exit, print_json, reserve_stdout, say
from lazybridge_worker.flow.display import counted
from lazybridge_worker.flow.flow import Flow

if TYPE_CHECKING:
    from lazybridge_worker.client.batch import Batch
    from lazybridge_worker.client.comparing.sampling import ChosenRows
    from lazybridge_worker.client.status import Status


def _read(flow: Flow, rows: Rows, sample: int | None, seed: int) -> tuple[ChosenRows, str]:
    """With the batch's name."""
    from lazybridge_worker.client.comparing.running import comparison_name
    from lazybridge_worker.client.comparing.sampling import Choice, ChosenRows
    from lazybridge_worker.client.names import check_name

    chosen = ChosenRows(flow, rows.path, rows.column, rows.attach, Choice(sample, seed, rows.limit))
    return chosen, comparison_name(flow, chosen) if rows.name is None else check_name(rows.name, "--name")


def dry_run(
    target: Target,
    rows: Rows,
    sample: int | None,
    seed: int,
    as_json: bool,
    redo: list[str] | None,
    redo_rows: str | None,
    by: str | None,
) -> None:
    from lazybridge_worker.cli import views
    from lazybridge_worker.client.comparing.running import in_every_variant
    from lazybridge_worker.client.estimate import estimate
    from lazybridge_worker.client.redo import RedoRequest

    stdout, flow = reserve_stdout(), target.load()
    again = in_every_variant(flow, RedoRequest.of(redo, redo_rows))
    found = estimate(flow, *_read(flow, rows, sample, seed), rows.fresh, again, by)
    views.show_estimate(found, as_json, stdout)


class CompareCommand(BatchCommand):
    def compare(
        self,
        target: Target,
        rows: Rows,
        sample: int | None,
        seed: int,
        page: str | None,
        workers: int,
        limits: Mapping[str, Any],
    ) -> Exit:
        with self._prepare(target, None, rows.path, workers):
            from lazybridge_worker.client.batch import start_batch
            from lazybridge_worker.client.comparing.running import in_every_variant
            from lazybridge_worker.client.limits import Limits

            flow, checked, self._page = self._flow, Limits(**limits), page
            checked.check(flow)
            if page is not None:
                from lazybridge_worker.client.report import check_report_path

                check_report_path(page, rows.path)
            (chosen, name), redo = _read(flow, rows, sample, seed), in_every_variant(flow, self._redo)
            return self._attend(
                name, checked, lambda command: start_batch(flow, chosen, name, limits, None, rows.fresh, command, redo)
            )

    def _conclude(self, batch: Batch, status: Status, before: Status | None) -> None:
        from lazybridge_worker.cli import views
        from lazybridge_worker.client.comparing.running import read_comparison
        from lazybridge_worker.display.comparison import comparison_view
        from lazybridge_worker.runtime import budget

        comparison = read_comparison(batch)
        with redirect_stdout(sys.stderr if self._background else self._stdout):  # which is then its log
            print_json(comparison.to_dict()) if self._as_json else views.show(comparison_view(comparison))
        for warning in comparison.warnings if self._as_json else ():
            say(warning)
        say(f"{counted(status.calls - (before.calls if before else 0), 'new call')}.")
        if self._page:
            comparison.report(self._page)
            say(f"The report is in {self._page}")
        if not comparison.is_complete or status.failed:
            goal, raised = "retry the failures" if comparison.is_complete else "continue", ""
            if budget.is_spent(batch._stored()):
                raised = ", with a higher --max-cost"
            say(f"To {goal}: the same command again{raised}")
