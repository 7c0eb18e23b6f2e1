"""Those who listen to an agent: a Session, and the printer behind `verbose=True`."""

from collections import defaultdict
from typing import Any

from lazybridge_worker.flow.display import dollars, printable
from lazybridge_worker.flow.events import Event
from lazybridge_worker.flow.node import Node, Stage, walk
from lazybridge_worker.flow.scope import label_under
from lazybridge_worker.flow.shapes import Named
from lazybridge_worker.flow.values import Usage
from lazybridge_worker.flow.wrappers import Observe
from lazybridge_worker.settings import redact

PAID_EVENTS = ("model_response", "inner_call")


class Session:
    """Keeps the events of the agents that it is given to, and of all inside them. A step is also a tool call."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def __call__(self, event: Event) -> None:
        if event.type == "text_delta":
            return
        self.events.append(event)
        if event.type in ("agent_start", "agent_finish") and not event.payload["outermost"]:
            ending = "tool_error" if event.payload.get("error") else "tool_result"
            kind = "tool_call" if event.type == "agent_start" else ending
            self.events.append(Event(kind, event.message, {**event.payload, "tool": event.payload["agent"]}))

    def usage_summary(self) -> dict[str, Any]:
        """Tokens, cost and calls: the "total", and "by_agent"."""
        by_agent = defaultdict(list)
        # A durable run that was started again is heard again, with the calls that it had already made.
        replies = {event.payload["call"]: event.payload for event in self.events if event.type in PAID_EVENTS}
        for reply in replies.values():
            by_agent[reply["stage"] or reply["model"]].append(Usage(*(reply[name] for name in Usage._fields)))
        totals = {agent: Usage.total(usages) for agent, usages in by_agent.items()}
        return {
            "total": Usage.total(totals.values())._asdict(),
            "by_agent": {agent: usage._asdict() for agent, usage in totals.items()},
        }


class Printer:
    def __init__(self, name: str, node: Node) -> None:
        steps = _leaves(node)
        leaves = steps or {name: node}
        self._name, self._alone, self._count = name, not steps, len(leaves)
        self._headings = {
            leaf: f"stage {number}/{len(leaves)}: {leaf}  {_runs_on(body)}"
            for number, (leaf, body) in enumerate(leaves.items(), 1)
        }

    def __call__(self, event: Event) -> None:
        for line in self._lines(event.type, event.payload):
            print(printable(redact(line)), flush=True)

    def _lines(self, kind: str, about: dict[str, Any]) -> list[str]:
        heading, lines, item = self._heading(about), [], ".".join(map(str, about.get("item", ())))
        if kind == "agent_start" and heading:
            lines = [f"[{self._name} ▶ {heading}{item and '  item '}{item}]", _said("user", about["task"])]
        elif kind == "agent_finish" and heading:
            who, field = ("skipped", "skip_reason") if "skip_reason" in about else ("assistant", "output")
            who, field = ("error", "error") if about["error"] else (who, field)
            lines = [_said(f"{who} (item {item})" if item else who, about[field])]  # items end in any order
        elif kind == "model_request" and about["context"]:
            lines = [_said("context", about["context"])]
        elif kind == "tool_call":
            lines = [_said("assistant", f"◆ tool_call {about['tool']}({about['arguments']})")]
        elif kind in ("tool_result", "tool_error"):
            lines = [_said(f"tool[{about['tool']}]", about.get("error") or about["output"])]
        elif kind == "verdict":
            lines = [_said("judge", about["verdict"])]
        if kind == "agent_finish" and about["outermost"]:
            totals = f"total_cost={dollars(about['cost_usd'])}  "
            totals += f"total_tokens={about['input_tokens']}/{about['output_tokens']}"
            ending = "failed" if about["error"] else "skipped" if "skip_reason" in about else "done"
            lines.append(f"[{ending}] stages={self._count}  {totals}")
        return lines

    def _heading(self, about: dict[str, Any]) -> str | None:
        if about.get("outermost") != self._alone:
            return None
        path = [self._name] if self._alone else about["path"]  # it may start above the agent that is printed
        labels = (".".join(path[start:]) for start in range(len(path)))
        return next((self._headings[label] for label in labels if label in self._headings), None)


def _leaves(root: Node) -> dict[str, Node]:
    """The steps that have none inside them, by label. Those of tools and judges do not count."""
    found, waiting, kept = {}, [("", root)], set(root.labels())
    while waiting:
        label, node = waiting.pop()
        if isinstance(node, Named) and node.nest:
            label = label_under(label, node.name)
            if label in kept and not node.body.labels():
                found[label] = node.body
        waiting += [(label, child) for child in reversed(node.children)]
    return found


def _runs_on(body: Node) -> str:
    model = next((node.model for node in reversed(list(walk(body))) if isinstance(node, Stage) and node.model), None)
    return f"model={model}" if model else "function"


def _said(who: str, text: str) -> str:
    return f"  {who}: " + text.replace("\n", "\n    ")


def watched(node: Node, name: str, session: Session | None, verbose: bool) -> Node:
    node = Observe(node, name, session) if session else node
    return Observe(node, name, Printer(name, node)) if verbose else node
