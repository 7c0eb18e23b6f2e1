"""A loop in which a coordinator decides who works next."""

from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import Any

from lazybridge_worker.flow.conversations import as_asked
from lazybridge_worker.flow.data import TeamRound, TeamRounds
from lazybridge_worker.flow.fields import as_text
from lazybridge_worker.flow.finding import NoJSON, find_json
from lazybridge_worker.flow.node import Node, Planning
from lazybridge_worker.flow.scope import Scope
from lazybridge_worker.flow.shapes import Named
from lazybridge_worker.flow.templates import joined
from lazybridge_worker.flow.values import Outcome, Prompt

ASKS = 3  # for each decision
FORMAT = (
    "Decide what happens next, and reply with one JSON object and nothing else. To give a member work: "
    '{"next_agent": "NAME", "prompt": "all that the member needs, since it sees nothing else", "done": false}. '
    'To finish: {"done": true, "final_answer": "the answer, or an empty string to use the last output"}.'
)
UNUSABLE = "Your last reply gave neither work nor an answer in that form."


class Team(Node):
    """Its outcome's data is TeamRounds."""

    def __init__(
        self, coordinator: Node, members: Mapping[str, Named], roster: str, max_rounds: int, shared_memory: bool
    ) -> None:
        super().__init__(coordinator, *members.values(), shape=[roster, max_rounds, shared_memory])
        self.coordinator, self.members, self.roster = coordinator, members, roster
        self.max_rounds, self.shared_memory = max_rounds, shared_memory

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        rounds: list[TeamRound] = []
        outcome = yield from self._work(scope.muted(), given, rounds)
        return replace(outcome, data=TeamRounds(rounds=rounds))

    def _work(self, scope: Scope, given: Prompt, rounds: list[TeamRound]) -> Planning:
        mark, latest, notes = scope.trail.mark(), Outcome(), list[str]()
        whole = as_asked(given.text, given.form)
        for number in range(1, self.max_rounds + 2):  # the last decision can only be to finish
            here = scope.again("round", number)
            here.emit("planning", round=number)
            briefing = joined(
                f"You coordinate this team:\n{self.roster}",
                f"Task:\n{whole}",
                "Work so far:\n" + (joined(*notes) or "none"),
                FORMAT,
                given.schema and f"The final answer must be JSON, valid under this schema:\n{given.schema}",
            )
            asked = replace(given, text=briefing, origin="", kind="", schema="", form="")
            decision = yield from self._decide(here.aside("coordinator"), asked, bool(rounds))
            if isinstance(decision, Outcome):
                return decision
            if decision["done"]:
                return Outcome(decision["final_answer"]) if decision["final_answer"] else latest
            if number > self.max_rounds:
                break
            name, task = decision["next_agent"], decision["prompt"] or whole
            if name not in self.members:
                here.emit("unknown_member", name, agent=name)
                notes.append(f"Round {number}: there is no member named {name!r}.")
                continue
            context = joined(*notes) if self.shared_memory else ""
            work = Prompt(task, context=context, sources=given.sources, files=given.files)
            latest = yield from self.members[name].plan(here, work)
            if latest.error:
                return latest
            rounds.append((number, name, task, latest.text))
            notes.append(f"Round {number}, {name}:\n{latest.text}")
        message = f"The team had not finished after {self.max_rounds} rounds. Raise max_rounds, or narrow the task."
        return Outcome.failed(
            "MaxRoundsExceeded", message, scope.label, scope.trail.everything_since(mark), latest.text
        )

    def _decide(
        self, scope: Scope, briefing: Prompt, has_output: bool
    ) -> Generator[Any, Any, dict[str, Any] | Outcome]:
        mark, prompt = scope.trail.mark(), briefing
        for ask in range(1, ASKS + 1):
            reply = yield from self.coordinator.plan(scope.again("ask", ask), prompt)
            if reply.error or reply.guessed:
                return reply
            try:
                return _read_decision(reply.text, has_output)
            except ValueError as error:
                problem = UNUSABLE if isinstance(error, NoJSON) else f"Your last reply was not valid: {error}"
            prompt = replace(briefing, text=joined(briefing.text, problem))
        message = f"The coordinator gave no usable decision in {ASKS} tries. Its last reply: {reply.text}"
        return Outcome.failed("InvalidDecision", message, scope.label, scope.trail.everything_since(mark))

    def labels(self) -> list[str]:
        return [label for member in self.members.values() for label in member.labels()]


def _read_decision(text: str, has_output: bool) -> dict[str, Any]:
    fields = find_json(text, _is_decision)
    if _is_decision(fields):
        done = fields.get("done") or False
        texts = {name: as_text(fields.get(name)) for name in ("next_agent", "prompt", "final_answer")}
        if isinstance(done, bool) and ((texts["final_answer"] or has_output) if done else texts["next_agent"]):
            return {"done": done, **texts}
    raise NoJSON(UNUSABLE)


def _is_decision(value: Any) -> bool:
    return isinstance(value, dict) and ("done" in value or "next_agent" in value)
