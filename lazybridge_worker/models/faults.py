"""Sorts a provider's refusals by who must act: a person, time, or nobody, since only one row is at fault."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple

from lazybridge_worker import codec
from lazybridge_worker.errors import AccountFault, PassingFault, RateLimited, StageError
from lazybridge_worker.models.providers import Address, public_url
from lazybridge_worker.settings import redact

LONGEST_QUOTE = 300

# Not "exceeded your current quota": Gemini says that of an ordinary rate limit.
EMPTY_ACCOUNT = re.compile(
    r"(?i)insufficient_quota|insufficient (balance|credits)|credit balance|billing_(error|hard_limit|not_active)"
    r"|reached your specified .*usage limits"
)
BAD_KEY = re.compile(r"(?i)api key (not valid|expired)|valid api key|invalid_api_key|authentication_error")
UNKNOWN_MODEL = re.compile(r"(?i)model_not_found|model not exist|not a valid model|invalid[ _]model")
MODERATED = re.compile(r"(?i)moderation|flagged|content[ _](policy|filter)|guardrail")
ROW_TOO_LONG = re.compile(r"(?i)context[ _](length|limit|window|size)|prompt is too long")
TOO_LARGE_FOR_THE_LIMIT = re.compile(r"(?i)request too large")
SETTING = (
    r"(temperature|max_(completion_|output_)?tokens|thinking|reasoning(_effort)?|effort|output_config"
    r"|tool_choice|tools|stream_options|include)\b"
)
SETTING_FIRST = re.compile(rf"(?i)\W?{SETTING}")
SETTING_BLAMED = re.compile(
    rf"(?i)(unsupported|unknown|unrecognized|invalid) (parameter|value|name|request argument supplied)\W+{SETTING}"
    rf"|invalid {SETTING} value|not support\W+{SETTING}|{SETTING}\W+(is|are) (not supported|deprecated)"
    r"|tool choice requires"
)
ROW_REFUSED = re.compile(r"invalid_(request|prompt)|context_length|policy")


class Complaint(NamedTuple):
    message: str
    code: str  # the error's type and code
    param: str


def from_status(status: int, body: bytes, headers: Mapping[str, str], model: str, address: Address) -> StageError:
    try:
        reply = codec.loads(body)
    except ValueError:
        reply = body.decode(errors="replace")
    return _sort(status, _complaint(reply), headers, model, address)


def from_reply(reply: Any, model: str, address: Address) -> StageError:
    """For an error that came inside a stream or a body, after a status of 200."""
    complaint = _complaint(reply)
    if stated := re.search(r"\b[45]\d\d\b", complaint.code):
        status = int(stated[0])
    else:
        status = 429 if "rate_limit" in complaint.code else 400 if ROW_REFUSED.search(complaint.code) else 500
    return _sort(status, complaint, {}, model, address)


def from_connection(error: BaseException, address: Address) -> PassingFault:
    while error.__cause__:  # the layers above say only "Connection error."
        error = error.__cause__
    reason = _one_line(str(error) or type(error).__name__)
    return PassingFault("APIConnectionError", f"The connection to {public_url(address.url)} failed: {reason}")


def unreadable(address: Address) -> PassingFault:
    return PassingFault("InvalidReply", f"The reply from {public_url(address.url)} ended early or is not a model's.")


def _sort(status: int, complaint: Complaint, headers: Mapping[str, str], model: str, address: Address) -> StageError:
    said = f"{public_url(address.url)} answered {status}: {_one_line(complaint.message)}"
    if account := _account_trouble(status, complaint, model, address.key_source):
        return AccountFault(account[0], f"{account[1]} ({said})")
    if status == 429 and TOO_LARGE_FOR_THE_LIMIT.search(complaint.message):
        return StageError("BadRequestError", f"One request is over the rate limit. Shorten the prompt. ({said})")
    if status == 429:
        rpm = _number(headers, "x-ratelimit-limit-requests", "anthropic-ratelimit-requests-limit")
        tpm = _number(headers, "x-ratelimit-limit-tokens", "anthropic-ratelimit-tokens-limit")
        return RateLimited(said, _retry_after(headers), rpm or None, tpm or None)
    if status in (408, 409) or status >= 500:
        return PassingFault("InternalServerError" if status >= 500 else "APIStatusError", said, _retry_after(headers))
    return StageError("BadRequestError", said)


def _account_trouble(status: int, complaint: Complaint, model: str, key_source: str) -> tuple[str, str] | None:
    """The error's type and what to do about it, if no row could succeed."""
    words = f"{complaint.code} {complaint.message}"
    if status == 402 or EMPTY_ACCOUNT.search(words):
        return "InsufficientQuota", "The account has no credit left. Add credit or raise its spending limit."
    if status == 401 or BAD_KEY.search(words):
        return "AuthenticationError", f"The API key was refused. Put a valid one in {key_source}."
    if status == 403 and not MODERATED.search(words):
        return "PermissionDeniedError", f"The key in {key_source} may not use {model}. Check its permissions."
    if status in (404, 405) or 300 <= status < 400 or UNKNOWN_MODEL.search(words):
        return "NotFoundError", f"The model {model} was not found. Check its name and the base URL."
    if status in (400, 422) and not ROW_TOO_LONG.search(words) and _blames_a_setting(complaint):
        return "UnsupportedSetting", f"{model} refuses one of the engine's settings or tools. Change or remove it."
    return None


def _blames_a_setting(complaint: Complaint) -> bool:
    return bool(SETTING_FIRST.match(complaint.param or complaint.message) or SETTING_BLAMED.search(complaint.message))


def _complaint(reply: Any) -> Complaint:
    match reply:
        case [inner, *_] | {"error": dict() as inner}:  # Gemini wraps its error in a list
            return _complaint(inner)
        case dict():
            message = reply.get("message") or reply.get("error") or reply.get("detail") or reply
            return Complaint(str(message), f"{reply.get('type')} {reply.get('code')}", str(reply.get("param") or ""))
    return Complaint(str(reply), "", "")


def _one_line(text: str) -> str:
    """Redacted before it is shortened, so that no part of a key is left."""
    return " ".join(redact(text).split())[:LONGEST_QUOTE]


def _number(headers: Mapping[str, str], *names: str) -> float | None:
    for name in names:
        try:
            if 0 <= (value := float(headers[name])) < math.inf:
                return value
        except (KeyError, ValueError):
            continue
    return None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    if (milliseconds := _number(headers, "retry-after-ms")) is not None:
        return milliseconds / 1000
    if date := parsedate_tz(headers.get("retry-after", "")):
        return max(0.0, mktime_tz(date) - time.time())
    return _number(headers, "retry-after")
