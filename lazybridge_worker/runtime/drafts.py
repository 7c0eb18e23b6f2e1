"""The stage that asks a person, and what it leaves in the store for them to see."""

from typing import Any, NamedTuple

from lazybridge_worker.errors import PlanPaused, UsageError
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.payloads import schema_of_text
from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.runtime.stage_context import StageContext
from lazybridge_worker.runtime.stages import ExecutableStage


class Draft(NamedTuple):
    """All that deciding needs, so that it takes no pipeline code."""

    text: str
    schema: dict[str, Any] | None = None  # set if the text is JSON for a type
    problem: str = ""  # why it is asked about again


class AwaitsDecision(PlanPaused):
    def __init__(self, key: str, draft: Draft, timeout: float | None) -> None:
        super().__init__("A person is to approve or reject its draft.")
        self.key, self.draft, self.timeout = key, draft, timeout
        self.label = ""  # set for a call inside a stage


class AskPerson(ExecutableStage):
    """It never answers. Whoever decides writes its checkpoint."""

    runs_user_code = False

    def __init__(self, timeout: float | None) -> None:
        super().__init__()
        self.timeout = timeout

    def __tracked__(self) -> list[Any]:
        return []

    async def perform(self, prompt: Prompt, context: StageContext) -> Outcome:
        draft = Draft(prompt.text, schema_of_text(prompt.kind) if prompt.kind else None, prompt.data or "")
        raise AwaitsDecision(context.key, draft, self.timeout)


def refuse_direct_call(flow: Flow) -> None:
    if flow.node.review_rounds:
        raise UsageError(
            f"'{flow.name}' waits for a person's approval, which a direct call cannot do. "
            "Use submit() or batch(), and decide through waiting() or `lazybridge-worker review`."
        )
