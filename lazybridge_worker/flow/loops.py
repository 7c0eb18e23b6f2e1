"""Loops that ask again with feedback: a judge's rejection, and output that does not validate."""

from dataclasses import replace

from lazybridge_worker.flow.node import Node, Planning
from lazybridge_worker.flow.scope import Scope, label_under
from lazybridge_worker.flow.templates import joined, whole_task
from lazybridge_worker.flow.values import Failure, Outcome, Prompt
from lazybridge_worker.flow.verdicts import approves

INVALID = "OutputValidationError"


class Redraft(Node):
    """Runs its body and then a check, until the check is content or the attempts run out."""

    role: str

    def __init__(self, body: Node, check: Node, attempts: int, shape: object) -> None:
        super().__init__(body, check, shape=[attempts, shape])
        self.body, self.check, self.attempts = body, check, attempts
        self.reads_context = body.reads_context

    def question(self, given: Prompt, draft: Outcome) -> Prompt:
        return Prompt(draft.text, draft.key, draft.kind)

    def decide(self, scope: Scope, draft: Outcome, answer: Outcome) -> Outcome | tuple[str, Failure]:
        """The loop's result; or feedback for the next attempt, with the failure if there is to be none."""
        raise NotImplementedError

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        prompt, mark, steps = given, scope.trail.mark(), scope.trail.steps
        task, known = whole_task(self.body, scope, given), len(steps)
        for attempt in range(1, self.attempts + 1):
            while len(steps) > known:  # a rejected attempt's steps must not pass for this one's
                steps.popitem()
            here = scope.muted().again(self.role, attempt)
            draft = yield from self.body.plan(here, prompt)
            if draft.error:
                return draft
            checking = here.aside(self.role).branch()
            answer = yield from self.check.plan(checking, self.question(task, draft))
            checking.trail.steps.clear()
            scope.trail.merge(checking.trail)
            decision = self.decide(scope, draft, answer)
            if isinstance(decision, Outcome):
                return decision
            feedback, failure = decision
            if self.body.reads_context:
                prompt = replace(given, context=joined(given.context, feedback))
            else:
                prompt = replace(given, text=joined(given.text, feedback), origin="", kind="")
        return replace(draft, error=failure._replace(stage=scope.label, redo=tuple(scope.trail.everything_since(mark))))

    def labels(self) -> list[str]:
        return self.body.labels()


class Verify(Redraft):
    role = "judge"

    def __init__(self, body: Node, judge: Node, attempts: int, judge_is_agent: bool) -> None:
        super().__init__(body, judge, attempts, judge_is_agent)
        self.judge_is_agent = judge_is_agent

    def question(self, given: Prompt, draft: Outcome) -> Prompt:
        if not self.judge_is_agent:
            return super().question(given, draft)
        return Prompt(
            f"Output to judge:\n{draft.text}\n\nThe task it was written for:\n{given.text}\n\n"
            "Start your reply with 'approved' if the output does the task. Otherwise start with 'rejected' and say why."
        )

    def decide(self, scope: Scope, draft: Outcome, answer: Outcome) -> Outcome | tuple[str, Failure]:
        if answer.error:
            return replace(draft, error=answer.error)
        approved = answer.guessed or approves(answer.text)
        scope.emit("verdict", answer.text, approved=approved, verdict=answer.text)
        if approved:
            return draft
        scope.trail.rejections.append(label_under(scope.label, self.role))
        message = f"The judge rejected all {self.attempts} attempts. Its last verdict: {answer.text}"
        return f"Feedback from judge: {answer.text}", Failure("VerificationFailed", message)


class Validate(Redraft):
    """The check answers with the typed value, or fails as INVALID."""

    role = "validate"

    def __init__(self, body: Node, check: Node, attempts: int, schema: str) -> None:
        super().__init__(body, check, attempts if body.reads_context else 1, schema)
        self.schema = schema

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        return super().plan(scope, replace(given, schema=self.schema or given.schema))

    def decide(self, scope: Scope, draft: Outcome, answer: Outcome) -> Outcome | tuple[str, Failure]:
        if not answer.error:
            return replace(answer, model=draft.model, provider=draft.provider, data=draft.data)
        if answer.error.type != INVALID:
            return replace(draft, error=answer.error)
        return f"Your last reply was not valid: {answer.error.message}", answer.error
