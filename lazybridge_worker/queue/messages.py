"""Celery's messages on the wire: JSON, in kombu's envelope, naming stages by number and never naming code."""

from typing import Any

from lazybridge_worker.codec import dumps, loads
from lazybridge_worker.flow.values import Prompt
from lazybridge_worker.runtime.runner import Handoff

LARGEST_PROMPT = 64_000  # characters; a larger one is left in the store, for the worker to plan again


def queue_name(prefix: str, flow: str, queue: str, urgent: bool) -> str:
    """A worker takes only the flows that it was started with. Submitted tasks have a queue ahead of batches'."""
    return f"{prefix}.{flow}.{queue}{'.now' if urgent else ''}"


def envelope(body: Any, headers: dict[str, Any], tag: str, exchange: str, routing_key: str) -> bytes:
    properties = {"delivery_tag": tag, "delivery_info": {"exchange": exchange, "routing_key": routing_key}}
    return dumps(
        {
            "body": dumps(body).decode(),
            "content-type": "application/json",
            "content-encoding": "utf-8",
            "headers": headers,
            "properties": properties,
        }
    )


def pack(handoff: Handoff) -> list[Any]:
    prompt = handoff.prompt and handoff.prompt.pack()
    if prompt and (len(prompt["text"]) > LARGEST_PROMPT or (len(prompt) > 3 and len(dumps(prompt)) > LARGEST_PROMPT)):
        prompt = None
    return [*handoff[:-1], prompt]


def unpack(packed: list[Any]) -> Handoff:
    handoff = Handoff._make([*packed[:-1], packed[-1] and Prompt(**packed[-1])])
    if [type(field) for field in handoff[:3]] != [str, int, int] or max(handoff[1:3]) >= 2**63:
        raise ValueError("it names no ticket")
    return handoff


class Message:
    """As much of kombu's Message as Celery's Request reads."""

    __slots__ = ("args", "delivery_info", "embed", "handoff", "headers", "properties")

    def __init__(self, raw: bytes) -> None:
        """Raises ValueError, TypeError or LookupError if it is not one of ours."""
        fields = loads(raw)
        self.headers, self.properties = fields["headers"], fields["properties"]
        self.delivery_info = self.properties["delivery_info"]
        (packed, *self.args), _, self.embed = loads(fields["body"])
        self.handoff = unpack(packed)
