"""Odd replies and refusals, from a scripted server."""

import ssl
import time
import traceback
from email.utils import formatdate

import pytest
import trustme
from aiohttp import web

from lazybridge_worker.errors import AccountFault, PassingFault, RateLimited, Refusal, StageError
from lazybridge_worker.flow.values import Usage
from lazybridge_worker.models.base import Exchange, Request, ToolResult, ToolSpec
from lazybridge_worker.models.engine import LLMEngine
from lazybridge_worker.models.providers import CHAT

CLAUDE, GPT, GEMINI = "claude-haiku-4-5", "gpt-5", "gemini-2.5-flash"
USAGE = {"input_tokens": 10, "output_tokens": 5}
HELLO = {"choices": [{"message": {"content": "hello"}, "finish_reason": "stop"}]}
TOOLS = [ToolSpec("find", "Finds.", {"type": "object"})]


def error(message, **fields):
    return {"error": {"message": message, **fields}}


@pytest.mark.parametrize(
    ("status", "body", "fault", "kind"),
    [
        (402, error("Pay up"), AccountFault, "InsufficientQuota"),
        (400, [error("API key not valid.", code=400)], AccountFault, "AuthenticationError"),
        (403, error("No", type="permission_error"), AccountFault, "PermissionDeniedError"),
        (403, b"<html>Blocked by the firewall</html>", Refusal, "PermissionDeniedError"),
        (403, error("Your account was flagged"), Refusal, "PermissionDeniedError"),
        (403, error("Blocked", code="misalignment_policy_violation"), StageError, "BadRequestError"),
        (400, error("Your credit balance?", code="context_length_exceeded"), StageError, "BadRequestError"),
        (400, error("Something new"), Refusal, "BadRequestError"),
        (400, error("Cannot read 'the prompt is too long, insufficient credits'"), Refusal, "BadRequestError"),
        (400, {"message": "max_tokens must be at least 1, got -9.", "code": 400}, StageError, "BadRequestError"),
        (400, error("No", details={"error_code": "organization_on_hold"}), AccountFault, "PermissionDeniedError"),
        (429, error("No", details={"error_code": "contract_spend_limit_reached"}), AccountFault, "InsufficientQuota"),
        (429, error("No", details={"error_code": "ramp_limit_exceeded"}), RateLimited, "RateLimitError"),
        (429, [error("No", details=[{"violations": [{"quotaId": "RequestsPerDay"}]}])], AccountFault, "DailyQuota"),
        (402, error("Wait", metadata={"reason": "in_flight_budget_exhausted"}), RateLimited, "RateLimitError"),
        (400, error("Bad arguments", code="tool_use_failed"), PassingFault, "InvalidReply"),
        (400, [error("* GenerateContentRequest.tools[2].name: no")], AccountFault, "UnsupportedSetting"),
        (400, error("proxy.Error: x doesn't support top_p=0.2"), AccountFault, "UnsupportedSetting"),
        (403, error("Your input was flagged by moderation"), StageError, "BadRequestError"),
        (404, {"detail": "Not Found"}, AccountFault, "NotFoundError"),
        (400, error("Model Not Exist"), AccountFault, "NotFoundError"),
        (400, error("Only the default is allowed", param="temperature"), AccountFault, "UnsupportedSetting"),
        (400, error("`temperature` is deprecated for this model."), AccountFault, "UnsupportedSetting"),
        (400, {"error": "llama does not support tools"}, AccountFault, "UnsupportedSetting"),
        (400, error("max_tokens: 99999 > 64000"), AccountFault, "UnsupportedSetting"),
        (400, error("'max_tokens' plus your input is over the context length"), Refusal, "BadRequestError"),
        (400, error("Invalid prompt: 'what temperature is safe?'"), Refusal, "BadRequestError"),
        (413, b"<html>\nToo big\xff\n</html>", StageError, "BadRequestError"),
        (429, error("Request too large for gpt-5 on tokens per min"), StageError, "BadRequestError"),
        (429, [error("You exceeded your current quota, check your billing", code=429)], RateLimited, "RateLimitError"),
        (408, b"", PassingFault, "APIStatusError"),
        (409, b"", PassingFault, "APIStatusError"),
        (529, error("Overloaded"), PassingFault, "InternalServerError"),
        (200, error("Upstream failed", code=502), PassingFault, "InternalServerError"),
        (200, error("Pay up", code=402), AccountFault, "InsufficientQuota"),
        (200, error("Not this one", code="invalid_prompt"), StageError, "BadRequestError"),
        (200, b'{"half": "writ', PassingFault, "InvalidReply"),
        (200, b"null", PassingFault, "InvalidReply"),
        (200, {"choices": []}, PassingFault, "InvalidReply"),
    ],
)
@pytest.mark.parametrize("model", [CLAUDE, GPT])
def test_refusals_are_sorted_by_who_must_act(script, model, status, body, fault, kind):
    raised = script.fault(model, body, status=status)
    assert (type(raised), raised.kind) == (fault, kind)
    assert "\n" not in str(raised)


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "1", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "soon"}, None),
        ({"retry-after": "inf"}, None),
    ],
)
def test_a_rate_limit_carries_the_wait_that_its_headers_state(script, headers, expected):
    assert script.fault(GPT, error("Slow down"), status=429, headers=headers).retry_after_seconds == expected


def test_googles_retry_delay_is_read_from_the_body(script):
    assert script.fault(GEMINI, [error("No", details=[{"retryDelay": "4.5s"}])], status=429).retry_after_seconds == 4.5


@pytest.mark.parametrize(
    ("status", "body", "certain"),
    [
        (401, error("No", code="invalid_api_key"), True),
        (401, error("No", type="authentication_error"), True),
        (400, [error("No", details=[{"reason": "API_KEY_INVALID"}])], True),
        (400, error("No", details={"error_code": "organization_on_hold"}), True),
        (401, b"The gateway does not like this request", False),
        (402, error("This request needs more credits"), False),
        (400, error("temperature: too warm"), False),
    ],
)
def test_an_account_fault_is_certain_only_by_a_code_that_no_row_could_cause(script, status, body, certain):
    assert script.fault(GPT, body, status=status).certain is certain


def test_refusals_of_one_kind_are_alike_whatever_the_row(script):
    def likeness(message, status=400, **fields):
        return script.fault(GPT, error(message, **fields), status=status).likeness

    first = likeness("""Can't use "red fish" at 12 (request req_a1B2c3, 'it')""")
    assert first == likeness("""Can't use "one\ntwo" at 3,456.5 (request req_Zz9-x, 'it's this')""")
    assert len({first, likeness("Other"), likeness("Other", 422), likeness("Other", code="new")}) == 4


def test_a_failed_reply_keeps_its_usage(script):
    raised = script.fault(GPT, error("Stopped", code="bio_policy") | {"status": "failed", "usage": USAGE})
    assert (type(raised), raised.usage) == (StageError, Usage(10, 5, LLMEngine(GPT).cost(10, 5), 1))


def test_only_a_request_that_reached_the_model_may_be_billed(script, closed_url):
    assert not script.fault(LLMEngine("local", base_url=closed_url), b"").may_be_billed
    assert not script.fault(GPT, b"", status=503).may_be_billed
    assert script.fault(GPT, b"", status=504).may_be_billed
    assert script.fault(GPT, b'{"half').may_be_billed


def test_an_impossible_date_to_retry_after_is_ignored(script):
    raised = script.fault(GPT, b"", status=429, headers={"retry-after": "Mon, 01 Jan 99999 00:00:00 GMT"})
    assert type(raised) is RateLimited


def test_retry_after_may_be_a_date(script):
    raised = script.fault(GPT, b"", status=503, headers={"retry-after": formatdate(time.time() + 3600, usegmt=True)})
    assert 3400 < raised.retry_after_seconds <= 3600


def test_a_key_that_the_provider_quotes_is_not_in_the_error_or_its_traceback(script):
    engine = LLMEngine(GPT, api_key="sk-very-private")
    raised = script.fault(engine, error("Wrong key: sk-very-private"), status=401)
    assert "Wrong key: ***" in str(raised)
    assert "very-private" not in "".join(traceback.format_exception(raised)) + repr(engine)


def test_a_replaced_key_is_used_after_the_old_one_is_refused(script, monkeypatch):
    engine = LLMEngine(GEMINI)
    script.fault(engine, error("No"), status=401)
    monkeypatch.setenv("GEMINI_API_KEY", "replaced")
    script.ask(engine, HELLO)
    assert script.headers["authorization"] == "Bearer replaced"


@pytest.mark.parametrize("provider", [None, "openai", "anthropic"])
def test_another_server_gets_nothing_that_was_set_for_a_vendor(script, monkeypatch, provider):
    for vendor in ("OPENAI", "ANTHROPIC", "GEMINI"):
        monkeypatch.delenv(f"{vendor}_BASE_URL")
        monkeypatch.setenv(f"{vendor}_CUSTOM_HEADERS", "X-Gate: secret\nauthorization: secret\nx-api-key: secret")
    for name in ("OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "secret")
    script.fault(LLMEngine("local", provider=provider, base_url=script.url), error("No"), status=401)
    sent = str(list(script.headers.items()))
    assert "no-key" in sent
    assert "secret" not in sent


def test_a_redirect_is_not_followed(script):
    assert "answered 307" in str(script.fault(CLAUDE, b"", status=307, headers={"location": f"{script.url}/moved"}))


def test_a_login_and_query_in_the_base_url_are_sent_but_never_shown(script):
    engine = LLMEngine("local", base_url=script.url.replace("//", "//ann:open%20up@") + "/v1?token=hush")
    shown = f"{script.fault(engine, b'', status=500)} {engine!r} {engine.endpoint} {engine.identity()}"
    assert (script.headers["authorization"], script.query["token"]) == ("Basic YW5uOm9wZW4gdXA=", "hush")
    assert not any(secret in shown for secret in ("ann:", "open%20up", "hush"))


@pytest.mark.parametrize(
    ("login", "query", "quoted"),
    [
        ("", "?api-version=2031-01-01&code=first%2Fsecret", "first%2Fsecret first/secret"),
        ("second-secret@", "", "second-secret"),
        ("ann:third-secret@", "", "YW5uOnRoaXJkLXNlY3JldA=="),
    ],
)
def test_a_credential_in_the_base_url_is_hidden_when_the_server_quotes_it(script, login, query, quoted):
    engine = LLMEngine("local", base_url=script.url.replace("//", f"//{login}") + f"/v1{query}")
    shown = str(script.fault(engine, error(f"No route in 2031-01-01 for {quoted}"), status=404))
    assert "2031-01-01" in shown
    assert not any(secret in shown for secret in quoted.split())


@pytest.mark.parametrize(
    ("model", "reply"),
    [
        (CLAUDE, {"content": [], "stop_reason": "refusal", "usage": USAGE}),
        (GPT, {"output": [], "status": "incomplete", "incomplete_details": {"reason": "content_filter"}}),
        (GPT, {"output": [{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}]}),
        (GEMINI, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),
    ],
)
def test_a_filtered_reply_is_a_failure(script, model, reply):
    assert script.ask(model, reply).error.type == "FilteredReply"


def test_a_reply_without_usage_has_an_unknown_cost(script):
    assert script.ask(LLMEngine(GEMINI, price=(1, 1)), HELLO).usage == Usage(0, 0, None, 1)


def test_cached_tokens_and_searches_are_priced(script):
    usage = {"input_tokens": 1000, "output_tokens": 100, "cache_read_input_tokens": 2000}
    usage |= {"cache_creation_input_tokens": 4000, "server_tool_use": {"web_search_requests": 2}}
    reply = script.ask(CLAUDE, {"content": [], "stop_reason": "end_turn", "usage": usage})
    assert reply.usage == Usage(7000, 100, pytest.approx(0.001 + 0.0005 + 0.0002 + 0.005 + 0.02), 1)

    usage = {"input_tokens": 3000, "output_tokens": 100, "input_tokens_details": {"cached_tokens": 2000}}
    output = [{"type": "web_search_call", "action": {"type": kind}} for kind in ("search", "open_page")]
    reply = script.ask(GPT, {"output": output, "usage": usage})
    assert reply.usage == Usage(3000, 100, pytest.approx(0.00125 + 0.001 + 0.00025 + 0.01), 1)


def test_thinking_that_only_the_total_shows_is_billed(script):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115}
    assert script.ask(GEMINI, HELLO | {"usage": usage}).usage.output_tokens == 105


def test_a_paused_search_is_streamed_and_sent_back_with_its_signed_thinking(script):
    def block(index, start, *deltas):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)

    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    events = [
        {"type": "message_start", "message": {"usage": USAGE}},
        {"type": "ping"},
        *block(0, {"type": "thinking", "thinking": ""}, {"thinking": "h"}, {"thinking": "m"}, {"signature": "sig"}),
        *block(1, search, {"partial_json": '{"query":'}, {"partial_json": '"q"}'}),
        {"type": "message_delta", "delta": {"stop_reason": "pause_turn"}, "usage": {"input_tokens": None}},
        {"type": "message_stop"},
    ]
    paused = script.stream(CLAUDE, events)
    assert (paused.text, paused.tool_calls, paused.usage.input_tokens) == ("", (), 10)
    request = Request("x", exchanges=[Exchange(paused.said, [])], web_search=True)
    script.ask(CLAUDE, {"content": [], "stop_reason": "end_turn"}, request)
    content = [{"type": "thinking", "thinking": "hm", "signature": "sig"}, search | {"input": {"query": "q"}}]
    assert script.body["messages"][1:] == [{"role": "assistant", "content": content}]


def test_openais_reasoning_is_carried_between_tool_turns(script):
    output = [
        {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "sealed"},
        {"type": "function_call", "call_id": "c", "name": "find", "arguments": "{"},
    ]
    first = script.ask(GPT, {"output": output}, Request("x", tools=TOOLS))
    assert script.body["include"] == ["reasoning.encrypted_content"]
    script.ask(GPT, {"output": []}, Request("x", exchanges=[Exchange(first.said, [ToolResult("c", "bad", True)])]))
    assert script.body["input"][1:] == [*output, {"type": "function_call_output", "call_id": "c", "output": "bad"}]


def test_streamed_calls_that_share_an_index_stay_apart_and_keep_their_reasoning(script):
    signed = {"extra_content": {"google": {"thought_signature": "sig"}}}
    calls = [{"id": id, "function": {"name": "find", "arguments": "{}"}, **signed} for id in "ab"]
    deltas = [{"reasoning_content": "h", "tool_calls": [call | {"index": 0}]} for call in calls]
    reply = script.stream(GEMINI, [{"choices": [{"delta": delta, "finish_reason": "stop"}]} for delta in deltas])
    assert reply.said == {"role": "assistant", "content": "", "tool_calls": calls, "reasoning_content": "hh"}


@pytest.mark.parametrize(
    ("model", "events"),
    [
        (CLAUDE, [{"type": "message_start", "message": {"usage": USAGE}}]),
        (CLAUDE, [{"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}]),
        (GPT, [{"type": "response.output_text.delta", "delta": "hal"}]),
        (GPT, [{"type": "error", "code": "server_error", "message": "Oops"}]),
        (GPT, [{"type": "response.failed", "response": error("Oops", code="server_error") | {"output": []}}]),
        (GEMINI, [{"choices": [{"delta": {"content": "hal"}}]}]),
        (GEMINI, [{"choices": [{"delta": {"content": "hal"}, "finish_reason": "error"}]}]),
    ],
)
def test_a_stream_that_ends_early_or_in_an_error_is_a_passing_fault(script, model, events):
    with pytest.raises(PassingFault):
        script.stream(model, events)


def chat(text, reason="stop", **fields):
    usage = {"prompt_tokens": 10, "completion_tokens": 5}
    return {"choices": [{"message": {"content": text}, "finish_reason": reason}], "usage": usage} | fields


@pytest.mark.parametrize(
    ("model", "reply", "kind"),
    [
        (GEMINI, chat("half", "SAFETY"), "FilteredReply"),
        (GEMINI, chat("half", "MAX_TOKENS"), "TruncatedReply"),
        (GEMINI, chat("half", "something_new"), "UnfinishedReply"),
        (CLAUDE, {"content": [], "stop_reason": "schema_enforcement_failed", "usage": USAGE}, "UnfinishedReply"),
        (CLAUDE, {"content": [], "stop_reason": None, "usage": USAGE}, "UnfinishedReply"),
        (GPT, {"output": [], "status": "cancelled", "usage": USAGE}, "UnfinishedReply"),
    ],
)
def test_only_a_finish_reason_known_to_mean_success_passes(script, model, reply, kind):
    failed = script.ask(model, reply)
    assert (failed.error.type, failed.usage.input_tokens) == (kind, 10)
    allowed = script.ask(LLMEngine(model, allow_truncated=True), reply)
    assert bool(allowed.error) == (kind == "UnfinishedReply")


@pytest.mark.parametrize("reason", ["stop", "STOP", "eos", "end_turn", None])
def test_servers_words_for_a_whole_reply_pass(script, reason):
    assert script.ask(GEMINI, chat("whole", reason)).error is None


def test_a_malformed_call_is_tried_again_and_its_usage_is_kept(script):
    raised = script.fault(GEMINI, chat("I will call it.", "function_call_filter: MALFORMED_FUNCTION_CALL"))
    assert (type(raised), raised.usage.output_tokens, raised.may_be_billed) == (PassingFault, 5, False)


@pytest.mark.parametrize(
    ("model", "reply"),
    [
        (GEMINI, chat("I will look it up.", "tool_calls")),
        (GEMINI, chat("I will look it up.", "function_call")),
        (CLAUDE, {"content": [{"type": "text", "text": "I will look it up."}], "stop_reason": "tool_use"}),
    ],
)
def test_a_reply_that_stopped_for_a_tool_and_calls_none_is_no_answer(script, model, reply):
    assert type(script.fault(model, reply)) is PassingFault


def test_reasoning_among_the_parts_of_a_reply_is_left_out(script):
    parts = [{"type": "reasoning", "text": "Hm. "}, {"type": "text", "text": "Four"}]
    assert script.ask(GEMINI, chat(parts)).text == "Four"


def test_a_long_stream_is_put_together_in_one_pass():
    piece, count = "word " * 200, 40_000  # added one by one, they would take minutes
    events = [{"choices": [{"delta": {"content": piece}, "finish_reason": "stop"}]} for _ in range(count)]
    assert CHAT.read(CHAT.assemble(events)).text == piece * count


def test_a_stream_with_no_finish_reason_is_whole_only_if_it_is_counted_and_closed(script):
    events = [{"choices": [{"delta": {"content": "Four"}}]}, {"choices": [], "usage": {"prompt_tokens": 3}}]
    assert script.stream(GEMINI, events, last_line=b"data: [DONE]\n\n").text == "Four"
    for cut, last_line in ((events, b""), (events[:1], b"data: [DONE]\n\n")):
        with pytest.raises(PassingFault):
            script.stream(GEMINI, cut, last_line=last_line)


def test_a_call_is_priced_by_the_tier_in_its_reply(script):
    flex, usual = LLMEngine("gpt-5.5", service_tier="flex"), LLMEngine("gpt-5.5").cost(10, 5)
    for tier, share in (("flex", 0.5), ("default", 1), (None, 0.5)):
        reply = script.ask(flex, {"output": [], "usage": USAGE, "service_tier": tier})
        assert reply.usage.cost_usd == pytest.approx(usual * share)
    assert flex.cost(10, 5) == pytest.approx(usual / 2)
    assert script.ask("gpt-5.5", {"output": [], "usage": USAGE, "service_tier": "priority"}).usage.cost_usd > usual


def test_what_openrouter_charged_to_ones_own_key_is_added(script):
    usage = {"prompt_tokens": 1, "cost": 0.25, "cost_details": {"upstream_inference_cost": 5}}
    assert script.ask(GEMINI, chat("x", usage=usage)).usage.cost_usd == 0.25
    assert script.ask(GEMINI, chat("x", usage=usage | {"is_byok": True})).usage.cost_usd == 5.25


@pytest.mark.parametrize("model", [CLAUDE, GPT])
def test_extra_headers_are_sent_and_their_values_never_shown(script, model):
    headers = {"X-Gate": "Bearer gate-pass-1234", "authorization": "Bearer mine-instead"}
    engine = LLMEngine(model, base_url=script.url, extra_headers=headers)
    raised = script.fault(engine, error("Refused gate-pass-1234 and mine-instead"), status=403)
    assert (script.headers["x-gate"], script.headers.getall("authorization")) == (
        headers["X-Gate"],
        [headers["authorization"]],
    )
    shown = f"{''.join(traceback.format_exception(raised))} {raised.likeness} {engine!r} {engine.identity()}"
    assert "Refused *** and ***" in shown
    assert "gate-pass" not in shown


def test_https_to_a_plain_server_is_a_wrong_address_and_no_passing_fault(script):
    raised = script.fault(LLMEngine("local", base_url=script.url.replace("http:", "https:")), HELLO)
    assert (type(raised), raised.kind) == (AccountFault, "NotFoundError")
    assert "write http://" in str(raised)


def test_a_bad_certificate_is_for_a_person_to_put_right_and_a_trusted_one_works(script, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    site = web.TCPSite(script.server, "127.0.0.1", 0, ssl_context=context)
    script.run(site.start())
    engine = LLMEngine("local", base_url=f"https://127.0.0.1:{script.server.addresses[-1][1]}")
    raised = script.fault(engine, HELLO)
    assert (type(raised), raised.kind, raised.certain) == (AccountFault, "CertificateError", True)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    assert script.ask(engine.replace(api_key="for-a-new-client"), HELLO).text == "hello"
