"""The stage task, and sending stretches of it as Celery chains and groups."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from celery import Task, chain, group
from celery.canvas import Signature

from lazybridge_worker.errors import LazyBridgeError
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.node import Call, Link
from lazybridge_worker.queue import messages
from lazybridge_worker.queue.app import create_app
from lazybridge_worker.queue.broker import Broker
from lazybridge_worker.runtime.dispatch import Outgoing, Sending
from lazybridge_worker.runtime.handoff import Handoff, Route
from lazybridge_worker.settings import redactor, switch
from lazybridge_worker.store import tickets

TASK = "lazybridge.stage"
PREVIEW = 80  # characters


class StageFailed(LazyBridgeError):
    """Tells Celery, and so Flower, of a failure that the store has already recorded."""


class Returned:
    """A stage task's return value: Celery shows its repr, and gives it to the next link."""

    __slots__ = ("handoff", "preview")

    def __init__(self, handoff: Handoff | None, preview: str = "") -> None:
        self.handoff, self.preview = handoff, preview

    def __repr__(self) -> str:
        return self.preview


class NextLink(Signature):  # type: ignore[misc]
    """A link that Celery is about to send. A plain signature would spend longer on finding its task than on that."""

    def __init__(self, link: Mapping[str, Any], task: Any) -> None:
        dict.__init__(self, link)
        self._send = task.apply_async

    def apply_async(self, args: Sequence[Any], **options: Any) -> None:
        self._send((*args, *self["args"]), None, **self["options"], **options)


class _Links(list[dict[str, Any]]):
    """Nothing changes them, so a group need not copy them for each of its chains."""

    def __deepcopy__(self, _: object) -> "_Links":
        return self


class Courier:
    """Publishes for one deployment. It lives on the shared loop."""

    def __init__(self, broker: Broker) -> None:
        self.broker, self.app = broker, create_app(broker.url)
        self._previews, self.hide = switch("LAZYBRIDGE_PREVIEWS", True), redactor()
        self._chain = lru_cache(maxsize=2048)(self._link_up)

        class StageTask(Task):  # type: ignore[misc]
            name, typing, throws = TASK, False, (StageFailed,)
            apply_async, backend = staticmethod(self._publish), self.app.backend

        self.task = self.app.register_task(StageTask())

    def preview(self, text: str) -> str:
        return repr(self.hide(text[: 8 * PREVIEW])[:PREVIEW]) if self._previews else ""

    def send(self, outgoing: Outgoing) -> None:
        for sending in outgoing.sendings:
            heads = [self._head(sending, call, outgoing) for call in sending.calls]
            if len(heads) == 1:
                args, options = heads[0]
                self._publish(args, **options)
            else:
                branches = [Signature(self.task, args, options=options, app=self.app) for args, options in heads]
                group(branches, app=self.app).apply_async(producer=self.broker, add_to_parent=False)
        for batch_id in outgoing.news:
            self.broker.notify(batch_id)

    def stream(self, batch_id: int, key: str, offset: int, text: str) -> None:
        self.broker.notify(batch_id, [key, offset, text])

    def _head(self, sending: Sending, call: Call, outgoing: Outgoing) -> tuple[Sequence[Any], dict[str, Any]]:
        """The arguments and options of the first link of the call's chain, which carries the others."""
        flow, batch, run, _, parent = sending
        ticket = tickets.ticket_id(call.key, run.generation)
        grant = outgoing.claimed.get(ticket)
        handoff = Handoff(
            ticket=ticket,
            batch_id=batch.id,
            run_id=run.id,
            batch=batch.name,
            row=run.position + 1,
            flow=flow.hash,
            owner=batch.owner,
            urgent=bool(batch.submitted),
            sent_at=outgoing.sent_at,
            seconds_left=call.seconds_left,
            has_fallback=call.scope.setting.has_fallback,
            claimant=grant.ticket.worker if grant else None,
            prompt=call.prompt,
        )
        first, rest = self._chain(flow, (call.link, *call.then))
        options = {**first["options"], "chain": rest, "parent_id": parent, "task_id": ticket}
        return (Returned(handoff), *first["args"]), options

    def _link_up(self, flow: Flow, links: Sequence[Link]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """A chain's links say nothing of any run, so each shape is built once. Celery pops them from the end."""
        links = flow.lengthened(links)
        linked = chain(*(self.task.s(_packed(flow, link)).set(shadow=_shown(flow, link)) for link in links))
        first, *rest = (
            {name: signature[name] for name in ("task", "args", "kwargs", "options")} for signature in linked.tasks
        )
        return first, _Links({**signature, "immutable": False} for signature in reversed(rest))

    def _publish(self, args: Sequence[Any], kwargs: Any = None, **options: Any) -> None:
        """The task's apply_async. Celery's own takes a connection and a round trip for each message."""
        handoff, link = args[0].handoff, args[1]
        preview = args[0].preview or self.preview(handoff.prompt.text)  # what one link returned, the next is given
        headers = {  # those of Celery's protocol 2 that are not empty
            "lang": "py",
            "task": TASK,
            "id": handoff.ticket,
            "shadow": options.get("shadow"),
            "root_id": options.get("root_id") or handoff.ticket,
            "parent_id": options.get("parent_id"),
            "argsrepr": f"batch {handoff.batch!r} row {handoff.row} {preview}".rstrip(),
            "kwargsrepr": "",
            "ignore_result": True,
        }
        if "group_id" in options:
            headers["group"], headers["group_index"] = options["group_id"], options.get("group_index")
        body: Any = (messages.pack(handoff), link), {}, {"chain": options.get("chain")}
        if handoff.claimant:
            queue = messages.inbox_name(self.broker.prefix, handoff.claimant)
        else:
            route = Route(handoff.flow, link["queue"], handoff.owner, handoff.urgent)
            queue = messages.queue_name(self.broker.prefix, route)
        self.broker.push(queue, messages.envelope(body, headers, handoff.ticket, "", queue))


def _packed(flow: Flow, link: Link) -> dict[str, Any]:
    return {**link._asdict(), "stage": flow.numbers[link.stage]}


def link_of(flow: Flow, packed: Mapping[str, Any]) -> Link:
    return Link(flow.stages[packed["stage"]], packed["path"], packed["label"], packed["queue"])


def _shown(flow: Flow, link: Link) -> str:
    """Its name in Flower and in Flower's metrics."""
    return f"{flow.name}.{link.label or flow.name}"
