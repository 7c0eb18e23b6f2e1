"""Loops that ask again with feedback: a judge's rejection, and output that does not validate."""

from collections.abc import Generator
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

from lazybridge_worker.flow.arguments import after_steps_of
from lazybridge_worker.flow.attachments import files_of, together
from lazybridge_worker.flow.conversations import as_asked
from lazybridge_worker.flow.node import Node, Planning
from lazybridge_worker.flow.scope import Scope, label_under
from lazybridge_worker.flow.templates import enclosure_name, joined, quotes_input, refs_in, whole_task
from lazybridge_worker.flow.values import Failure, Outcome, Prompt
from lazybridge_worker.flow.verdicts import SCHEMA, Verdict, is_plain_approval, model_verdict, structured_verdict

INVALID = "OutputValidationError"
ASK = "Start your reply with 'approved' if the output does the task. Otherwise start with 'rejected' and say why."
BE_CLEAR = (
    'Give your verdict as one JSON object and nothing else: {"approved": true or false, "reason": "..."}. '
    "Approve only if the output does the task as it stands. If it does not, the reason says all that must change."
)

# The loop's result; or feedback for the next attempt, with the failure if there is to be none.
Deciding: TypeAlias = Generator[Any, Any, Outcome | tuple[str, Failure]]


class Redraft(Node):
    """Runs its body and then a check, until the check is content or the attempts run out."""

    role: str

    def __init__(self, body: Node, check: Node, attempts: int, shape: object) -> None:
        super().__init__(body, check, shape=[attempts, shape])
        self.body, self.check, self.attempts = body, check, attempts
        self.reads_context = body.reads_context

    @cached_property
    def enclosures(self) -> list[str]:
        """Those that its body's templates take from the row."""
        return [name for ref in refs_in(self.body) if (name := enclosure_name(ref))]

    def decide(self, scope: Scope, checking: Scope, task: Prompt, draft: Outcome) -> Deciding:
        """The check is planned in `checking`, whose trail holds nothing else."""
        raise NotImplementedError

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        prompt, mark, steps = given, scope.trail.mark(), scope.trail.steps
        task, known = whole_task(self.body, scope, given), len(steps)
        if given.files or given.form or scope.setting.enclosed:
            task.files = together(given.files, files_of(scope.setting.enclosed, self.enclosures))
            task.form = given.form if given.form and task.text == given.text and not quotes_input(self.body) else ""
        for attempt in range(1, self.attempts + 1):
            while len(steps) > known:  # a rejected attempt's steps must not pass for this one's
                steps.popitem()
            here = scope.muted().again(self.role, attempt)
            draft = yield from self.body.plan(here, prompt)
            if draft.error:
                return draft
            checking = here.aside(self.role).branch()
            decision = yield from self.decide(scope, checking, task, draft)
            checking.trail.steps.clear()
            scope.trail.merge(checking.trail)
            if isinstance(decision, Outcome):
                return decision
            feedback, failure = decision
            if self.body.reads_context:  # never in the text, which a function would pass on as its result
                prompt = self.told(given, prompt, feedback)
        return self.given_up(scope, draft, failure, mark)

    def told(self, given: Prompt, last: Prompt, feedback: str) -> Prompt:
        """The next attempt's prompt, from the first's and the last's."""
        return replace(given, context=joined(given.context, feedback))

    def given_up(self, scope: Scope, draft: Outcome, failure: Failure, mark: tuple[int, float]) -> Outcome:
        return replace(draft, error=failure._replace(stage=scope.label, redo=tuple(scope.trail.everything_since(mark))))

    def labels(self) -> list[str]:
        return self.body.labels()


class Verify(Redraft):
    role = "judge"

    def __init__(self, body: Node, judge: Node, attempts: int, judge_is_agent: bool) -> None:
        super().__init__(body, after_steps_of(body, judge), attempts, judge_is_agent)
        self.judge_is_agent = judge_is_agent

    def decide(self, scope: Scope, checking: Scope, task: Prompt, draft: Outcome) -> Deciding:
        verdict = yield from self._ask(checking, task, draft)
        if isinstance(verdict, Failure):
            return replace(draft, error=verdict)
        if verdict.approved is None:
            message = (
                "The judge gave no clear verdict, even when asked for JSON. Retry the row to ask it again, "
                f"or tell it to answer 'approved' or 'rejected'. Its last reply: {verdict.feedback}"
            )
            redo = tuple(checking.trail.everything_since((0, 0.0)))  # the judge's calls, and not the draft
            return replace(draft, error=Failure("UnclearVerdict", message, stage=checking.label, redo=redo))
        scope.emit("verdict", verdict.feedback, approved=verdict.approved, verdict=verdict.feedback)
        if verdict.approved:
            return draft
        scope.trail.rejections.append(label_under(scope.label, self.role))
        message = f"The judge rejected all {self.attempts} attempts. Its last verdict: {verdict.feedback}"
        return f"Feedback from judge: {verdict.feedback}", Failure("VerificationFailed", message)

    def _ask(self, scope: Scope, task: Prompt, draft: Outcome) -> Generator[Any, Any, Verdict | Failure]:
        shown = f"Output to judge:\n{draft.text}\n\nThe task it was written for:\n{as_asked(task.text, task.form)}"
        asked = Prompt(joined(shown, ASK), files=task.files) if self.judge_is_agent else _as_is(draft)
        answer = yield from self.check.plan(scope, asked)
        if answer.error:
            return answer.error
        if any(call.guessed for call in scope.trail.calls):
            return Verdict(True, answer.text)
        is_function = not (self.judge_is_agent and self.check.reads_context)  # or an agent made of functions alone
        if is_function and not answer.kind:
            return Verdict(is_plain_approval(answer.text), answer.text)
        verdict = model_verdict(answer.text)
        if is_function or verdict.approved is not None:
            return verdict._replace(approved=bool(verdict.approved))
        scope.trail.steps.clear()
        again = Prompt(joined(shown, f"You replied:\n{verdict.feedback}", BE_CLEAR), schema=SCHEMA, files=task.files)
        answer = yield from self.check.plan(scope.again("ask", 2), again)
        if answer.error:
            return answer.error
        return Verdict(True, "") if any(call.guessed for call in scope.trail.calls) else structured_verdict(answer.text)


class Validate(Redraft):
    """The check answers with the typed value, or fails as INVALID."""

    role = "validate"

    def __init__(self, body: Node, check: Node, attempts: int, schema: str) -> None:
        super().__init__(body, check, attempts if body.reads_context else 1, schema)
        self.schema = schema

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        return super().plan(scope, replace(given, schema=self.schema or given.schema))

    def decide(self, scope: Scope, checking: Scope, task: Prompt, draft: Outcome) -> Deciding:
        answer = yield from self.check.plan(checking, _as_is(draft))
        if not answer.error:
            checking.trail.validated[answer.key] = self.check
            return replace(answer, model=draft.model, provider=draft.provider, data=draft.data, items=draft.items)
        if answer.error.type != INVALID:
            return replace(draft, error=answer.error)
        return f"Your last reply was not valid: {answer.error.message}", answer.error


def _as_is(draft: Outcome) -> Prompt:
    return Prompt(draft.text, draft.key, draft.kind)
