"""A run's result. It refers to its checkpoints for text, and can be read without the pipeline's code."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from lazybridge_worker.codec import loads
from lazybridge_worker.flow.lists import gathered
from lazybridge_worker.flow.values import Failure, Item, Outcome
from lazybridge_worker.store import checkpoints
from lazybridge_worker.store.runs import FailedRun, RunRow
from lazybridge_worker.store.sql import Transaction, as_json

MARK = 8  # enough of a key to tell it from its run's others
ITEM_MARK = 12  # and from those of a run with many items
_PARTICULARS = re.compile(r"\d+|'[^']*'|\"[^\"]*\"")


class Result(NamedTuple):
    outcome: Outcome
    steps: dict[str, Outcome]


class StoredItem(TypedDict):
    given: NotRequired[Any]  # left out if it is that of the item before, as a sample's is
    outcome: Any
    steps: dict[str, Any]
    calls: list[str]


class StoredResult(TypedDict):
    """An outcome here is a checkpoint's key, or its own fields with perhaps a key to take the text "from".

    A map's has the number of its "list", once however many steps end with it, and takes its text from the items.
    """

    outcome: Any
    steps: dict[str, Any]
    reused: list[str]  # the ends of the keys that it took from before the last edit; others of that age are obsolete
    lists: NotRequired[list[list[StoredItem]]]  # an inner list comes before the one around it


class _Packer:
    """An outcome's error is always spelled out, so that a retry needs no checkpoint."""

    def __init__(self, recorded: Mapping[str, Outcome]) -> None:
        self.lists: list[list[StoredItem]] = []
        self._recorded = recorded
        self._known: dict[int, tuple[int, tuple[str, str]]] = {}  # by the items' id: their list's number, text and kind

    def steps(self, steps: Mapping[str, Outcome]) -> dict[str, Any]:
        return {label: self.outcome(step) for label, step in steps.items()}

    def outcome(self, outcome: Outcome) -> Any:
        if (items := outcome.items) is not None:
            if id(items) not in self._known:
                self.lists.append(list(self._items(items)))
                self._known[id(items)] = len(self.lists) - 1, gathered(items)
            number, whole = self._known[id(items)]
            own = {"text": None, "kind": ""} if (outcome.text, outcome.kind) == whole else {}
            return {**outcome.pack(), **own, "list": number}
        source = self._recorded.get(outcome.key)
        if source is outcome and not outcome.error:
            return outcome.key
        if source and source.text == outcome.text:
            return {**outcome.pack(), "text": "", "from": outcome.key}
        return outcome.pack()

    def _items(self, items: Sequence[Item]) -> Iterator[StoredItem]:
        before = None
        for given, outcome, steps, calls in items:
            packed, marks = self.steps(steps), [key[-ITEM_MARK:] for key in calls]
            item: StoredItem = {"outcome": self.outcome(outcome), "steps": packed, "calls": marks}
            yield item if given == before else {"given": self.outcome(given), **item}
            before = given


def attach(run: RunRow, result: Result, recorded: Mapping[str, Outcome], reused: Sequence[str]) -> None:
    (outcome, steps), packer = result, _Packer(recorded)
    stored: StoredResult = {
        "outcome": packer.outcome(outcome),
        "steps": packer.steps(steps),
        "reused": [key[-MARK:] for key in reused],
    }
    if packer.lists:
        stored["lists"] = packer.lists
    run.result = as_json(stored)
    run.cause = cause_of(outcome.failure) if outcome.failure else None
    run.detours = as_json(outcome.detours) if outcome.detours else None


def cause_of(error: Failure) -> str:
    """The same for errors that differ only in their particulars."""
    words = _PARTICULARS.sub("", error.message.partition(". ")[0])[:80]
    return as_json({"stage": error.stage, "type": error.type, "words": words})


def _stored(run: RunRow | FailedRun) -> StoredResult:
    assert run.result
    stored: StoredResult | list[Any] = loads(run.result)
    if isinstance(stored, list):  # format 0001
        return {"outcome": stored[0], "steps": stored[1], "reused": stored[2]}
    return stored


def failure_of(run: RunRow | FailedRun) -> Failure:
    return Failure.unpack(_stored(run)["outcome"]["error"])


def older_keys_used(run: RunRow) -> set[str]:
    return set(_stored(run)["reused"])


def _parts(result: StoredResult) -> Iterator[Any]:
    yield from (result["outcome"], *result["steps"].values())
    for items in result.get("lists", ()):
        for item in items:
            yield from (item.get("given", ""), item["outcome"], *item["steps"].values())


def read(tx: Transaction, runs: Sequence[RunRow]) -> list[Result]:
    """An unfinished run's has what it has cost so far."""
    stored = {run.id: _stored(run) for run in runs if run.has_result}
    parts = (part for result in stored.values() for part in _parts(result))
    recorded = checkpoints.outcomes(tx, {part if isinstance(part, str) else part.get("from", "") for part in parts})
    paid = checkpoints.paid(tx, [run.id for run in runs if run.generation and not run.is_finished])

    def unpack(part: Any, lists: Sequence[Outcome]) -> Outcome:
        if isinstance(part, str):
            return recorded.get(part) or Outcome()  # a retry that began after the run was read may have voided it
        source = recorded.get(part.pop("from", ""))
        outcome = Outcome.unpack({**part, "text": source.text} if source else part)
        if "list" in part:
            whole = lists[part["list"]]
            outcome.items = whole.items
            if part["text"] is None:
                outcome.text, outcome.kind = whole.text, whole.kind
        return outcome

    def with_steps(packed: StoredResult | StoredItem, lists: Sequence[Outcome]) -> Result:
        steps = {label: unpack(step, lists) for label, step in packed["steps"].items()}
        return Result(unpack(packed["outcome"], lists), steps)

    def lists_of(packed: StoredResult) -> list[Outcome]:
        lists: list[Outcome] = []
        for stored_items in packed.get("lists", ()):
            items: list[Item] = []
            for item in stored_items:
                given = unpack(item["given"], lists) if "given" in item else items[-1].given
                items.append(Item(given, *with_steps(item, lists), item["calls"]))
            lists.append(Outcome(*gathered(items), items=items))
        return lists

    def result_of(run: RunRow) -> Result:
        result = Result(Outcome(), {})
        if packed := stored.get(run.id):
            result = with_steps(packed, lists_of(packed))
        if run.id in paid:
            result.outcome.usage = paid[run.id]
        return result

    return list(map(result_of, runs))
