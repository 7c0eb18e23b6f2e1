"""One body for each item of a list, or for each of several samples; and the check that drops an item."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from lazybridge_worker.codec import digest
from lazybridge_worker.flow.attachments import divided
from lazybridge_worker.flow.lists import NotAList, gathered, items_in, value_in
from lazybridge_worker.flow.node import MOST_ITEMS, Fork, Node, Planning, too_many_items
from lazybridge_worker.flow.scope import Scope, Trail, label_under
from lazybridge_worker.flow.shapes import Named, first_of
from lazybridge_worker.flow.values import ROW, Item, Outcome, Prompt

WINDOW = 1000  # items of one list that are under way at once. Their calls still wait for room in the batch.
DIRECT_WINDOW = 100  # with no batch to limit the calls
LEAST_WINDOW = 10  # for a list inside an item, which otherwise has a share of the outer window
ASSUMED_ITEMS = 10  # in a list that a dry run cannot know


class Map(Node):
    """An item's path holds its content, so its checkpoints are found wherever in the list it moves to."""

    def __init__(
        self, body: Node, over: Sequence[str], limit: int | None, skips_errors: bool, copies: int | None = None
    ) -> None:
        super().__init__(body, shape=[over, skips_errors, copies])
        self.body, self.over, self.limit, self.skips_errors = body, over, limit, skips_errors
        self.inputs = tuple(over[:1])

    def work(self, scope: Scope, given: Prompt) -> list[tuple[str, Prompt]]:
        """Each item's name in the path, and its prompt. Raises NotAList."""
        seen, work = Counter[str](), []
        items = self._items(scope, given)
        for item, files in zip(items, divided(given.files, [item.text for item in items], given.text), strict=True):
            content = digest(item.text)
            seen[content] += 1  # equal items are distinct samples
            prompt = given.after(item, context_was_read=False)
            prompt.files = files
            work.append((f"item {content}#{seen[content]}", prompt))
        return work

    def _items(self, scope: Scope, given: Prompt) -> list[Outcome]:
        text, path = given.text, self.over
        if path and given.origin == ROW:  # the field may be a column, and then the row has been reached into already
            text = scope.setting.inputs.get(path[0], text)
            if not (isinstance(value := value_in(text), dict) and path[0] in value):
                path = path[1:]
        if not _follows_a_guess(scope.trail):
            return items_in(text, given.kind, path)
        with suppress(NotAList):
            return items_in(text, "", path)
        return [Outcome(text[start::ASSUMED_ITEMS]) for start in range(ASSUMED_ITEMS)]

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        try:
            work = self.work(scope, given)
        except NotAList as reason:
            return Outcome.failed("NotAList", str(reason), scope.label, {given.origin} - {"", ROW})
        if len(work) > MOST_ITEMS:
            return Outcome.failed("TooManyItems", too_many_items(len(work)), scope.label)
        window = scope.setting.window or (DIRECT_WINDOW if scope.setting.inside else WINDOW)
        limit = max(1, min(len(work), self.limit or window))
        shared = scope.muted().having(window=max(LEAST_WINDOW, window // limit))
        ended: dict[int, tuple[Item, Trail]] = {}

        def lane(number: int, name: str, prompt: Prompt) -> Planning:
            here = shared.having(item=(*scope.setting.item, number)).branch()
            here.path = f"{scope.path}\t{name}"
            mark = here.trail.mark()
            outcome = here.trail.totalled((yield from self.body.plan(here, prompt)), mark)
            ended[number] = self._item(here, prompt, outcome), here.trail
            return outcome

        yield Fork([lane(number, *each) for number, each in enumerate(work, 1)], limit, items=len(work))
        items = []
        for _, (item, trail) in sorted(ended.items()):
            items.append(item)
            scope.trail.merge(trail)
        errors = [item.outcome.error for item in items]
        if error := first_of([error for error in errors if error and not error.skipped]):
            return Outcome(error=error, items=items)
        return Outcome(*gathered(items), guessed=any(item.outcome.guessed for item in items), items=items)

    def _item(self, lane: Scope, prompt: Prompt, outcome: Outcome) -> Item:
        """Its steps leave the trail, where the next item's would take their place."""
        trail, prefix = lane.trail, label_under(lane.label, "")
        steps, trail.steps = {label.removeprefix(prefix): step for label, step in trail.steps.items()}, {}
        if (error := outcome.error) and error.skipped:
            trail.rejections.append(error.stage)
        elif error and self.skips_errors and not error.outage:  # an outage says nothing of the item
            trail.went_past(f"item failed at {error.stage}")
            outcome = replace(outcome, error=error._replace(message=str(error), redo=(), skipped=True))
        given = Outcome(prompt.text, prompt.kind, key=prompt.origin)
        return Item(given, outcome, steps, [call.key for call in trail.calls])


class Sample(Map):
    """Each sample's path holds its number and not the count, so raising the count keeps those that were made."""

    def __init__(self, body: Node, copies: int, limit: int | None, skips_errors: bool) -> None:
        super().__init__(body, (), limit, skips_errors, copies)
        self.copies, self.inputs = copies, body.inputs

    def work(self, scope: Scope, given: Prompt) -> list[tuple[str, Prompt]]:
        prompt = replace(given, schema="")
        return [(f"sample#{number}", prompt) for number in range(1, self.copies + 1)]


class Keep(Node):
    """Passes on what it is given if its check answers `true`, and otherwise skips."""

    def __init__(self, check: Node, name: str) -> None:
        super().__init__(check, shape=name)
        self.check, self.name, self.reads_context = check, name, False

    def plan(self, scope: Scope, given: Prompt) -> Planning:
        asking = scope.muted().branch()
        answer = yield from self.check.plan(asking, replace(given, context="", schema="", history=[]))
        asking.trail.steps.clear()
        scope.trail.merge(asking.trail)
        if answer.error:
            return answer
        if answer.text == "true" or answer.guessed:
            return Outcome(given.text, given.kind, key=given.origin, guessed=answer.guessed)
        return Outcome.skipped(f"{self.name} did not keep it.", scope.label)

    def labels(self) -> list[str]:
        return []


def _follows_a_guess(trail: Trail) -> bool:
    return next((each.calls[-1].guessed for each in trail.lineage() if each.calls), False)


def item_labels(root: Node) -> set[str]:
    """The labels of the steps that belong to items, and not to the row."""
    found, waiting = set[str](), [("", root)]
    while waiting:
        label, node = waiting.pop()
        if isinstance(node, Map):
            found.update(label_under(label, inner) for inner in node.labels())
        else:
            label = label_under(label, node.name) if isinstance(node, Named) and node.nest else label
            waiting += [(label, child) for child in node.children if child.labels()]
    return found
