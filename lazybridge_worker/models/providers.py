"""Which API a model speaks, at which address, and which key may be sent there."""

import re
from base64 import b64encode
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from lazybridge_worker.errors import UsageError
from lazybridge_worker.models.chat import Chat
from lazybridge_worker.models.dialect import Dialect
from lazybridge_worker.models.messages import Messages
from lazybridge_worker.models.responses import Responses
from lazybridge_worker.settings import keep_secret, keep_unshown, setting

NO_KEY = "no-key"  # the SDKs insist on one, and would otherwise take the vendor's from the environment
CHAT, MESSAGES, RESPONSES = Chat(), Messages(), Responses()


class Provider(NamedTuple):
    name: str
    dialect: Dialect
    url: str = ""
    url_setting: str = ""
    key_settings: tuple[str, ...] = ()
    models: str = ""  # a pattern for the start of its models' names


COMPATIBLE = Provider("openai-compatible", CHAT)
VENDORS = (
    Provider(
        "openai",
        RESPONSES,
        "https://api.openai.com/v1",
        "OPENAI_BASE_URL",
        ("OPENAI_API_KEY",),
        r"(ft:)?(gpt|chatgpt|codex|o\d)",
    ),
    Provider(
        "anthropic", MESSAGES, "https://api.anthropic.com", "ANTHROPIC_BASE_URL", ("ANTHROPIC_API_KEY",), "claude"
    ),
    Provider(
        "google",
        CHAT,
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_BASE_URL",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        "gemini",
    ),
    Provider("deepseek", CHAT, "https://api.deepseek.com", "DEEPSEEK_BASE_URL", ("DEEPSEEK_API_KEY",), "deepseek"),
    Provider("openrouter", CHAT, "https://openrouter.ai/api/v1", "OPENROUTER_BASE_URL", ("OPENROUTER_API_KEY",)),
)
AZURE = Provider(
    "azure",
    RESPONSES,
    url_setting="AZURE_OPENAI_ENDPOINT",
    key_settings=("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
)
BEDROCK = Provider("bedrock", CHAT, url_setting="AWS_BEDROCK_BASE_URL", key_settings=("AWS_BEARER_TOKEN_BEDROCK",))
VERTEX = Provider("vertex", CHAT, url_setting="GOOGLE_VERTEX_BASE_URL")
CLOUDS = {cloud.name: cloud for cloud in (AZURE, BEDROCK, VERTEX)}
BY_NAME = {provider.name: provider for provider in (*VENDORS, COMPATIBLE)} | CLOUDS
BY_NAME["gemini"] = BY_NAME["google"]


@dataclass(frozen=True, slots=True)
class Address:
    provider: str
    url: SplitResult = field(repr=False)
    key: str = field(repr=False)  # empty where a cloud's own sign-in is used
    key_source: str  # where the user would change the key
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    region: str = ""
    project: str = ""


def parse_url(url: str, source: str) -> SplitResult:
    try:
        parts = urlsplit(url.strip().rstrip("/"))
        valid = (
            parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and parts.geturl().isprintable()
        )
    except ValueError:
        valid = False
    if not valid:  # not quoted, as it may hold a password or be a misplaced key
        raise UsageError(f"{source} is not an HTTP address. Write it like http://127.0.0.1:8000/v1.")
    keep_secret(unquote(parts.password or ""))
    for text in _possible_credentials(parts):
        keep_unshown(text)
    return parts


def _possible_credentials(url: SplitResult) -> list[str]:
    """In each form in which a server may quote them."""
    options = [option.partition("=") for option in url.query.split("&")]
    written = [url.password or url.username or "", *(value for name, _, value in options if name != "api-version")]
    return [*written, *map(unquote, written), basic_login(url)]


def basic_login(url: SplitResult) -> str:
    """The URL's user and password as an Authorization header holds them, if it has any."""
    return b64encode(unquote(f"{url.username}:{url.password or ''}").encode()).decode() if url.username else ""


def host_and_port(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2].lower()


def public_url(url: SplitResult) -> str:
    """Without the parts that may hold credentials."""
    return f"{url.scheme}://{host_and_port(url)}{url.path}"


def choose_provider(model: str, name: str | None, base_url: SplitResult | None) -> Provider:
    if name is not None:
        if name not in BY_NAME:
            raise UsageError(f"provider={name!r} is not known. Use one of: {', '.join(BY_NAME)}.")
        if BY_NAME[name] is COMPATIBLE and not base_url:
            raise UsageError(f"provider={name!r} has no address of its own. Give base_url= too.")
        return _for_model(BY_NAME[name], model)
    if base_url:
        owner = next((vendor for vendor in VENDORS if same_origin(base_url, vendor.url)), COMPATIBLE)
        return owner._replace(dialect=CHAT)
    for vendor in VENDORS:
        if vendor.models and re.match(vendor.models, model.lower()):
            return vendor
    raise UsageError(
        f"The name {model!r} does not say who serves the model. "
        f"Give base_url= for a server of your own, or provider= as one of: {', '.join(v.name for v in VENDORS)}."
    )


def _for_model(provider: Provider, model: str) -> Provider:
    """Bedrock and Vertex serve each maker's models through that maker's API."""
    if provider not in (BEDROCK, VERTEX):
        return provider
    if re.search("claude|^arn:", model):
        return provider._replace(dialect=MESSAGES, url_setting=f"ANTHROPIC_{provider.name.upper()}_BASE_URL")
    return provider._replace(dialect=RESPONSES) if re.match(r"(\w+\.)?openai\.|gpt-", model) else provider


def find_url(provider: Provider, base_url: SplitResult | None) -> SplitResult:
    return base_url or parse_url(setting(provider.url_setting) or provider.url, provider.url_setting)


def serves(vendor: Provider, url: SplitResult) -> bool:
    """Whether the vendor's key may go there: to its own host, or where its BASE_URL setting sends it anyway."""
    return same_origin(url, vendor.url) or same_origin(url, setting(vendor.url_setting))


def find_address(provider: Provider, base_url: SplitResult | None, api_key: str | None) -> Address:
    url = find_url(provider, base_url)
    if api_key:
        return with_key(provider, url, api_key, "api_key=")
    for vendor in (provider, *VENDORS):
        if not serves(vendor, url):
            continue
        for name in vendor.key_settings:
            if key := setting(name):
                return with_key(provider, url, key, name)
        if not base_url or same_origin(url, vendor.url):
            raise UsageError(
                f"{' or '.join(vendor.key_settings)} is not set. "
                "Set it in the environment or in .env, or give api_key= to the LLMEngine."
            )
    return Address(provider.name, url, NO_KEY, "api_key=")


def with_key(provider: Provider, url: SplitResult, key: str, source: str) -> Address:
    keep_secret(key)
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"The key in {source} holds a line break or a character outside ASCII. Copy it again.")
    return Address(provider.name, url, key, source)


def same_origin(url: SplitResult, other: str | None) -> bool:
    def origin(parts: SplitResult) -> tuple[str, str]:
        return parts.scheme, host_and_port(parts).removesuffix(":443" if parts.scheme == "https" else ":80")

    return origin(url) == origin(urlsplit(other or ""))
