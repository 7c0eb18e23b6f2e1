"""OpenAI's and Anthropic's batch APIs: the same calls as live ones, within a day, at half the price."""

from lazybridge_worker.errors import AccountFault
from lazybridge_worker.models.base import Engine
from lazybridge_worker.models.batch_api.anthropic import AnthropicBatches
from lazybridge_worker.models.batch_api.base import BatchApi
from lazybridge_worker.models.batch_api.openai import OpenAIBatches
from lazybridge_worker.models.batch_api.values import (
    Charge,
    Line,
    LineResult,
    MayExist,
    NotFound,
    Parcel,
    Progress,
    QueueFull,
    SchemaRefused,
    Search,
    SubmissionLimits,
    TooLarge,
    Unanswered,
    Unbatchable,
    lag_seconds,
    new_token,
)
from lazybridge_worker.models.clouds import OWN_HOSTS
from lazybridge_worker.models.dialect import Json, Tokens
from lazybridge_worker.models.engine import LLMEngine
from lazybridge_worker.models.providers import BY_NAME, COMPATIBLE, VENDORS, same_origin

__all__ = [
    "BatchApi",
    "Charge",
    "Line",
    "LineResult",
    "MayExist",
    "NotFound",
    "Parcel",
    "Progress",
    "QueueFull",
    "SchemaRefused",
    "Search",
    "SubmissionLimits",
    "TooLarge",
    "Unanswered",
    "Unbatchable",
    "batch_api",
    "batch_cost",
    "described",
    "lag_seconds",
    "new_token",
    "why_not",
]

APIS: dict[str, type[BatchApi]] = {"openai": OpenAIBatches, "anthropic": AnthropicBatches}


def why_not(engine: Engine) -> str:
    """Why this engine's calls must go live, as a clause, or "" if they need not. It needs no key and sends nothing."""
    if not isinstance(engine, LLMEngine) or type(engine).complete is not LLMEngine.complete:
        return f"{type(engine).__name__} makes its calls itself"
    if engine.provider == COMPATIBLE.name:
        return f"{engine.location} is not known to have a batch API"
    if (seller := _seller(engine)) not in APIS:
        return f"only OpenAI's and Anthropic's own batch APIs are used, and it is served by {seller}"
    if engine.extra_body.get("fallbacks"):  # leaving that out would change the answers
        return "a batch takes no 'fallbacks', which its extra_body has"
    return ""


def batch_api(engine: Engine, api: str = "") -> BatchApi:
    """For requests whose `api` is this. Raises Unbatchable if there is none, and AccountFault if the key is missing."""
    if reason := why_not(engine):
        raise Unbatchable(f"{engine.model} is called live: {reason}.")
    assert isinstance(engine, LLMEngine)
    return APIS[engine.provider](engine, api)


def described(description: Json) -> BatchApi:
    """The API that gave this `description`, with the environment's key: for when its engine is not at hand."""
    options = {name: description[name] for name in ("provider", "base_url", "server", "price")}
    api = batch_api(LLMEngine(description["model"], **options), description["api"])
    if api.name != description["name"]:
        setting = BY_NAME[description["provider"]].url_setting
        message = f"A batch was sent to {description['name']!r}, but {setting} now names another address. Set it back."
        raise AccountFault("UsageError", message, certain=True)
    return api


def batch_cost(engine: Engine, input_tokens: int, output_tokens: int) -> float | None:
    """What `engine.cost` gives, but at the batch rate if the engine has a batch API."""
    if why_not(engine):
        return engine.cost(input_tokens, output_tokens)
    assert isinstance(engine, LLMEngine)
    return engine._price.in_batch().cost(Tokens(input_tokens, output_tokens))


def _seller(engine: LLMEngine) -> str:
    """A vendor's address may have been set to another seller's."""
    if engine.provider not in APIS:
        return engine.provider
    url = engine._url
    others = [vendor.name for vendor in VENDORS if same_origin(url, vendor.url) and vendor.name not in APIS]
    others += [cloud for cloud, hosts in OWN_HOSTS.items() if hosts.fullmatch(url.hostname or "")]
    return others[0] if others else engine.provider
