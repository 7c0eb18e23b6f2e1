"""Azure OpenAI, Bedrock and Vertex: their addresses, and the SDKs' clients that sign in to them."""

import asyncio
import re
from dataclasses import replace
from importlib import import_module
from typing import Any
from urllib.parse import SplitResult

from lazybridge_worker.errors import AccountFault, UsageError
from lazybridge_worker.models.dialect import Dialect, Json
from lazybridge_worker.models.providers import (
    MESSAGES,
    RESPONSES,
    Address,
    Provider,
    parse_url,
    public_url,
    same_origin,
    with_key,
)
from lazybridge_worker.settings import setting

OWN_HOSTS = {
    "azure": re.compile(r"[\w-]+\.(openai|cognitiveservices|services\.ai)\.azure\.(com|us)"),
    "bedrock": re.compile(r"([\w-]+\.)?bedrock-(runtime|mantle)(-fips)?\.[\w-]+\.((vpce\.)?amazonaws\.com|api\.aws)"),
    "vertex": re.compile(r"([\w-]+-)?aiplatform\.(\w+\.rep\.)?googleapis\.com"),
}
SIGN_INS = {  # the module that does it, and where a person would put it right
    "azure": ("azure.identity", "AZURE_OPENAI_API_KEY, or your Entra sign-in"),
    "bedrock": ("boto3", "AWS_BEARER_TOKEN_BEDROCK, or your AWS credentials"),
    "vertex": ("google.auth", "your Application Default Credentials"),
}
AZURE_SCOPE = "https://cognitiveservices.azure.com/.default"


def find_address(provider: Provider, base_url: SplitResult | None, api_key: str | None) -> Address:
    region, project = _region(provider), _project(provider)
    url = _url(provider, base_url, region, project)
    is_own_host = url.scheme == "https" and OWN_HOSTS[provider.name].fullmatch(url.hostname or "")
    if api_key:
        address = with_key(provider, url, api_key, "api_key=")
    elif not (is_own_host or same_origin(url, setting(provider.url_setting))):
        raise UsageError(
            f"Your {provider.name} credentials are not sent to {public_url(url)}. "
            f"Give api_key=, or set {provider.url_setting} to that address."
        )
    elif name := next(filter(setting, provider.key_settings), None):
        address = with_key(provider, url, setting(name) or "", name)
    else:
        address = Address(provider.name, url, "", SIGN_INS[provider.name][1])
    if not address.key or provider.name == "bedrock":  # whose streams need it too
        _sign_in_module(provider.name)
    return replace(address, region=region, project=project)


def _sign_in_module(cloud: str) -> Any:
    try:
        return import_module(SIGN_INS[cloud][0])
    except ImportError:
        raise UsageError(f"provider={cloud!r} needs an extra: pip install 'lazybridge-worker[{cloud}]'.") from None


def _region(provider: Provider) -> str:
    if provider.name == "vertex":
        return _one_word("CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION", default="global")
    if provider.name == "bedrock":
        return _one_word("AWS_REGION", "AWS_DEFAULT_REGION", default=_region_of_profile)
    return ""


def _region_of_profile() -> str | None:
    boto3 = _sign_in_module("bedrock")
    try:
        region: str | None = boto3.Session().region_name
    except import_module("botocore.exceptions").BotoCoreError as error:
        raise UsageError(f"Your AWS settings cannot be read: {error}") from None
    return region


def _project(provider: Provider) -> str:
    return _one_word("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID") if provider.name == "vertex" else ""


def _one_word(*names: str, default: Any = None) -> str:
    """The first of these settings. It becomes part of an address."""
    value = next(filter(None, map(setting, names)), None) or (default() if callable(default) else default)
    if not value or not re.fullmatch(r"[\w-]+([\w.-]*:[\w-]+)?", value):
        problem = f"is {value!r}, which is no such name" if value else "is not set"
        raise UsageError(f"{' or '.join(names)} {problem}. Set it in the environment or in .env.")
    return str(value)


def _url(provider: Provider, base_url: SplitResult | None, region: str, project: str) -> SplitResult:
    url = base_url or parse_url(setting(provider.url_setting) or _usual_url(provider, region), provider.url_setting)
    if provider.name == "azure" and not url.path.endswith("/v1"):
        return url._replace(path=f"{url.path.removesuffix('/openai')}/openai/v1")
    if provider.name == "vertex" and provider.dialect is not MESSAGES and "/projects/" not in url.path:
        api = "publishers/openai/v1" if provider.dialect is RESPONSES else "endpoints/openapi"
        return url._replace(path=f"{url.path or '/v1'}/projects/{project}/locations/{region}/{api}")
    return url


def _usual_url(provider: Provider, region: str) -> str:
    if provider.name == "azure":
        raise UsageError(
            "AZURE_OPENAI_ENDPOINT is not set. Set it to https://RESOURCE.openai.azure.com, or give base_url=."
        )
    if provider.name == "bedrock" and provider.dialect is MESSAGES:
        return f"https://bedrock-runtime.{region}.amazonaws.com"
    if provider.name == "bedrock":
        return f"https://bedrock-mantle.{region}.api.aws/openai/v1"
    if region in ("us", "eu"):
        return f"https://aiplatform.{region}.rep.googleapis.com/v1"
    return f"https://{'' if region == 'global' else f'{region}-'}aiplatform.googleapis.com/v1"


def sdk_client(dialect: Dialect, address: Address, options: Json) -> Any:
    url, key = public_url(address.url), address.key or None
    if dialect is MESSAGES:
        import anthropic

        if address.provider == "vertex":
            where: Json = {"region": address.region, "project_id": address.project, "base_url": url}
            return anthropic.AsyncAnthropicVertex(access_token=key, **where, **options)
        # Given any middleware, it turns Amazon's binary frames into server-sent events.
        return anthropic.AsyncAnthropicBedrock(
            api_key=key, aws_region=address.region, base_url=url, middleware=[_pass_on], **options
        )

    from openai import AsyncOpenAI, OpenAIError
    from openai.providers import bedrock, vertex

    if address.provider == "azure":
        return AsyncOpenAI(api_key=key or _entra_tokens(), base_url=url, **options)
    try:
        if address.provider == "bedrock":
            return AsyncOpenAI(provider=bedrock(region=address.region, base_url=url, api_key=key), **options)
        return AsyncOpenAI(provider=vertex(base_url=url, token_provider=(lambda: key) if key else None), **options)
    except OpenAIError as error:  # such as an address in another region
        raise AccountFault("UsageError", str(error), certain=True) from None


async def _pass_on(request: Any, send: Any) -> Any:
    return await send(request)


def _entra_tokens() -> Any:
    identity, one_at_a_time = _sign_in_module("azure"), asyncio.Lock()
    token = identity.get_bearer_token_provider(identity.DefaultAzureCredential(), AZURE_SCOPE)

    async def current_token() -> Any:
        async with one_at_a_time:  # it is cached, but each of many first calls would sign in for itself
            return await asyncio.to_thread(token)

    return current_token
