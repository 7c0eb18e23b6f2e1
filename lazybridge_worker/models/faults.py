"""Sorts what goes wrong with a call into the classes of `errors`: by code, then by status, and last by wording."""

import re
import ssl
from collections.abc import Mapping
from typing import Any, NamedTuple

from lazybridge_worker import codec
from lazybridge_worker.errors import AccountFault, PassingFault, RateLimited, Refusal, StageError
from lazybridge_worker.models.complaints import LONGEST_QUOTE, Complaint, one_line
from lazybridge_worker.models.providers import Address, public_url


class Trouble(NamedTuple):
    """Something that a person must put right."""

    kind: str
    advice: str


BAD_KEY = Trouble("AuthenticationError", "The API key was refused. Put a valid one in {key}.")
NO_CREDIT = Trouble("InsufficientQuota", "The account has no credit left. Add credit or raise its spending limit.")
DAILY_QUOTA = Trouble("DailyQuota", "Today's quota for {model} is used up. Raise it, or go on tomorrow.")
FORBIDDEN = Trouble("PermissionDeniedError", "The key in {key} may not use {model}. Check the account's permissions.")
NO_MODEL = Trouble("NotFoundError", "The model {model} was not found. Check its name and the base URL.")
BAD_SETTING = Trouble("UnsupportedSetting", "{model} refuses a setting or a tool of the engine. Change or remove it.")

# Each pattern is for a whole code.
ROW_CODES = re.compile(
    r"context_length_exceeded|exceed_context_size_error|string_above_max_length|invalid_prompt|content_filter"
    r"|(bio|cyber)_policy|\w+_policy_violation|ResponsibleAIPolicyViolation|moderation_blocked|data_inspection_failed"
    r"|request_too_large|request_body_too_large\w*|request_json_values_limit_exceeded"
    r"|(invalid|empty|unsupported|failed_to_download)_(base64_)?image\w*|image_(too|parse|file)_\w+"
)
CERTAIN_CODES = {
    BAD_KEY: re.compile(
        r"invalid_api_key|authentication_error|API_KEY_INVALID|UNAUTHENTICATED"
        r"|(UnrecognizedClient|ExpiredToken)Exception"
    ),
    NO_CREDIT: re.compile(r"(enforced|contract)_spend_limit_reached|billing_not_active"),
    DAILY_QUOTA: re.compile(r"\w*RequestsPerDay[\w-]*"),
    FORBIDDEN: re.compile(
        r"organization_on_hold|account_deactivated|inference_geo_required|unsupported_country_region_territory"
        r"|cmek_(key_disabled|key_network_blocked|not_approved)|claude_code_key_creator_not_member"
    ),
    NO_MODEL: re.compile(r"model_not_found|model_decommissioned|DeploymentNotFound"),
}
LIKELY_CODES = {
    NO_CREDIT: re.compile(r"insufficient_quota|billing_(error|hard_limit\w*)|budget_exceeded"),
    DAILY_QUOTA: re.compile(r"\w*PerDay[\w-]*"),
    FORBIDDEN: re.compile(r"permission_error|PERMISSION_DENIED|AccessDeniedException"),
    BAD_SETTING: re.compile(r"(unsupported|unknown)_parameter|unsupported_value|invalid_json_schema"),
}
WAIT_CODES = re.compile(r"in_flight_budget_exhausted|rate_limit_\w+|[tT]hrottlingException")
BAD_GENERATION_CODES = re.compile(r"tool_use_failed|json_validate_failed|output_parse_failed")

# Not "exceeded your current quota": Gemini says that of an ordinary rate limit.
ACCOUNT_WORDS = {
    NO_CREDIT: re.compile(r"(?i)insufficient (balance|credits)|credit balance|reached your specified .*usage limits"),
    BAD_KEY: re.compile(r"(?i)api key (not valid|expired)|valid api key"),
    NO_MODEL: re.compile(r"(?i)model not exist|not a valid model|invalid[ _]model"),
}
ROW_WORDS = re.compile(
    r"(?i)(prompt|input) is too long|maximum context length|exceeds the (available )?context|input token count"
    r"|max_tokens must be at least 1, got -|request too large"
    r"|(input|prompt) was flagged|content (management |filtering )?policy"
)
ROW_OR_SETTING = re.compile(r"(?i)context[ _](length|limit|window|size)")
SETTING = (
    r"(temperature|top_p|seed|stop(_sequences)?|service_tier|max_(completion_|output_)?tokens|thinking"
    r"|reasoning(_effort)?|effort|output_config|response_format|tool_choice|tools|stream_options|include)\b"
)
SETTING_FIRST = re.compile(rf"(?i)\W*(\w+Request\.)?{SETTING}")
SETTING_BLAMED = re.compile(
    rf"(?i)(unsupported|unknown|unrecognized|invalid) (parameter|value|name|request argument supplied)\W+{SETTING}"
    rf"|invalid {SETTING} value|(not|n't) support\W+(parameters\W+)?{SETTING}"
    rf"|{SETTING}\W+(is|are) (not supported|deprecated)|tool choice requires"
)
SCHEMA_WORDS = re.compile(r"(?i)schema|grammar|response_format")
NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")  # by OpenSSL's version
GATEWAY_TIMEOUTS = (504, 524)  # the model behind the gateway may have gone on


def from_status(status: int, body: bytes, headers: Mapping[str, str], model: str, address: Address) -> StageError:
    try:
        reply = codec.loads(body)
    except ValueError:
        reply = body.decode(errors="replace")
    complaint = Complaint.read(reply)
    if amazons := headers.get("x-amzn-errortype"):
        complaint = complaint._replace(codes=(amazons.partition(":")[0], *complaint.codes))
    return _sort(status, complaint, headers, model, address)


def from_reply(reply: Any, model: str, address: Address) -> StageError:
    """For an error that came inside a stream or a body, after a status of 200."""
    complaint = Complaint.read(reply)
    if stated := next((code for code in complaint.codes if re.fullmatch(r"[45]\d\d", code)), None):
        status = int(stated)
    elif _has(complaint, WAIT_CODES):
        status = 429
    else:
        status = 400 if re.search("invalid_request|policy|mismatch", " ".join(complaint.codes)) else 500
    return _sort(status, complaint, {}, model, address)


def from_connection(error: BaseException, address: Address) -> StageError:
    import aiohttp

    causes, url = [error], public_url(address.url)
    while cause := causes[-1].__cause__:  # the layers above say only "Connection error."
        causes.append(cause)
    reason = one_line(str(causes[-1]) or type(causes[-1]).__name__)
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
        advice = "Check the address, or name your own authority's certificate in SSL_CERT_FILE."
        return AccountFault("CertificateError", f"{url} has a bad certificate. {advice} ({reason})", certain=True)
    in_handshake = any(isinstance(cause, aiohttp.ClientConnectorSSLError) for cause in causes)
    if in_handshake and getattr(causes[-1], "reason", None) in NOT_TLS:
        return AccountFault("NotFoundError", f"{url} does not speak TLS. Check the port, or write http://. ({reason})")
    unsent = aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError | aiohttp.ClientHttpProxyError
    sent = not any(isinstance(cause, unsent) for cause in causes)
    return PassingFault("APIConnectionError", f"The connection to {url} failed: {reason}", may_be_billed=sent)


def from_sign_in(error: BaseException, address: Address) -> AccountFault:
    """Only the error's class is named, since its text may quote a credential."""
    message = f"Signing in to {address.provider} failed ({type(error).__name__}). Check {address.key_source}."
    return AccountFault("AuthenticationError", message, certain=True)


def may_be_about_the_schema(fault: StageError) -> bool:
    """Servers refuse a schema in too many ways to list. Asking again without it costs nothing, and tells."""
    if isinstance(fault, Refusal):
        certain = isinstance(fault, AccountFault) and fault.certain
        return not certain and fault.kind in ("BadRequestError", BAD_SETTING.kind, NO_MODEL.kind)
    return fault.kind == "InternalServerError" and not fault.usage and bool(SCHEMA_WORDS.search(str(fault)))


def unreadable(address: Address) -> PassingFault:
    message = f"The reply from {public_url(address.url)} ended early or is not a model's."
    return PassingFault("InvalidReply", message, may_be_billed=True)


def _sort(status: int, complaint: Complaint, headers: Mapping[str, str], model: str, address: Address) -> StageError:
    said = f"{public_url(address.url)} answered {status}: {complaint.message[:LONGEST_QUOTE]}"
    likeness, retry_after = complaint.likeness(status), complaint.retry_after_seconds(headers)

    def account_fault(trouble: Trouble, certain: bool = False) -> AccountFault:
        advice = trouble.advice.format(model=model, key=address.key_source)
        return AccountFault(trouble.kind, f"{advice} ({said})", likeness=likeness, certain=certain)

    if _has(complaint, ROW_CODES):
        return StageError("BadRequestError", said)
    if _has(complaint, BAD_GENERATION_CODES):
        return PassingFault("InvalidReply", said, may_be_billed=True)
    for table in (CERTAIN_CODES, LIKELY_CODES):
        if trouble := next((trouble for trouble, codes in table.items() if _has(complaint, codes)), None):
            return account_fault(trouble, certain=table is CERTAIN_CODES)
    if status in (408, 409) or status >= 500:
        kind = "InternalServerError" if status >= 500 else "APIStatusError"
        return PassingFault(kind, said, retry_after, may_be_billed=status in GATEWAY_TIMEOUTS)
    if status == 413 or (status in (400, 403, 422, 429) and ROW_WORDS.search(complaint.own_words)):
        advice = "One request is over the rate limit. Shorten the prompt."
        return StageError("BadRequestError", f"{advice} ({said})" if status == 429 else said)
    if not _has(complaint, WAIT_CODES) and (trouble := _apparent_trouble(status, complaint)):
        return account_fault(trouble)
    if status == 429 or _has(complaint, WAIT_CODES):
        return RateLimited(said, retry_after)
    return Refusal("PermissionDeniedError" if status == 403 else "BadRequestError", said, likeness=likeness)


def _has(complaint: Complaint, codes: re.Pattern[str]) -> bool:
    return any(map(codes.fullmatch, complaint.codes))


def _apparent_trouble(status: int, complaint: Complaint) -> Trouble | None:
    if status in (401, 402):
        return BAD_KEY if status == 401 else NO_CREDIT
    if status in (404, 405) or status < 400:
        return NO_MODEL
    if status in (400, 422) and _blames_a_setting(complaint):
        return BAD_SETTING
    return next((trouble for trouble, words in ACCOUNT_WORDS.items() if words.search(complaint.own_words)), None)


def _blames_a_setting(complaint: Complaint) -> bool:
    named = SETTING_FIRST.match(complaint.param or complaint.message) or SETTING_BLAMED.search(complaint.message)
    return bool(named and not ROW_OR_SETTING.search(complaint.message))
