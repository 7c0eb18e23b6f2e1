"""Several pipelines on one row, each followed by a scorer."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypedDict

from lazybridge_worker.flow.arguments import Arguments, steps_of
from lazybridge_worker.flow.conversations import as_asked
from lazybridge_worker.flow.data import VariantCalls
from lazybridge_worker.flow.declared_types import Declared
from lazybridge_worker.flow.node import EVERY_INPUT, OPTIONAL, Node, Planning, Stage, walk
from lazybridge_worker.flow.payloads import schema_of_text
from lazybridge_worker.flow.scope import Scope, label_under
from lazybridge_worker.flow.scores import KEY_END, NOT_A_SCORE, score_in, score_label
from lazybridge_worker.flow.shapes import Named, first_of
from lazybridge_worker.flow.sharing import Made, VariantTurn, used_once
from lazybridge_worker.flow.templates import whole_task
from lazybridge_worker.flow.values import ROW, Outcome, Prompt

OUTPUT = "output"  # to a scorer's templates, the answer that is to be scored
TASK_OF = "\ttask of "  # starts the name of an input that is one variant's task, where that is not the row's


class Compared(TypedDict):
    """What is stored of a batch that is a comparison."""

    variants: list[str]
    is_scored: bool
    stages: list[str]  # the variants', to know the comparison by after an edit


class Variants(Node):
    """They take turns, each as it would run alone. One that fails does not stop the others, but fails the row."""

    needs_whole_rows = True

    def __init__(self, variants: Mapping[str, Node], scorer: Node | None, marks: Mapping[Stage, str]) -> None:
        """`marks` tell apart stages that have one signature, but are not known to do the same."""
        self.variants, self.scorer, self._marks = variants, scorer, marks
        steps = []  # in the order that they run in, by which a deadline shares out its time
        for name, node in variants.items():
            steps += [Named(name, node), *([Named(score_label(name), scorer)] if scorer else [])]
        super().__init__(*steps, shape=list(marks.values()))
        self._once = {name: used_once(node) for name, node in variants.items()}
        self._given = {name: _labels_by_name(name, node) for name, node in variants.items()}  # to the scorer
        self.scorers_inputs = self._of_the_row(scorer.inputs if scorer else ())
        self.scorers_wants = self._of_the_row(scorer.wants if scorer else ())
        inputs = (name for node in variants.values() for name in node.inputs)
        wants = (name for node in variants.values() for name in node.wants)
        self.inputs = tuple(dict.fromkeys([*inputs, *self.scorers_inputs]))
        self.wants = tuple(dict.fromkeys([*wants, *self.scorers_wants]))

    def spec(self) -> dict[str, Any]:
        return {"compared": Compared(variants=[*self.variants], is_scored=bool(self.scorer), stages=self.stage_marks())}

    def stage_marks(self) -> list[str]:
        """Short names for what the variants' stages do."""
        nodes = (node for root in self.variants.values() for node in walk(root))
        return sorted({node.signature[:8] for node in nodes if isinstance(node, Stage)})

    def _of_the_row(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if any(name.removeprefix(OPTIONAL) not in own for own in self._given.values())]

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        made, lanes, ends, task = Made(), [], [], None
        data: VariantCalls = {"calls": {}}
        for name, node in self.variants.items():
            turn, prompt = VariantTurn(name, made, self._marks, self._once[name]), _prompt_of(name, scope, given)
            lane = scope.having(variant=turn, inputs=_inputs_of(node, scope.setting.inputs)).branch()
            lane.names, mark = (name,), lane.trail.mark()  # its path has no name, so that its keys can be another's
            task = task or replace(whole_task(node, lane, prompt), files=prompt.files, form=prompt.form)
            answer = lane.trail.steps[name] = lane.trail.totalled((yield from node.plan(lane, prompt)), mark)
            data["calls"][name] = {key[-KEY_END:]: label for key, label in turn.labels.items()}
            ends.append(answer)
            if self.scorer and not answer.error:
                scoring = Scope(scope.setting._replace(variant=turn), lane.trail, "\tscore", (score_label(name),))
                ends.append((yield from self._score(self.scorer, scoring, name, task)))
                lane.trail.steps[scoring.label] = ends[-1]
            lane.trail.steps[name] = _as_compared(answer)
            turn.end(lane.trail.calls)
            lanes.append(lane.trail)
        for trail in lanes:
            scope.trail.merge(trail)
        scope.trail.calls = list(made.outcomes.values())  # a shared call is billed once
        return Outcome(error=first_of([end.failure for end in ends if end.failure]), data=data)

    def _score(self, scorer: Node, scope: Scope, variant: str, task: Prompt) -> Planning:
        setting, trail, mark = scope.setting, scope.trail, scope.trail.mark()
        steps = {name: trail.step(label) for name, label in self._given[variant].items()}
        answer = trail.steps[variant]
        inputs = {**setting.inputs, **{name: step.text if step else "" for name, step in steps.items()}}
        scope = scope.having(inputs=_inputs_of(scorer, inputs), arguments={**setting.arguments, **steps})
        prompt = Prompt(answer.text, ROW if scorer.inputs else answer.key, answer.kind)  # only a row has inputs
        if scorer.reads_context and not scorer.inputs:
            prompt.context, prompt.files = f"The task was:\n{as_asked(task.text, task.form)}", task.files
        score = trail.totalled((yield from scorer.plan(scope, prompt)), mark)
        is_function = isinstance(scorer, Arguments) or (isinstance(scorer, Stage) and not scorer.reads_context)
        is_guess = any(call.guessed for call in trail.calls[mark[0] :])
        if score.error or is_guess or (score_in(score.text) is not None and (score.kind or not is_function)):
            return score
        given = "nothing" if not score.text else f"{score.text:.80}" if score.kind else f"the text {score.text!r:.80}"
        fix = "Return an int, a float or a bool." if is_function else "Give its agent output=float or output=bool."
        message = f"The scorer gave no number or truth value. It gave {given}. {fix}"
        return replace(
            score, error=Outcome.failed(NOT_A_SCORE, message, scope.label, trail.everything_since(mark)).error
        )


def _as_compared(answer: Outcome) -> Outcome:
    """Whoever reads a comparison may not have its types, so equal answers are given equal JSON here."""
    if answer.skip_reason:
        return replace(answer, text="", kind="", key="")
    if answer.kind and answer.text and not answer.error:
        schema, value = schema_of_text(answer.kind), json.loads(answer.text)
        if (ordered := Declared(schema, schema).with_sets_sorted(value)) != value:
            return replace(answer, text=json.dumps(ordered, ensure_ascii=False), key="")
    return answer


def _labels_by_name(variant: str, node: Node) -> dict[str, str]:
    return {OUTPUT: variant} | {name: label_under(variant, label) for name, label in steps_of(node).items()}


def _inputs_of(node: Node, inputs: Mapping[str, str]) -> dict[str, str]:
    """Those that it would be given alone, in that order, since a judge is shown them."""
    every = [name for name in inputs if not name.startswith(TASK_OF)] if EVERY_INPUT in node.inputs else []
    return {name: inputs[name] for name in (*every, *node.optional_inputs, *node.required_inputs) if name in inputs}


def _prompt_of(variant: str, scope: Scope, given: Prompt) -> Prompt:
    own = scope.setting.inputs.get(TASK_OF + variant, given.text)
    return given if own == given.text else replace(given, text=own, form="")
