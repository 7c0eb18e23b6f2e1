"""The words of a row's trace, the same on a terminal and in a notebook."""

from __future__ import annotations

from time import localtime, strftime
from typing import TYPE_CHECKING

from lazybridge_worker.display.progress import duration
from lazybridge_worker.flow.display import counted, dollars

if TYPE_CHECKING:
    from lazybridge_worker.client.records import Trace, TracedCall


def title_of(row: Trace) -> str:
    away = f" (at the provider: {', '.join(row.at_provider)})" if row.at_provider else ""
    return f"{row.batch}, row {row.row}: {row.status}{away}, cost {dollars(row.cost_usd)}"


def ending_of(row: Trace) -> dict[str, str | None]:
    return {"output": row.output, "error": row.error, "skipped": row.skip_reason}


def facts_of(call: TracedCall) -> str:
    facts = [call.item and f"item {call.item}", call.model, duration(call.seconds), counted(call.attempts, "attempt")]
    if call.decided_at:
        facts = [facts[0], f"{call.decision} by a person", strftime("%Y-%m-%d %H:%M %Z", localtime(call.decided_at))]
    if call.input_tokens or call.output_tokens:
        facts += [f"{call.input_tokens:,} + {call.output_tokens:,} tokens", dollars(call.cost_usd)]
    if not call.current:
        facts.append("set aside")
    return ", ".join(filter(None, facts))


def texts_of(call: TracedCall) -> dict[str, str | None]:
    return {
        "input": call.input,
        "files": "\n".join(call.files),
        "context": call.context,
        "tools": "\n".join(call.tool_calls),
        "output": call.output,
        "note": call.note,
        "error": call.error,
        "skipped": call.skip_reason,
        "traceback": call.traceback,
    }
