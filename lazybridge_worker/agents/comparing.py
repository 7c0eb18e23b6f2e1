"""`compare`. The client is imported when it is first used, since Celery and SQLAlchemy are slow to import."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING, Unpack

from lazybridge_worker.agents.composable import BatchOptions
from lazybridge_worker.agents.lowering import StageLike, checked_name, lower
from lazybridge_worker.errors import UsageError
from lazybridge_worker.options import check_names
from lazybridge_worker.runtime.stage_context import check_not_importing

if TYPE_CHECKING:
    from lazybridge_worker.client.batch import Batch
    from lazybridge_worker.client.comparing.comparison import Comparison
    from lazybridge_worker.client.intake import Source


def compare(
    variants: Mapping[str, StageLike],
    rows: Source,
    *,
    score: StageLike | None = None,
    sample: int | None = None,
    seed: int = 0,
    **options: Unpack[BatchOptions],
) -> Comparison:
    """Run each variant on the same rows, as one batch, and wait for their figures. What they share is paid for once.

    Args:
        variants: Compositions or functions, by name. The others are measured against the first.
        rows: A list, a data frame or a file's path.
        score: A stage that is given each answer, and gives a number or a truth value. Higher is better.
        sample: Run only so many rows, drawn at random. A larger sample holds the smaller.
        seed: Which sample is drawn.
        options: Those of `batch`. `max_cost` and `by` are for the whole comparison.
    """
    from lazybridge_worker.client.comparing.running import read_comparison, warned_of

    batch = _start(variants, rows, score, sample, seed, options)
    batch.wait()
    return warned_of(read_comparison(batch))


async def acompare(
    variants: Mapping[str, StageLike],
    rows: Source,
    *,
    score: StageLike | None = None,
    sample: int | None = None,
    seed: int = 0,
    **options: Unpack[BatchOptions],
) -> Comparison:
    """The async form of `compare`."""
    from lazybridge_worker.client.comparing.running import read_comparison, warned_of

    batch = await asyncio.to_thread(_start, variants, rows, score, sample, seed, options)
    await batch.finished()
    return warned_of(await asyncio.to_thread(read_comparison, batch))


def _start(
    variants: Mapping[str, StageLike],
    rows: Source,
    score: StageLike | None,
    sample: int | None,
    seed: int,
    options: BatchOptions,
) -> Batch:
    from lazybridge_worker.client.batch import start_batch
    from lazybridge_worker.client.comparing.building import comparison_flow
    from lazybridge_worker.client.comparing.running import comparison_name, in_every_variant
    from lazybridge_worker.client.comparing.sampling import Choice, ChosenRows
    from lazybridge_worker.client.limits import LimitOptions
    from lazybridge_worker.client.redo import RedoRequest

    check_not_importing()
    check_names("compare", options, ["score", "sample", "seed", *BatchOptions.__annotations__])
    if not isinstance(variants, Mapping):
        raise UsageError('compare takes its variants by name, as in {"old": old, "new": new}.')
    if isinstance(score, str | list | tuple | dict):
        raise UsageError(f"score= is one function or agent, not {score!r:.80}. A function can take columns by name.")
    nodes = {checked_name(name): lower(variant).node for name, variant in variants.items()}
    flow = comparison_flow(nodes, None if score is None else lower(score).node)
    redo = in_every_variant(flow, RedoRequest.of(options.get("redo"), options.get("redo_rows")))
    choice = Choice(sample, seed, options.get("limit"))
    chosen = ChosenRows(flow, rows, options.get("column"), options.get("attach"), choice)
    name = options.get("name")
    name = comparison_name(flow, chosen) if name is None else name
    limits = {key: value for key, value in options.items() if key in LimitOptions.__annotations__ and value is not ...}
    batch = start_batch(flow, chosen, name, limits, fresh=options.get("fresh", False), redo=redo)
    batch.progress = options.get("progress")
    return batch
