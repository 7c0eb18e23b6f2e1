"""Celery's messages on the wire: JSON, in kombu's envelope, naming stages by number and never naming code."""

from typing import Any

from lazybridge_worker.codec import dumps, dumps_to_keep, from_fields, loads
from lazybridge_worker.flow.values import Prompt
from lazybridge_worker.runtime.handoff import Handoff, Route

URGENT = ".now"
LARGEST_PROMPT = 64_000  # characters; a larger one is left in the store, for the worker to plan again


def queue_name(prefix: str, route: Route) -> str:
    return f"{prefix}.{route.flow}.{route.queue}{route.owner and f'@{route.owner}'}{URGENT if route.urgent else ''}"


def inbox_name(prefix: str, worker: str) -> str:
    """The queue for the tasks that one worker has claimed ahead."""
    return f"{prefix}.inbox.{worker}"


def envelope(body: Any, headers: dict[str, Any], tag: str, exchange: str, routing_key: str) -> bytes:
    properties = {"delivery_tag": tag, "delivery_info": {"exchange": exchange, "routing_key": routing_key}}
    return dumps_to_keep(
        {
            "body": dumps(body).decode(),
            "content-type": "application/json",
            "content-encoding": "utf-8",
            "headers": headers,
            "properties": properties,
        }
    )


def pack(handoff: Handoff) -> dict[str, Any]:
    prompt = handoff.prompt and handoff.prompt.pack()
    if prompt and (
        len(prompt["text"]) + len(prompt["kind"]) > LARGEST_PROMPT
        or (len(prompt) > 3 and len(dumps(prompt)) > LARGEST_PROMPT)
    ):
        prompt = None
    return {**handoff._asdict(), "prompt": prompt}


def unpack(packed: dict[str, Any]) -> Handoff:
    packed["prompt"] = packed["prompt"] and from_fields(Prompt, packed["prompt"])
    handoff = from_fields(Handoff, packed)
    ticket, batch_id, run_id = handoff[:3]
    if not (type(ticket) is str and type(batch_id) is type(run_id) is int and max(batch_id, run_id) < 2**63):
        raise ValueError("it names no ticket")
    return handoff


class TaskMessage:
    """As much of kombu's Message as Celery's Request reads."""

    __slots__ = ("delivery_info", "embed", "handoff", "headers", "link", "properties")

    def __init__(self, raw: bytes) -> None:
        """Raises ValueError, TypeError or LookupError if it is not one of ours."""
        fields = loads(raw)
        self.headers, self.properties = fields["headers"], fields["properties"]
        self.delivery_info = self.properties["delivery_info"]
        (packed, self.link), _, self.embed = loads(fields["body"])
        self.handoff = unpack(packed)
