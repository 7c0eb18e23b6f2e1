"""The models that charge extra to write to their prompt cache, and how each is told what to write.

Other models cache by themselves at no charge, or not at all, and are told nothing.
"""

import re
from typing import NamedTuple

from lazybridge_worker.models.chat import OPENAIS_HOSTS
from lazybridge_worker.models.dialect import Json, Options, Tokens

READ_SHARE, WRITE_SHARE, HOUR_SHARE = 0.1, 1.25, 2  # of an ordinary input token's price. Some models read for less.
# The first that fits. A mark on too short a prefix is ignored at no charge, so an unknown model gets the lowest.
CLAUDE_MINIMUMS = {
    r"haiku-4[-.]5|opus-4[-.][56]\b": 4096,
    r"opus-4[-.]7\b|3([-.]5)?-haiku": 2048,
    r"claude-3|(sonnet|opus)-4|sonnet-5(?![-.]\d\b)": 1024,
    "": 512,
}
PAID_FROM_GPT = (5, 6)
GPT_VERSION = re.compile(r"(?:^|[/.:])gpt-(\d)(?:\.(\d+))?(?![\d.])")
TAKE_BREAKPOINTS = ("openai", "azure", "bedrock", "openrouter")


class CacheTerms(NamedTuple):
    minimum: int  # tokens in a prefix
    seconds: float  # that an entry lasts after its last use
    mark: Json  # what ends a prefix, in a part of a message
    always: Json  # what every request needs, so that nothing else is written


CLAUDE = CacheTerms(512, 300, {"cache_control": {"type": "ephemeral"}}, {})
GPT = CacheTerms(
    1024, 1800, {"prompt_cache_breakpoint": {"mode": "explicit"}}, {"prompt_cache_options": {"mode": "explicit"}}
)


def surcharge(tokens: Tokens) -> float:
    """What the cache added to a call's input, in tokens at the full price. Below zero, it is a saving."""
    writing = tokens.cache_write_tokens * (WRITE_SHARE - 1) + tokens.cache_write_1h_tokens * (HOUR_SHARE - WRITE_SHARE)
    return writing - tokens.cache_read_tokens * (1 - READ_SHARE)


def terms_of(options: Options, api: str) -> CacheTerms | None:
    model, provider = options.model.lower(), options.provider
    if re.search("claude|^arn:", model) and (api == "messages" or provider == "openrouter"):
        return CLAUDE._replace(minimum=next(least for name, least in CLAUDE_MINIMUMS.items() if re.search(name, model)))
    if (provider in TAKE_BREAKPOINTS or OPENAIS_HOSTS.search(options.location)) and (gpt := GPT_VERSION.search(model)):
        return GPT if (int(gpt[1]), int(gpt[2] or 0)) >= PAID_FROM_GPT else None
    return None
