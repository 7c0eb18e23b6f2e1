"""approval: a stage, or a judge, whose verdict is a person's."""

import json
from dataclasses import replace

from lazybridge_worker.agents.functions import envelope_of, outcome_of, user_stage
from lazybridge_worker.agents.lists import truth_test
from lazybridge_worker.agents.lowering import Reviewer, StageLike, problems_in
from lazybridge_worker.agents.predicates import Predicate
from lazybridge_worker.agents.running import Awaited
from lazybridge_worker.errors import PlanCompileError, StageError
from lazybridge_worker.flow.approval import ROUNDS, Approval
from lazybridge_worker.flow.data import CorrectedKind
from lazybridge_worker.flow.loops import INVALID
from lazybridge_worker.flow.node import Node
from lazybridge_worker.flow.payloads import PLAIN, read_as
from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.options import Count, Frozen, Seconds, checked
from lazybridge_worker.runtime.drafts import AskPerson
from lazybridge_worker.runtime.stages import FunctionStage
from lazybridge_worker.runtime.threads import invoke


class ApprovalStage(Frozen, Reviewer, Awaited):
    """What `approval` returns."""

    def __init__(self, name: str, when: StageLike | None, timeout: float | None, rounds: int | None) -> None:
        self._set_name(None if name == "approval" else name, name)
        self.rounds, check = rounds, FunctionStage(_read_correction, "correction")
        test = None if when is None else _test(when)
        self.node = Approval(AskPerson(timeout), check, test, timeout, rounds or ROUNDS)
        self._freeze()


@checked(PlanCompileError)
def approval(
    name: str = "approval",
    when: StageLike | None = None,
    timeout: Seconds | None = None,
    *,
    rounds: Count | None = None,
) -> ApprovalStage:
    """A stage, or a judge for `verify=`, at which the row waits until a person approves, corrects or rejects its draft.

    Args:
        name: Names it in results and checkpoints.
        when: Picks the drafts that need a person: a function, an agent or a predicate. Others pass, unless they lack
            the predicate's field.
        timeout: Seconds after which an undecided row fails. It never approves.
        rounds: The most drafts that are shown, after which a rejection drops the row: 3, or a judge's `max_verify`.
    """
    return ApprovalStage(name, when, timeout, rounds)


vars(approval)["makes_a_stage"] = True


def _test(when: StageLike) -> Node:
    if not isinstance(when, Predicate):
        return truth_test(when, "approval(when=)")

    async def act(prompt: Prompt) -> Outcome:
        draft = envelope_of(replace(prompt, kind=PLAIN) if when.field and _is_json_text(prompt) else prompt)
        return outcome_of(when.lacks_field(draft) or bool(await invoke(when, draft)))

    return user_stage("when", act, when)


def _is_json_text(draft: Prompt) -> bool:
    try:
        return not draft.kind and isinstance(json.loads(draft.text), dict)
    except (ValueError, RecursionError):
        return False


async def _read_correction(prompt: Prompt) -> Outcome:
    kind: CorrectedKind = prompt.data
    try:
        return Outcome(*await invoke(read_as, prompt.text, kind))
    except Exception as error:  # a validator may raise anything
        raise StageError(INVALID, problems_in(error)) from None
