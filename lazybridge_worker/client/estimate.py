"""A dry run: plan every row against the checkpoints, and guess at the calls that would have to be made."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from itertools import chain
from json import loads
from typing import Any

from lazybridge_worker.client import deployment as deployments
from lazybridge_worker.client.deadlines import foreseen_deadline
from lazybridge_worker.client.foreseen_cache import GUESS, ForeseenCache
from lazybridge_worker.client.foreseen_replies import ForeseenReplies
from lazybridge_worker.client.intake import Intake
from lazybridge_worker.client.redo import RedoRequest
from lazybridge_worker.client.reruns import Rerun, plan_rerun
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.mapping import ASSUMED_ITEMS, Map
from lazybridge_worker.flow.node import Call
from lazybridge_worker.flow.values import Outcome, total_cost
from lazybridge_worker.models.batch_api import batch_cost
from lazybridge_worker.runtime.budget import ASSUMED_OUTPUT_TOKENS
from lazybridge_worker.runtime.deadlines.deadline import By
from lazybridge_worker.runtime.rows import planner_of_row, run_id_in, seed_of
from lazybridge_worker.runtime.setting_aside import stale_keys, with_those_round
from lazybridge_worker.runtime.stages import CHARACTERS_PER_TOKEN, ModelCall
from lazybridge_worker.store import batches, checkpoints, dependencies, loans, results, runs, tallies
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import RunState

PAGE = 200


@dataclass
class StageEstimate:
    name: str
    calls: int = 0
    cost_usd: float | None = 0.0
    measured: bool = False  # its replies' length comes from this batch's earlier calls
    batch_cost_usd: float | None = 0.0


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
    causes: list[str] = field(default_factory=list)  # why stages would run again
    batch_cost_usd: float | None = 0.0  # with a deadline that leaves time for every batch API
    at_provider: int = 0  # calls that have been sent to a batch API already, and are not among `calls`
    deadline: float | None = None  # how `by` was read, as a Unix time

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def estimate(
    flow: Flow, intake: Intake, name: str, fresh: bool = False, redo: RedoRequest | None = None, by: By | None = None
) -> Estimate:
    database = deployments.current().database
    rerun = plan_rerun(database, flow, name, deployments.current().leaves_to_fleet(flow), redo, intake.spool)
    redone, functions = set(rerun.redo.run_ids if rerun.redo else ()), dict[str, None]()
    with database.reading() as tx:
        batch = batches.named(tx, name)
        deadline = None if by is None else foreseen_deadline(tx, batch, by, fresh, intake.spool.digest)
        with_lines, taken = [] if fresh else loans.lenders(tx, 0), Counter[str]()
        if by is None and not (batch and batch.deadline):  # then it looks for no line
            with_lines = []
        past = {
            tally.label: tally.output_tokens // tally.calls
            for tally in (tallies.get(tx, batch.id) if batch else ())
            if tally.calls
        }
    found, stages = (
        Estimate(name, intake.spool.total, causes=rerun.causes, deadline=deadline),
        dict[str, StageEstimate](),
    )

    cache = ForeseenCache()

    def is_at_provider(stage: ModelCall, call: Call) -> bool:
        request = stage.request_digest(call.prompt)
        with database.reading() as tx:
            if is_there := taken[request] < loans.count_paid_for(tx, with_lines, request):
                taken[request] += 1
        return is_there

    def guess(call: Call) -> Outcome:
        stage, label = call.link.stage, call.link.label
        if not isinstance(stage, ModelCall):
            if not (stage.only_validates and call.prompt.text.startswith(GUESS)):
                functions[label or flow.name] = None
            return Outcome(call.prompt.text, key=call.key, guessed=True)
        tokens = min(past.get(label, ASSUMED_OUTPUT_TOKENS), stage.engine.max_tokens or sys.maxsize)
        guessed = Outcome(GUESS * (tokens * CHARACTERS_PER_TOKEN), key=call.key, guessed=True)
        if with_lines and is_at_provider(stage, call):
            found.at_provider += 1
            return guessed
        total = stages.setdefault(label, StageEstimate(label or flow.name, measured=label in past))
        read = stage.input_tokens(call.prompt)
        total.calls += 1
        live = stage.engine.cost(cache.billed_tokens(stage, call.prompt, label, read), tokens)
        total.cost_usd = total_cost([total.cost_usd, live])
        total.batch_cost_usd = total_cost([total.batch_cost_usd, batch_cost(stage.engine, read, tokens)])
        return guessed

    def answer(call: Call, keys_in_use: set[str], run_id: int) -> Outcome:
        is_redone = rerun.redo and run_id in redone and rerun.redo.has(call.link.label)
        return (None if is_redone else replies.to(call, keys_in_use)) or guess(call)

    with closing(intake.spool):
        renamings = intake.renamings(batch) if batch and not fresh else ()
        formerly, replies = defaultdict(list), ForeseenReplies(database, batch, intake.spool, fresh)
        for names in renamings:
            for old, new in names.items():
                formerly[new].append(old)
        for chunk in intake.spool.chunks(batch.sample if batch and not fresh else ""):
            for start in range(0, len(chunk), PAGE):
                with database.reading() as tx:
                    page = list(_with_checkpoints(tx, chunk[start : start + PAGE], formerly, rerun, redone))
                for cells, seed, recorded, set_aside in page:
                    planner = planner_of_row(flow, intake.reading, loads(cells), True, seed=seed, inside=True)
                    calls = planner.feed(recorded)
                    while calls:
                        in_use = planner.asked - set_aside if set_aside else planner.asked
                        calls = planner.feed([answer(call, in_use, run_id_in(seed)) for call in calls])
                    found.reused += sum(call.usage.calls for call in planner.trail.calls)
    found.stages = list(stages.values())
    for each in found.stages:  # a deadline leaves a stage live where its cache makes that cheaper
        each.batch_cost_usd = each.batch_cost_usd and min(each.batch_cost_usd, each.cost_usd or each.batch_cost_usd)
    found.calls = sum(stage.calls for stage in found.stages)
    found.cost_usd = total_cost(stage.cost_usd for stage in found.stages)
    found.batch_cost_usd = total_cost(stage.batch_cost_usd for stage in found.stages)
    found.basis = _basis(found.stages, list(functions), rerun.is_left_to_fleet)
    if found.stages and any(type(node) is Map for node in flow.nodes):
        found.basis += f" A list that is not made yet is taken to have {ASSUMED_ITEMS} items, all of which are kept."
    return found


def _with_checkpoints(
    tx: Transaction, rows: list[tuple[str, str]], formerly: Mapping[str, list[str]], rerun: Rerun, redone: set[int]
) -> Iterator[tuple[str, str, list[Outcome], set[str]]]:
    """Each row's cells, seed and checkpoints, less those that a start would set aside; and the keys of stale ones."""
    names = {identity: [identity, *formerly.get(identity, ())] for identity, _ in rows}
    known = {run.identity: run for run in runs.identified(tx, chain(*names.values()))}
    redo = {key for run in known.values() if run.state == RunState.FAILED for key in results.failure_of(run).redo}
    live = defaultdict(list)
    for each in dependencies.live_checkpoints(tx, [run.id for run in known.values()]) if rerun.sets_aside else ():
        live[each.run_id].append(each)
    stale = defaultdict(set, {run_id: stale_keys(placed, rerun.stale) for run_id, placed in live.items()})
    for run_id in redone.intersection(live):
        stale[run_id] |= with_those_round(each for each in live[run_id] if rerun.redo and rerun.redo.has(each.label))
    recorded = defaultdict(list)
    for row in checkpoints.since(tx, [run.id for run in known.values()], 0, inner_too=True):
        if not (checkpoints.is_set_aside(row, redo) or row.key in stale[row.run_id]):
            recorded[row.run_id].append(checkpoints.outcome_of(row))
    for identity, cells in rows:
        run = next(filter(None, map(known.get, names[identity])), None)
        yield (cells, seed_of(run), recorded[run.id], stale[run.id]) if run else (cells, "", [], set())


def _basis(stages: list[StageEstimate], functions: Sequence[str], is_left_to_fleet: bool) -> str:
    measured, assumed = ([stage.name for stage in stages if stage.measured == wanted] for wanted in (True, False))
    replies = [
        *([f"as long as this batch's earlier ones for {', '.join(measured)}"] if measured else []),
        *([f"of {ASSUMED_OUTPUT_TOKENS} tokens for {', '.join(assumed)}"] if assumed else []),
    ]
    sentences = []
    if replies:
        sentences += [
            f"It assumes {CHARACTERS_PER_TOKEN} characters a token of input, and replies {', and '.join(replies)}, "
            "within max_tokens.",
            "It assumes that judges approve, no tool is called, no route jumps, and each new call gives new text.",
        ]
    if functions:
        sentences.append(
            f"It runs no function, so it cannot know what would come of {', '.join(functions)}: "
            "agents called there are not counted, and later calls may be more or fewer."
        )
    if is_left_to_fleet:
        sentences.append("A fleet runs it, so it cannot know whether files, variables or servers have changed there.")
    return " ".join(sentences) or "No model would be called."
