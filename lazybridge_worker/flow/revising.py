"""Going back in a row of steps, after a person has rejected what they made.

A rejection travels as a skip, so that nothing makes up for it, and it drops its item or row unless a step is found
that can act on the note.
"""

from dataclasses import replace
from itertools import count
from typing import NamedTuple

from lazybridge_worker.flow.node import Node, Planning
from lazybridge_worker.flow.scope import Scope
from lazybridge_worker.flow.values import Failure, Outcome, Prompt

REJECTED = "Rejected"


class StepTaken(NamedTuple):
    node: Node
    prompt: Prompt


def is_rejection(outcome: Outcome) -> bool:
    return bool(outcome.error and outcome.error.skipped and outcome.error.type == REJECTED)


def for_good(rejection: Failure) -> Failure:
    """Its rounds have run out, so no chain further out is to try again."""
    return rejection._replace(type="Skip")


def note_on(draft: str, rejection: Failure) -> str:
    return f"An earlier draft:\n{draft}\n\n{rejection.message}"


def with_note(prompt: Prompt, note: str) -> Prompt:
    """As a source, it reaches every model inside the step, and stays through later rounds."""
    return replace(prompt, sources="\n\n".join(filter(None, (prompt.sources, note))))


def revised(taken: list[StepTaken], last: int, scope: Scope, outcome: Outcome) -> Planning:
    """`outcome` is that of the step at `last`. While it is a rejection, run the steps again from the draft's writer."""
    for round_ in count(2):
        if not (outcome.error and is_rejection(outcome)):
            break
        writer = source = _source_of(taken, last)
        while writer >= 0 and not taken[writer].node.reads_context:
            writer = _source_of(taken, writer)
        if writer < 0:
            break
        if round_ > scope.trail.review_rounds.get(outcome.error.stage, taken[last].node.review_rounds):
            return Outcome(error=for_good(outcome.error))
        here = scope.muted().again(f"review {outcome.error.stage}", round_)
        prompt = with_note(taken[writer].prompt, note_on(taken[source + 1].prompt.text, outcome.error))
        for at in range(writer, last + 1):
            node = taken[at].node
            taken[at] = StepTaken(node, prompt)
            outcome = yield from node.plan(here.again("step", at + 1) if _is_repeat(taken, at) else here, prompt)
            if at < last:  # an earlier approval, which must see the new draft too
                outcome = yield from revised(taken, at, here, outcome)
            if outcome.error and at < last:
                return outcome
            prompt = prompt.after(outcome, node.reads_context)
    return outcome


def _source_of(taken: list[StepTaken], at: int) -> int:
    """The earliest of the steps that this one's prompt quotes, or else the one before it. -1 if there is none."""
    if not (quoted := taken[at].node.quoted):
        return at - 1
    latest = {label: place for place in range(at) for label in taken[place].node.labels()}
    return min((latest[name] for name in quoted if name in latest), default=at - 1)


def _is_repeat(taken: list[StepTaken], at: int) -> bool:
    """A plan's routes may have taken one step twice, and each use needs a path of its own."""
    return any(step.node is taken[at].node for step in taken[:at])
