"""Conversations: earlier turns are read once, replayed to each agent, and added to when all has gone well."""

from dataclasses import replace

from lazybridge_worker.flow.conversations import last_said
from lazybridge_worker.flow.data import KeptToRow, Turns
from lazybridge_worker.flow.node import Node, Planning
from lazybridge_worker.flow.scope import Scope
from lazybridge_worker.flow.values import Outcome, Prompt

SESSION = "\tsession"  # the named input that overrides a conversation's key


class Recall(Node):
    """Given a conversation's key, it answers with the turns as data: those saved, then those that only this row has."""

    def __init__(self, read: Node, home: object, most: int | None) -> None:
        """`home` tells apart the places where conversations are kept."""
        super().__init__(read, shape=most)
        self.read, self.home, self.most = read, home, most

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        saved = yield from self.read.plan(scope, given)
        turns: Turns = list(saved.data or ())
        for trail in reversed(list(scope.trail.lineage())):
            turns += [turn for home, key, turn in trail.unsaved_turns if home is self.home and key == given.text]
        return Outcome(error=saved.error, data=turns[-(self.most or 0) :])


class Transcript(Node):
    """A conversation so far, as text for a prompt."""

    def __init__(self, recall: Recall, key: str) -> None:
        super().__init__(recall, shape=key)
        self.recall, self.key = recall, key

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        past = yield from self.recall.plan(scope, Prompt(self.key))
        return Outcome(transcript(past.data), error=past.error)


def transcript(turns: Turns) -> str:
    return "\n".join(f"User: {user}\nAssistant: {assistant}" for user, assistant in turns)


class Conversation(Node):
    """Each Turn in its body adds to the history. `write` is given the new Turns, and answers with KeptToRow."""

    def __init__(self, body: Node, recall: Recall, write: Node, key: str | None, unkeyed: Node | None = None) -> None:
        """With `unkeyed`, a run may name its own key. That node, of the body's own stages, runs if there is none."""
        super().__init__(body, recall, write, shape=[key, bool(unkeyed)])
        self.body, self.recall, self.write, self.key, self.unkeyed = body, recall, write, key, unkeyed
        self.role = "session" if unkeyed else "memory"

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        key, role, inputs = self.key, self.role, dict(scope.setting.inputs)
        if self.unkeyed:
            key = inputs.pop(SESSION, key)  # or a pipe inside this one would record each turn again
            if key is None:
                return (yield from self.unkeyed.plan(scope, given))
        assert key is not None
        past = yield from self.recall.plan(scope.aside(role), Prompt(key))
        if past.error:
            return past
        turns: Turns = [*given.history, *past.data]
        known = len(turns)
        outcome = yield from self.body.plan(scope.having(turns=turns, inputs=inputs), given)
        if outcome.error:
            return outcome
        saved = yield from self.write.plan(scope.aside(role).again(role, 2), Prompt(key, data=turns[known:]))
        kept_to_row: KeptToRow = bool(saved.data)
        if kept_to_row:
            scope.trail.unsaved_turns += tuple((self.recall.home, key, turn) for turn in turns[known:])
        return replace(outcome, error=saved.error)


class Turn(Node):
    def __init__(self, body: Node) -> None:
        super().__init__(body)
        self.body = body

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        turns = scope.setting.turns
        assert turns is not None, "a Turn is always inside a Conversation"
        outcome = yield from self.body.plan(scope, replace(given, history=list(turns)))
        if not outcome.error:
            turns.append([last_said(given.text, given.form), outcome.text])
        return outcome
