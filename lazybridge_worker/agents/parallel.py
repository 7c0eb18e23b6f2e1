"""What Agent.parallel returns."""

from typing import Any

from lazybridge_worker.agents.lowering import StageLike, limited, named_steps
from lazybridge_worker.agents.running import Awaited
from lazybridge_worker.agents.watching import Session, watched
from lazybridge_worker.errors import PlanCompileError
from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.flow.shapes import Fan
from lazybridge_worker.options import CountOrZero, Frozen, Seconds, checked


class ParallelAgent(Frozen, Awaited):
    """Its text is each branch's under its name, in declared order. All finish, even if one fails.

    `concurrency_limit` is the most branches that run at once, and `step_timeout` the seconds for each.
    """

    @checked(PlanCompileError)
    def __init__(
        self,
        *branches: StageLike,
        concurrency_limit: CountOrZero | None = None,
        step_timeout: Seconds | None = None,
        name: str | None = None,
        description: str | None = None,
        session: Session | None = None,
        verbose: bool = False,
    ) -> None:
        self._set_name(name, "parallel")
        self.description = description
        steps = named_steps(branches, self.name, lambda node: limited(node, step_timeout))
        self._branches = [step.name for step in steps]
        fan = Fan(*steps, limit=concurrency_limit or 0)
        self.node = watched(fan, self.name, session, verbose)
        self._freeze()

    async def run_branches(self, task: Any) -> list[Envelope]:
        """One Envelope for each branch, failures included."""
        steps = (await self.run(task)).steps
        return [steps[name] for name in self._branches]
