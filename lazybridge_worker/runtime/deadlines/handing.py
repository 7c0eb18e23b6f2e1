"""The store's side of a hand-over: a stage's ticket is put away with its lines, and its calls find those again."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.deadlines import borrowing
from lazybridge_worker.runtime.faults import Tries
from lazybridge_worker.runtime.writes import Commit, FindLine, FoundLine, HandOver, TicketWrite
from lazybridge_worker.store import handovers, lines, loans, submissions, tickets
from lazybridge_worker.store.lines import LineHead
from lazybridge_worker.store.sql import as_json
from lazybridge_worker.store.states import LineState, TicketState
from lazybridge_worker.store.submissions import RouteRow
from lazybridge_worker.store.tickets import Ticket

Handed = tuple[Ticket, HandOver]


def put_away(ticket: Ticket, tries: Tries) -> Ticket:
    """As it is to be when it is restored."""
    kept = as_json(vars(tries)) if tries.count else None
    return replace(ticket, state=TicketState.HELD, due_at=0, worker=None, tries=kept, reserved=0, alone=False)


def write(
    changes: Changes, writes: Sequence[TicketWrite[Any]], finds: Mapping[int, FindLine], handed: Sequence[Handed]
) -> dict[int, FoundLine]:
    """All that one group commit does with lines. Returns the answers to `finds`, under the same numbers."""
    tx, of_stage = changes.tx, defaultdict[str | None, list[LineHead]](list)
    lines.delete(tx, [each.made.line for each in writes if type(each) is Commit and each.made and each.made.line])
    stages = [*(find.ticket for find in finds.values()), *(ticket.id for ticket, then in handed if then.awaited)]
    for line in lines.of_stages(tx, map(tickets.key_of, stages)) if stages else ():
        of_stage[line.stage].append(line)
    _hand_over(changes, handed, of_stage)
    return _find(changes, finds, of_stage)


def _hand_over(changes: Changes, handed: Sequence[Handed], of_stage: Mapping[str | None, list[LineHead]]) -> None:
    tx, kept, added, routes = changes.tx, [], [], dict[tuple[int, str], str]()
    again = handovers.among(tx, [tickets.key_of(ticket.id) for ticket, _ in handed])
    for ticket, then in handed:
        stage = tickets.key_of(ticket.id)
        still_away = {line.id for line in of_stage[stage] if not line.is_back}
        kept.append((ticket, not still_away.issuperset(then.awaited)))  # one may have come back since it looked
        added += [(line, ticket.batch_id, ticket.run_id, stage) for line in then.new]
        routes |= {(ticket.batch_id, name): destination for name, destination in then.routes.items()}
        changes.batches[ticket.batch_id].row.handed_over += stage not in again
    handovers.add(tx, kept)
    lines.add(tx, added)
    submissions.add_routes(tx, (RouteRow(*place, destination) for place, destination in routes.items()))


def _find(
    changes: Changes, finds: Mapping[int, FindLine], of_stage: Mapping[str | None, list[LineHead]]
) -> dict[int, FoundLine]:
    tx = changes.tx
    own = {(line.key, line.request): line for each in of_stage.values() for line in each}
    with_answers = {stage for stage, each in of_stage.items() if any(line.is_back for line in each)}
    with_spares = {batch for batch in {find.batch_id for find in finds.values()} if lines.any_spare(tx, batch)}
    found, lenders = {}, cache(partial(loans.lenders, tx))
    for index, find in finds.items():
        stage, line = tickets.key_of(find.ticket), own.get((find.key, find.question.request))
        if not line and find.batch_id in with_spares:
            line = lines.adopt_spare(tx, find.batch_id, find.run_id, stage, find.key, find.question.request)
        if not (line or find.question.is_local) and (others := lenders(find.batch_id)):
            line = borrowing.borrow(tx, changes.batches[find.batch_id].row, others, find, stage)
        found[index] = FoundLine(line, stage in with_answers)
    answered = {each.line.id: each for each in found.values() if each.line and each.line.state == LineState.ANSWERED}
    for line_id, result in lines.contents(tx, list(answered)).items():
        answered[line_id].result = result
    return found
