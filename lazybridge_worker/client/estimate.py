"""A dry run: plan every row against the checkpoints, and guess at the calls that would have to be made."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from itertools import chain
from json import loads
from typing import Any

from lazybridge_worker.client import deployment as deployments
from lazybridge_worker.client.foreseen_replies import ForeseenReplies
from lazybridge_worker.client.intake import Intake
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.mapping import ASSUMED_ITEMS, Map
from lazybridge_worker.flow.node import Call
from lazybridge_worker.flow.values import Outcome
from lazybridge_worker.runtime.rows import planner_of_row, seed_of
from lazybridge_worker.runtime.stages import CHARACTERS_PER_TOKEN, ModelCall
from lazybridge_worker.store import batches, checkpoints, results, runs, tallies
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import RunState

ASSUMED_OUTPUT_TOKENS = 500
PAGE = 200


@dataclass
class StageEstimate:
    name: str
    calls: int = 0
    cost_usd: float | None = 0.0
    measured: bool = False  # its replies' length comes from this batch's earlier calls


@dataclass
class Estimate:
    """Counts are of calls to models."""

    name: str
    rows: int
    reused: int = 0
    calls: int = 0
    cost_usd: float | None = 0.0
    basis: str = ""
    stages: list[StageEstimate] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def estimate(flow: Flow, intake: Intake, name: str, fresh: bool = False) -> Estimate:
    database = deployments.current().database
    with database.reading() as tx:
        batch = batches.named(tx, name)
        past = {
            tally.label: tally.output_tokens // tally.calls
            for tally in (tallies.get(tx, batch.id) if batch else ())
            if tally.calls
        }
    found, stages = Estimate(name, intake.spool.total), dict[str, StageEstimate]()

    def guess(call: Call) -> Outcome:
        stage, label = call.link.stage, call.link.label
        if not isinstance(stage, ModelCall):
            return Outcome(call.prompt.text, key=call.key, guessed=True)
        tokens = past.get(label, ASSUMED_OUTPUT_TOKENS)
        total = stages.setdefault(label, StageEstimate(label or flow.name, measured=label in past))
        cost = stage.engine.cost(stage.input_tokens(call.prompt), tokens)
        total.calls += 1
        total.cost_usd = None if cost is None or total.cost_usd is None else total.cost_usd + cost
        return Outcome("?" * (tokens * CHARACTERS_PER_TOKEN), key=call.key, guessed=True)

    with closing(intake.spool):
        renamings = intake.renamings(batch) if batch and not fresh else ()
        formerly, replies = defaultdict(list), ForeseenReplies(database, batch, intake.spool, fresh)
        for names in renamings:
            for old, new in names.items():
                formerly[new].append(old)
        for chunk in intake.spool.chunks(batch.sample if batch and not fresh else ""):
            for start in range(0, len(chunk), PAGE):
                with database.reading() as tx:
                    page = list(_with_checkpoints(tx, chunk[start : start + PAGE], formerly))
                for cells, seed, recorded in page:
                    planner = planner_of_row(flow, intake.reading, loads(cells), True, seed=seed, inside=True)
                    calls = planner.feed(recorded)
                    while calls:
                        calls = planner.feed([replies.to(call, planner.asked) or guess(call) for call in calls])
                    found.reused += sum(call.usage.calls for call in planner.trail.calls)
    found.stages = list(stages.values())
    costs = [stage.cost_usd for stage in found.stages]
    found.calls, found.cost_usd = (
        sum(stage.calls for stage in found.stages),
        None if None in costs else sum(filter(None, costs)),
    )
    found.basis = _basis(found.stages)
    if found.stages and any(type(node) is Map for node in flow.nodes):
        found.basis += f" A list that is not made yet is taken to have {ASSUMED_ITEMS} items, all of which are kept."
    return found


def _with_checkpoints(
    tx: Transaction, rows: list[tuple[str, str]], formerly: Mapping[str, list[str]]
) -> Iterator[tuple[str, str, list[Outcome]]]:
    """Each row's cells, seed and checkpoints, less those that a retry would set aside."""
    names = {identity: [identity, *formerly.get(identity, ())] for identity, _ in rows}
    known = {run.identity: run for run in runs.identified(tx, chain(*names.values()))}
    redo = {key for run in known.values() if run.state == RunState.FAILED for key in results.failure_of(run).redo}
    recorded = defaultdict(list)
    for row in checkpoints.since(tx, [run.id for run in known.values()], 0, inner_too=True):
        if not checkpoints.is_set_aside(row, redo):
            recorded[row.run_id].append(checkpoints.outcome_of(row))
    for identity, cells in rows:
        run = next(filter(None, map(known.get, names[identity])), None)
        yield (cells, seed_of(run), recorded[run.id]) if run else (cells, "", [])


def _basis(stages: list[StageEstimate]) -> str:
    measured, assumed = ([stage.name for stage in stages if stage.measured == wanted] for wanted in (True, False))
    replies = [
        *([f"as long as this batch's earlier ones for {', '.join(measured)}"] if measured else []),
        *([f"of {ASSUMED_OUTPUT_TOKENS} tokens for {', '.join(assumed)}"] if assumed else []),
    ]
    if not replies:
        return "No model would be called."
    return (
        f"It assumes {CHARACTERS_PER_TOKEN} characters a token of input, and replies {', and '.join(replies)}. "
        "It assumes that judges approve, no tool is called, no route jumps, and each new call gives new text."
    )
