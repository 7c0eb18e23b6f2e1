"""A person's verdict on a draft, and the two ways in which a rejection sends work back."""

import json
from collections.abc import Generator
from dataclasses import replace
from itertools import count
from typing import Any

from lazybridge_worker.flow.arguments import after_steps_of
from lazybridge_worker.flow.data import AskedAgain, Decided
from lazybridge_worker.flow.loops import INVALID, Deciding, Redraft
from lazybridge_worker.flow.node import Call, Link, Node, Planning, Stage
from lazybridge_worker.flow.revising import REJECTED, for_good, is_rejection, note_on, with_note
from lazybridge_worker.flow.scope import Scope
from lazybridge_worker.flow.values import Failure, Outcome, Prompt

ROUNDS = 3  # the most drafts that a person is shown, unless the user says otherwise


class Approval(Node):
    """Passes on what it is given, or a correction, once a person has approved. Nothing else passes.

    The key of `ask` holds the draft and no setting, so a decision belongs to that draft and outlives other edits.
    """

    def __init__(self, ask: Stage, check: Stage, when: Node | None, timeout: float | None, rounds: int) -> None:
        """`check` reads a correction as the type that its prompt's data names."""
        super().__init__(ask, check, *filter(None, [when]), shape=[timeout, rounds])
        self.ask, self.check, self.when, self.timeout = ask, check, when, timeout
        self.reads_context, self.review_rounds = False, rounds

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        draft = Prompt(given.text, given.origin, given.kind)
        as_it_stands = Outcome(given.text, given.kind, key=given.origin)
        is_needed = yield from self._is_needed(scope, draft)
        if is_needed is not True:
            return is_needed or as_it_stands
        problem: AskedAgain | None = None
        for asking in count(1):
            answer = yield from self.ask.plan(scope.again("ask", asking), replace(draft, data=problem))
            if answer.error or answer.guessed:
                return answer if answer.error else replace(as_it_stands, guessed=True)
            decided: Decided = answer.data
            note, is_approved = decided["note"], decided["decision"] in ("approved", "corrected")
            scope.emit("verdict", note, approved=is_approved, verdict=note)
            if not is_approved:
                scope.trail.rejections.append(scope.label)
                scope.trail.review_rounds[scope.label] = self.review_rounds
                message = f"A reviewer rejected it{f': {note}' if note else '.'}"
                return Outcome(error=Failure(REJECTED, message, stage=scope.label, skipped=True))
            if decided["decision"] == "approved":
                return as_it_stands
            corrected = yield from self._checked(scope.again("ask", asking).aside("validate"), draft, answer)
            if corrected.error and corrected.error.type == INVALID:
                problem = f"The last correction was not valid: {corrected.error.message}. It was: {answer.text}"
            elif corrected.error or corrected.guessed or _is_as_written(corrected, answer.text):
                return corrected
            else:
                problem = f"Validating the last correction turned it into this draft. It was: {answer.text}"
                draft, as_it_stands = Prompt(corrected.text, corrected.key, corrected.kind), corrected
        raise AssertionError

    def _is_needed(self, scope: Scope, draft: Prompt) -> Generator[Any, Any, bool | Outcome]:
        """Or the test's failure. It cannot overrule a decision, and whoever rejected a draft sees the next."""
        if self.when is None or any(scope.label in trail.rejections for trail in scope.trail.lineage()):
            return True
        testing = scope.aside("when").branch()
        answer = yield from self.when.plan(testing, draft)
        testing.trail.steps.clear()
        scope.trail.merge(testing.trail)
        if answer.error or answer.text != "false" or answer.guessed:
            return answer if answer.error else True
        link = Link(self.ask, scope.path, scope.label)
        decided = yield Call(link, draft, link.key(scope.setting.seed, draft), None, scope, only_looks=True)
        return decided is not None

    def _checked(self, scope: Scope, draft: Prompt, answer: Outcome) -> Planning:
        """By the very check that the draft passed, where that is known, and otherwise by its type."""
        correction = Prompt(answer.text, answer.key)
        for trail in scope.trail.lineage():
            if check := trail.validated.get(draft.origin):
                checked = yield from check.plan(scope, correction)
                scope.trail.validated[checked.key] = check
                return checked
        if draft.kind:
            return (yield from self.check.plan(scope, replace(correction, data=draft.kind)))
        return Outcome(answer.text, key=answer.key)

    def labels(self) -> list[str]:
        return []


def _is_as_written(validated: Outcome, correction: str) -> bool:
    try:
        return validated.text == correction or _keeps(json.loads(validated.text), json.loads(correction))
    except ValueError:
        return False


def _keeps(value: Any, written: Any) -> bool:
    """Whether it has all that was written. It may have defaults besides."""
    if isinstance(value, dict) and isinstance(written, dict):
        return all(name in value and _keeps(value[name], each) for name, each in written.items())
    if isinstance(value, list) and isinstance(written, list):
        return len(value) == len(written) and all(map(_keeps, value, written))
    return bool(value == written)


class Reviewed(Redraft):
    """A body whose judge is a person."""

    def __init__(self, body: Node, approval: Node, name: str, rounds: int) -> None:
        super().__init__(body, after_steps_of(body, approval), rounds if body.reads_context else 1, name)
        self.role, self.review_rounds = name, rounds

    def decide(self, scope: Scope, checking: Scope, task: Prompt, draft: Outcome) -> Deciding:
        answer = yield from self.check.plan(checking, Prompt(draft.text, draft.key, draft.kind))
        if not answer.error:
            is_corrected = (answer.text, answer.key) != (draft.text, draft.key)
            return replace(answer, model=draft.model, provider=draft.provider) if is_corrected else draft
        if not is_rejection(answer):
            return answer
        if not self.body.reads_context:  # a chain round it may have a writer to ask
            checking.trail.review_rounds[answer.error.stage] = self.review_rounds
            return answer
        return note_on(draft.text, answer.error), for_good(answer.error)

    def told(self, given: Prompt, last: Prompt, feedback: str) -> Prompt:
        return with_note(last, feedback)

    def given_up(self, scope: Scope, draft: Outcome, failure: Failure, mark: tuple[int, float]) -> Outcome:
        return Outcome(error=failure)
