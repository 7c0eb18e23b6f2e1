"""Recording the replies that were found for a transaction's calls."""

from collections.abc import Mapping
from functools import cache, partial

from lazybridge_worker.flow.values import Outcome
from lazybridge_worker.runtime.dispatch import Dispatch
from lazybridge_worker.runtime.replies import Found, ReplyFinder, RowUse, taken, vacate
from lazybridge_worker.runtime.writes import Find
from lazybridge_worker.store import checkpoints


def take_replies(dispatch: Dispatch, finds: Mapping[int, Find]) -> dict[int, Outcome]:
    """The outcomes of those that were answered, under the same numbers."""
    if not finds:
        return {}
    tx = dispatch.tx
    recorded = checkpoints.outcomes(tx, [find.blank["key"] for find in finds.values()])  # as by this write, replayed
    finders = {batch_id: ReplyFinder(batch.row) for batch_id, batch in dispatch.batches.items()}
    plan = cache(partial(dispatch.plan, dict.fromkeys(find.run_id for find in finds.values())))

    def use_by(run_id: int) -> RowUse:
        replay = plan()[run_id]
        variant = next((call.scope.setting.variant for call in replay.planner.due.values()), None)
        return RowUse(replay.planner.asked, replay.replies_passed, variant)

    outcomes, found = {}, list[tuple[Find, Found]]()
    for index, find in finds.items():
        if outcome := recorded.get(key := find.blank["key"]):
            outcomes[index] = outcome
        elif reply := finders[find.batch_id].find(tx, find.question, find.run_id, partial(use_by, find.run_id)):
            outcomes[index] = reply.outcome(key)
            found.append((find, reply))
    vacate(tx, (each for _, reply in found if not reply.is_borrowed for each in (reply.stored, *reply.copies)))
    checkpoints.add(tx, [taken(find.blank, find.batch_id, find.question, reply) for find, reply in found])
    for find, reply in found:
        tally = dispatch.tallies[find.batch_id, find.label]
        tally["borrowed"] += reply.is_borrowed and not reply.is_variants
        if find.blank["parent"] is None:  # an inner call is counted with its stage
            tally["reused"] += 1
            tally["calls_used"] += 1
    return outcomes
