"""What starting and ending a comparison adds to doing so for a batch."""

import logging
from collections.abc import Sequence

from lazybridge_worker.client import deployment as deployments
from lazybridge_worker.client.batch import Batch
from lazybridge_worker.client.comparing.comparison import Comparison
from lazybridge_worker.client.comparing.sampling import ChosenRows
from lazybridge_worker.client.names import default_name
from lazybridge_worker.client.redo import RedoRequest
from lazybridge_worker.codec import digest
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.display import printable
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.scores import NOT_A_SCORE
from lazybridge_worker.flow.variants import Variants
from lazybridge_worker.runtime.rows import spec_of
from lazybridge_worker.store import batches

log = logging.getLogger(__name__)


def comparison_name(flow: Flow, rows: ChosenRows) -> str:
    """That of the stored comparison of these rows with the most stages in common, whose bill and budget then go on.

    Rows with no path get a name that lasts too, or a comparison run again would have a new budget.
    """
    assert isinstance(flow.node, Variants)
    name = default_name(flow.name, rows.path) if rows.path not in (None, "-") else f"{flow.name}-{rows.mark}"
    with deployments.current().database.reading() as tx:
        found = batches.named_like(tx, name)
    ours, shared = set(flow.node.stage_marks()), dict[str, int]()
    for batch in found:
        if compared := spec_of(batch.spec).get("compared"):
            shared[batch.name] = len(ours.intersection(compared["stages"]))
    if any(shared.values()):
        return max(shared, key=shared.__getitem__)
    return f"{name}-{digest(sorted(ours))[:6]}" if shared else name


def in_every_variant(flow: Flow, redo: RedoRequest | None) -> RedoRequest | None:
    """A stage that is named without its variant is meant in all that have it."""

    def labels(name: str) -> Sequence[str]:
        found = [label for label in flow.all_labels if label.endswith((f".{name}", f" {name}"))]
        return found if found and name not in flow.all_labels else [name]

    return redo and redo._replace(stages=[label for name in redo.stages for label in labels(name)])


def read_comparison(batch: Batch) -> Comparison:
    """Raises UsageError if the scorer gave no score on any row."""
    comparison = Comparison([batch])
    for variant in comparison.variants:
        for error in variant.score_errors:
            if not comparison.scored_rows and (comparison.is_complete or error.type == NOT_A_SCORE):
                said = error.message if error.type == NOT_A_SCORE else f"{error.type}: {error.message}"
                raise UsageError(
                    f"Row {error.first_row} of {variant.name!r} cannot be scored{error.where and f' ({error.where})'}. "
                    f"{said.rstrip('.')}. The variants' results are kept in '{batch.name}', so they are free next time."
                )
    return comparison


def warned_of(comparison: Comparison) -> Comparison:
    """For a program, which may read only the figures. Python prints these when no logging is set up."""
    for warning in comparison.warnings:
        log.warning("%s: %s", comparison.batches[0].name, printable(warning))
    return comparison
