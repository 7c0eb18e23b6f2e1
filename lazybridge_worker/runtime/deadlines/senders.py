"""The engines that this process can reach a batch API with. The store names them, and holds none of their keys."""

from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from threading import Lock
from typing import Any, NamedTuple, TypedDict
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from lazybridge_worker.codec import digest
from lazybridge_worker.errors import StageError, UsageError
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.flow.values import Prompt
from lazybridge_worker.models.batch_api import BatchApi, NotFound, SubmissionLimits, batch_api, batch_cost, described
from lazybridge_worker.models.engine import LLMEngine
from lazybridge_worker.runtime.deadlines.rounds import model_calls_of
from lazybridge_worker.runtime.stages import ModelCall
from lazybridge_worker.store.sql import as_json

NO_KEY = "KeyNotAtHand"
KEPT = 2048  # a function may build a new agent for each row


class Destination(TypedDict):
    """Calls are gathered by it."""

    api: Mapping[str, Any]  # its description
    server: str
    account: str
    has_own_key: bool  # given in code, and not by the environment


class Sender(NamedTuple):
    stage: ModelCall
    destination: Destination
    route: str
    recipe: str  # the same for stages that spell a prompt alike, given the same system prompt
    limits: SubmissionLimits

    @property
    def discount(self) -> float:
        """The batch price, as a share of the live one."""
        engine = self.stage.engine
        return (batch_cost(engine, 1000, 1000) or 1) / (engine.cost(1000, 1000) or 1)

    @property
    def api(self) -> BatchApi:
        """Made anew, so that a key that was corrected during a pause is read."""
        return batch_api(self.stage.engine, self.destination["api"]["api"])


class Senders:
    """Those of one worker, or of one command that cancels."""

    def __init__(self) -> None:
        self._by_recipe: MutableMapping[str, Sender] = LRUCache(KEPT)
        self._of_flows: WeakKeyDictionary[Flow, dict[tuple[ModelCall, str], Sender | None]] = WeakKeyDictionary()
        self._lock = Lock()  # the writer's thread reads what the loop adds

    def of(self, flow: Flow, stage: ModelCall, prompt: Prompt) -> Sender | None:
        """None if the call must go live, if only to fail there."""
        if not (prompt.files or prompt.text.strip()):
            return None
        try:
            api = stage.request(prompt).api if prompt.files or prompt.form else ""
        except (UsageError, StageError):
            return None
        known = self.meet(flow)
        if (stage, "") in known and (stage, api) not in known:
            known[stage, api] = _sender(stage, api, is_foreseen=True)
        sender = known[stage, api] if (stage, api) in known else _sender(stage, api, is_foreseen=False)
        return sender and self._keep(sender)

    def meet(self, flow: Flow) -> dict[tuple[ModelCall, str], Sender | None]:
        if flow not in self._of_flows:
            self._of_flows[flow] = {(stage, ""): _sender(stage, "", is_foreseen=True) for stage in model_calls_of(flow)}
            for sender in filter(None, self._of_flows[flow].values()):
                self._keep(sender)
        return self._of_flows[flow]

    def is_foreseen(self, flow: Flow, stage: ModelCall) -> bool:
        return (stage, "") in self.meet(flow)

    def by_recipe(self) -> dict[str, Sender]:
        with self._lock:
            return dict(self._by_recipe)

    def exactly(self, destination: Destination) -> BatchApi | None:
        return next((each.api for each in self.by_recipe().values() if each.destination == destination), None)

    def nearest(self, destination: Destination) -> BatchApi:
        """For following a submission whose engine has been edited away, or whose key has been replaced."""
        wanted = destination["api"]
        if not destination["has_own_key"]:
            return described(dict(wanted))
        alike = [
            each
            for each in self.by_recipe().values()
            if each.destination["has_own_key"]
            and (each.destination["server"], each.stage.engine.provider) == (destination["server"], wanted["provider"])
        ]
        if not alike:
            raise NotFound(
                NO_KEY,
                f"A batch was sent to {destination['server']} with an api_key= that no engine here has. "
                "Run the pipeline with an engine that has it.",
            )
        engine = max(alike, key=lambda each: each.destination["account"] == destination["account"]).stage.engine
        return batch_api(engine.replace(model=wanted["model"], price=wanted["price"]), wanted["api"])

    def _keep(self, sender: Sender) -> Sender:
        with self._lock:
            self._by_recipe[sender.recipe] = sender
        return sender


def _sender(stage: ModelCall, request_api: str, is_foreseen: bool) -> Sender | None:
    """The lines of a stage that is not foreseen each hold their system prompt, so that few recipes serve them all."""
    with suppress(StageError):  # it has no batch API; or no key, which the live call will say
        engine, api = stage.engine, batch_api(stage.engine, request_api)
        assert isinstance(engine, LLMEngine)
        description = api.description | {"price": engine.price and list(engine.price)}
        has_own_key = bool(engine._given["api_key"] or engine.extra_headers)
        destination = Destination(api=description, server=engine.server, account=api.account, has_own_key=has_own_key)
        route = digest(as_json(destination))
        options = engine.sampling(with_tools=True), engine.max_tokens, engine.native_output
        recipe = digest(route, options, stage.web_search, stage.cache, engine.system if is_foreseen else None)
        return Sender(stage, destination, route, recipe, api.limits)
    return None
