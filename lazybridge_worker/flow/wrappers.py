"""Nodes that draw a boundary round a body: time, queue, watchers, guards, a fallback, history, a write."""

import json
from dataclasses import replace

from lazybridge_worker.flow.attachments import going_with
from lazybridge_worker.flow.conversations import for_any_model
from lazybridge_worker.flow.events import Watcher
from lazybridge_worker.flow.node import Node, Planning
from lazybridge_worker.flow.payloads import type_name
from lazybridge_worker.flow.scope import Scope
from lazybridge_worker.flow.shapes import Fan, Named, announced, first_of
from lazybridge_worker.flow.templates import joined, whole_task
from lazybridge_worker.flow.values import Outcome, Prompt


class Unsigned(Node):
    """A boundary that does not shape answers, so changing it pays for nothing again."""

    def __init__(self, body: Node) -> None:
        super().__init__(body)
        self.body, self.signature = body, body.signature


class Deadline(Unsigned):
    def __init__(self, body: Node, seconds: float) -> None:
        super().__init__(body)
        self.seconds = seconds

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        own, outer = scope.trail.seconds + self.seconds, scope.setting.deadline
        return self.body.plan(scope.having(deadline=own if outer is None else min(own, outer)), given)


class OnQueue(Unsigned):
    def __init__(self, body: Node, queue: str) -> None:
        super().__init__(body)
        self.queue = queue

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        return self.body.plan(scope.having(queue=self.queue), given)


class Observe(Unsigned):
    def __init__(self, body: Node, name: str, watcher: Watcher) -> None:
        super().__init__(body)
        self.name, self.watcher = name, watcher

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        setting = scope.setting
        if not setting.observed or self.watcher in setting.watchers:
            return self.body.plan(scope, given)
        inner = _Within(self.body, (*setting.watchers, self.watcher))
        return announced(inner, scope.having(watchers=(self.watcher,)), given, self.name, outermost=True)


class _Within(Unsigned):
    """Only the new watcher is told of the boundary itself; the others have already heard of it."""

    def __init__(self, body: Node, watchers: tuple[Watcher, ...]) -> None:
        super().__init__(body)
        self.watchers = watchers

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        return self.body.plan(scope.having(watchers=self.watchers), given)


class Guarded(Node):
    """Each guard answers with the text to go on with, or fails."""

    def __init__(self, body: Node, before: Node | None, after: Node | None) -> None:
        super().__init__(body, *filter(None, (before, after)), shape=[bool(before), bool(after)])
        self.body, self.before, self.after = body, before, after

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        if self.before:
            task = whole_task(self.body, scope, given)
            allowed = yield from self.before.plan(scope.aside("input_guard"), task)
            if allowed.error:
                return allowed
            if allowed.text != task.text:
                files = going_with(given.files, allowed.text, given.text) if given.form else given.files
                given = replace(given, text=allowed.text, origin=allowed.key, kind="", files=files)
        if not self.after:
            return (yield from self.body.plan(scope, given))
        inner = scope.having(streaming=False, last=False).branch()
        outcome = yield from self.body.plan(inner, given)
        scope.trail.seconds = inner.trail.seconds
        allowed = outcome
        if not outcome.error:
            allowed = yield from self.after.plan(scope.aside("output_guard"), Prompt(outcome.text, outcome.key))
        if allowed.error or allowed.text != outcome.text:  # the steps would show what the guard did not let through
            inner.trail.steps.clear()
            outcome = (
                replace(allowed, text="", kind="", key="", data=None) if allowed.error else _like(outcome, allowed)
            )
        scope.trail.merge(inner.trail)
        return outcome


def _like(original: Outcome, changed: Outcome) -> Outcome:
    """A guard's rewriting of a typed answer is still of that type, if it is still JSON."""
    try:
        json.loads(changed.text)
    except ValueError:
        return changed
    return replace(changed, kind=type_name(original.kind), key="")


class Fallback(Node):
    def __init__(self, body: Node, other: Named) -> None:
        super().__init__(body, other)
        self.body, self.other = body, other

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        first = yield from self.body.plan(scope.muted().having(has_fallback=True), given)
        if not first.error or first.error.skipped:
            return first
        context = joined(given.context, f"An earlier attempt failed with {first.error}")
        again = replace(given, text=for_any_model(given.text, given.form), context=context)
        second = yield from self.other.plan(scope.aside("fallback"), again)
        if second.error:
            return replace(second, error=first_of([second.error, first.error]))
        scope.trail.went_past(f"fallback {self.other.name}")
        return second

    def labels(self) -> list[str]:
        return self.body.labels()


class Then(Node):
    """Shows a good result to a helper, such as one that saves it, and keeps the result."""

    def __init__(self, body: Node, role: str, helper: Node, in_band: bool = False) -> None:
        """In a band, the showing is left to the Band."""
        super().__init__(body, helper, shape=role)
        self.body, self.role, self.helper, self.in_band = body, role, helper, in_band

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        outcome = yield from self.body.plan(scope, given)
        return outcome if outcome.error or self.in_band else (yield from self.show(scope, outcome))

    def show(self, scope: Scope, outcome: Outcome) -> Planning:
        done = yield from self.helper.plan(scope.aside(self.role), Prompt(outcome.text, outcome.key, outcome.kind))
        return replace(outcome, error=done.error) if done.error else outcome


class Band(Unsigned):
    """A plan's parallel steps. What they write is written once all have succeeded, in declared order."""

    def __init__(self, *steps: Named) -> None:
        super().__init__(Fan(*steps))
        self.writes = {step.name: step.body for step in steps if isinstance(step.body, Then) and step.body.in_band}

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        outcome = yield from self.body.plan(scope, given)
        for name, write in () if outcome.error else self.writes.items():
            step = scope.enter(name)
            written = yield from write.show(step, scope.trail.steps[step.label])
            if written.error:
                return replace(outcome, error=written.error)
        return outcome
