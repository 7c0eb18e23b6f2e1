"""The clouds' own SDK clients against a server on loopback, with made-up credentials."""

import base64
import json
import os
import socket
import struct
import sys
import time
import zlib

import azure.identity
import google.auth
import google.auth.credentials
import pytest
from aiohttp import web
from azure.core.credentials import AccessToken

from lazybridge_worker.errors import AccountFault, UsageError
from lazybridge_worker.models.base import Request
from lazybridge_worker.models.clients import close_clients
from lazybridge_worker.models.engine import LLMEngine
from lazybridge_worker.testing.standin_dialects import APIS, Completion

CLAUDE_ON_AWS = "global.anthropic.claude-haiku-4-5-20251001-v1:0"
GOOGLE = "/v1/projects/my-project/locations/europe-west4"
ADDRESSES = ("AZURE_OPENAI_ENDPOINT", "AWS_BEDROCK_BASE_URL", "ANTHROPIC_BEDROCK_BASE_URL", "GOOGLE_VERTEX_BASE_URL")
CASES = [
    ("azure", "my-deployment", "responses", "/openai/v1/responses"),
    ("bedrock", CLAUDE_ON_AWS, "messages", f"/model/{CLAUDE_ON_AWS}/invoke"),
    ("bedrock", "openai.gpt-5.5", "responses", "/responses"),
    ("bedrock", "qwen.qwen3-32b", "completions", "/chat/completions"),
    ("vertex", "claude-haiku-4-5", "messages", f"{GOOGLE}/publishers/anthropic/models/claude-haiku-4-5:rawPredict"),
    ("vertex", "gemini-3.5-flash", "completions", f"{GOOGLE}/endpoints/openapi/chat/completions"),
    ("vertex", "gpt-5.5", "responses", f"{GOOGLE}/publishers/openai/v1/responses"),
]
each_case = pytest.mark.parametrize(("provider", "model", "api", "path"), CASES, ids=[str(each[:2]) for each in CASES])


class EntraSignIn:
    def get_token(self, *scopes, **options):
        return AccessToken("signed-in", int(time.time()) + 3600)


class GoogleSignIn(google.auth.credentials.Credentials):
    def refresh(self, request):
        self.token = "signed-in"


@pytest.fixture(autouse=True)
def clouds(script, monkeypatch, tmp_path):
    """Nothing here can find real credentials, or reach a metadata server or any other host."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "CLOUD_ML_")):
            monkeypatch.delenv(name)
    settings = dict.fromkeys(ADDRESSES, script.url) | {
        "ANTHROPIC_VERTEX_BASE_URL": f"{script.url}/v1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "aws-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "aws-credentials"),
        "AWS_ACCESS_KEY_ID": "MADE-UP",
        "AWS_SECRET_ACCESS_KEY": "made-up-secret",
        "AWS_REGION": "eu-west-1",
        "NO_GCE_CHECK": "true",
        "GOOGLE_CLOUD_PROJECT": "my-project",
        "GOOGLE_CLOUD_LOCATION": "europe-west4",
        "OPENAI_ORG_ID": "secret-of-openai",
        "ANTHROPIC_CUSTOM_HEADERS": "X-Gate: secret-of-anthropic",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(azure.identity, "DefaultAzureCredential", EntraSignIn)
    monkeypatch.setattr(google.auth, "default", lambda **options: (GoogleSignIn(), "my-project"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"{host} was looked up"))
    yield
    script.run(close_clients())


def whole(api):
    return APIS[api].whole("model", Completion("hello there", []))


def amazon_frame(event):
    fields = {b":message-type": b"event", b":event-type": b"chunk"}
    head = b"".join(
        bytes([len(name)]) + name + struct.pack("!BH", 7, len(text)) + text for name, text in fields.items()
    )
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    prelude = struct.pack("!II", len(head) + len(payload) + 16, len(head))
    frame = prelude + struct.pack("!I", zlib.crc32(prelude)) + head + payload
    return frame + struct.pack("!I", zlib.crc32(frame))


@each_case
def test_a_call_goes_to_the_clouds_path_under_its_usual_sign_in(script, provider, model, api, path):
    request = Request("é\ud83d", "S", [["u", "a"]], cache=True)
    reply = script.ask(LLMEngine(model, provider=provider), whole(api), request)
    assert (reply.text, reply.usage.output_tokens, script.path) == ("hello there", 50, path)
    signed = "AWS4-HMAC-SHA256 Credential=MADE-UP/" if provider == "bedrock" else "Bearer signed-in"
    assert script.headers["authorization"].startswith(signed)
    assert "secret-of" not in str(list(script.headers.items()))
    assert "cache_control" not in script.body
    assert script.body.get("model") == (None if api == "messages" else model.replace("gemini", "google/gemini"))


@each_case
def test_a_key_is_used_in_place_of_signing_in_and_replies_stream(script, provider, model, api, path):
    body, kind = APIS[api].write("model", Completion("hello there", []), streamed=True), "text/event-stream"
    if model == CLAUDE_ON_AWS:
        body, kind = b"".join(map(amazon_frame, APIS[api].events(whole(api)))), "application/vnd.amazon.eventstream"
    script.response, pieces = web.Response(body=body, content_type=kind), []
    engine = LLMEngine(model, provider=provider, api_key="made-up-key", extra_headers={"X-Team": "a"})
    reply = script.run(engine.complete(Request("x"), pieces.append))
    assert (reply.text, len(pieces), reply.usage.output_tokens) == ("hello there", 3, 50)
    assert (script.headers["authorization"], script.headers["x-team"]) == ("Bearer made-up-key", "a")


@each_case
def test_a_clouds_refusal_is_sorted_like_any_other(script, provider, model, api, path):
    headers = {"x-amzn-errortype": "ExpiredTokenException:http://internal/"}
    raised = script.fault(LLMEngine(model, provider=provider), {"message": "Old"}, status=403, headers=headers)
    assert (type(raised), raised.kind, raised.certain) == (AccountFault, "AuthenticationError", True)


@each_case
def test_a_failed_sign_in_is_the_accounts_fault_and_quotes_nothing(script, monkeypatch, provider, model, api, path):
    def fail(*arguments, **options):
        raise ValueError("private-material")

    monkeypatch.setattr(EntraSignIn, "get_token", fail)
    monkeypatch.setattr(google.auth, "default", fail)
    monkeypatch.setattr("botocore.auth.SigV4Auth.add_auth", fail)
    raised = script.fault(LLMEngine(model, provider=provider), whole(api))
    assert (type(raised), raised.certain) == (AccountFault, True)
    assert f"Signing in to {provider} failed" in str(raised)
    assert "private-material" not in str(raised)


@each_case
def test_a_sign_in_is_not_sent_to_another_host(closed_url, provider, model, api, path):
    with pytest.raises(UsageError, match="credentials are not sent to"):
        LLMEngine(model, provider=provider, base_url=closed_url).check()


def test_azures_key_is_read_from_its_variable_and_chat_has_azures_word_for_the_limit(script, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "azure-key")
    script.ask(LLMEngine("mine", provider="azure", seed=1, max_tokens=9), whole("completions"))
    assert (script.path, script.headers["authorization"]) == ("/openai/v1/chat/completions", "Bearer azure-key")
    assert script.body["max_completion_tokens"] == 9


def test_the_usual_hosts_come_from_the_region(monkeypatch, tmp_path):
    for name in (*ADDRESSES, "ANTHROPIC_VERTEX_BASE_URL", "AWS_REGION"):
        monkeypatch.delenv(name)
    with pytest.raises(UsageError, match="AWS_REGION or AWS_DEFAULT_REGION is not set"):
        LLMEngine(CLAUDE_ON_AWS, provider="bedrock").check()
    with pytest.raises(UsageError, match="AZURE_OPENAI_ENDPOINT is not set"):
        LLMEngine("mine", provider="azure").check()
    (tmp_path / "aws-config").write_text("[default]\nregion = us-east-2\n")
    hosts = [LLMEngine(model, provider=provider).endpoint.partition("/")[0] for provider, model, *_ in CASES[1:]]
    assert hosts == [
        "bedrock-runtime.us-east-2.amazonaws.com",
        *["bedrock-mantle.us-east-2.api.aws"] * 2,
        *["europe-west4-aiplatform.googleapis.com"] * 3,
    ]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "azure.identity", None)
    with pytest.raises(UsageError, match=r"pip install 'lazybridge-worker\[azure\]'"):
        LLMEngine("mine", provider="azure").check()


def test_a_clouds_models_have_that_clouds_prices():
    assert LLMEngine(CLAUDE_ON_AWS.replace("global", "us"), provider="bedrock").cost(100, 50) == 0.000385
    assert LLMEngine("claude-haiku-4-5", provider="vertex").cost(100, 50) == 0.00035
    assert LLMEngine("gpt-5.4-mini", provider="azure").cost(100, 50) == 0.0003
    assert LLMEngine("my-deployment", provider="azure").cost(100, 50) is None
